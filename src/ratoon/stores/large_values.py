"""How a SQL store keeps large values: once for each thread, by their digest, which is all that a row holds of one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgpack import ExtType

from ratoon.values.large import Large, digest_of, large_from
from ratoon.values.packing import packable, packer, unpack

_STORED, _WRAPPER = 17, 18
"""The codes of the extensions that stand for a value in a row."""
_DIGEST_SIZE = 32
Needed = dict[bytes, Large]
"""The values that some rows need, by their digests."""
Fetch = Callable[[list[bytes]], Iterable[tuple[bytes, bytes, bytes]]]
"""Gives the digest, the parts' digests and the msgpack of those that the thread has."""


class Unreadable(Exception):
    """Says what is wrong with a stored value."""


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


def unpack_rows(data: bytes, fetch: Fetch) -> Any:
    """With the values that they refer to, each read once."""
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
    _load(wanted, fetch, loaded := Needed())
    return unpack(data, use_list=False, ext_hook=resolve)


def _load(wanted: set[bytes], fetch: Fetch, loaded: Needed) -> None:
    with_parts: dict[bytes, tuple[bytes, list[bytes]]] = {}
    while wanted:
        for digest, parts, packed in fetch(list(wanted)):
            if type(packed) is not bytes or type(parts) is not bytes or digest_of(packed, parts) != digest:
                raise Unreadable("a large value of a thread does not match its digest")
            wanted.remove(digest)
            if parts:
                with_parts[digest] = packed, _split(parts)
            else:
                loaded[digest] = large_from(packed)
        if wanted:
            raise Unreadable("a large value of a thread is missing")
        wanted = {part for _, parts_of in with_parts.values() for part in parts_of} - loaded.keys() - with_parts.keys()

    def built(digest: bytes) -> Large:
        if digest not in loaded:
            loaded[digest] = large_from(with_parts[digest][0], [built(part) for part in with_parts[digest][1]])
        return loaded[digest]

    for digest in with_parts:
        built(digest)


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_SIZE] for at in range(0, len(digests), _DIGEST_SIZE)]
