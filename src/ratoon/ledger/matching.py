"""Which record is this call's? The heart of replay.

A call is never matched by its position. Its identity is the child's name, its explicit run id if it has
one, and what it was given. A step of a graph is given the output of another call, so that call's id stands
in for its input. Identical calls must also agree in what their callables hold, where that tells calls apart, and
in the caller's state that they read. Then the earliest record wins, unless another was made in the same
circumstances as this one. A call that matches nothing is compared again, allowing for classes that have changed.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import TypeAlias

from rpds import HashTrieMap

from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Bound, CallStarted, Via
from ratoon.values.codec import NONE
from ratoon.values.fingerprint import difference, fingerprint
from ratoon.values.sameness import Likeness, recorded_mark, same_value

Identity: TypeAlias = tuple[object, ...]
Group: TypeAlias = tuple[str, str | None]
"""Calls that may be the same work under different inputs: one name, and one explicit run id or none."""
Written: TypeAlias = Mapping[str, bytes]
"""What a caller has itself written to state, as `Bound` has it."""
NOTHING_WRITTEN: Written = HashTrieMap()
_AS_MADE = attrgetter("input", "name", "after", "via", "bound", "seen", "held")


def identity(call: CallStarted) -> Identity:
    given = call.via if call.via is not None else fingerprint(call.input or NONE)
    state = call.bound and tuple([(key, fingerprint(value)) for key, value in call.bound])
    return call.name, call.run_id if type(call.run_id) is str else None, given, state


def step_identity(name: str, via: Via) -> Identity:
    return name, None, via, None


def group(call: CallStarted) -> Group:
    return call.name, call.run_id if type(call.run_id) is str else None


def is_given_the_same(record: Recorded, call: CallStarted) -> bool:
    old = record.matched_by
    return old.via is None and same_value(old.input or NONE, call.input or NONE) and _binds_the_same(old.bound, call)


def _binds_the_same(bound: Bound | None, call: CallStarted) -> bool:
    old, new = bound or (), call.bound or ()
    return len(old) == len(new) and all(a[0] == b[0] and same_value(a[1], b[1]) for a, b in zip(old, new, strict=True))


class Leeway(IntEnum):
    """What a call may take that fits it only as far as the record shows. Another call might fit it better."""

    NONE = 0
    OTHER_STATE = 1
    """Only the record of a call that was cut off before it had read state, at a time when state was otherwise."""
    OTHER_CODE = 2
    """The record of a function of its name with other code, which may have been edited."""
    CUT_OFF = 3
    """Both, and that of a call that was cut off in other circumstances, before it had shown what it reads."""


class Matcher:
    """Owns the records of one parent's children, to be claimed once each."""

    def __init__(self, records: Sequence[Recorded], unmatchable: Sequence[Recorded] = ()) -> None:
        self.unclaimed = {record.id: record for record in records}
        self._unmatchable = {record.id: record for record in unmatchable}
        self._abandoned = {record.id for record in (*records, *unmatchable) if record.abandoned}
        self.records, self._next = records, 0
        """All before the next are claimed."""
        self._queues: dict[Identity, dict[object, deque[Recorded]]] = {}
        self._taken_loosely: dict[tuple[Identity, object], tuple[Recorded, CallStarted]] = {}
        self.has_guessed = False
        """Whether a call has been given a record though their callables hold other values."""
        self._likenesses: dict[Group, dict[bytes, list[tuple[Likeness, Recorded]]]] = {}

    @property
    def has_any_left(self) -> bool:
        return bool(self.unclaimed or self._unmatchable)

    def count(self, key: Identity) -> int:
        return len(self._alike.get(key, ()))

    def claim(
        self, call: CallStarted, written: Written = NOTHING_WRITTEN, leeway: Leeway = Leeway.OTHER_CODE
    ) -> Recorded | None:
        records, unclaimed = self.records, self.unclaimed
        while self._next < len(records):
            if (first := records[self._next]).id not in unclaimed:
                self._next += 1
            elif (
                _is_repeated_by(first, call) and first.id not in self._abandoned and not (written and first.was_cut_off)
            ):
                self._next += 1
                return unclaimed.pop(first.id)  # No other can fit better. Most replays need no more than this.
            else:
                break
        record = self._claim(identity(call), call, written, leeway)
        if record is None and (earlier := self._recorded_as(call)):
            return self._claim(earlier, call, written, leeway)
        return record

    def taken_from(self, call: CallStarted) -> tuple[Recorded, CallStarted] | None:
        """If another call has been given a record that turns out to be this one's, the two of them."""
        return self._taken_loosely.get((identity(call), _marks(call)))

    def held_in_common(self, name: str) -> Mapping[str, int]:
        """By label, what the recorded calls of that name hold that has told none of them from another."""
        return self._in_common.get(name, {})

    def tell_apart(self, name: str, label: str) -> None:
        """That value turns out to tell calls apart after all."""
        if label not in self._telling[name]:
            self._telling[name].add(label)
            self._queues.clear()

    def expects(self, call: CallStarted) -> Recorded | None:
        """A record that the call could claim."""
        return self.first_unclaimed(identity(call)) or self.first_unclaimed(self._recorded_as(call) or ())

    def first_unclaimed(self, key: Identity) -> Recorded | None:
        return next((record for record in self._alike.get(key, ()) if record.id in self.unclaimed), None)

    def take(self, record: Recorded) -> Recorded:
        return self.unclaimed.pop(record.id, None) or self._unmatchable.pop(record.id)

    def abandon(self, records: Iterable[Recorded]) -> tuple[int, ...]:
        """Returns the ids of those that were not abandoned before."""
        fresh = tuple(record.id for record in records if record.id not in self._abandoned)
        self._abandoned.update(fresh)
        return fresh

    def is_abandoned(self, record: Recorded) -> bool:
        return record.id in self._abandoned

    def is_ahead(self, record: Recorded) -> bool:
        """Whether it is on the parent's path, and the parent has yet to get there."""
        return (record.id in self.unclaimed or record.id in self._unmatchable) and record.id not in self._abandoned

    def ahead(self) -> Iterator[Recorded]:
        return filter(self.is_ahead, chain(self.unclaimed.values(), self._unmatchable.values()))

    def _claim(self, key: Identity, call: CallStarted, written: Written, leeway: Leeway) -> Recorded | None:
        if (alike := self._alike.get(key)) is None:
            return None
        only = alike[0]
        if len(alike) == 1 and only.matched_by.held == call.held and not only.state_read and not written:
            return self.unclaimed.pop(only.id, None)
        if (queues := self._queues.get(key)) is None:
            queues = self._queues[key] = {}
            # Those on a path that the parent has left come last, or they would shadow their successors.
            for record in sorted(alike, key=self.is_abandoned):
                told = self._told_by(record.matched_by)
                for circumstance in _circumstances(record.start):
                    queues.setdefault((told, circumstance), deque()).append(record)
        for told in (self._told_by(call), None):
            for circumstance in _circumstances(call):
                if (queue := queues.get((told, circumstance))) and (found := self._first_that_fits(queue, written)):
                    if written and found.was_cut_off and not found.state_read:
                        found = self._first_that_read(queues[told, None], written) or found
                    holds_other = bool(found.matched_by.held) and _marks(found.matched_by) != _marks(call)
                    sees_other = bool(written) and not found.state_read and found.start.seen != call.seen
                    if found.was_cut_off and found.matched_by is found.start and (holds_other or sees_other):
                        if leeway < Leeway.CUT_OFF and (holds_other or leeway is not Leeway.OTHER_STATE):
                            return None
                    elif holds_other and leeway < Leeway.OTHER_CODE and _code_of(found.matched_by) != _code_of(call):
                        return None
                    if holds_other:
                        self._taken_loosely[key, _marks(found.matched_by)] = found, call
                        self.has_guessed = True
                    return self.take(found)
        return None

    def _first_that_fits(self, queue: deque[Recorded], written: Written) -> Recorded | None:
        while queue and queue[0].id not in self.unclaimed:
            queue.popleft()
        return next((each for each in queue if each.id in self.unclaimed and not misread(each, written)), None)

    def _first_that_read(self, queue: deque[Recorded], written: Written) -> Recorded | None:
        """What a call has read says more than the checksum of what it saw, in which two changes can cancel out."""
        reading = (each for each in queue if each.id in self.unclaimed and each.state_read)
        known = (each for each in reading if all(key in written for key, _ in each.state_read))
        return next((each for each in known if not misread(each, written)), None)

    def _told_by(self, call: CallStarted) -> object:
        """None for a record of format 1, which any of the identical calls may take."""
        if call.held is None:
            return None
        telling = self._telling.get(call.name, ())
        return frozenset((label, mark) for label, mark, _ in call.held if label in telling) if telling else ()

    def _recorded_as(self, call: CallStarted) -> Identity | None:
        """The identity that a call had before a class in its input or bound state changed, if it has a record."""
        if call.via is not None or not self.unclaimed:
            return None
        among = group(call)
        for record in self._not_yet_decoded.pop(among, ()):
            old = Likeness(record.matched_by.input or NONE)
            self._likenesses.setdefault(among, {}).setdefault(old.key, []).append((old, record))
        if among not in self._likenesses:
            return None
        new = Likeness(call.input or NONE)
        same = [
            record
            for old, record in self._likenesses[among].get(new.key, ())
            if record.id in self.unclaimed and old.is_same(new) and _binds_the_same(self._bound_values(record), call)
        ]
        return identity(min(same, key=self.is_abandoned).matched_by) if same else None

    def _bound_values(self, record: Recorded) -> Bound:
        """A digest cannot be converted to a changed class, but the value behind it is often a sibling's output."""
        return tuple((key, self._outputs_by_mark.get(mark, mark)) for key, mark in record.matched_by.bound or ())

    @cached_property
    def _alike(self) -> dict[Identity, list[Recorded]]:
        alike: dict[Identity, list[Recorded]] = {}
        for record in self.records:
            alike.setdefault(identity(record.matched_by), []).append(record)
        return alike

    @cached_property
    def _telling(self) -> dict[str, set[str]]:
        """By name, the labels of the held values that tell calls apart."""
        telling: dict[str, set[str]] = {}
        # The first call of a name has no other to differ from, and it may have claimed the record of a later one.
        for name, held in {(each.name, call.held) for each in self.records for call in (each.start, each.matched_by)}:
            telling.setdefault(name, set()).update(label for label, _, tells in held or () if tells)
        return telling

    @cached_property
    def _in_common(self) -> dict[str, dict[str, int]]:
        common: dict[str, dict[str, int]] = {}
        for name, held in dict.fromkeys((each.name, each.matched_by.held) for each in self.records):
            marks = {label: mark for label, mark, _ in held or () if label not in self._telling[name]}
            common.setdefault(name, {}).update(marks)
        return common

    @cached_property
    def _not_yet_decoded(self) -> dict[Group, list[Recorded]]:
        groups: dict[Group, list[Recorded]] = {}
        for record in self.unclaimed.values():
            if record.matched_by.via is None:
                groups.setdefault(group(record.start), []).append(record)
        return groups

    @cached_property
    def _outputs_by_mark(self) -> dict[bytes, bytes]:
        outputs = (record.output for record in self.records)
        return {recorded_mark(output): output for output in outputs if output}


