"""Private copies of values, and whether one has been changed.

Encoding would do both, but it copies every string. A node that reads a long conversation shares the strings
with the state and pays only for the containers.
"""

from copy import copy as shallow_copy
from operator import is_
from typing import Any

from ratoon.errors import LimitExceeded, UnsupportedValue
from ratoon.values.codec import SCALARS, decode, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.forms import IMMUTABLE, as_scalar, has_plain_fields

_SHARED = SCALARS | IMMUTABLE
_FIELDS_SET = "__pydantic_fields_set__"


def copy_of(value: Any) -> Any:
    kind = type(value)
    if kind in _SHARED:
        return value
    if kind is list:
        return value.copy() if _SHARED.issuperset(map(type, value)) else list(map(copy_of, value))
    if kind is dict:
        if _SHARED.issuperset(map(type, value.values())):
            return value.copy()
        return dict(zip(value, map(copy_of, value.values()), strict=True))
    if has_plain_fields(value):
        made = shallow_copy(value)
        made.__dict__.update(zip(value.__dict__, map(copy_of, value.__dict__.values()), strict=True))
        return made
    return decode(encode(value))


def looks_unchanged(copy: Any, original: Any) -> bool:
    """`==`, for values on which that may fail."""
    try:
        return bool(copy == original)
    except Exception:  # An array compares item by item.
        return False


def unchanged(copy: Any, original: Any) -> bool:
    """Stricter than `==`, which takes 1 for True, ignores a dict's order and can be overridden."""
    if copy is original:
        return True
    kind = type(copy)
    if kind is not type(original):
        convert = None if kind in SCALARS else as_scalar(kind)
        return convert is not None and unchanged(convert(copy), original)
    if kind is list:
        return len(copy) == len(original) and (all(map(is_, copy, original)) or all(map(unchanged, copy, original)))
    if kind is dict or (kind not in _SHARED and has_plain_fields(copy) and has_plain_fields(original)):
        mine, theirs = (copy, original) if kind is dict else (copy.__dict__, original.__dict__)
        same = list(mine) == list(theirs) and (
            all(map(is_, mine.values(), theirs.values())) or all(map(unchanged, mine.values(), theirs.values()))
        )
        if kind is dict:
            return same
        if same:  # If not, it may only have gained a cached property, which its encoding leaves out.
            return getattr(copy, _FIELDS_SET, None) == getattr(original, _FIELDS_SET, None)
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
