"""A clock that moves when a test says so."""

import asyncio
import datetime as dt
import time
from collections.abc import Callable
from contextlib import suppress

from ratoon.engine import clock
from ratoon.engine.clock import Span, seconds
from ratoon.errors import UsageError


class Clock(clock.Clock):
    """For `Runner(clock=)`. A run pauses at any timer, and retries skip their waits::

    paused = runner.run_sync(thread_id="t")  # It has reached `await ctx.sleep(timedelta(days=3))`.
    clock.advance(timedelta(days=3))
    done = runner.resume_sync("t")
    """

    _longest_wait = 0.0

    def __init__(self, start: dt.datetime | None = None) -> None:
        self._now = float(int(time.time())) if start is None else start.timestamp()
        self._timers: dict[object, tuple[float, asyncio.AbstractEventLoop, Callable[[], object]]] = {}

    def now(self) -> float:
        return self._now

    def advance(self, span: Span | None = None, **units: float) -> None:
        """By seconds, a timedelta, or timedelta's own arguments: `advance(days=3)`."""
        amount = seconds(dt.timedelta(**units) if span is None else span, "What a clock advances by")
        if amount < 0:
            raise UsageError("A clock cannot go back.")
        self.advance_to(self._now + amount)

    def advance_to(self, moment: float) -> None:
        self._now = max(self._now, moment)
        for key, (deadline, loop, action) in sorted(self._timers.items(), key=lambda timer: timer[1][0]):
            if deadline <= self._now and self._timers.pop(key, None) is not None:
                with suppress(RuntimeError):  # Its loop has closed.
                    loop.call_soon_threadsafe(action)

    def _call_at(self, deadline: float, action: Callable[[], object]) -> Callable[[], None]:
        self._timers[key := object()] = deadline, asyncio.get_running_loop(), action

        def call_off() -> None:
            self._timers.pop(key, None)

        return call_off

    async def _back_off(self, until: float) -> None:
        await asyncio.sleep(0)
