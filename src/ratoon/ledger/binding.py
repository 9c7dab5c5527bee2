"""What has happened binds: which unclaimed records stand in the way of a new call, or of their parent's end."""

import re
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from enum import IntEnum
from functools import cached_property

from ratoon.ledger.matching import Group, group
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import CallStarted
from ratoon.values.codec import NONE, decode

_DRIFTING = re.compile(
    r"datetime\.datetime\([\d, ]+|\d+-\d+-\d+[T ][\d:.]+|\d+\.\d{5,}|\d{10,}(\.\d+)?|\b(?=[a-f-]*\d)[\da-f-]{16,}\b"
)


class Weight(IntEnum):
    """What would be lost by passing over a record."""

    NOTHING = 0
    """A failure that went straight up, a timer, or the time."""
    QUESTION = 1
    """It has got no further than a question that is still open."""
    ANSWER = 2
    """No further than an answer."""
    WORK = 3
    """Something in it has finished, was caught failing, or may have acted before it was cut off."""


class Binding:
    """Owns the queues of one parent's unclaimed records, by which calls each of them holds back.

    Work and answers hold back every new call. An open question or a cancelled call holds back those of its own
    name, and so does the work of an earlier attempt, since a retry may choose other children. If the parent knows
    that it is not in its first attempt (`varies`), the earlier ones hold back only calls that have merely drifted.
    """

    def __init__(
        self, records: Iterable[Recorded], is_ahead: Callable[[Recorded], bool], started_over: int, mail: Container[int]
    ) -> None:
        self._is_ahead, self._started_over, self._mail = is_ahead, started_over, mail
        self._weights: dict[Recorded, Weight] = {}
        self._queues: dict[tuple[Group | None, bool], deque[Recorded]] = {}
        for record in sorted(filter(is_ahead, records), key=lambda each: each.id):
            if weight := max(map(self._own_weight, _within(record, skips_work=True))):
                self._weights[record], is_earlier = weight, record.id < started_over
                self._queues.setdefault((group(record.start), is_earlier), deque()).append(record)
                binds_all = self.answer_in(record) if is_earlier else weight >= Weight.ANSWER
                if binds_all and not record.withdrawn:
                    self._queues.setdefault((None, is_earlier), deque()).append(record)

    def weight(self, record: Recorded) -> Weight:
        return self._weights[record]

    def first(self, among: Group | None, varies: bool) -> Recorded | None:
        """The earliest of that group or, with None, of those that hold back every call."""
        for is_earlier in (False,) if varies else (True, False):
            queue = self._queues.get((among, is_earlier))
            while queue and not self._is_ahead(queue[0]):
                queue.popleft()
            if queue:
                return queue[0]
        return None

    def note_drift(self, call: CallStarted) -> None:
        """A call that differs from an earlier attempt's only in times or random ids is meant as the same."""
        if (record := self._by_steady_input.pop(_steady(call), None)) and self._is_ahead(record):
            self._queues.setdefault((group(call), False), deque()).appendleft(record)

    @cached_property
    def _by_steady_input(self) -> dict[object, Recorded]:
        earlier = (each for each, weight in self._weights.items() if weight == Weight.WORK)
        return {_steady(each.matched_by): each for each in earlier if each.id < self._started_over}

    def all(self, varies: bool) -> Iterator[Recorded]:
        """Those that hold back every call."""
        for is_earlier in (False,) if varies else (True, False):
            yield from filter(self._is_ahead, self._queues.get((None, is_earlier), ()))

    def answer_in(self, record: Recorded) -> Recorded | None:
        """An answered question or a received message, at any depth."""
        return next((each for each in _within(record) if self._is_answer(each)), None)

    def _is_answer(self, record: Recorded) -> bool:
        if not record.built_in or record.cancelled:
            return False
        return record.has_work or (record.asked is not None and (record.settled or record.id in self._mail))

    def _own_weight(self, record: Recorded) -> Weight:
        if record.asked:
            is_open = not (record.cancelled or record.failure)
            return Weight.ANSWER if self._is_answer(record) else Weight.QUESTION if is_open else Weight.NOTHING
        is_on_other_queue = record.wait and not record.built_in
        if record.has_work or record.handled or is_on_other_queue or (record.may_have_acted and not record.children):
            return Weight.WORK
        if record.built_in or record.failure or (record.stretch.has_paused and not record.cancelled):
            return Weight.NOTHING
        # Its own code was cut off, unless it was waiting for a child.
        waits = any(each.output is None and not each.failure and not each.withdrawn for each in record.children)
        return Weight.NOTHING if waits or record.request else Weight.WORK


def _steady(call: CallStarted) -> object:
    values = [decode(blob, plain=True) for blob in (call.input or NONE, *(blob for _, blob in call.bound or ()))]
    return group(call), _DRIFTING.sub("", repr(values)), tuple(each[:2] for each in call.held or () if each[2])


def _within(record: Recorded, *, skips_work: bool = False) -> Iterator[Recorded]:
    queue = [record]
    for each in queue:
        yield each
        if not (skips_work and each.has_work):
            below = [*each.children, *(each.replaces.children if each.replaces else ())]
            queue += [child for child in below if not child.abandoned]
