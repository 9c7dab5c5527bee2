"""The life of a call. Every node, question and timer goes through `run_call`, and nothing else runs a body.

The way of one call::

    look for its record ── it has a result ──> hand that back
         │
    record the start ─> run the body ─> record the outcome ─> commit ─> hand it back
                            └─ failed ─> record that ─> try again, or raise
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from types import CoroutineType
from typing import Any, NoReturn

from ratoon.asyncio_internals import in_context, start_task
from ratoon.engine.awaiting import Pending, unawaited
from ratoon.engine.call import FIRST_ATTEMPT, OUTSIDE, Call
from ratoon.engine.caught import ChildFailure
from ratoon.engine.children import Children
from ratoon.engine.lanes import lane_owner
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import RequestPending, collect, collect_all, outcome_of
from ratoon.engine.parking import parked_at, stay_parked
from ratoon.engine.questions import Ask, RunAgain, ask_requests, rerun_if_interrupted, standing_request
from ratoon.engine.read_ahead import values_for_body
from ratoon.engine.replay import Replay
from ratoon.engine.tracing import span
from ratoon.errors import LimitExceeded, UnknownRouteTarget, UnsupportedValue, UsageError
from ratoon.ledger.failures import error_of, failure_of, is_ratoons, wrapped
from ratoon.ledger.matching import Leeway
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Blamed, CallStarted, Cancelled, Failed, Finished, Retried, Wrote, quickly
from ratoon.ledger.writes import compacted, stored_at
from ratoon.values.codec import NONE, SCALARS

_IN_BODY, _IN_LANE = Leeway.OTHER_CODE, Leeway.NONE
_TURNS_TO_CANCEL = 5
"""Turns of the event loop in which a child that has been cancelled gets to say so in the ledger."""
_LEVELS_PER_TASK = 16
"""Calls run in their caller's task. Every so many levels one gets its own, or Python's stack would run out."""


class FinalError(Exception):
    """A body raises this, from a ratoon error, to fail without its node's retries and `on_error`."""


async def run_call(call: Call) -> Outcome:
    """Returns the call's outcome once that is committed. By then the call has its id and its path."""
    parent, execution = call.parent, call.execution
    journal = execution.journal
    assert parent is not None
    if parent.stopped:
        await _refuse(call, parent)
    if parent.draft.unawaited:
        raise unawaited(parent, parent.draft.unawaited)
    if call.node.undo:
        call.node.undo.admit(call)
    siblings = parent.children or parent.open_children()
    after = siblings.enter(call)
    try:
        if siblings.has_lanes and siblings.graph is None and siblings.is_cancelling(call):
            for _ in range(_TURNS_TO_CANCEL):
                await asyncio.sleep(0)
        if siblings.failures.is_behind and siblings.graph is None:
            await siblings.failures.commit_handled(parent.task)
        if siblings.replay and (recorded := await _replay(call, parent, siblings, siblings.replay, after)):
            return recorded
        if call.record and (question := parked_at(call)):
            try:
                await stay_parked(call, question)
            except asyncio.CancelledError:
                await _cancelled(call)
        if siblings.slots and call.node.name[0] != "$":
            call.move("queued")
            await siblings.take_slot(call)
        if call.stopped or parent.stopped:
            raise asyncio.CancelledError
        if call.record:
            await _restart(call, call.record, parent, siblings)
        else:
            call.begin(_new_start(call, parent, siblings, after))
        if execution.undoer and (call.node.has_context or call.node.binds):
            call.record_consulting()
            execution.undoer.note_started(call)
        if call.spec.written:
            call.record_reads()
        if call.node.has_context and call.node.name in call.execution.settings.key_readers:
            await journal.commit()  # Or else reading the key would have to block.
        while True:
            try:
                if execution.undoer and (held_back := execution.undoer.held_back_failure(call)):
                    raise FinalError from held_back
                outcome = await (_run_body(call) if _is_plain(call) else _run_attempt(call))
                if execution.undoer:
                    await execution.undoer.before_finish(call)
                break
            except BaseException as error:
                call = await _after_failure(call, parent, siblings, error)
        if type(outcome.output) is not bytes:
            call.execution.writer.note_classes([outcome.output])
        if outcome.writes or outcome.read:
            for write in outcome.writes:
                if type(write.blob) is not bytes and not write.ref:
                    call.execution.writer.note_classes([write.blob])
            journal.append(Wrote(call.id, stored_at(outcome.writes, journal.seq + 1), outcome.read))
        call.move("finished")
        journal.append(quickly(Finished, (call.id, outcome.output, outcome.steering)))
        if execution.undoer:
            execution.undoer.note_finished(call)
        # What no node follows shares the turn's last commit.
        is_last = call.depth <= 1 or outcome.is_derived or (call.spec.ends_turn and outcome.steering is None)
        if not is_last and not (call.record and _is_safe_in_mail(call)):
            await journal.commit()
        if parent.enclosure.permits:
            await _take_permits(parent)
        return outcome
    except asyncio.CancelledError as cancel:
        if call.state == "halted":  # A pause ends all calls at once, and their tasks would keep every frame alive.
            cancel.__context__ = cancel.__traceback__ = None
        _record_cancel(call, parent, siblings)
        raise
    finally:
        if call.state != "finished":
            call.move("cancelled")
        siblings.leave(call)


