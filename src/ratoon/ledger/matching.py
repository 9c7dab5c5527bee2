"""Which record is this call's? The heart of replay.

A call is never matched by its position. Its identity is the child's name, its explicit run id if it has
one, and what it was given. A declared node is given the output of another call, so that call's id stands
in for its input. Among identical calls the earliest record wins, unless another was made in the same
circumstances as this one. A call that matches nothing is compared again, allowing for classes that have changed.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeAlias

from ratoon.ledger.history import Recorded
from ratoon.ledger.records import Bound, Via
from ratoon.values.codec import NONE
from ratoon.values.fingerprint import difference, fingerprint
from ratoon.values.sameness import Likeness, recorded_mark, same_value

Identity: TypeAlias = tuple[object, ...]
Group: TypeAlias = tuple[str, str | None]
"""Calls that may be the same work under different inputs: one name, and one explicit run id or none."""


def identity(name: str, run_id: int | str, blob: bytes | None, via: Via | None, bound: Bound | None) -> Identity:
    given = via if via is not None else fingerprint(blob or NONE)
    state = bound and tuple([(key, fingerprint(value)) for key, value in bound])
    return name, run_id if type(run_id) is str else None, given, state


def identity_of(record: Recorded) -> Identity:
    return identity(record.name, record.run_id, *_given(record))


def _given(record: Recorded) -> tuple[bytes | None, Via | None, Bound | None]:
    return record.matched_by or (record.input, record.via, record.bound)


def is_given_the_same(record: Recorded, blob: bytes, bound: Bound | None) -> bool:
    old_blob, via, old_bound = _given(record)
    return via is None and same_value(old_blob or NONE, blob) and _binds_the_same(old_bound or (), bound or ())


def _binds_the_same(old: Bound, new: Bound) -> bool:
    return len(old) == len(new) and all(a[0] == b[0] and same_value(a[1], b[1]) for a, b in zip(old, new, strict=True))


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
        self._likenesses: dict[Group, dict[bytes, list[tuple[Likeness, Recorded]]]] | None = None
        self._unread: dict[Group, list[Recorded]] = {}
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

    def recorded_as(self, among: Group, blob: bytes, bound: Bound | None) -> Identity | None:
        """The identity that a call had before a class in its input or bound state changed, if it has a record."""
        if self._likenesses is None:
            self._likenesses = {}
            for record in self.unclaimed.values():
                if _given(record)[1] is None:
                    self._unread.setdefault(group(record.name, record.run_id), []).append(record)
        for record in self._unread.pop(among, ()):
            old = Likeness(_given(record)[0] or NONE)
            self._likenesses.setdefault(among, {}).setdefault(old.key, []).append((old, record))
        if among not in self._likenesses:
            return None
        new = Likeness(blob)
        same = (
            record
            for old, record in self._likenesses[among].get(new.key, ())
            if record.id in self.unclaimed and old.is_same(new)
            if _binds_the_same(self._bound_values(record), bound or ())
        )
        first = next(same, None)
        found = next((each for each in same if not each.left), first) if first and first.left else first
        return identity_of(found) if found else None

    def _bound_values(self, record: Recorded) -> Bound:
        """A digest cannot be converted to a changed class, but the value behind it is often a sibling's output."""
        return tuple((key, self._outputs_by_mark.get(mark, mark)) for key, mark in _given(record)[2] or ())

    @cached_property
    def _outputs_by_mark(self) -> dict[bytes, bytes]:
        outputs = (record.output for alike in self._alike.values() for record in alike)
        return {recorded_mark(output): output for output in outputs if output}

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
    old_blob, old_via, old_bound = _given(record)
    if via is not None or old_via is not None:
        return "another node led to it"
    changes = []
    if not same_value(old_blob or NONE, blob):
        changes.append(difference("its input", old_blob or NONE, blob))
    old, new = dict(old_bound or ()), dict(bound or ())
    for key in {**old, **new}:
        if key not in old or key not in new:
            changes.append(f"the caller {'no longer' if key in old else 'now'} writes state[{key!r}] for it")
        elif not same_value(old[key], new[key]):
            changes.append(difference(f"state[{key!r}]", old[key], new[key]))
    return "; ".join(changes)
