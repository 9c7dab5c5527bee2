"""One stretch of one turn, from `run` or `resume` to the next pause or end."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from time import time
from typing import Any, NoReturn

from ratoon.engine.call import Call, Runnable
from ratoon.engine.cancelling import withdraw_calls_of
from ratoon.engine.children import stop
from ratoon.engine.collector import Burst
from ratoon.engine.lifecycle import refuse_result, run_call
from ratoon.engine.listener import Listener
from ratoon.engine.loading import Ledger
from ratoon.engine.mailbox import Mailbox
from ratoon.engine.program import OnDivergence, Program
from ratoon.engine.questions import Questions
from ratoon.engine.replay import children_of
from ratoon.engine.tasks import start_task
from ratoon.engine.tracing import tracer
from ratoon.errors import NodeNotFound, RatoonError, ReplayDivergence, UnknownRouteTarget
from ratoon.ledger import records as r
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.failures import failure_of
from ratoon.ledger.history import Recorded
from ratoon.ledger.mail import ANSWER, WITHDRAWN
from ratoon.ledger.records import Failure, Record, Status, Steering
from ratoon.ledger.results import Question, RunResult, Usage, moment
from ratoon.state.cells import Write, applied, values_of
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Head
from ratoon.values.codec import NONE, decode, pack
from ratoon.values.misfit import on_misfit

_CLEAN_UP = 6.0


@dataclass(frozen=True)
class _Stop:
    """A pause, or a cancel."""

    status: Status
    questions: Sequence[Question] = ()
    calls: tuple[int, ...] = ()
    writes: Sequence[Write] = ()
    wake_at: float | None = None
    by_caller: bool = False


class CannotReplay(Exception):
    """A worker's code does not fit what the thread has on record. The text says how."""