def _is_safe_in_mail(call: Call) -> bool:
    """Whether it is an answer that a crash would bring back as it is: the mail keeps it until its record is committed.

    With other calls under way the order of results matters too, and where a lease can run out the commit checks it.
    """
    if not (isinstance(call.node.start, Ask) and call.execution.is_plain):
        return False
    above = [each.children for each in call.ancestors()]
    return all(each and len(each.open) == 1 and not each.has_lanes for each in above)


async def _refuse(call: Call, parent: Call) -> NoReturn:
    await asyncio.sleep(0)
    if parent.state != "finished":
        raise asyncio.CancelledError
    raise UsageError(f"{parent} has finished, so it cannot call {call.node.name!r}. Await its tasks before it returns.")


async def _take_permits(parent: Call) -> None:
    for take in parent.enclosure.permits:
        await take()


# Before the body: the call's record, old or new.


async def _replay(call: Call, parent: Call, siblings: Children[Call], replay: Replay, after: int) -> Outcome | None:
    """Finds the call's record. Returns its outcome, or raises its failure, if there is nothing left to run."""
    wanted = call.spec.start(parent.id, after)
    leeway = _IN_BODY if call.task is parent.task else _IN_LANE
    record = replay.claim(wanted, call.spec.written, leeway) or replay.claim_doubted(
        call.spec, wanted, siblings.holdings
    )
    if record is None:
        schema = call.node.start.request.schema if isinstance(call.node.start, Ask) else None
        found = await replay.held.resolve(wanted, call.spec.written, schema, call.task)
        if found and found.replaced:
            call.stand_in_for(found.replaced)
        if not found or (record := found.reused) is None:
            await replay.held.admit(call)
            return None
    call.match(record)
    if record.holds_undo or call.node.undo:
        call.execution.note_replayed(call)
        if call.stopped:
            raise asyncio.CancelledError
    if not replay.order.passes(record.id):
        gaps = replay.order.gaps
        await replay.order.reach(record.id, is_start=True)
        # It has come early, unless it waited for a call that is gone. One that runs has the state of when it came.
        if parent.scope is not None and record.settled and gaps == replay.order.gaps:
            parent.scope.move_to_now(call)
    if record.withdrawn and siblings.graph is None:
        await replay.wait_for_cancel(call, record)
    has_outcome = record.output is not None or record.handled
    if not has_outcome or (record.refused and not _leads_somewhere(record, siblings)):
        if not replay.lets_all_in:
            await replay.held.admit(call)
        return None
    if not replay.order.passes(record.end):
        await replay.order.reach(record.end)
    if call.task is not parent.task and siblings.graph is None:
        await replay.order.let_timers_expire(record)
    if call.execution.committer.should_yield():
        await asyncio.sleep(0)  # As for its commit the first time, so that calls made together still overlap.
    if record.failure:
        error = error_of(record.failure)
        siblings.failures.add(ChildFailure(call.id, call.task, error, True, record.is_caught), parent.task)
        raise error
    call.move("finished")
    return Outcome(record.output or NONE, record.steering, record.writes, False, record.read)


def _leads_somewhere(record: Recorded, siblings: Children[Call]) -> bool:
    try:
        if siblings.graph:
            siblings.graph.targets(record.name, record.output or NONE, record.steering)
    except UnknownRouteTarget:
        return False
    return True


async def _restart(call: Call, record: Recorded, parent: Call, siblings: Children[Call]) -> None:
    call.restart(record)
    rerun_if_interrupted(call)
    may_overtake = record.asked or record.wait or (record.was_cut_off and siblings.graph is None)
    if siblings.replay and call.task is not parent.task and may_overtake:
        # Replay the recorded siblings first, or a new answer or result could overtake their older results.
        await siblings.replay.order.wait_until_replayed()
        # It may have lost a race just before the run stopped, and is then about to be cancelled again.
        for _ in range(2 * _TURNS_TO_CANCEL if record.was_cut_off else 0):
            await asyncio.sleep(0)


