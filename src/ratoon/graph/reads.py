"""Which reads of a state key led to a step. A change that rests on one is an update to branches that lack it."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import TypeAlias

_numbers = count()


class Read:
    """A step's read of one key or, for a join, the reads of its branches together."""

    __slots__ = ("earlier", "is_join", "number")

    def __init__(self, earlier: Iterable["Read | None"], is_join: bool = False) -> None:
        self.earlier, self.is_join, self.number = tuple(filter(None, earlier)), is_join, next(_numbers)


Reads: TypeAlias = Mapping[str, Read]
"""The latest of each key."""


def joined(branches: list[Reads]) -> Reads:
    if len(distinct := {id(reads): reads for reads in branches}) == 1:
        return branches[0]
    by_key: dict[str, dict[Read, None]] = {}
    for reads in distinct.values():
        for key, read in reads.items():
            by_key.setdefault(key, {})[read] = None
    return {key: Read(found, True) if len(found) > 1 else next(iter(found)) for key, found in by_key.items()}


def includes(latest: Read | None, reads: Iterable[Read]) -> bool:
    """Whether all of these led to `latest`."""
    wanted = list(reads)
    while wanted:
        if not _follows(latest, read := wanted.pop()):
            if not read.is_join:
                return False
            wanted += read.earlier
    return True


def _follows(latest: Read | None, read: Read) -> bool:
    left, visited = [latest] if latest else [], set()
    while left:
        if (each := left.pop()) is read:
            return True
        if each.number > read.number and each not in visited:
            visited.add(each)
            left += each.earlier
    return False
