"""Adds up the increments of a long cycle, so that a resume need not go through each of them again.

Only where the grouping cannot matter, and no class is needed: `operator.add` of whole numbers, texts or lists.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from msgpack import ExtType

from ratoon.ledger.writes import Write
from ratoon.values.codec import pack, unpack
from ratoon.values.large import LARGE

_WORTH_ADDING = 12
_LARGEST_SUM = LARGE - 16


def sums_of(writes: Sequence[Write], is_added: Callable[[str], bool]) -> Iterator[tuple[list[Write], Write]]:
    """For some keys, their last increments and the one that can stand for those."""
    by_key: dict[str, list[Write]] = {}
    for write in writes:
        if write.adds:
            by_key.setdefault(write.key, []).append(write)
    for key, increments in by_key.items():
        if len(increments) < _WORTH_ADDING or not is_added(key):
            continue
        for parts in _groups(increments):
            if len(parts) > 1 and (blob := _sum([part.blob for part in parts])):
                yield parts, Write(key, blob, True, rule=parts[-1].rule)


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