def _new_start(call: Call, parent: Call, siblings: Children[Call], after: int) -> CallStarted:
    spec, node = call.spec, call.node
    run_id, branch, via, occurrence = spec.run_id, spec.branch, spec.via, spec.place
    if call.depth > (most := call.execution.settings.max_depth) and node.name[0] != "$":
        raise LimitExceeded(
            f"Calls are nested more than {most} levels deep, at {node.name!r} under "
            f"{call.path[:200]}... If that is no endless recursion, raise Runner(max_depth=) and resume."
        )
    if not run_id:
        if via is None and node.has_context:  # No other call can read the key that this goes into.
            occurrence = siblings.next_occurrence(spec.start(parent.id, after))
        run_id = siblings.next_number(node.name)
    elif call.execution.undoer and siblings.failures.has_any:  # Its children must not get the keys of undone ones.
        occurrence = call.execution.undoer.times_undone(parent.id, node.name, run_id)
    if spec.has_sub_branch:
        branch = f"{branch}.{node.name}@{run_id}" if branch else f"{node.name}@{run_id}"
    blob, held = (spec.input, siblings.held_to_store(spec.held)) if via is None else (None, ())
    return quickly(
        CallStarted,
        (parent.id, node.name, run_id, branch, blob, via, spec.bound, occurrence, after, spec.seen, held),
    )


# One attempt.


def _is_plain(call: Call) -> bool:
    """Whether the body can run with nothing around it, as most do."""
    node = call.node
    is_first = call.attempt is FIRST_ATTEMPT and not (call.record and call.given) and call.depth % _LEVELS_PER_TASK != 0
    return is_first and call.execution.is_plain and not node.outer_policies and not node.inner_policies


async def _run_attempt(call: Call) -> Outcome:
    """The body, inside its node's policies."""
    execution, attempt, node = call.execution, call.attempt, call.node
    if attempt.replays:
        await call.reload()
        rerun_if_interrupted(call)
    if execution.settings.dry_run:
        await execution.settings.dry_run(call)
    elif attempt is not FIRST_ATTEMPT:
        await execution.journal.commit()  # So that a restart goes on counting, and waits no longer than is left.
        await execution.clock._back_off(attempt.not_before or execution.clock.now())
    if execution.settings.intercept:
        call.run_as(node := execution.settings.intercept(call))
    if execution.unread and execution.store.remote:
        await execution.unread.read(values_for_body(call))
    go_on: Callable[[], Awaitable[Outcome]] = partial(_run_body, call)
    for policy in reversed((*node.outer_policies, _admitted, *node.inner_policies)):
        go_on = partial(policy, call, go_on)
    if call.depth % _LEVELS_PER_TASK:
        outcome = await go_on()
    else:
        call.run_in(start_task(go_on()))  # type: ignore[arg-type]
        outcome = await call.task
    return replace(outcome, writes=compacted([*given, *outcome.writes])) if (given := call.given) else outcome


