"""A value in an error's text. A repr would show the fields that its class hides."""

from collections import deque
from typing import Any

from ratoon.errors import UnsupportedValue
from ratoon.values.fingerprint import brief
from ratoon.values.json.outward import has_fields, jsonable


def brief_outward(value: Any) -> str:
    """As `brief`, with each object as its class lets it be shown."""
    try:
        if has_fields(value):
            return f"{type(value).__name__}({brief(jsonable(value))})"
        return brief(jsonable(value) if _holds_object(value) else value)
    except (UnsupportedValue, RecursionError):
        return f"the {type(value).__name__}"


def _holds_object(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_object([*value, *value.values()])
    if isinstance(value, list | tuple | set | frozenset | deque):
        return any(map(_holds_object, value))
    return has_fields(value)
