"""How a SQL store keeps large values: once for each thread, by their digest, which is all that a row holds of one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgpack import ExtType

from ratoon.stores.protocol import StandIn
from ratoon.values.large import LARGE, Large, can_stay_stored, digest_of, large_from
from ratoon.values.packing import packable, packer, unpack

_STORED, _WRAPPER = 17, 18
"""The codes of the extensions that stand for a value in a row."""
_DIGEST_SIZE = 32
Needed = dict[bytes, Large]
"""The values that some rows need, by their digests."""
Fetch = Callable[[list[bytes], int], Iterable[Sequence[Any]]]
"""Gives a `_Row` for each of those that the thread has, with its msgpack if that is shorter than the number."""
_ANY_LENGTH = 2**31 - 1
_MISMATCH = "a large value of a thread does not match its digest"


class Unreadable(Exception):
    """Says what is wrong with a stored value."""


class _Row(NamedTuple):
    digest: bytes
    parts: bytes
    first_byte: int
    length: int
    packed: bytes | None

    def checked(self) -> bytes:
        packed = self.packed
        if type(packed) is not bytes or digest_of(packed, self.parts) != self.digest or packed[0] != self.first_byte:
            raise Unreadable(_MISMATCH)
        return packed


class _HasLarge(Exception):
    """Nearly all rows have none, and are packed with no preparation."""


def _stop_at_large(value: object) -> object:
    if isinstance(value, Large):
        raise _HasLarge
    return packable(value)


_pack_small = packer(_stop_at_large)


def pack_without_large(row: object) -> bytes | None:
    try:
        return _pack_small(row)
    except _HasLarge:
        return None


def pack_row(row: object, needed: Needed) -> bytes:
    """Adds to `needed` what must be stored with it."""
    if data := pack_without_large(row):
        return data
    return packer(lambda value: _reference(value, needed) if isinstance(value, Large) else packable(value))(row)


def _reference(value: Large, needed: Needed) -> ExtType:
    _add(value.parts if value.is_wrapper else [value], needed)
    if value.is_wrapper:
        return ExtType(_WRAPPER, _pack_small([value.digests_of_parts, value.packed]))
    return ExtType(_STORED, value.digest)


def _add(values: Sequence[Large], needed: Needed) -> None:
    for value in values:
        if value.digest not in needed:
            needed[value.digest] = value
            _add(value.parts, needed)


def unpack_rows(data: bytes, fetch: Fetch, stand_in: StandIn | None = None) -> Any:
    """With the values that they refer to, each read once, or with stand-ins for the long ones."""
    wanted: set[bytes] = set()

    def note(code: int, data: bytes) -> ExtType:
        if code in (_STORED, _WRAPPER):
            wanted.update([data] if code == _STORED else _split(unpack(data)[0]))
        return ExtType(code, data)

    def resolve(code: int, data: bytes) -> object:
        if code == _WRAPPER:
            parts, packed = unpack(data)
            return large_from(packed, [loaded[digest] for digest in _split(parts)])
        return loaded[data] if code == _STORED else ExtType(code, data)

    rows = unpack(data, use_list=False, ext_hook=note)
    if not wanted:
        return rows
    _load(wanted, fetch, loaded := Needed(), stand_in)
    return unpack(data, use_list=False, ext_hook=resolve)


def read_packed(digests: Iterable[bytes], fetch: Fetch) -> dict[bytes, bytes]:
    return {row.digest: row.checked() for row in _fetched(digests, fetch, _ANY_LENGTH)}


def _fetched(digests: Iterable[bytes], fetch: Fetch, shorter_than: int) -> list[_Row]:
    wanted = list(digests)
    rows = [_Row(*row) for row in fetch(wanted, shorter_than)]
    if len(rows) < len(wanted):
        raise Unreadable("a large value of a thread is missing")
    if not all(type(row.parts) is bytes and row.first_byte in range(256) and row.length for row in rows):
        raise Unreadable(_MISMATCH)
    return rows


def _load(wanted: set[bytes], fetch: Fetch, loaded: Needed, stand_in: StandIn | None) -> None:
    with_parts: dict[bytes, _Row] = {}

    def built(row: _Row, parts: list[Large]) -> Large:
        if stand_in and row.packed is None:
            if can_stay_stored(row.first_byte):
                return stand_in(row.digest, row.first_byte, row.length, parts)
            (row,) = _fetched([row.digest], fetch, _ANY_LENGTH)
        return large_from(row.checked(), parts)

    while wanted:
        for row in _fetched(wanted, fetch, LARGE if stand_in else _ANY_LENGTH):
            if row.parts:
                with_parts[row.digest] = row
            else:
                loaded[row.digest] = built(row, [])
        wanted = {part for row in with_parts.values() for part in _split(row.parts)} - loaded.keys() - with_parts.keys()

    def with_its_parts(digest: bytes) -> Large:
        if digest not in loaded:
            if (row := with_parts.pop(digest, None)) is None:  # It is among its own parts.
                raise Unreadable(_MISMATCH)
            loaded[digest] = built(row, [with_its_parts(part) for part in _split(row.parts)])
        return loaded[digest]

    for digest in list(with_parts):
        with_its_parts(digest)


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_SIZE] for at in range(0, len(digests), _DIGEST_SIZE)]
