"""State along the edges of a graph, pictured as git: a finished node commits, a fan-out branches, a join merges.

A version is its cells and a chain of links, one for each write that led to it. A link to an overwritten
value keeps only its mark, so a long loop does not keep what it wrote.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ratoon.graph.reads import Read, Reads, includes, joined
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells, Sum, encoded, is_only_input
from ratoon.state.schema import Schema, applied

Link: TypeAlias = "tuple[Link | None, int, str, object, object, Write | None, bool | Read, Read | None]"
"""The link before, the chain's length, the key, the write's mark, the mark it overwrote, any increment, whether the
write is an update, and the key's latest read. An increment overwrites nothing, and has in that place any plain write
that it was added to. A write that changes what an earlier step read has that read in place of True."""


@dataclass(slots=True)
class Version:
    cells: Cells
    last: "Link | None" = None
    reads: Reads = field(default_factory=dict)
    read_alone: frozenset[str] = frozenset()
    """The keys that were read since the last fan-out, so that no other branch has their latest reads."""

    def having_read(self, keys: Iterable[str]) -> "Version":
        new = {key: Read([self.reads.get(key)]) for key in keys if key not in self.read_alone}
        return Version(self.cells, self.last, {**self.reads, **new}, self.read_alone.union(new))

    def after(self, writes: Iterable[Write], schema: Schema) -> "Version":
        cells, last, reads = self.cells, self.last, self.reads
        for write in writes:
            before, length = cells.get(key := write.key), last[1] + 1 if last else 1
            if write.adds:
                last = last, length, key, write.mark, before if type(before) is Write else None, write, False, None
                cells = cells.insert(key, Sum(before, write, schema.adder(write)))
            else:
                update: bool | Read = write.is_update
                if (read := reads.get(key)) and not (update or write.never_updates or is_only_input(before)):
                    update = (before is None or not write.has_value(encoded(before))) and read
                last = last, length, key, write.mark, before.mark if type(before) is Write else None, None, update, read
                cells = cells.insert(key, write)
        return Version(cells, last, reads, self.read_alone)

    def writes(self) -> list[Write]:
        """All that led here, in order, without values that were overwritten."""
        found: dict[object, Write] = {}
        link = self.last
        while link is not None:
            if link[5] is not None:
                found[link[3]] = link[5]
            else:
                write = found.get(link[2]) or self.last_set(link[2])
                found[link[2]] = write.as_update() if link[6] else write
            link = link[0]
        return list(found.values())[::-1]

    def last_set(self, key: str) -> Write:
        """Increments may have followed, if it is a bookmark's total or the key gained a reducer during a pause."""
        found: object = self.cells[key]
        link = self.last
        while not isinstance(found, Write):
            assert link is not None
            found, link = link[4] if link[2] == key else None, link[0]
        return found


def merged(versions: Sequence[Version], schema: Schema, *, strict: bool = True) -> Version:
    """The first version, then what each of the others adds to it. Unless `strict`, the later of two values wins."""
    if len(versions) == 1:
        return versions[0]
    cells, last = versions[0].cells, versions[0].last
    shared = _shared_length(versions)
    visited: set[int] = set()
    links = _unvisited(last, shared, visited)
    included = {link[3] for link in links}
    updates: dict[str, set[object]] = {}  # By key, the marks of the updates that are merged so far.
    rest_on: dict[str, set[Read]] = {}  # The reads that the other changes among those writes rest on.
    last_read: dict[str, Read | None] = {}  # What led to the last of them.
    for other in versions[1:]:
        for link in links:
            if link[6] is True:
                updates.setdefault(link[2], set()).add(link[3])
            elif link[6]:
                rest_on.setdefault(link[2], set()).add(link[6])
            last_read[link[2]] = link[7]
        taken: set[str] = set()
        covered: list[Write] = []
        links = [link for link in _unvisited(other.last, shared, visited) if link[3] not in included]
        updated = _updated(links, rest_on, last_read)
        for _, _, key, mark, overwritten, increment, update, read in links:
            included.add(mark)
            if increment is not None:
                overwritten = before if type(before := cells.get(key)) is Write else None
            last = last, last[1] + 1 if last else 1, key, mark, overwritten, increment, update, read
            if increment is not None:
                cells = applied(cells, (increment,), schema)
            elif key not in taken:
                taken.add(key)
                mine, theirs = cells.get(key), other.last_set(key)
                if type(mine) is Sum and key in schema.fields and schema.fields[key].reducer:
                    # The other branch set it before it gained its reducer. What was added here goes on top of that.
                    mine, added = _beside(Version(cells, last[0]), other, key, shared)
                    covered += added
                if strict and isinstance(mine, Write) and mine.mark != overwritten:
                    mine.check_agrees(theirs, key in updated or _lacks_any(other, updates.get(key), shared))
                cells = cells.insert(key, theirs)
        if covered:
            again = Version(cells, last).after(covered, schema)
            cells, last = again.cells, again.last
    if strict and schema.whole and last is not versions[0].last:
        writers = dict.fromkeys(write.by for write in Version(cells, last).writes())
        schema.validated(cells, f"Merging the writes of {', '.join(list(writers)[-5:])}")
    return Version(cells, last, joined([version.reads for version in versions]))


def _updated(links: list["Link"], rest_on: dict[str, set[Read]], last_read: dict[str, Read | None]) -> set[str]:
    """The keys that these links update, or that the merged ones changed after a read which these lack."""
    keys, theirs = set(), {}
    for _, _, key, _, _, _, update, read in links:
        if key in last_read:
            theirs[key] = read
        if update is True or (update and key in last_read and not includes(last_read[key], [update])):
            keys.add(key)
    return keys.union(key for key, read in theirs.items() if key in rest_on and not includes(read, rest_on[key]))


def _beside(version: Version, other: Version, key: str, shared: int) -> tuple[Write | None, list[Write]]:
    """What it has set the key to and added to it, that the other has not."""
    known = {link[3] for link in _unvisited(other.last, shared, set())}
    own = [link for link in _unvisited(version.last, shared, set()) if link[2] == key and link[3] not in known]
    added = {link[3]: link[5] for link in own if link[5] is not None}
    return version.last_set(key) if any(link[5] is None for link in own) else None, list(added.values())


def _lacks_any(version: Version, marks: set[object] | None, shared: int) -> bool:
    return bool(marks and marks - {link[3] for link in _unvisited(version.last, shared, set())})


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
