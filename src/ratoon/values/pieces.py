"""Stores a value as what it shares with an earlier one and what is new, so that a list that grows is not stored anew.

It works on the bytes, and so for any type. Runs of bytes that the earlier value has too become *pieces*, which a thread
stores once as it does any large value. New bytes stay inline until there are enough for a piece.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, cast

from ratoon.values.large import Large, Pieced, large_from, large_text, unread_in

WORTH_SHARING = 2**12
_SMALLEST_PIECE = 2**9
_FIRST_PIECES, _MOST_PIECES = 8, 96
_HEAD = 16
"""A value's first bytes hold its length, and so are the likeliest to change."""
_MOST_MISSES = 4
_WORTH_READING = 2**20
"""A value that is overwritten unread is fetched from its store for the comparison, up to this size."""


def sharing(before: bytes, after: bytes) -> bytes:
    """`after`, in a form that shares with `before` what it can."""
    if len(after) < WORTH_SHARING or len(before) < WORTH_SHARING // 2 or after is before:
        return after
    if len(before) > _WORTH_READING and unread_in([before]):
        return after
    own, parts = apart(after)
    if parts and isinstance(before, Large):
        old = before.inner_parts
        known = set(map(id, old))
        pairs: Any = zip_longest(old[: len(parts)], parts)
        parts = [new if was is None or id(new) in known else cast(Large, sharing(was, new)) for was, new in pairs]
    return pieced(before, own, parts) or (cast(bytes, large_from(own, parts)) if parts else after)


def apart(blob: bytes) -> tuple[bytes, Sequence[Large]]:
    return (blob.own, blob.inner_parts) if isinstance(blob, Large) else (blob, ())


def pieced(before: bytes, own: bytes, parts: Sequence[Large]) -> bytes | None:
    """The value with that msgpack and those parts. None if it shares less than half with `before`."""
    if len(own) < WORTH_SHARING:
        return None
    if isinstance(before, Pieced):
        old = [cast(bytes, piece.text) for piece in before.pieces]
    elif (whole := apart(before)[0]) == own:
        return None
    else:
        old = _cut(whole[_HEAD:], _FIRST_PIECES)
    cutter, at, shared, misses = _Cutter(own[:_HEAD]), _HEAD, 0, 0
    for piece in old:
        if (found := at if own.startswith(piece, at) else own.find(piece, at)) < 0:
            if (misses := misses + 1) > _MOST_MISSES and not shared:
                return None
            cutter.has_missed = len(old) < _MOST_PIECES
            continue
        cutter.add_new(own[at:found])
        cutter.add_piece(piece)
        at, shared = found + len(piece), shared + len(piece)
    if 2 * shared < len(own):
        return None
    cutter.add_new(own[at:])
    return cast(bytes, Pieced.of(cutter.between, list(map(large_text, cutter.pieces)), parts))


class _Cutter:
    """Owns the pieces of a value so far, and the bytes before, between and after them."""

    def __init__(self, head: bytes) -> None:
        self.between, self.has_missed = [head], False
        self.pieces: list[bytes] = []

    def add_piece(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.between.append(b"")

    def add_new(self, new: bytes) -> None:
        is_edit, self.has_missed = self.has_missed, False
        if len(new) < _SMALLEST_PIECE:
            self.between[-1] += new
        elif is_edit:  # Halved, so that what changes at each step soon has a small piece to itself.
            for half in _cut(new, 2):
                self.add_piece(half)
        else:  # Joined with pieces of its size, so that a value has few, and each byte is stored a few times only.
            while self.pieces and not self.between[-1] and len(self.pieces[-1]) < 2 * len(new):
                self.between.pop()
                new = self.pieces.pop() + new
            self.add_piece(new)


def _cut(data: bytes, most: int) -> list[bytes]:
    count = min(most, len(data) // _SMALLEST_PIECE)
    return [data[len(data) * at // count : len(data) * (at + 1) // count] for at in range(count)]
