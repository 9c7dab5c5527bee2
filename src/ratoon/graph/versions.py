"""State along the edges of a graph, pictured as git: a finished node commits, a fan-out branches, a join merges.

A version is its cells and a chain of links, one for each write that led to it. A link to an overwritten
value keeps only its mark, so a long loop does not keep what it wrote.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells, Sum
from ratoon.state.schema import Schema, applied

Link: TypeAlias = "tuple[Link | None, int, str, object, object, Write | None]"
"""The link before, the chain's length, the key, the write's mark, the mark it overwrote, and any increment."""


@dataclass(slots=True)
class Version:
    cells: Cells
    last: "Link | None" = None

    def after(self, writes: Iterable[Write], schema: Schema) -> "Version":
        cells, last = self.cells, self.last
        for write in writes:
            before, length = cells.get(key := write.key), last[1] + 1 if last else 1
            if write.adds:
                last = last, length, key, write.mark, None, write
                cells = cells.insert(key, Sum(before, write, schema.adder(write)))
            else:
                last = last, length, key, write.mark, before.mark if type(before) is Write else None, None
                cells = cells.insert(key, write)
        return Version(cells, last)

    def writes(self) -> list[Write]:
        """All that led here, in order, without values that were overwritten."""
        found: dict[object, Write] = {}
        link = self.last
        while link is not None:
            if link[5] is not None:
                found[link[3]] = link[5]
            elif link[2] not in found:
                found[link[2]] = _current(self.cells, link[2])
            link = link[0]
        return list(found.values())[::-1]


def merged(versions: Sequence[Version], schema: Schema, *, strict: bool = True) -> Version:
    """The first version, then what each of the others adds to it. Unless `strict`, the later of two values wins."""
    if len(versions) == 1:
        return versions[0]
    cells, last = versions[0].cells, versions[0].last
    shared = _shared_length(versions)
    visited: set[int] = set()
    included = {link[3] for link in _unvisited(last, shared, visited)}
    for other in versions[1:]:
        taken: set[str] = set()
        for _, _, key, mark, overwritten, increment in _unvisited(other.last, shared, visited):
            if mark in included:
                continue
            included.add(mark)
            last = last, last[1] + 1 if last else 1, key, mark, overwritten, increment
            if increment is not None:
                cells = applied(cells, (increment,), schema)
            elif key not in taken:
                taken.add(key)
                mine, theirs = cells.get(key), _current(other.cells, key)
                if strict and isinstance(mine, Write) and mine.mark != overwritten:
                    mine.check_agrees(theirs)
                cells = cells.insert(key, theirs)
    return Version(cells, last)


def _current(cells: Cells, key: str) -> Write:
    write = cells[key]
    assert isinstance(write, Write)
    return write


def _shared_length(versions: Sequence[Version]) -> int:
    """The length of the chain that all of them begin with."""
    tips = {id(version.last): version.last for version in versions}
    heap = [(-link[1] if link else 0, key) for key, link in tips.items()]
    heapq.heapify(heap)
    while len(heap) > 1:
        link = tips.pop(heapq.heappop(heap)[1])
        assert link is not None
        if id(before := link[0]) not in tips:
            tips[id(before)] = before
            heapq.heappush(heap, (-before[1] if before else 0, id(before)))
    return -heap[0][0]


def _unvisited(link: "Link | None", shared: int, visited: set[int]) -> list["Link"]:
    links = []
    while link is not None and link[1] > shared and id(link) not in visited:
        visited.add(id(link))
        links.append(link)
        link = link[0]
    return links[::-1]
