"""The life of a call. Every node, question and timer goes through `run_call`, and nothing else runs a body.

The way of one call::

    match a record ──settled──> hand back its result
         │
    record the start ─> run the body ─> record the result ─> commit ─> hand it back
                            └─ failed ─> record that ─> try again, or raise
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from time import time
from typing import Any, NoReturn

from ratoon.asyncio_internals import ended_with
from ratoon.engine.attempt import LEVELS_PER_TASK, attempt, guarded_attempt
from ratoon.engine.call import Call, RunAgain
from ratoon.engine.children import Children
from ratoon.engine.replay import Replay, stored_input
from ratoon.errors import (
    LimitExceeded,
    RatoonError,
    UnknownRouteTarget,
    UnsupportedValue,
    UsageError,
)
from ratoon.ledger import records as r
from ratoon.ledger.failures import error_of, failure_of, wrapped
from ratoon.ledger.history import Recorded
from ratoon.ledger.records import placed
from ratoon.values.codec import NONE
from ratoon.values.misfit import misfit

_AT_ONCE = 1.0


async def run_call(call: Call, siblings: Children) -> Call:
    """Returns the attempt that holds the result, once that is committed."""
    if siblings.parent.stopped:
        await _refuse(call, siblings.parent)
    execution, journal = call.execution, call.execution.journal
    siblings.enter(call)
    try:
        if siblings.handled < len(siblings.failed) and siblings.check is None:
            await _record_handled(siblings)
        if (replay := siblings.replay) and await _recall(call, replay, siblings):
            return call
        if siblings.slots and call.node.name[0] != "$":
            call.queued = True
            await siblings.slots.acquire()
            call.queued, call.has_slot = False, True
        _begin(call, siblings)
        if call.past and replay and call.lane is not siblings.parent.task and (call.past.asked or call.past.wait):
            await replay.script.played_out()  # Its mail or its deadline came after all that is on record.
        while True:
            try:
                is_plain = execution.is_plain and call.node.is_plain and call.past is None and not call.not_before
                await (attempt(call) if is_plain and call.depth % LEVELS_PER_TASK else guarded_attempt(call))
                break
            except BaseException as error:
                call = await _after_failure(call, siblings, error)
        if call.writes:
            journal.append((r.WROTE, time(), call.id, placed(call.writes, journal.seq + 1)))
        call.stopped = "finished"
        journal.append((r.FINISH, time(), call.id, call.output, call.steering))
        if call.depth > 1 and not call.is_derived:  # Nothing runs after the root, which shares the last commit.
            await journal.commit()
        if call.seats:
            await _take_seats(siblings.parent)
        return call
    finally:
        siblings.leave(call)


async def _take_seats(parent: Call) -> None:
    for seat in parent.seats:
        await seat.take()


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
        await replay.script.reach(past.id, is_start=True)
        if (scope := siblings.parent.scope) is not None:
            call.began = scope.clock = scope.clock + 1
    if not past.settled or (past.refused and not _leads_somewhere(past, siblings)):
        return False
    if not replay.script.passes(past.end):
        await replay.script.reach(past.end)
    if call.execution.journal.committer.should_yield():
        await asyncio.sleep(0)  # As for its commit the first time, so that calls made together still overlap.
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
            wake_at, failure = retries[-1]
            call.attempt, call.not_before = len(retries) + 1, wake_at or 0.0
            if wake_at is None and call.node.on_error:
                call.node, call.recovering = call.node.on_error, error_of(failure)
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
        return _next_attempt(call, siblings, call.attempt, _AT_ONCE)
    call.stopped = "failed"
    if call.children:
        await call.children.stop("failed")
        if call.children.check is None and (blamed := _blamed(call.children, raised)):
            journal.append((r.BLAME, time(), call.id, *blamed))
    error = wrapped(raised, call.path)
    failure, retry = failure_of(error, call.path), call.node.retry_config
    if retry and (delay := retry.delay_after(call.attempt, error)) is not None:
        journal.append((r.RETRY, time(), call.id, wake_at := execution.clock.now() + delay, *failure))
        return _next_attempt(call, siblings, call.attempt + 1, wake_at)
    if (handler := call.node.on_error) and not isinstance(error, UsageError | UnsupportedValue):
        call.depends_on_outside()  # A fallback stands for this run alone.
        if not (call.children and call.children.check):  # A graph's steps are still its own if the handler fails.
            journal.append((r.BLAME, time(), call.id, call.id, ()))
        journal.append((r.RETRY, time(), call.id, None, *failure))
        call = _next_attempt(call, siblings, call.attempt + 1, _AT_ONCE)
        call.node, call.recovering = handler, error
        return call
    call.error, call.end, call.handled = error, journal.append((r.FAIL, time(), call.id, *failure)), False
    execution.questions.close(call.id)
    await journal.commit()
    siblings.failed.append(call)
    await _take_seats(siblings.parent)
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


def _next_attempt(call: Call, siblings: Children, number: int, not_before: float) -> Call:
    call.stopped = call.stopped or "cancelled"
    if siblings.parent.stopped:
        raise asyncio.CancelledError
    siblings.replace(call, again := call.again(number, not_before))
    return again


def _blamed(children: Children, raised: BaseException) -> tuple[int, tuple[int, ...]] | None:
    """The seq of the first failure of a child that led to the parent's own, and the failures that are to run again.

    Those are the ones that led to it, and later ones that ended their lanes: the parent never got to see them.
    """
    by_error = {id(call.error): call for call in children.failed}
    causes = [by_error[id(cause)] for cause in _causes(raised, by_error) if id(cause) in by_error]
    if not causes:
        return None
    since = min(call.end for call in causes)
    unseen = [call for call in children.failed if call.end > since and ended_with(call.lane, call.error)]
    return since, tuple({call.id for call in (*causes, *unseen)})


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
        if call.past and call.past.output is not None and not call.past.refused:
            misfit(error)  # The code that recorded the result may have the edge.
            if call.execution.halted:
                return
        call.execution.journal.append((r.REFUSE, time(), call.id))
