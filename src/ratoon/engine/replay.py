"""A parent that runs again, against the records of its children.

`Replay` gives each call its record, or stops the run where the code has left its recorded path. `ReplayOrder` hands
results back in the order in which they first came, and `EventDeduplicator` drops the events that are made again.
"""

import asyncio
import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NoReturn, Protocol

from ratoon.asyncio_internals import start_task
from ratoon.engine.execution import Execution
from ratoon.errors import ReplayDivergence
from ratoon.ledger.history import ASK, REQUEST, Recorded
from ratoon.ledger.matching import Group, Matcher, group, what_changed
from ratoon.ledger.records import Abandoned, CallStarted, Claimed, Emitted
from ratoon.values.fingerprint import fingerprint


class Parent(Protocol):
    id: int
    stopped: bool


class Lanes(Protocol):
    async def at_rest(self, matters: Callable[[], bool]) -> bool: ...
    def note_activity(self) -> None: ...


class Replay:
    """Owns which of one parent's records have been claimed, and the calls that are held back meanwhile."""

    def __init__(self, execution: Execution, parent: Parent, records: Sequence[Recorded], lanes: Lanes) -> None:
        self._execution, self._parent = execution, parent
        self.matcher, self.order = Matcher(records), ReplayOrder(parent, records, lanes)
        self._replaced: dict[bytes | None, Recorded] = {}
        self._holds: dict[Group, asyncio.Task[None]] = {}

    def misses_any(self) -> bool:
        return any(self.matcher.all_missed())

    def claim(self, call: CallStarted) -> Recorded | None:
        record = self.matcher.claim(call)
        if record is not None and self.matcher.is_abandoned(record):
            self._execution.journal.append(Claimed(record.id, None))
        return record

    async def resolve(self, call: CallStarted, in_other_lane: bool) -> Recorded | None:
        """For a call that matches nothing: None if it is new work, or the record that it is to take."""
        among, on_divergence, is_question = group(call), self._execution.on_divergence, call.name == ASK
        if (call.name[0] == "$" and not is_question) or self.matcher.first_missed(among) is None:
            return None
        if (in_other_lane if is_question else on_divergence != "rerun") and among[1] is None:
            await self._hold(among)
        if (rival := self.matcher.first_missed(among)) is None:
            return None
        if is_question:
            self._replaced[call.input] = rival
            self.abandon(record for record in self.matcher.unclaimed.values() if record.id >= rival.id)
        elif on_divergence == "rerun":
            self.abandon(each for each in self.matcher.all_missed() if group(each.start) == among)
        elif on_divergence == "reuse":
            self._execution.journal.append(Claimed(rival.id, (call.input, call.via, call.bound)))
            return self.matcher.take(rival)
        else:
            diverge(self._execution, self._parent, call, rival)
        return None

    def take_replaced(self, shown: bytes) -> Recorded | None:
        """For a question that is asked anew, the old one."""
        return self._replaced.pop(shown, None)

    def abandon(self, records: Iterable[Recorded]) -> None:
        self._execution.journal.append(Abandoned(self._parent.id, self.matcher.abandon(records)))

    async def _hold(self, among: Group) -> None:
        if among not in self._holds:
            self._holds[among] = start_task(self._claimed(among))
        await asyncio.shield(self._holds[among])

    async def _claimed(self, among: Group) -> None:
        """Ends when other lanes have claimed the group's records, or have stopped claiming any."""
        loop, unclaimed, since = self._execution.loop, -1, 0.0
        while self.matcher.first_missed(among) and not self._parent.stopped:
            if unclaimed != len(self.matcher.unclaimed):
                unclaimed, since = len(self.matcher.unclaimed), loop.time()
            elif loop.time() - since > self._execution.settings.hold - 0.05:
                return
            await asyncio.sleep(0 if loop.time() - since < 0.001 else 0.002)


def diverge(execution: Execution, parent: object, call: CallStarted, rival: Recorded) -> NoReturn:
    fix = "Take times and ids from `await ctx.now()` and `await ctx.uuid()`, or make the value in a child."
    end_run(
        execution,
        f"{parent} calls {call.name!r} in a way that matches no record, while {rival.path} has finished work that "
        f"nothing claims: {what_changed(rival, call)}. {fix if call.via is None else 'Restore the edges.'}",
    )