class Execution:
    waited = 0.0
    """The seconds that a queued call waited for this worker."""

    def __init__(
        self,
        program: Program,
        journal: Journal,
        ledger: Ledger,
        on_divergence: OnDivergence,
        listener: Listener | None,
        burst: Burst,
    ) -> None:
        self.journal, self.on_divergence, self.listener, self.burst = journal, on_divergence, listener, burst
        self.encoder, self.max_depth, self.clock = program.encoder, program.max_depth, program.clock
        self.model, self.as_node, self.substitute = program.model, program.as_node, program.substitute
        self.program, self._hands_on = program, False
        self.in_place, self.hold, self.rehearsal = program.in_place, program.hold, program.rehearsal
        self.tracer: Any = None if self.rehearsal else tracer()
        self._term = journal.committer.store.term()
        self.is_plain = not (self.tracer or self.rehearsal or program.shift or journal.committer.store.remote)
        self.halted = False
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._reading, self.turn = ledger.reading, ledger.reading.history.turns[-1]
        self._usage, self._replays = self.turn.total, bool(self.turn.children)
        self._earlier_tokens = journal.head.tokens - self._usage.total_tokens
        self._outcome: asyncio.Future[Call | _Stop | BaseException] = self.loop.create_future()
        self.questions, self.mailbox = Questions(self), Mailbox(self, ledger.reading.posted)
        # The turn stands in as the root call's parent, so that the root is a call like any other.
        self._top = top = Call(self, None, Runnable(), self.turn.input or NONE, ledger.cells, ledger.schema, None)
        top.id, top.past, top.on_waiting = self.turn.id, self.turn, [self._pause]
        journal.on_error = self.halt
        if listener:
            listener.begin(journal.committed, ledger.reading.history.calls)
            journal.on_commit = listener.committed

    async def run(self) -> RunResult:
        """The record that begins or resumes the turn has been appended. The last is left to the caller to commit."""
        committer, key = self.journal.committer, self.journal.lease.thread.key
        self._owner = asyncio.current_task()
        self.summarise()
        # A worker's crashes are counted by this record, and a lease may have run out while the ledger was read.
        if self.journal.committed < self.turn.id or self.program.shift or committer.store.remote:
            await self.journal.commit()
        self._top.task = task = start_task(self._run_root())
        self.mailbox.take_in(self._reading.mail)
        self.summarise()
        committer.watch(key, self.mailbox.notice)
        try:
            outcome = await asyncio.shield(self._outcome)
        finally:
            del committer.mailboxes[key]
            self.halt(asyncio.CancelledError())
            if not task.done():
                await asyncio.wait([task], timeout=_CLEAN_UP)
        if isinstance(outcome, Call):
            self._reply(self._result(outcome))
            return self._end(_Stop("completed", writes=outcome.writes), outcome.output or NONE)
        if isinstance(outcome, _Stop):
            if outcome.status == "cancelled":
                if committer.store.remote:  # Whoever cancelled it may have missed a call that was just being sent off.
                    await withdraw_calls_of(committer, key)
                self._reply(WITHDRAWN if outcome.by_caller else None)
            return self._end(outcome, NONE)
        if not isinstance(outcome, RatoonError):
            raise outcome
        self.fail(outcome)

    def fail(self, error: RatoonError) -> NoReturn:
        failure = failure_of(error, self.turn.name)
        self.journal.append(r.status(self.turn.id, "failed", failure=failure))
        self.summarise("failed")
        self._reply(failed_reply(failure))
        raise error.with_traceback(None)

    async def admit(self, call: Call) -> None:
        """The last thing before a body runs, where the thread may have been lost or is to be handed on."""
        if (shift := self.program.shift) and call.past and self.on_divergence == "fail" and not call.recovering:
            self._check_steps(call, call.past)
        if shift and shift.is_over and call.past is None and call.node.name[0] != "$":
            self._hands_on = True
            await self.mailbox.wait(call, call.id, None, pauses=True)
        if (term := self.journal.committer.store.term()) != self._term or not term:
            self.journal.append((r.CLAIM, time(), self.turn.id, None))  # It changes nothing, but must pass the fence.
            await self.journal.commit()
            self._term = term

    def time_allowed(self, call: Call, timeout: float) -> float:
        """The first attempt at a queued call has spent some of its timeout on the wait for a worker."""
        if call.parent is not self._top:
            return timeout
        waited, self.waited = self.waited, 0.0
        return timeout - waited

    def cancel(self, *, by_caller: bool = False) -> None:
        self.halt(_Stop("cancelled", by_caller=by_caller))

    def pauses_for(self, deadline: float | None, in_place: float | None = None) -> bool:
        """Whether the run may pause rather than wait until then."""
        longest = self.in_place if in_place is None else min(self.in_place, in_place)
        return deadline is None or deadline - self.clock.now() > longest

    @property
    def has_listener(self) -> bool:
        audience = self.journal.committer.store.audience
        return bool(self.listener) or audience.expected or self.journal.lease.thread.thread_id in audience.of

    def token(self, call: Call, text: str) -> None:
        if not call.stopped:
            journal = self.journal
            event = StreamEvent("token", call.path, call.branch, text, call.node.name, journal.seq)
            journal.committer.store.audience.tell(journal.lease.thread.thread_id, event)
            if self.listener:
                self.listener.token(event)
            if journal.committed < journal.seq:  # It is held until the start of its own call is committed.
                self.loop.call_soon(journal.committer.flush)

    def halt(self, outcome: Call | _Stop | BaseException) -> None:
        """Ends the execution. Calls in flight are cancelled without a record, and a resume runs them again."""
        if not self.halted:
            if isinstance(outcome, ReplayDivergence) and self.program.shift and self._replays and self._is_running():
                outcome = CannotReplay(str(outcome))
            self.halted = True
            self._outcome.set_result(outcome)
            if self._top.children and self._top.children.open:
                stop(self._top, "halted")
            self._top.stopped = "halted"

    def notice_shutdown(self) -> None:
        """A loop that shuts down cancels every task at once, in no order. That withdraws nothing."""
        if self._top.task.cancelling() and self._owner and self._owner.cancelling():
            self.halt(asyncio.CancelledError())

    def on_loop(self, action: Callable[..., object], *arguments: Any) -> None:
        """Does it now or, from the thread of a sync node, on the loop's next turn."""
        if threading.get_ident() == self._thread:
            action(*arguments)
        elif not self.halted:
            self.loop.call_soon_threadsafe(action, *arguments)

    async def recorded(self, call_id: int) -> Recorded:
        """What the ledger says about a call by now."""
        journal, history = self.journal, self._reading.history
        await journal.commit()
        after = history.seq
        records = await journal.committer.read(journal.committer.store.read, journal.lease.thread.key, after)
        history.extend(records[history.seq - after :])
        return history.calls[call_id]

    def spend(self, record: Record, usage: Usage) -> None:
        if not self.halted:
            self.journal.append(record)
            self._usage += usage

    def summarise(self, status: Status = "running", wake_at: float | None = None) -> None:
        asking = len(self.questions.open) - len(self.mailbox.answers.keys() & self.questions.open)
        tokens = self._earlier_tokens + self._usage.total_tokens
        caller = self.journal.head.caller
        self.journal.summarise(Head(status, self.turn.id, asking, tokens, wake_at, self.mailbox.seen, caller))

    def _is_running(self) -> bool:
        """Whether the root call is open. An error that comes after that is a failure that it has recorded."""
        return bool(self._top.children and self._top.children.open)

    def _cannot_replay(self, error: RatoonError) -> None:
        self.on_loop(self.halt, CannotReplay(str(error)))

    def _check_steps(self, call: Call, past: Recorded) -> None:
        """A graph that lacks a node which the thread has reached would go past it."""
        steps = (each for each in past.children if each.via is not None and not (each.built_in or each.left))
        try:
            for name in {each.name for each in steps if each.has_work or not (each.failure or each.cancelled)}:
                call.node.find(name)
        except NodeNotFound as error:
            self._cannot_replay(error)
            raise

    async def _run_root(self) -> None:
        on_misfit.set(self._cannot_replay if self.program.shift else None)
        top = self._top
        root = Call(self, top, self.program.root, top.input, top.cells, top.schema, None)
        root.via, root.run_id = 0, self.turn.number
        children = children_of(top)
        children.check = check = _check_root
        if origin := self.turn.origin:  # It is a call of another thread, whose graph will follow its result.
            children.check = check = lambda name, output, steering: None
            children.prefix, root.run_id, root.branch = origin.prefix, origin.run_id, origin.branch
            root.via = 0 if origin.is_step else None
        try:
            root = await run_call(root, children)
            try:
                check(root.node.name, NONE, root.steering)
            except UnknownRouteTarget as error:
                refuse_result(root, error)
                raise
            self.halt(root)
        except BaseException as error:
            self.halt(error)  # `run` raises it, once the thread is let go.

    def _result(self, root: Call) -> bytes | None:
        if not self.turn.origin:
            return None
        writes = [(write.key, write.blob, write.adds) for write in root.writes]
        return pack([astuple(self._usage), None, root.output, root.steering, writes])

    def _reply(self, value: bytes | None) -> None:
        """Mails the outcome, with the commit that ends the turn, to the thread that this one runs a call for."""
        if origin := self.turn.origin:
            self.journal.reply(origin.key, (ANSWER, origin.call, value, ()))

    def _pause(self, waiting: bool) -> None:
        if waiting:
            try:
                questions, calls = self.questions.listed(), tuple(sorted(self.questions.waiting))
                wake_at = 0.0 if self._hands_on else min(self.mailbox.deadlines.values(), default=None)
                self.halt(_Stop("paused", questions, calls, writes_so_far(self._top), wake_at))
            except RatoonError as error:
                self.halt(error)

    def _end(self, stop: _Stop, blob: bytes) -> RunResult:
        # Nobody reads a worker's result, so a class that only the result needs must not hold the thread up.
        output = None if self.program.shift else decode(blob)
        progress = self.turn.progress.changes(stop.writes) if stop.status == "paused" else None
        record = r.status(self.turn.id, stop.status, questions=stop.calls, progress=progress, wake_at=stop.wake_at)
        self.journal.append(record)
        self.questions.open = set(stop.calls)
        self.summarise(stop.status, stop.wake_at)
        if stop.status != "paused":
            self.mailbox.clear_out()
        state = {} if self.program.shift else values_of(applied(self._top.cells, stop.writes, self._top.schema))
        thread_id, questions = self.journal.lease.thread.thread_id, list(stop.questions)
        return RunResult(thread_id, stop.status, output, state, questions, self._usage, None, moment(stop.wake_at))


def failed_reply(failure: Failure, *, overdue: bool = False) -> bytes:
    return pack([(), failure, None, None, (), overdue])


def writes_so_far(call: Call) -> Sequence[Write]:
    """What a waiting call would hand back if it and all below it finished now."""
    known = [*call.given, *(call.progress() if call.progress else ())]
    if call.progress and not call.requests:  # A held node's writes lack the state that came for its questions.
        return known
    return [*known, *(call.scope.so_far() if call.scope is not None else ()), *open_writes(call)]


def open_writes(call: Call) -> list[Write]:
    return [write for child in (call.children.open if call.children else ()) for write in writes_so_far(child)]


def _check_root(name: str, output: bytes, steering: Steering | None) -> None:
    routes, goto, goto_parent = steering or Steering()
    if targets := [target for target in goto or goto_parent or () if target != "END"]:
        raise UnknownRouteTarget(f"{name!r} has no parent graph in which to go to {targets[0]!r}.")
    if routes and goto is None:
        raise UnknownRouteTarget(f"The last node of {name!r} chose the route {routes[0]!r}, but no edge leaves it.")
