"""A node's limits across all threads of a process. Runs may be on several loops, so asyncio's locks won't do."""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import TypeAlias

from ratoon.engine.call import Call
from ratoon.engine.clock import Span, seconds
from ratoon.engine.outcome import Outcome
from ratoon.engine.policies.retry import check_count
from ratoon.errors import UsageError

Rate: TypeAlias = float | tuple[int, Span]


class _Slots:
    """A semaphore that serves in order, whichever loop asks."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._queue: deque[asyncio.Future[None]] = deque()
        self._lock = threading.RLock()

    async def take(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._queue.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # Otherwise `_hand_over` passes its turn on.
                self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self._queue:
                if not (waiter := self._queue.popleft()).cancelled():
                    with suppress(RuntimeError):  # Its loop has closed.
                        waiter.get_loop().call_soon_threadsafe(self._hand_over, waiter)
                        return
            self._free += 1

    def _hand_over(self, waiter: "asyncio.Future[None]") -> None:
        if waiter.cancelled():
            self.give_back()
        else:
            waiter.set_result(None)


class Throttle:
    """Owns one node's free slots and its latest starts."""

    def __init__(self, max_concurrency: int | None, rate_limit: Rate | None) -> None:
        check_count("max_concurrency", max_concurrency, optional=True)
        self._slots = _Slots(max_concurrency or sys.maxsize)
        self._count, self._period = _read(rate_limit)
        self._starts: deque[float] = deque(maxlen=self._count)
        self._gate = _Slots(1)

    async def around(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        if call.execution.settings.dry_run:
            return await go_on()
        permit, outer = _Permit(self._slots), call.enclosure
        call.watch(permit.on_waiting)
        with closing(permit), call.enclosed(outer._replace(permits=(*outer.permits, permit.take))):
            await permit.take()
            await self._pace()
            return await go_on()

    async def _pace(self) -> None:
        """Only a call that does start uses up the rate, so a cancelled queue delays nobody."""
        if not self._count:
            return
        await self._gate.take()
        try:
            if len(self._starts) == self._count:
                await asyncio.sleep(self._starts[0] + self._period - time.monotonic())
            self._starts.append(time.monotonic())
        finally:
            self._gate.give_back()


class _Permit:
    """One call's slot. It is given up while the call waits for the outside, and taken again before it goes on."""

    def __init__(self, slots: _Slots) -> None:
        self._slots, self._lock = slots, asyncio.Lock()
        self._is_held = self._is_closed = False

    async def take(self) -> None:
        async with self._lock:
            if not (self._is_held or self._is_closed):
                await self._slots.take()
                self._is_held = True
                self.on_waiting(self._is_closed)

    def on_waiting(self, waiting: bool) -> None:
        if waiting and self._is_held:
            self._is_held = False
            self._slots.give_back()

    def close(self) -> None:
        self._is_closed = True
        self.on_waiting(True)


def _read(rate: Rate | None) -> tuple[int, float]:
    if rate is None:
        return 0, 0.0
    if isinstance(rate, tuple) and len(rate) == 2:
        if type(rate[0]) is int and rate[0] > 0 and (period := seconds(rate[1], "The period of rate_limit")) > 0:
            return rate[0], period
    elif isinstance(rate, int | float) and rate is not True and rate > 0:
        return 1, 1 / rate
    raise UsageError(f"rate_limit is calls per second, or a pair such as (100, 60) for 100 a minute, not {rate!r}.")
