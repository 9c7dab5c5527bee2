"""Hands a replaying parent its results in the order in which they first came."""

import asyncio
import heapq
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count

from ratoon.asyncio_internals import timed_wait_of
from ratoon.engine.lanes import Lanes, Parent
from ratoon.ledger.recorded import Recorded

_LONGEST_GAP = 30.0
_INSTANT = 0.002


def patience_for(record: Recorded) -> float:
    """The seconds in which a parent that runs again should get as far as it did with this call."""
    return 1.25 * record.time_to_reach + 1.5


class ReplayOrder:
    """Owns how far the recorded starts and ends of one parent's children have been replayed.

    A recorded result is at hand at once, so without this the first lane would race through all of its calls
    before the second made one. `as_completed` would give another order, and calls that overlapped would not.
    The order is a preference: where the parent no longer makes some call, that one is skipped.
    """

    def __init__(self, parent: Parent, records: Sequence[Recorded], lanes: Lanes, at_gap: Callable[[], bool]) -> None:
        """`at_gap` may find a way to let the missing call be made, and says whether it has."""
        self._parent, self._lanes, self._records, self._at_gap = parent, lanes, records, at_gap
        self.began = asyncio.get_running_loop().time()
        seqs: list[int] = []
        for record in records:
            if not record.abandoned:
                seqs += (record.id, record.end) if record.settled else (record.id,)
        self._last = max(seqs, default=0)
        self._seqs: list[float] = [*sorted(seqs), float("inf")]
        self._at = self.gaps = 0
        self._time = 0.0
        """By the ledger's clock, how far the body's timeouts have brought it."""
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
            self._watch = self._lanes.watch(self._skip_gaps())
        try:
            await self._lanes.stand_still(waiter)
            if is_start:
                await asyncio.sleep(0)
        finally:
            self._waking -= not waiter.cancelled()

    async def let_timers_expire(self, record: Recorded) -> None:
        """A result that first came after the timeout of the body's `asyncio.wait` must come after it again."""
        if not record.ended_at or record.started_at < record.stretch.began_at:
            return
        while record.ended_at - (now := max(self._time, record.started_at)) > _INSTANT:
            timeout, waiter = timed_wait_of(self._parent.task)
            if waiter is None or record.ended_at <= now + timeout:
                return
            await self._lanes.at_rest(lambda: not waiter.done(), insists=False)  # noqa: B023
            if not waiter.done():
                self._time = now + max(timeout, _INSTANT)
                waiter.set_result(None)
            await self._lanes.at_rest(lambda: True, insists=False)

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
        while await self._lanes.at_rest(self.has_waiters, self._until, insists=False):
            if not self._at_gap():
                self.gaps += 1
                self._at = bisect_left(self._seqs, self._waiters[0][0])
                self._release()
        self._watch = None

    def has_waiters(self) -> bool:
        return bool(self._waiters) and not self._parent.stopped

    @cached_property
    def _until(self) -> float:
        return self.began + min(_LONGEST_GAP, max(map(patience_for, self._records)))
