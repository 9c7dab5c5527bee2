"""Files in outward JSON. Their bytes would flood a terminal or a page that polls, so a description stands for them."""

from collections.abc import Callable
from hashlib import sha256
from itertools import repeat
from typing import Any

from ratoon.values.classes.labels import MASK


def map_files(plain: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """JSON data with `change` applied to each of pydantic-ai's `BinaryContent`, whole or described."""
    if isinstance(plain, list):
        return list(map(map_files, plain, repeat(change)))
    if not isinstance(plain, dict):
        return plain
    if plain.get("kind") == "binary" and "media_type" in plain and _has_content(plain):
        return change(plain)
    return {key: map_files(item, change) for key, item in plain.items()}


def _has_content(file: dict[str, Any]) -> bool:
    if "data" in file:
        return isinstance(file["data"], str) and file["data"] != MASK
    return isinstance(file.get("digest"), str) and type(file.get("size")) is int


def described(file: dict[str, Any]) -> dict[str, Any]:
    """With `size` in bytes and a `digest` in place of `data`."""
    if (data := file.get("data")) is None:
        return file
    size = (len(data) - data[-2:].count("=")) * 3 // 4
    digest = sha256(data.encode(errors="replace")).hexdigest()[:16]
    return {key: item for key, item in file.items() if key != "data"} | {"size": size, "digest": digest}


def without_bytes(plain: Any) -> Any:
    return map_files(plain, described)
