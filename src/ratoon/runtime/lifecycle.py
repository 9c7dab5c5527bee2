"""The life of a call. Every node, question and timer goes through `run_call`, and nothing else runs a body.

match a record ──settled──> hand back its result
     │
record the start ─> run the body ─> record the result ─> commit ─> hand it back
                        └─ failed ─> record that ─> try again, or raise
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from time import time
from types import CoroutineType
from typing import Any, NoReturn

from ratoon.core import records as r
from ratoon.core.errors import LimitExceeded, NodeTimeoutError, RatoonError, UnknownRouteTarget, UsageError
from ratoon.core.failures import error_of, failure_of, wrapped
from ratoon.core.history import Recorded
from ratoon.core.records import Steering, placed
from ratoon.core.values import NONE
from ratoon.runtime.call import Call
from ratoon.runtime.children import Children, stop
from ratoon.runtime.outputs import absorb, absorb_all
from ratoon.runtime.replay import Replay, stored_input

_LEVELS_PER_TASK = 16
"""Calls run in their caller's task. Every so many levels one gets its own, or Python's stack would run out."""


class Asked(BaseException):
    """Ends a body that calls a child after it has yielded a RequestInput."""


class RunAgain(Exception):
    """A node that is rerun on resume has an answer to find in `resume_inputs`."""


async def run_call(call: Call, siblings: Children) -> Call:
    """Returns the attempt that holds the result, once that is committed."""
    if siblings.parent.stopped:
        await _refuse(call, siblings.parent)
    journal = call.execution.journal
    siblings.enter(call)
    try:
        if siblings.handled < len(siblings.failed) and siblings.check is None:
            await _record_handled(siblings)
        if (replay := siblings.replay) and await _recall(call, replay, siblings):
            return call
        if siblings.slots:
            call.queued = True
            await siblings.slots.acquire()
            call.queued, call.has_slot = False, True
        _begin(call, siblings)
        while True:
            try:
                await (_attempt(call) if _is_plain(call) else _guarded_attempt(call))
                break
            except BaseException as error:
                call = await _after_failure(call, siblings, error)
        if call.writes:
            journal.append((r.WROTE, time(), call.id, placed(call.writes, journal.seq + 1)))
        call.stopped = "finished"
        journal.append((r.FINISH, time(), call.id, call.output, call.steering))
        if call.depth > 1:  # Nothing runs after the root, so its result shares the commit that ends the run.
            await journal.commit()
        return call
    finally:
        siblings.leave(call)


def _is_plain(call: Call) -> bool:
    return call.node.timeout is None and call.depth % _LEVELS_PER_TASK > 0 and not call.not_before


async def _refuse(call: Call, parent: Call) -> NoReturn:
    await asyncio.sleep(0)
    if parent.stopped != "finished":
        raise asyncio.CancelledError
    raise UsageError(f"{parent} has finished, so it cannot call {call.node.name!r}. Await its tasks before it returns.")


async def _record_handled(siblings: Children) -> None:
    """The parent goes on from a failure. That must be durable first, or a crash could send it down both paths."""
    journal, count = siblings.parent.execution.journal, len(siblings.failed)
    for call in siblings.failed[siblings.handled :]:
        if not call.handled:
            call.handled = True
            journal.append((r.HANDLED, time(), call.id))
    if journal.committed < journal.seq:
        await journal.commit()
    siblings.handled = max(siblings.handled, count)


async def _recall(call: Call, replay: Replay, siblings: Children) -> bool:
    """Finds the call's record. True if that settles it, and so there is nothing to run."""
    if (past := replay.claim(call) or await replay.resolve(call)) is None:
        return False
    call.past, call.id, call.run_id, call.branch = past, past.id, past.run_id, past.branch
    if not replay.script.passes(past.id):
        await replay.script.reach(past.id)
        if (scope := siblings.parent.scope) is not None:
            call.began = scope.clock = scope.clock + 1
    if not past.settled or (past.refused and not _leads_somewhere(past, siblings)):
        return False
    if not replay.script.passes(past.end):
        await replay.script.reach(past.end)
    if past.failure:
        call.error, call.end, call.handled = error_of(past.failure), past.end, True
        siblings.failed.append(call)
        raise call.error
    call.output, call.writes, call.steering = past.output, past.writes, past.steering
    return True


def _leads_somewhere(past: Recorded, siblings: Children) -> bool:
    with suppress(UnknownRouteTarget):
        if siblings.check:
            siblings.check(past.name, past.output or NONE, past.steering)
        return True
    return False


