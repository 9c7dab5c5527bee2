"""Checksums of what a callable holds. Unlike a fingerprint, one can be taken of any value, stored or not."""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any
from zlib import crc32

from ratoon.values.codec import SCALARS
from ratoon.values.packing import pack

_MOST_ITEMS = 1000
_PLAIN_MODULES = ("uuid", "decimal", "fractions", "datetime", "pathlib", "ipaddress")


def attributes_of(thing: object) -> Mapping[str, Any]:
    slots = (name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__")
    return {**{name: getattr(thing, name, None) for name in slots}, **getattr(thing, "__dict__", {})}


def is_plain(value: Any) -> bool:
    if (kind := type(value)) in SCALARS or isinstance(value, Enum | str):
        return True
    if isinstance(value, tuple | frozenset):
        return len(value) <= _MOST_ITEMS and all(type(each) in SCALARS for each in value)
    return str(kind.__module__).startswith(_PLAIN_MODULES)


def checksum(value: Any) -> int:
    """The same in any process, whatever the order of sets and dicts. It reads no more than so many items."""
    total, queue = 0, [(0, value)]
    for place, each in queue:
        if isinstance(each, list | tuple):
            inner: Any = enumerate(each, place + 1)
        elif isinstance(each, set | frozenset):
            inner = ((place + 1, item) for item in each) if len(each) <= _MOST_ITEMS else ()
        elif is_plain(each):
            text = each if type(each) is str else hex(each) if type(each) is int else repr(each)
            total += crc32(text.encode(errors="replace"), crc32(type(each).__name__.encode(), place & 0xFFFFFFFF))
            continue
        else:
            # Of other objects only records are read, since a client or a lock has no end.
            is_record = hasattr(type(each), "__dataclass_fields__") or hasattr(type(each), "model_fields")
            items = each if isinstance(each, dict) else attributes_of(each) if is_record else {}
            inner = ((place + checksum(key), item) for key, item in items.items() if is_plain(key))
        room = max(0, _MOST_ITEMS - len(queue))
        queue += [(crc32(str(at).encode(), place & 0xFFFFFFFF), item) for at, item in islice(inner, room)]
    return total & 0xFFFFFFFF


def checksum_of_format_1(func: Any, caller: object) -> int:
    """All that a record of format 1 has to tell closures and partials apart by. It is a part of its `seen`."""
    if isinstance(func, partial):
        held = [*func.args, *func.keywords.values()]
    elif type(func) is FunctionType and func.__qualname__.startswith(f"{getattr(caller, '__qualname__', None)}."):
        held = [func.__code__.co_firstlineno, *(func.__defaults__ or ())]
        for cell in func.__closure__ or ():
            with suppress(ValueError):
                held.append(cell.cell_contents)
    else:
        return 0
    plain = (
        each
        for each in held
        if type(each) in SCALARS or (type(each) is tuple and len(each) < 20 and set(map(type, each)) <= SCALARS)
    )
    return crc32(pack([each[:1000] if type(each) in (str, bytes) else each for each in plain]))
