"""Which record is this call's? The heart of replay.

A call is never matched by its position. Its identity is the child's name, its explicit run id if it has
one, and what it was given. A declared node is given the output of another call, so that call's id stands
in for its input. Among identical calls the earliest record wins, unless another was made in the same
circumstances as this one.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ratoon.core.fingerprint import difference, fingerprint
from ratoon.core.history import Recorded
from ratoon.core.records import Bound, Via
from ratoon.core.values import NONE

Identity: TypeAlias = tuple[object, ...]
Group: TypeAlias = tuple[str, str | None]
"""Calls that may be the same work under different inputs: one name, and one explicit run id or none."""


def identity(name: str, run_id: int | str, blob: bytes | None, via: Via | None, bound: Bound | None) -> Identity:
    given = via if via is not None else fingerprint(blob or NONE)
    state = bound and tuple([(key, fingerprint(value)) for key, value in bound])
    return name, run_id if type(run_id) is str else None, given, state


def identity_of(record: Recorded) -> Identity:
    blob, via, bound = record.matched_by or (record.input, record.via, record.bound)
    return identity(record.name, record.run_id, blob, via, bound)


def group(name: str, run_id: int | str) -> Group:
    return name, run_id if type(run_id) is str else None


def is_missed(record: Recorded) -> bool:
    """Whether it matters if no call claims this record."""
    return not record.left and (record.has_work or (record.asked is not None and not record.cancelled))


class Matcher:
    """The records of one parent's children, to be claimed once each."""

    def __init__(self, records: Sequence[Recorded]) -> None:
        self.unclaimed = {record.id: record for record in records}
        self._alike: dict[Identity, list[Recorded]] = {}
        self._queues: dict[Identity, dict[object, deque[Recorded]]] = {}
        self._missed: dict[Group, deque[Recorded]] | None = None
        for record in records:
            self._alike.setdefault(identity_of(record), []).append(record)

    def count(self, key: Identity) -> int:
        return len(self._alike.get(key, ()))

    def claim(self, key: Identity, after: int, seen: int) -> Recorded | None:
        if (alike := self._alike.get(key)) is None:
            return None
        if len(alike) == 1:
            return self.unclaimed.pop(alike[0].id, None)
        if (queues := self._queues.get(key)) is None:
            queues = self._queues[key] = {}
            # Those on a path that the parent has left come last, or they would shadow their successors.
            for record in sorted(alike, key=lambda record: record.left):
                for circumstance in _circumstances(record.after, record.seen):
                    queues.setdefault(circumstance, deque()).append(record)
        for circumstance in _circumstances(after, seen):
            queue = queues.get(circumstance)
            while queue:
                if (record := queue.popleft()).id in self.unclaimed:
                    return self.take(record)
        return None

    def take(self, record: Recorded) -> Recorded:
        return self.unclaimed.pop(record.id)

    def first_missed(self, among: Group) -> Recorded | None:
        """The earliest unclaimed record that a new call of this group might be repeating."""
        if self._missed is None:
            self._missed = {}
            for record in self.all_missed():
                self._missed.setdefault(group(record.name, record.run_id), deque()).append(record)
        missed = self._missed.get(among)
        while missed and (missed[0].left or missed[0].id not in self.unclaimed):
            missed.popleft()
        return missed[0] if missed else None

    def expects(self, key: Identity) -> Recorded | None:
        """A record that such a call could claim."""
        return next((record for record in self._alike.get(key, ()) if record.id in self.unclaimed), None)

    def all_missed(self) -> Iterable[Recorded]:
        return filter(is_missed, self.unclaimed.values())


def _circumstances(after: int, seen: int) -> tuple[object, ...]:
    """From the closest likeness to none."""
    return ((after, seen), (None, seen), (after, None), None) if seen else ((after, 0), None)


def what_changed(record: Recorded, blob: bytes, via: Via | None, bound: Bound | None) -> str:
    old_blob, old_via, old_bound = record.matched_by or (record.input, record.via, record.bound)
    if via is not None or old_via is not None:
        return "another node led to it"
    changes = []
    if fingerprint(old_blob or NONE) != fingerprint(blob):
        changes.append(difference("its input", old_blob or NONE, blob))
    old, new = dict(old_bound or ()), dict(bound or ())
    for key in {**old, **new}:
        if key not in old or key not in new:
            changes.append(f"the caller {'no longer' if key in old else 'now'} writes state[{key!r}] for it")
        elif fingerprint(old[key]) != fingerprint(new[key]):
            changes.append(difference(f"state[{key!r}]", old[key], new[key]))
    return "; ".join(changes)