def _begin(call: Call, siblings: Children) -> None:
    execution, name = call.execution, call.node.name
    if call.stopped or siblings.parent.stopped:
        raise asyncio.CancelledError
    if call.past:
        if retries := call.past.retries:
            call.attempt, call.not_before = len(retries) + 1, retries[-1][0]
        if name[0] != "$":
            execution.journal.append((r.RESTART, time(), call.id))
        return
    if call.depth > execution.max_depth and name[0] != "$":
        raise LimitExceeded(
            f"Calls are nested more than {execution.max_depth} levels deep, at {name!r} under "
            f"{call.path[:200]}... If that is no endless recursion, raise Runner(max_depth=) and resume."
        )
    if not call.run_id:
        if call.via is None and call.node.has_context:
            key, replay = call.identity(), siblings.replay
            call.occurrence = siblings.occurrences.get(key) or (replay.matcher.count(key) if replay else 0)
            siblings.occurrences[key] = call.occurrence + 1
        call.run_id = siblings.numbers[name] = siblings.numbers.get(name, 0) + 1
    if call.sub_branch:
        call.branch = f"{call.branch}.{name}@{call.run_id}" if call.branch else f"{name}@{call.run_id}"
    call.id = execution.journal.append(
        (r.START, time(), siblings.parent.id, name, call.run_id, call.branch,
         stored_input(call), call.via, call.bound, call.occurrence, call.after, call.seen)
    )  # fmt: skip


async def _attempt(call: Call) -> None:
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
    if call.scope is not None:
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


async def _guarded_attempt(call: Call) -> None:
    """An attempt that first waits out its backoff, or has a timeout, or needs a task of its own."""
    if call.needs_past:
        call.past = await call.execution.recorded(call.id)
    if call.not_before:
        await asyncio.sleep(call.not_before - time())
    if call.depth % _LEVELS_PER_TASK:
        await _timed_attempt(call)
    else:
        call.task = asyncio.create_task(_timed_attempt(call))
        await call.task


async def _timed_attempt(call: Call) -> None:
    if call.node.timeout is None:
        return await _attempt(call)
    loop, left, expired = call.execution.loop, call.node.timeout, False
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

    timer, call.on_waiting, cancelling = loop.call_later(left, expire), on_waiting, call.task.cancelling()
    try:
        await _attempt(call)
    except (asyncio.CancelledError, Exception):
        if not expired or call.task.uncancel() > cancelling:
            raise
        call.stopped = None
        raise NodeTimeoutError(f"{call} did not finish within its timeout of {call.node.timeout} seconds.") from None
    finally:
        call.on_waiting = None
        timer.cancel()


async def _after_failure(call: Call, siblings: Children, raised: BaseException) -> Call:
    """Returns the next attempt, or raises what the caller is to get."""
    execution, journal = call.execution, call.execution.journal
    cancelled = isinstance(raised, asyncio.CancelledError)
    if not cancelled and not isinstance(raised, Exception):
        execution.halt(raised)
        raise raised
    if call.stopped or (cancelled and call.lane.cancelling()):
        await _cancelled(call)
    if isinstance(raised, RunAgain):
        return _next_attempt(call, siblings, call.attempt, time())
    call.stopped = "failed"
    if call.children:
        await call.children.stop("failed")
        if call.children.check is None and (blamed := _blamed(call.children, raised)):
            journal.append((r.BLAME, time(), call.id, blamed))
    error = wrapped(raised, call.path)
    failure, retry = failure_of(error, call.path), call.node.retry_config
    if retry and (delay := retry.delay_after(call.attempt, error)) is not None:
        journal.append((r.RETRY, time(), call.id, time() + delay, *failure))
        return _next_attempt(call, siblings, call.attempt + 1, time() + delay)
    call.error, call.end, call.handled = error, journal.append((r.FAIL, time(), call.id, *failure)), False
    await journal.commit()
    siblings.failed.append(call)
    raise error from error.__cause__


async def _cancelled(call: Call) -> NoReturn:
    execution = call.execution
    execution.notice_shutdown()
    why = call.stopped = call.stopped or "cancelled"
    if call.children:
        await call.children.stop("cancelled" if why == "failed" else why)
    # A question outlives a failure: it can be answered in the resume that tries again.
    if not execution.halted and (why == "cancelled" or call.node.name[0] != "$"):
        execution.journal.append((r.CANCEL, time(), call.id))
        execution.questions.close(call.id)
    raise asyncio.CancelledError


def _next_attempt(call: Call, siblings: Children, attempt: int, not_before: float) -> Call:
    call.stopped = call.stopped or "cancelled"
    if siblings.parent.stopped:
        raise asyncio.CancelledError
    siblings.replace(call, again := call.again(attempt, not_before))
    return again


def _blamed(children: Children, raised: BaseException) -> int:
    """The seq of the first failure of a child that led to the parent's own, or 0."""
    ends = {id(call.error): call.end for call in children.failed}
    return min((ends[id(cause)] for cause in _causes(raised, ends) if id(cause) in ends), default=0)


def _causes(raised: BaseException, of_children: dict[int, Any]) -> Iterator[BaseException]:
    queue = [raised]
    for error in queue:
        yield error
        if id(error) in of_children:
            continue  # A fallback that fails has the first failure as its context, but that one was handled.
        behind = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
        queue += [each for each in behind if isinstance(each, BaseException) and each not in queue]


def refuse_result(call: Call, error: RatoonError) -> None:
    """A graph cannot follow the call's result. Mending either the node or the edges lets a resume go on."""
    if isinstance(error, UnknownRouteTarget):
        call.execution.journal.append((r.REFUSE, time(), call.id))
