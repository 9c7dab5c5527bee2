"""A limit on the time of one attempt."""

import asyncio
from collections.abc import Awaitable, Callable

from ratoon.engine.call import Call
from ratoon.engine.outcome import Outcome
from ratoon.errors import NodeTimeoutError


async def within_timeout(timeout: float, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
    loop, cancelling = call.execution.loop, call.task.cancelling()
    left = timeout - (call.execution.take_time_queued() if call.depth == 1 else 0)
    excused = 0.0
    timer: asyncio.TimerHandle

    def expire() -> None:
        """The time that a sync body waits for its thread does not count."""
        nonlocal timer, excused
        job = call.thread_job
        if job and (more := job.time_queued - excused) > 0:
            timer, excused = loop.call_later(more, expire), excused + more
        elif not call.stopped:
            call.stop("timed_out")

    def on_waiting(waiting: bool) -> None:
        """The time that a person takes to answer does not count."""
        nonlocal timer, left
        if waiting:
            left = timer.when() - loop.time()
            timer.cancel()
        elif not call.stopped:
            timer = loop.call_later(left, expire)

    timer = loop.call_later(left, expire)
    call.watch(on_waiting)
    try:
        return await go_on()
    except (asyncio.CancelledError, Exception):
        if call.state != "timed_out" or call.task.uncancel() > cancelling:
            raise
        raise NodeTimeoutError(f"{call} did not finish within its timeout of {timeout} seconds.") from None
    finally:
        timer.cancel()
