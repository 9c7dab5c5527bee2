"""What makes two encoded values the same input, and how to say where they differ.

Fingerprints are never stored as a call's identity. They are worked out from recorded inputs at replay.
"""

import reprlib
from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import Any

from msgpack import ExtType

from ratoon.values.classes.labels import MASK
from ratoon.values.classes.shapes import is_dataclass, is_model, is_named_tuple, shape_of
from ratoon.values.codec import damaged, decode
from ratoon.values.forms import COUNTER, DATACLASS, DEFAULTDICT, FROZENSET, PAIRS, REGISTERED, SET
from ratoon.values.large import Large
from ratoon.values.packing import pack, unpack

CONTAINERS = frozenset({*range(0x80, 0xA0), *range(0xDC, 0xE0)})  # msgpack's first bytes of maps and arrays
_SHORT = 32


def fingerprint(blob: bytes) -> bytes:
    """Equal for equal values of equal types, whatever the order of their sets and dicts, in any process."""
    if isinstance(blob, Large):
        blob.fingerprint = blob.fingerprint or (fingerprint(bytes(blob)) if blob.text is None else blob.digest)
        return blob.fingerprint
    try:
        if blob[0] in CONTAINERS:
            blob = pack(unpack(blob, ext_hook=_tag, list_hook=_sort_array, object_hook=_sort_map))
    except Exception as error:
        raise damaged(error) from error
    return blob if len(blob) < _SHORT else sha256(blob).digest()


def _tag(code: int, data: bytes) -> ExtType:
    # A class's module depends on how the program was started, and format 1 has nothing after the name.
    name = data.partition(b"\0")[0] if code > REGISTERED.code else data
    return ExtType(code, name.rpartition(b":")[2] if code >= REGISTERED.code else data)


def _sort_map(mapping: dict[Any, Any]) -> dict[Any, Any]:
    if len(mapping) < 2:
        return mapping
    return {key: mapping[key] for key in sorted(mapping, key=repr)}


def _sort_array(items: list[Any]) -> list[Any]:
    if items and type(tag := items[0]) is ExtType:
        if tag.code in (SET.code, FROZENSET.code):
            return [tag, *sorted(map(pack, items[1:]))]
        if tag.code in (PAIRS.code, COUNTER.code, DEFAULTDICT.code):
            at = 2 if tag.code == DEFAULTDICT.code else 1
            return [*items[:at], *sorted(map(pack, zip(items[at::2], items[at + 1 :: 2], strict=True)))]
        if tag.code == DATACLASS.code:
            return items[:2]  # Format 1 does not say which attributes are no fields.
    return items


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
