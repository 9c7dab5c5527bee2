"""The time that deadlines are measured in. Tests bring their own."""

import asyncio
import datetime as dt
import time
from collections.abc import Callable
from typing import TypeAlias

from ratoon.errors import UsageError

Span: TypeAlias = float | dt.timedelta
_LOOK_AGAIN = 30.0


class Clock:
    _longest_wait: float | None = None
    """The longest that a run waits for a timer instead of pausing. None leaves that to the runner."""

    def now(self) -> float:
        return time.time()

    def _call_at(self, deadline: float, action: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that calls it off."""
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        def look() -> None:
            # The loop's own clock stands still while the machine sleeps, so a long wait goes in steps.
            nonlocal timer
            left = deadline - self.now()
            timer = loop.call_later(min(left, _LOOK_AGAIN), look) if left > 0 else loop.call_soon(action)

        look()
        return lambda: timer.cancel()

    async def _back_off(self, until: float) -> None:
        await asyncio.sleep(until - self.now())


def seconds(span: Span, what: str) -> float:
    amount = span.total_seconds() if isinstance(span, dt.timedelta) else span
    if type(amount) not in (int, float) or not abs(amount) < 1e11:
        raise UsageError(f"{what} is a number of seconds or a timedelta, not {span!r}.")
    return amount
