"""What makes two encoded values the same input, and how to say where they differ.

Fingerprints are never stored as a call's identity. They are worked out from recorded inputs at replay.
"""

import reprlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from typing import Any

from msgpack import ExtType

from ratoon.values.classes.labels import MASK
from ratoon.values.classes.shapes import is_dataclass, is_model, is_named_tuple, shape_of
from ratoon.values.codec import damaged, decode
from ratoon.values.forms import COUNTER, DATACLASS, DEFAULTDICT, FROZENSET, PAIRS, REGISTERED, SET
from ratoon.values.large import PART, Large
from ratoon.values.packing import Tagged, pack, stop_at_tag, unpack

CONTAINERS = frozenset({*range(0x80, 0xA0), *range(0xDC, 0xE0)})  # msgpack's first bytes of maps and arrays
_SHORT = 32
_REARRANGED = frozenset(form.code for form in (DATACLASS, SET, FROZENSET, PAIRS, COUNTER, DEFAULTDICT))
_MOST_ORDERS, _LONGEST_ORDER = 512, 512
_orders: dict[tuple[str, ...], dict[str, None]] = {}
"""The keys of recent dicts, and the same keys sorted. Rows and objects have the same ones again and again."""


def fingerprint(blob: bytes) -> bytes:
    """Equal for equal values of equal types, whatever the order of their sets and dicts, in any process."""
    if not isinstance(blob, Large):
        return _fingerprint(blob)
    blob.fingerprint = blob.fingerprint or (blob.digest if blob.is_text else _fingerprint(blob))
    return blob.fingerprint


def _fingerprint(blob: bytes) -> bytes:
    try:
        if blob[0] in CONTAINERS:
            blob = pack(blob.read(_in_order) if isinstance(blob, Large) else _in_order(blob))
    except Exception as error:
        raise damaged(error) from error
    return bytes(blob) if len(blob) < _SHORT else sha256(bytes(blob)).digest()


def _in_order(packed: bytes, parts: Sequence[Any] = ()) -> Any:
    """What the msgpack holds, with each set and dict sorted. `parts` are for its holes."""
    if not parts:
        try:
            return unpack(packed, ext_hook=stop_at_tag, object_hook=_sort_map)
        except Tagged:
            pass
    rest = iter(parts)
    read_tag = (lambda code, data: next(rest) if code == PART else _tag(code, data)) if parts else _tag
    return unpack(packed, ext_hook=read_tag, list_hook=_sort_array, object_hook=_sort_map)


@lru_cache(256)
def _tag(code: int, data: bytes) -> ExtType:
    # A class's module depends on how the program was started, and format 1 has nothing after the name.
    name = data.partition(b"\0")[0] if code > REGISTERED.code else data
    return ExtType(code, name.rpartition(b":")[2] if code >= REGISTERED.code else data)


def _sort_map(mapping: dict[Any, Any]) -> dict[Any, Any]:
    if len(mapping) < 2:
        return mapping
    if (order := _orders.get(keys := tuple(mapping))) is None:
        order = dict.fromkeys(sorted(keys, key=repr))
        # Only for names: the keys 1 and True are equal, and pack differently.
        if set(map(type, keys)) == {str} and sum(map(len, keys)) < _LONGEST_ORDER:
            if len(_orders) >= _MOST_ORDERS:
                _orders.clear()
            _orders[keys] = order
    return order | mapping


def _sort_array(items: list[Any]) -> list[Any]:
    if not items or type(tag := items[0]) is not ExtType or (code := tag.code) not in _REARRANGED:
        return items
    if code == DATACLASS.code:
        return items[:2]  # Format 1 does not say which attributes are no fields.
    if code in (SET.code, FROZENSET.code):
        return [tag, *sorted(map(pack, items[1:]))]
    at = 2 if code == DEFAULTDICT.code else 1
    return [*items[:at], *sorted(map(pack, zip(items[at::2], items[at + 1 :: 2], strict=True)))]


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print the decimals of a very long one.
        return super().repr_int(x, level) if x.bit_length() < 2000 else f"<an int of {x.bit_length():,} bits>"

    def repr_instance(self, x: Any, level: int) -> str:
        # An object's own repr shows the fields that its class keeps from leaving.
        cls = type(x)
        if is_model(cls) or is_dataclass(cls) or is_named_tuple(cls):
            shape = shape_of(cls)
            declared = getattr(cls, "__dataclass_fields__", {})
            fields = [
                f"{name}={MASK if shape.shown.get(name) is True else self.repr1(getattr(x, name, None), level - 1)}"
                for name, field in (shape.fields.items() if level > 0 else ())
                if shape.shown.get(name) is not False and getattr(field.info or declared.get(name), "repr", True)
            ]
            return f"{cls.__name__}({', '.join(fields[:6])}{', ...' if len(fields) > 6 else ''})"
        return self.repr_dict(x, level) if isinstance(x, dict) else super().repr_instance(x, level)


_brief = _Brief()
_brief.maxstring = _brief.maxother = 80
brief = _brief.repr
"""A value's repr, cut to fit in a message."""


def difference(label: str, before: bytes, after: bytes) -> str:
    """The first few places where two values differ, such as `input['at'] was 1 and is now 2`."""
    places = _differences(label, decode(before, plain=True), decode(after, plain=True))
    return "; ".join(islice(places, 3)) or f"{label} is of another type, or differs in a hidden field"


def _shared_start(old: str, new: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _differences(label: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            if key in old and key in new:
                yield from _differences(f"{label}[{brief(key)}]", old[key], new[key])
            else:
                yield f"{label}[{brief(key)}] is {'gone' if key in old else 'new'}"
    elif type(old) is type(new) and isinstance(old, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{label}[{index}]", *pair)
    elif type(old) is not type(new) or old != new:
        if isinstance(old, str) and isinstance(new, str) and (skip := _shared_start(old, new) - 20) > 20:
            label, old, new = f"{label}[{skip}:]", old[skip:], new[skip:]
        yield f"{label} was {brief(old)} and is now {brief(new)}"
