"""One attempt at a call: its body, inside whatever the node's options put around it."""

import asyncio
from contextlib import ExitStack
from types import CoroutineType
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.children import stop
from ratoon.engine.outputs import absorb, absorb_all
from ratoon.engine.policies.throttle import Seat
from ratoon.engine.replay import REQUEST
from ratoon.engine.tasks import start_task
from ratoon.engine.tracing import span
from ratoon.errors import NodeTimeoutError
from ratoon.ledger.records import Steering
from ratoon.state.cells import applied, compacted
from ratoon.values.codec import NONE

LEVELS_PER_TASK = 16
"""Calls run in their caller's task. Every so many levels one gets its own, or Python's stack would run out."""


class Asked(BaseException):
    """Ends a body that calls a child after it has yielded a RequestInput."""


async def attempt(call: Call) -> None:
    """Runs the body, and leaves the call holding its result."""
    node = call.node
    if call.past is None or call.execution.questions.reruns(call):
        try:
            body: Any = node.start(call)
            is_generator = type(body) is not CoroutineType and hasattr(body, "__anext__")
            absorb(call, await (absorb_all(call, body) if is_generator else body))
        except Asked:
            pass
        if node.rerun_on_resume and not (call.children and call.children.check):
            await asyncio.sleep(0)  # A task that the body made last has not begun yet.
        if call.children:
            await call.children.join()
    if call.stopped:
        raise asyncio.CancelledError
    if call.scope is not None and not (call.past and call.past.hold and call.requests is call.past.hold.requests):
        call.writes = call.scope.writes()
    if delegate := call.delegate:
        call.output = delegate.output
        if mine := call.steering:
            theirs = delegate.steering or Steering()
            call.steering = theirs if theirs[1:] != (None, None) else mine._replace(routes=theirs[0] or mine[0])
        else:
            call.steering = delegate.steering
    if call.requests:
        await call.execution.questions.hold(call)
    if call.output is None:
        unsaid = call.updates is None or call.via is not None
        call.output = NONE if unsaid else call.execution.encoder.encode(call.updates, "The updates", call)


async def guarded_attempt(call: Call) -> None:
    """The same for a call that has run before, is deep, is traced, or whose node has a limit or a cache."""
    execution = call.execution
    if call.needs_past:
        call.past = await execution.recorded(call.id)
    if execution.rehearsal:
        await execution.rehearsal.admit(call)
    if call.not_before and not execution.rehearsal:
        await execution.journal.commit()  # So that a restart goes on counting, and waits no longer than is left.
        await execution.clock.back_off(call.not_before)
    _take_given_state(call)
    cache = call.node.results
    await (cache.around(call, _placed_attempt) if cache else _placed_attempt(call))
    if call.given:
        call.writes = compacted([*call.given, *call.writes])


def _take_given_state(call: Call) -> None:
    """State from a fork, or from the answers in `resume_inputs`, counts as the call's first writes."""
    if past := call.past:
        answers = [each for each in past.children if each.name == REQUEST] if call.node.rerun_on_resume else []
        given = [*past.given, *(write for each in sorted(answers, key=lambda each: each.end) for write in each.writes)]
        call.cells, call.given = applied(call.cells, given[len(call.given) :], call.schema), given


async def _placed_attempt(call: Call) -> None:
    if call.depth % LEVELS_PER_TASK:
        return await _limited_attempt(call)
    call.task = start_task(_limited_attempt(call))
    await call.task


async def _limited_attempt(call: Call) -> None:
    node, execution = call.node, call.execution
    with ExitStack() as stack:
        if node.throttle and not execution.rehearsal:
            stack.callback((seat := Seat(node.throttle)).close)
            call.seats, call.on_waiting = (*call.seats, seat), [*call.on_waiting, seat.on_waiting]
            await seat.take()
            await node.throttle.pace()
        await execution.admit(call)
        if execution.tracer and node.name[0] != "$":
            stack.enter_context(span(call))
        await (attempt(call) if node.timeout is None else _timed_attempt(call, node.timeout))


async def _timed_attempt(call: Call, timeout: float) -> None:
    loop, left, expired = call.execution.loop, call.execution.time_allowed(call, timeout), False
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal expired
        if not call.stopped:
            expired = True
            stop(call, "failed")

    def on_waiting(waiting: bool) -> None:
        """The time that a person takes to answer does not count."""
        nonlocal timer, left
        if waiting:
            left = timer.when() - loop.time()
            timer.cancel()
        else:
            timer = loop.call_later(left, expire)

    timer, cancelling = loop.call_later(left, expire), call.task.cancelling()
    call.on_waiting = [*call.on_waiting, on_waiting]
    try:
        await attempt(call)
    except (asyncio.CancelledError, Exception):
        if not expired or call.task.uncancel() > cancelling:
            raise
        call.stopped = None
        raise NodeTimeoutError(f"{call} did not finish within its timeout of {timeout} seconds.") from None
    finally:
        call.on_waiting = ()
        timer.cancel()
