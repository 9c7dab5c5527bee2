"""Reads the files that a command names, up to the size of the largest value."""

import io

from ratoon.errors import LimitExceeded, UsageError
from ratoon.values.codec import Encoder


def input_text(text: str | None, path: str | None) -> str | None:
    if path is None:
        return text
    if text is not None:
        raise UsageError("Give INPUT or --input-file, not both.")
    data = file_bytes(f"--input-file {path}", 0 if path == "-" else path, "Give its path as INPUT instead.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UsageError(f"--input-file {path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None


def file_bytes(whose: str, path: str | int, if_too_large: str) -> bytes:
    most = Encoder().max_bytes
    try:
        with open(path, "rb", closefd=isinstance(path, str)) as file:
            data = file.read(most + 1)
    except OSError as error:
        raise UsageError(f"{whose} cannot be read: {error.strerror}.") from None
    if len(data) > most:
        raise LimitExceeded(f"{whose} is larger than {most:,} bytes. {if_too_large}")
    return data
