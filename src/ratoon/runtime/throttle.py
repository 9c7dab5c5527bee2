"""A node's limits across all threads of a process. Runs may be on several loops, so asyncio's locks won't do."""

import asyncio
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TypeAlias

from ratoon.core.errors import UsageError
from ratoon.runtime.clock import Span, seconds
from ratoon.runtime.retry import check_count

Rate: TypeAlias = float | tuple[int, Span]


class Throttle:
    def __init__(self, max_concurrency: int | None, rate_limit: Rate | None) -> None:
        check_count("max_concurrency", max_concurrency, optional=True)
        self._free = max_concurrency
        self._count, self._period = _read(rate_limit)
        self._starts: deque[float] = deque(maxlen=self._count)
        self._queue: deque[asyncio.Future[None]] = deque()
        self._lock = threading.RLock()

    async def enter(self) -> None:
        await self._take_slot()
        try:
            if self._count:
                with self._lock:
                    now, starts = time.monotonic(), self._starts
                    starts.append(at := max(now, starts[0] + self._period) if len(starts) == self._count else now)
                await asyncio.sleep(at - now)
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        with self._lock:
            while self._queue:
                with suppress(RuntimeError):  # Its loop has closed.
                    (waiter := self._queue.popleft()).get_loop().call_soon_threadsafe(self._hand_over, waiter)
                    return
            if self._free is not None:
                self._free += 1

    async def _take_slot(self) -> None:
        with self._lock:
            if self._free is None or self._free > 0:
                self._free = self._free and self._free - 1
                return
            self._queue.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            with self._lock:
                if waiter in self._queue:
                    self._queue.remove(waiter)
                elif not waiter.cancelled():
                    self.leave()
            raise

    def _hand_over(self, waiter: "asyncio.Future[None]") -> None:
        if waiter.cancelled():
            self.leave()
        else:
            waiter.set_result(None)


def _read(rate: Rate | None) -> tuple[int, float]:
    if rate is None:
        return 0, 0.0
    if isinstance(rate, tuple) and len(rate) == 2:
        if type(rate[0]) is int and rate[0] > 0 and (period := seconds(rate[1], "The period of rate_limit")) > 0:
            return rate[0], period
    elif isinstance(rate, int | float) and rate > 0:
        return 1, 1 / rate
    raise UsageError(f"rate_limit is calls per second, or a pair such as (100, 60) for 100 a minute, not {rate!r}.")
