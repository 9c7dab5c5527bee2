"""Values as JSON, for people and other programs. It loses types, so nothing is ever read back from it."""

import datetime as dt
import json
import math
from base64 import b64encode
from dataclasses import fields, is_dataclass
from typing import Any

from ratoon.core.values import decode, encode


def jsonable(value: Any) -> Any:
    """Any value that ratoon can store, or one of its results, as data that strict JSON can hold."""
    if value is None or type(value) in (bool, str):
        return value
    if type(value) is int:
        return value if value.bit_length() < 14_000 else hex(value)  # Python prints no longer decimals.
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if type(value) is bytes:
        return b64encode(value).decode()
    if isinstance(value, dict):
        return {_key(key): jsonable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return list(map(jsonable, value))
    if type(value) in (set, frozenset):
        return sorted(map(jsonable, value), key=repr)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name, None)) for field in fields(value)}
    plain = decode(encode(value), plain=True)
    return str(value) if type(plain) is type(value) else jsonable(plain)


def _key(key: Any) -> str:
    shown = jsonable(key)
    return shown if isinstance(shown, str) else json.dumps(shown)
