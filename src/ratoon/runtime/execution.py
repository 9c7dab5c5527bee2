"""One stretch of one turn, from `run` or `resume` to the next pause or end."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import time
from typing import Any, Literal, TypeAlias

from ratoon.core import records as r
from ratoon.core.errors import RatoonError, UnknownRouteTarget
from ratoon.core.failures import failure_of
from ratoon.core.history import History, Recorded
from ratoon.core.records import Record, Status, Steering
from ratoon.core.results import Question, RunResult, Usage
from ratoon.core.schema import Schema
from ratoon.core.state import Cells, Write, applied, values_of
from ratoon.core.values import NONE, Encoder, decode
from ratoon.runtime.call import Call, Runnable
from ratoon.runtime.children import stop
from ratoon.runtime.collector import Burst
from ratoon.runtime.lifecycle import refuse_result, run_call
from ratoon.runtime.listener import Listener
from ratoon.runtime.questions import Questions
from ratoon.runtime.replay import children_of
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Head

OnDivergence: TypeAlias = Literal["fail", "reuse", "rerun"]
_CLEAN_UP = 6.0


@dataclass(frozen=True)
class Program:
    """What a runner runs, and how."""

    root: Runnable
    schema: Schema
    encoder: Encoder
    max_depth: int
    model: Any
    as_node: Callable[[Any], Runnable]


@dataclass(frozen=True)
class _Pause:
    questions: list[Question]
    calls: tuple[int, ...]
    writes: Sequence[Write]


class Execution:
    halted = False

    def __init__(
        self,
        program: Program,
        journal: Journal,
        history: History,
        cells: Cells,
        on_divergence: OnDivergence,
        listener: Listener | None,
        burst: Burst,
    ) -> None:
        self.journal, self.on_divergence, self.listener = journal, on_divergence, listener
        self.burst = burst
        self.encoder, self.max_depth = program.encoder, program.max_depth
        self.model, self.as_node = program.model, program.as_node
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._program, self._history, self.turn = program, history, history.turns[-1]
        self._usage = self.turn.total
        self._earlier_tokens = journal.head.tokens - self._usage.total_tokens
        self._status: Status = "running"
        self._outcome: asyncio.Future[Call | _Pause | BaseException] = self.loop.create_future()
        self.questions = Questions(self)
        # The turn stands in as the root call's parent, so that the root is a call like any other.
        self._top = top = Call(self, None, Runnable(), self.turn.input or NONE, cells, program.schema, None)
        top.id, top.past, top.on_waiting = self.turn.id, self.turn, self._pause
        journal.on_error = self.halt

    async def run(self) -> RunResult:
        """The turn's input, or the answers, have been appended. The last record is left to the caller to commit."""
        self._owner = asyncio.current_task()
        self.summarise()
        await self.journal.commit()
        self._top.task = task = asyncio.create_task(self._run_root())
        try:
            outcome = await asyncio.shield(self._outcome)
        finally:
            self.halt(asyncio.CancelledError())
            if not task.done():
                await asyncio.wait([task], timeout=_CLEAN_UP)
        if isinstance(outcome, Call):
            self._record_status("completed", ())
            return self._result(outcome.writes, decode(outcome.output or NONE), [])
        if isinstance(outcome, _Pause):
            self._record_status("paused", outcome.calls, self.turn.progress.changes(outcome.writes))
            return self._result(outcome.writes, None, outcome.questions)
        if isinstance(outcome, RatoonError):
            self._record_status("failed", None, None, failure_of(outcome, self.turn.name))
        raise outcome.with_traceback(None) if isinstance(outcome, RatoonError) else outcome

    def halt(self, outcome: Call | _Pause | BaseException) -> None:
        """Ends the execution. Calls in flight are cancelled without a record, and a resume runs them again."""
        if not self.halted:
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
        journal, history = self.journal, self._history
        await journal.commit()
        after = history.seq
        records = await journal.committer.read(journal.committer.store.read, journal.lease.thread.key, after)
        history.extend(records[history.seq - after :])
        return history.calls[call_id]

    def spend(self, record: Record, usage: Usage) -> None:
        if not self.halted:
            self.journal.append(record)
            self._usage += usage

    def summarise(self) -> None:
        tokens = self._earlier_tokens + self._usage.total_tokens
        self.journal.summarise(Head(self._status, self.turn.id, len(self.questions.open), tokens))

    async def _run_root(self) -> None:
        top = self._top
        root = Call(self, top, self._program.root, top.input, top.cells, top.schema, None)
        root.via, root.run_id = 0, self.turn.number
        children = children_of(top)
        children.check = _check_root
        try:
            root = await run_call(root, children)
            try:
                _check_root(root.node.name, NONE, root.steering)
            except UnknownRouteTarget as error:
                refuse_result(root, error)
                raise
            self.halt(root)
        except BaseException as error:
            self.halt(error)  # `run` raises it, once the thread is let go.

    def _pause(self, waiting: bool) -> None:
        if waiting:
            try:
                writes = writes_so_far(self._top)
            except RatoonError as error:
                self.halt(error)
            else:
                self.halt(_Pause(self.questions.listed(), tuple(sorted(self.questions.waiting)), writes))

    def _record_status(self, status: Status, questions: tuple[int, ...] | None, *details: Any) -> None:
        self.journal.append((r.STATUS, time(), self.turn.id, status, questions, *details, None, None)[:7])
        self._status = status
        if questions is not None:
            self.questions.open = set(questions)
        self.summarise()

    def _result(self, writes: Sequence[Write], output: Any, questions: list[Question]) -> RunResult:
        state = values_of(applied(self._top.cells, writes, self._top.schema))
        return RunResult(self.journal.lease.thread.thread_id, self._status, output, state, questions, self._usage)


def writes_so_far(call: Call) -> Sequence[Write]:
    """What a waiting call would hand back if it and all below it finished now."""
    if call.progress:
        return call.progress()
    return [*(call.scope.so_far() if call.scope is not None else ()), *open_writes(call)]


def open_writes(call: Call) -> list[Write]:
    return [write for child in (call.children.open if call.children else ()) for write in writes_so_far(child)]


def _check_root(name: str, output: bytes, steering: Steering | None) -> None:
    routes, goto, goto_parent = steering or Steering()
    if targets := [target for target in goto or goto_parent or () if target != "END"]:
        raise UnknownRouteTarget(f"{name!r} has no parent graph in which to go to {targets[0]!r}.")
    if routes and goto is None:
        raise UnknownRouteTarget(f"The last node of {name!r} chose the route {routes[0]!r}, but no edge leaves it.")
