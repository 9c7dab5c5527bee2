"""Keeps API keys out of errors, and so out of the ledger."""

import os
import re
import traceback
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

_SECRET_NAME = re.compile("key|token|secret|auth|pass|sig|cookie", re.I)


def keys_in(url: str = "", *named: Mapping[str, Any] | None) -> Iterator[str]:
    """The keys in an address, and in mappings such as headers, in each form in which they may be sent."""
    parts = urlsplit(url)
    if parts.username is not None:
        yield from (given := parts.password or parts.username, unquote(given))
        yield b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    for name, value in (*parse_qsl(parts.query), *(pair for each in named if each for pair in each.items())):
        if isinstance(value, str) and _SECRET_NAME.search(name):
            key = value.strip().rpartition(" ")[2]  # After "Bearer".
            yield from (key, quote_plus(key))


@contextmanager
def hiding(keys: Iterable[str]) -> Iterator[None]:
    """Takes these keys and the environment's out of an error: a server may quote them, and errors are stored."""
    try:
        yield
    except Exception as error:
        ambient = [
            value.strip() for name, value in os.environ.items() if name.upper().endswith(("_KEY", "_TOKEN", "_SECRET"))
        ]
        known = {each for each in keys if len(each) > 4} | {each for each in ambient if len(each) >= 8}
        pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))
        if not known or not pattern.search("".join(traceback.format_exception(error))):
            raise
        _masked(error, pattern)  # In place, so that `caused_by` and `RetryConfig(exceptions=)` still see its class.
        if not pattern.search("".join(traceback.format_exception(error))):
            raise
        raise RuntimeError(pattern.sub("<key>", f"{type(error).__name__}: {error}")) from None


def _masked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub("<key>", value)
    if type(value) in (list, tuple):
        return type(value)(_masked(each, pattern) for each in value)
    if type(value) is dict:
        return {name: _masked(each, pattern) for name, each in value.items()}
    if isinstance(value, BaseException):
        value.__cause__ = value.__context__ = None
        value.args = _masked(value.args, pattern)
        vars(value).update(_masked(vars(value), pattern))
    return value
