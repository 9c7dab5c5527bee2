"""Replays a parent's children in the order in which they first began and ended.

A recorded result is at hand at once, so without this the first lane would race through all of its calls
before the second made one. `as_completed` would give another order, and calls that overlapped would not.
The order is a preference: where the parent no longer makes some call, the script skips it.
"""

import asyncio
import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count

from ratoon.engine.children import Children
from ratoon.engine.tasks import start_task
from ratoon.ledger.history import Recorded


class Script:
    def __init__(self, children: Children, records: Sequence[Recorded]) -> None:
        self._children = children
        moments = [record.id for record in records if not record.left]
        moments += [record.end for record in records if record.settled and not record.left]
        self._moments: list[float] = [*sorted(moments), float("inf")]
        self._at = 0
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._waking = 0
        self._watch: asyncio.Task[None] | None = None

    def passes(self, seq: int) -> bool:
        """Whether that moment is due now. If not, `await reach(seq)`."""
        due = self._moments[self._at]
        if seq > due or self._waking:
            return False
        self._at += seq == due
        if self._waiters and self._waiters[0][0] <= self._moments[self._at]:
            self._release()
        return True

    async def reach(self, seq: int, *, is_start: bool = False) -> None:
        """A start takes one more turn of the loop, so that what had ended before it is delivered before it, too."""
        loop = self._children.parent.execution.loop
        heapq.heappush(self._waiters, (seq, next(self._arrivals), waiter := loop.create_future()))
        if seq <= self._moments[self._at]:
            loop.call_soon(self._release)  # Not now: it would overtake those that are released but not awake.
        elif self._watch is None:
            self._watch = start_task(self._skip_gaps())
        try:
            await waiter
            if is_start:
                await asyncio.sleep(0)
        finally:
            self._waking -= not waiter.cancelled()

    async def played_out(self) -> None:
        """Waits until all that is on record has been replayed."""
        if len(self._moments) > 1 and not self.passes(last := int(self._moments[-2]) + 1):
            await self.reach(last)

    def _release(self) -> None:
        while self._waiters and self._waiters[0][0] <= self._moments[self._at]:
            seq, _, waiter = heapq.heappop(self._waiters)
            self._at += seq == self._moments[self._at]
            self._children.activity += 1
            if not waiter.done():
                self._waking += 1
                waiter.set_result(None)

    async def _skip_gaps(self) -> None:
        while await self._children.at_rest(lambda: bool(self._waiters) and not self._children.parent.stopped):
            self._at = bisect_left(self._moments, self._waiters[0][0])
            self._release()
        self._watch = None