def _is_repeated_by(record: Recorded, call: CallStarted) -> bool:
    """Whether the call is the same to the byte, and made in the same circumstances."""
    old = record.start
    return (
        _AS_MADE(old) == _AS_MADE(call)
        and (type(old.run_id) is type(call.run_id) is int or old.run_id == call.run_id)
        and record.matched_by is old
        and not record.state_read
    )


def _circumstances(call: CallStarted) -> tuple[object, ...]:
    """From the closest likeness to none."""
    after, seen = call.after, call.seen
    return ((after, seen), (None, seen), (after, None), None) if seen else ((after, 0), None)


def _marks(call: CallStarted) -> object:
    return tuple(each[:2] for each in call.held or ())


def _code_of(call: CallStarted) -> list[int]:
    return [mark for label, mark, _ in call.held or () if label.endswith("code")]


def misread(record: Recorded, written: Written) -> list[tuple[str, bytes]]:
    """What the record's call read, where the caller has written something else this time."""
    return [(key, old) for key, old in record.state_read if key in written and not same_value(old, written[key])]


def what_changed(record: Recorded, call: CallStarted, written: Written = NOTHING_WRITTEN) -> str:
    before = record.matched_by
    if call.via is not None or before.via is not None:
        return "another node led to it"
    changes = []
    if not same_value(before.input or NONE, call.input or NONE):
        changes.append(difference("its input", before.input or NONE, call.input or NONE))
    old, new = dict(before.bound or ()), dict(call.bound or ())
    for key in {**old, **new}:
        if key not in old or key not in new:
            changes.append(f"the caller {'no longer' if key in old else 'now'} writes state[{key!r}] for it")
        elif not same_value(old[key], new[key]):
            changes.append(difference(f"state[{key!r}]", old[key], new[key]))
    changes += [difference(f"state[{key!r}]", old, written[key]) for key, old in misread(record, written)]
    if not changes and (others := {each[:2] for each in before.held or ()} ^ {each[:2] for each in call.held or ()}):
        changes.append(f"it holds another {', '.join(sorted({label for label, _ in others}))}")
    return "; ".join(changes)