def end_run(execution: Execution, message: str) -> NoReturn:
    """A divergence ends the run from above, so that no node can catch it."""
    choices = (
        'Nothing is lost. Resume with on_divergence="reuse" to take what was recorded, or "rerun" to run the new call.'
    )
    execution.halt(ReplayDivergence(f"{message} {choices}"))
    raise asyncio.CancelledError


class ReplayOrder:
    """Owns how far the recorded starts and ends of one parent's children have been replayed.

    A recorded result is at hand at once, so without this the first lane would race through all of its calls
    before the second made one. `as_completed` would give another order, and calls that overlapped would not.
    The order is a preference: where the parent no longer makes some call, that one is skipped.
    """

    def __init__(self, parent: Parent, records: Sequence[Recorded], lanes: Lanes) -> None:
        self._parent, self._lanes = parent, lanes
        seqs = [record.id for record in records if not record.abandoned]
        seqs += [record.end for record in records if record.settled and not record.abandoned]
        self._last = max(seqs, default=0)
        self._seqs: list[float] = [*sorted(seqs), float("inf")]
        self._at = 0
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._waking = 0
        self._watch: asyncio.Task[None] | None = None

    def passes(self, seq: int) -> bool:
        """Whether that record is due now. If not, `await reach(seq)`."""
        due = self._seqs[self._at]
        if seq > due or self._waking:
            return False
        self._at += seq == due
        if self._waiters and self._waiters[0][0] <= self._seqs[self._at]:
            self._release()
        return True

    async def reach(self, seq: int, *, is_start: bool = False) -> None:
        """A start takes one more turn of the loop, so that what had ended before it is delivered before it, too."""
        loop = asyncio.get_running_loop()
        heapq.heappush(self._waiters, (seq, next(self._arrivals), waiter := loop.create_future()))
        if seq <= self._seqs[self._at]:
            loop.call_soon(self._release)  # Not now: it would overtake those that are released but not awake.
        elif self._watch is None:
            self._watch = start_task(self._skip_gaps())
        try:
            await waiter
            if is_start:
                await asyncio.sleep(0)
        finally:
            self._waking -= not waiter.cancelled()

    async def wait_until_replayed(self) -> None:
        if self._last and not self.passes(self._last + 1):
            await self.reach(self._last + 1)

    def _release(self) -> None:
        while self._waiters and self._waiters[0][0] <= self._seqs[self._at]:
            seq, _, waiter = heapq.heappop(self._waiters)
            self._at += seq == self._seqs[self._at]
            self._lanes.note_activity()
            if not waiter.done():
                self._waking += 1
                waiter.set_result(None)

    async def _skip_gaps(self) -> None:
        while await self._lanes.at_rest(lambda: bool(self._waiters) and not self._parent.stopped):
            self._at = bisect_left(self._seqs, self._waiters[0][0])
            self._release()
        self._watch = None


class EventDeduplicator:
    """Owns which of the events that a call made before it was cut off have been made again."""

    def __init__(self, record: Recorded) -> None:
        self._by_data: dict[object, deque[int]] = {}
        self._by_name: dict[object, deque[int]] = {}
        self._repeated: set[int] = set()
        self._children = [each for each in reversed(record.children) if not each.abandoned and each.name != REQUEST]
        for seq, event in record.events:
            self._by_data.setdefault((event.kind, event.name, fingerprint(event.data)), deque()).append(seq)
            self._by_name.setdefault((event.kind, event.name), deque()).append(seq)

    def is_repeat(self, event: Emitted, replay: Replay | None) -> bool:
        if not (seq := self._first(self._by_data.get((event.kind, event.name, fingerprint(event.data))))):
            # Its data may have drifted, as a time does. It is the same event if it stands at the same place.
            seq = self._first(self._by_name.get((event.kind, event.name)))
            if not seq or seq >= self._next_child(replay):
                return False
        self._repeated.add(seq)
        return True

    def _first(self, seqs: deque[int] | None) -> int:
        while seqs and seqs[0] in self._repeated:
            seqs.popleft()
        return seqs[0] if seqs else 0

    def _next_child(self, replay: Replay | None) -> int:
        while replay and self._children and not replay.matcher.is_ahead(self._children[-1]):
            self._children.pop()
        return self._children[-1].id if self._children else 0
