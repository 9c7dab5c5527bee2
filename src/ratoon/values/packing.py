"""msgpack, as all of ratoon uses it."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import iadd
from typing import Any

from msgpack import ExtType, Packer, unpackb

BIG_INT = 0
_LARGEST_BUFFER = 2**22


def packable(value: Any) -> ExtType | bytes:
    """For what msgpack does not know: a very large int, or a `Large`, which goes in as the bytes it stands for."""
    if isinstance(value, int):
        return ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    return value.__bytes__()  # type: ignore[no-any-return]


def packer(default: Callable[[Any], Any]) -> Callable[[object], bytes]:
    idle: list[Packer] = []  # Making one takes longer than using it, and two threads cannot share one.

    def pack(plain: object) -> bytes:
        try:
            one = idle.pop()
        except IndexError:
            one = Packer(default=default, unicode_errors="surrogatepass")
        blob: bytes = one.pack(plain)
        if len(blob) < _LARGEST_BUFFER:
            idle.append(one)
        return blob

    return pack


pack = packer(packable)
"""Scalars, lists and dicts as they are. Tuples become lists."""


def unpack(blob: bytes, **options: Any) -> Any:
    data = blob if isinstance(blob, bytes) else bytes(blob)
    return unpackb(data, strict_map_key=False, unicode_errors="surrogatepass", **options)


class Tagged(Exception):
    """The value is more than plain msgpack."""


def stop_at_tag(code: int, data: bytes) -> Any:
    """An `ext_hook` for a first try, which reads plain data with no call into Python for its lists."""
    raise Tagged


def joined(collections: Iterable[Iterable[Any]]) -> list[Any]:
    """The items of them all. It is quicker than `chain`."""
    return reduce(iadd, collections, [])
