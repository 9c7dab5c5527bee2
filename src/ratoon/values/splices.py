"""Reads and replaces some items of an encoded list or dict, and leaves the bytes of the others as they are."""

from collections.abc import Mapping
from typing import cast

from msgpack import Packer, Unpacker

from ratoon.values.large import LARGE, large_from
from ratoon.values.pieces import apart, pieced

_MAPS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})  # msgpack's first bytes


class _Items:
    """Walks forwards through the items of a list or dict, without decoding them."""

    def __init__(self, blob: bytes) -> None:
        self.own, self.parts = apart(blob)
        self.is_map = is_plain_dict(self.own)
        self._reader, self._passed = Unpacker(max_buffer_size=len(self.own), read_size=len(self.own)), 0
        self._reader.feed(self.own)
        self.count = self._reader.read_map_header() if self.is_map else self._reader.read_array_header()

    def offset_of(self, item: int) -> int:
        if item >= self.count:
            return len(self.own)
        skip = self._reader.skip
        for _ in range((item - self._passed) * (1 + self.is_map)):
            skip()
        self._passed = item
        return self._reader.tell()

    def header(self, count: int) -> bytes:
        return Packer().pack_map_header(count) if self.is_map else Packer().pack_array_header(count)


def is_plain_dict(blob: bytes) -> bool:
    """A dict with keys that are no scalars is stored as an array, in which its items do not stand one by one."""
    return blob[0] in _MAPS


def slices(blob: bytes, counts: Mapping[int, int]) -> list[bytes] | None:
    """From each of these places, in order, a list or dict of so many items. None if the value has large parts."""
    if (items := _Items(blob)).parts:
        return None
    return [items.header(n) + items.own[items.offset_of(at) : items.offset_of(at + n)] for at, n in counts.items()]


def spliced(before: bytes, edits: Mapping[int, bytes]) -> bytes | None:
    """With the items of each edit in place of those at its position, or after the last. The edits are in order.

    None if that would mean finding out which large parts belong to which items.
    """
    old = _Items(before)
    runs, parts, count, at = [], list(old.parts), old.count, old.offset_of(0)
    for start, blob in edits.items():
        if (new := _Items(blob)).is_map != old.is_map or (start < old.count and (old.parts or new.parts)):
            return None
        runs += [old.own[at : old.offset_of(start)], new.own[new.offset_of(0) :]]
        parts += new.parts
        count, at = max(count, start + new.count), old.offset_of(start + new.count)
    own = b"".join([old.header(count), *runs, old.own[at:]])
    return pieced(before, own, parts) or (cast(bytes, large_from(own, parts)) if parts or len(own) >= LARGE else own)
