"""Private copies of values, and whether one has been changed.

Encoding would do both, but it copies every string. A node that reads a long conversation shares the strings
with the state and pays only for the containers.
"""

from operator import is_
from typing import Any

from ratoon.core.errors import LimitExceeded, UnsupportedValue
from ratoon.core.fingerprint import fingerprint
from ratoon.core.values import SCALARS, decode, encode


def copy_of(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is list:
        return value.copy() if SCALARS.issuperset(map(type, value)) else list(map(copy_of, value))
    if kind is dict:
        if SCALARS.issuperset(map(type, value.values())):
            return value.copy()
        return dict(zip(value, map(copy_of, value.values()), strict=True))
    return decode(encode(value))


def unchanged(copy: Any, original: Any) -> bool:
    """Stricter than `==`, which takes 1 for True, ignores a dict's order and can be overridden."""
    if copy is original:
        return True
    kind = type(copy)
    if kind is not type(original):
        return False
    if kind is list:
        return len(copy) == len(original) and (all(map(is_, copy, original)) or all(map(unchanged, copy, original)))
    if kind is dict:
        return list(copy) == list(original) and all(map(unchanged, copy.values(), original.values()))
    if kind is str:
        return bool(copy == original)
    try:
        first, second = encode(copy), encode(original)
    except (UnsupportedValue, LimitExceeded):
        return False  # The write that follows fails too, and can say whose value it is.
    if first == second or len(first) != len(second):
        return first == second
    # Two equal sets may list their items in different orders.
    return fingerprint(first) == fingerprint(second)