async def _admitted(call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """The last thing before a body runs, where the thread may have been lost or is to be handed on."""
    execution, is_built_in = call.execution, call.node.name[0] == "$"
    if (worker := execution.settings.worker) and worker.is_stopping and call.record is None and not is_built_in:
        await execution.mailbox.wait(call, call.id, 0.0, None, pauses=True)  # It is due at once, for another worker.
    await execution.check_lease()
    if not execution.tracer or is_built_in:
        return await go_on()
    name, attributes = call.node.span() if call.node.span else (call.node.name, {})
    thread_id, branch = execution.journal.thread.thread_id, call.start.branch
    own = {"ratoon.thread_id": thread_id, "ratoon.path": call.path, "ratoon.attempt": call.attempt.number}
    with span(execution.tracer, name, own | attributes | ({"ratoon.branch": branch} if branch else {}), RunAgain):
        return await go_on()


async def _run_body(call: Call) -> Outcome:
    if call.record and (requested := standing_request(call, call.record)):
        return await ask_requests(call, requested, run_call)
    try:
        body: Any = (node := call.node).start(call)
        if type(body) is not CoroutineType:
            body = collect_all(call, body) if hasattr(body, "__anext__") else _awaited(body)
        if node.find or node.name[0] == "$":  # A graph's or a built-in's body is no user's code.
            result = await body
        else:
            context = copy_context()
            if call.node.rerun_on_resume:
                context.run(lane_owner.set, id(call))
            result = await in_context(context, body)
        if type(result) in SCALARS and call.is_untouched():  # Most bodies do no more than return a plain value.
            return Outcome(call.execution.encoder.encode(result, "The output", call))
        if type(result) is Pending:
            result.refuse()
        if type(result) is not Outcome:
            collect(call, result)
    except RequestPending:
        result = None
    if call.node.rerun_on_resume and not (call.children and call.children.graph):
        await asyncio.sleep(0)  # A task that the body made last has not begun yet.
    if call.children:
        await call.children.join()
    if call.stopped:
        raise asyncio.CancelledError
    if call.draft.unawaited:
        raise unawaited(call, call.draft.unawaited)
    if call.draft.requests:
        call.open_children().failures.record_handled(call.task, is_end=True)
        return await ask_requests(call, None, run_call)
    if (call.record or call.replaces) and (replay := call.open_children().replay) and replay.matcher.has_any_left:
        replay.held.check_end()
    return result if type(result) is Outcome else outcome_of(call)


async def _awaited(body: Awaitable[Any]) -> Any:
    return await body


# After a failure.


async def _after_failure(call: Call, parent: Call, siblings: Children[Call], raised: BaseException) -> Call:
    """Returns the next attempt, or raises what the caller is to get."""
    execution, journal, lane = call.execution, call.execution.journal, siblings.open[call]
    is_cancel = isinstance(raised, asyncio.CancelledError)
    if not is_cancel and not isinstance(raised, Exception | SystemExit):
        execution.halt(raised)
        raise raised
    if call.state == "rewound" and (call.task is not lane or not lane.uncancel()):
        again = call.again(call.attempt.number)
        await call.open_children().stop("failed")
        return _next_attempt(call, parent, siblings, again)
    if (call.stopped and call.state != "timed_out") or (is_cancel and lane.cancelling()):
        await _cancelled(call)
    if isinstance(raised, RunAgain):
        return _next_attempt(call, parent, siblings, call.again(call.attempt.number))
    if call.draft.unawaited:  # Whatever else went wrong followed from that.
        raised = unawaited(call, call.draft.unawaited)
    if call.children and call.children.replay and not is_ratoons(raised):
        call.children.replay.held.check_failure()
    call.move("failed")
    is_graph, is_final = bool(call.children and call.children.graph), isinstance(raised, FinalError)
    if call.children:
        await call.children.stop("failed")
        if not is_graph and call.children.failures.record_blame(call.id, raised):
            execution.note_caught()
    error = wrapped(raised.__cause__ if is_final and raised.__cause__ else raised, call.path)
    failure, node, number = failure_of(error, call.path), call.node, call.attempt.number
    delay = node.retry(number, error) if node.retry and not is_final else None
    falls_back = node.on_error and not is_final and not isinstance(error, UsageError | UnsupportedValue)
    if execution.undoer:
        await execution.undoer.after_failure(call, error, is_for_good=delay is None and not falls_back)
    if delay is not None:
        journal.append(Retried(call.id, wake_at := execution.clock.now() + delay, *failure))
        return _next_attempt(call, parent, siblings, call.again(number + 1, wake_at))
    if falls_back:
        call.depends_on(OUTSIDE)  # A fallback stands for this run alone.
        if not is_graph:  # A graph's steps are still its own if the handler fails.
            journal.append(Blamed(call.id, call.id, ()))
        journal.append(Retried(call.id, None, *failure))
        return _next_attempt(call, parent, siblings, call.again(number + 1, error=error))
    journal.append(Failed(call.id, *failure))
    execution.writer.close_question(call.id)
    await journal.commit()
    siblings.failures.add(ChildFailure(call.id, lane, error), parent.task)
    await _take_permits(parent)
    raise error from error.__cause__


def _next_attempt(call: Call, parent: Call, siblings: Children[Call], again: Call) -> Call:
    call.move("cancelled")
    if parent.stopped:
        raise asyncio.CancelledError
    siblings.replace(call, again)
    return again


async def _cancelled(call: Call) -> NoReturn:
    execution = call.execution
    if execution.is_shutting_down():  # A loop that closes cancels every task, in no order. That withdraws nothing.
        execution.halt(asyncio.CancelledError())
    call.move("cancelled")
    if call.children:
        await call.children.stop("halted" if call.state == "halted" else "cancelled")
    # A question outlives a failure: it can be answered in the resume that tries again.
    if not execution.halted and (call.state == "cancelled" or call.node.name[0] != "$"):
        by_caller = call.state == "cancelled" and bool(call.parent and not call.parent.stopped)
        execution.journal.append(Cancelled(call.id, by_caller))
        execution.writer.close_question(call.id)
    raise asyncio.CancelledError


def _record_cancel(call: Call, parent: Call, siblings: Children[Call]) -> None:
    if parent.stopped or siblings.graph:
        return
    if call.state == "finished" and call.node.name[0] != "$" and not call.execution.halted:
        call.execution.journal.append(
            Cancelled(call.id)
        )  # Its result was being committed, and the caller never got it.
        if call.execution.undoer:
            call.execution.undoer.note_unused(call)
    siblings.failures.note_cancelled(call.id)
