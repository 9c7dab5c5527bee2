"""Adds up the increments of a long cycle, so that a resume need not go through each of them again.

A *sum* is an increment in place of several. It is made only where the grouping cannot matter, and no class is needed:
`operator.add` of whole numbers, texts or lists. A *total* is the key's value, whatever its reducer. That can stand for
the increments only in the root graph, whose writes are added to nobody else's.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from msgpack import ExtType

from ratoon.errors import RatoonError
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells, encoded
from ratoon.values.large import LARGE
from ratoon.values.packing import pack, unpack

_WORTH_ADDING = 12
_LARGEST_SUM = LARGE - 16


def sums_of(writes: Sequence[Write], is_added: Callable[[str], bool]) -> Iterator[tuple[list[Write], Write]]:
    """For some keys, their last increments and the one that can stand for those."""
    for key, increments in _many_increments(writes):
        for parts in _groups(increments) if is_added(key) else ():
            if len(parts) > 1 and (blob := _sum([part.blob for part in parts])):
                yield parts, Write(key, blob, True, rule=parts[-1].rule)


def totals_of(writes: Sequence[Write], cells: Cells, left_out: Container[str]) -> Iterator[tuple[list[Write], Write]]:
    """For some keys, all of their writes and their value. One that keeps growing is stored ever more rarely."""
    for key, increments in _many_increments(writes):
        with suppress(RatoonError):  # Whoever reads the key is told.
            if key not in left_out and len(blob := encoded(cells[key])) <= 4 * sum(len(w.blob) for w in increments):
                yield [write for write in writes if write.key == key], Write(key, blob, rule=increments[-1].rule)


def _many_increments(writes: Sequence[Write]) -> list[tuple[str, list[Write]]]:
    by_key: dict[str, list[Write]] = {}
    for write in writes:
        if write.adds:
            by_key.setdefault(write.key, []).append(write)
    return [(key, increments) for key, increments in by_key.items() if len(increments) >= _WORTH_ADDING]


def _groups(increments: list[Write]) -> Iterator[list[Write]]:
    """An earlier sum is taken in only once as much again has followed it, so that nothing is stored many times."""
    following = sum(len(each.blob) for each in increments)
    group: list[Write] = []
    size = 0
    for write in increments:
        following -= (own := len(write.blob))
        if group and (size + own > _LARGEST_SUM or write.rule != group[0].rule):
            yield group
            group, size = [], 0
        if group or own <= min(max(following, 16), _LARGEST_SUM // 2):
            group.append(write)
            size += own
    yield group


def _sum(blobs: list[bytes]) -> bytes | None:
    values = list(map(unpack, blobs))
    kinds = set(map(type, values))
    if kinds == {int}:
        return pack(sum(values))
    if kinds == {str}:
        return pack("".join(values))
    # An array that begins with a tag is some other type.
    if kinds == {list} and not any(value and type(value[0]) is ExtType for value in values):
        return pack(list(chain.from_iterable(values)))
    return None
