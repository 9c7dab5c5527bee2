"""Runs a turn's root call to the next pause or end, and says what came of it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from ratoon.asyncio_internals import start_task
from ratoon.engine.call import Call
from ratoon.engine.cancelling import withdraw_calls_of
from ratoon.engine.caught import ADVICE, records_to_retry
from ratoon.engine.execution import Execution
from ratoon.engine.lifecycle import run_call
from ratoon.engine.memory import changes_taken_back, changes_to_memory, has_to_recall, recall, remember
from ratoon.engine.outcome import Outcome
from ratoon.engine.parking import park_below
from ratoon.engine.program import Program
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.engine.thread_state import ThreadState, without_temporary
from ratoon.engine.undoing import Undoer
from ratoon.errors import (
    Damaged,
    NodeFailed,
    RatoonError,
    ReplayDivergence,
    StateConflict,
    UnknownRouteTarget,
    UnsupportedValue,
    UsageError,
)
from ratoon.ledger.checkpoint import Checkpoint
from ratoon.ledger.failures import failure_of
from ratoon.ledger.mail import Cancel
from ratoon.ledger.past import Bookmark
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import Bookmarked, Filled, Refused, Status, Steering, Totals
from ratoon.ledger.resets import undoable_in
from ratoon.ledger.results import Question, RunResult, moment
from ratoon.ledger.writes import Write
from ratoon.state.cells import EMPTY, Cells, values_of
from ratoon.state.reducer_changes import changed_totals, check_paused_totals
from ratoon.state.schema import Schema, applied
from ratoon.stores.protocol import Snapshot
from ratoon.values.codec import NONE, decode
from ratoon.values.misfit import misfit, on_misfit

_CLEAN_UP = 6.0
_RECORDS_PER_BOOKMARKED = 256
_TURN = Runnable("$turn", run_call)
"""What the top of the tree stands for. Its body is never started."""


class CannotReplay(Exception):
    """A worker's code does not fit what the thread has on record. The text says how."""


class _Pause(NamedTuple):
    questions: dict[int, Question]
    writes: list[Write]
    wake_at: float | None
    bookmarks: dict[int, Bookmark] | None = None


class TurnRun:
    """Owns the top of the tree of calls. To the root it is a graph with one step."""

    _was_cut_short = True

    def __init__(self, program: Program, execution: Execution, state: ThreadState) -> None:
        self._program, self._execution, self._turn = program, execution, execution.turn
        self._replays, self._state = bool(self._turn.children), state

    def _make_top(self) -> Call:
        state, turn, origin = self._state, self._turn, self._turn.origin
        run_id, branch = (origin.run_id, origin.branch) if origin else (turn.number, None)
        via = 0 if origin is None or origin.is_step else None
        root, blob, upstream = self._program.root, turn.start.input or NONE, origin.upstream if origin else None
        self._spec = CallSpec(root, blob, state.cells, state.schema, branch, False, run_id, via, upstream=upstream)
        return Call.of_turn(self._execution, CallSpec(_TURN, NONE, self._spec.cells, state.schema, None))

    async def run(self) -> RunResult[Any]:
        """The record that begins or resumes the turn has been appended. The last is left to the caller to commit."""
        execution, journal = self._execution, self._execution.journal
        execution.writer.summarise()
        if has_to_recall(execution):
            await recall(execution, self._state)
        top = self._top = self._make_top()
        if self._turn.has_undo:
            Undoer.of(execution).note_root(Call(execution, top, self._spec))
        if self._state.loaded.outdates_checkpoint:
            journal.save(self._state.loaded.snapshot)
        if self._state.fills:
            execution.writer.note_classes(blob for _, blob, _ in self._state.fills)
            journal.append(Filled(self._turn.id, self._state.fills))
            await journal.commit()
        # A worker's crashes are counted by this record, and a lease may have run out while the ledger was read.
        if journal.committed < self._turn.id or self._program.worker or execution.store.remote:
            await journal.commit()
        try:
            if execution.undoer and (ending := await execution.undoer.go_on()):
                return await self._end(await execution.undoer.at_end(ending))
            await self._run_calls(top)
            ending = execution.ended.result()
            return await self._end(await execution.undoer.at_end(ending) if execution.undoer else ending)
        finally:
            if execution.undoer:
                await execution.undoer.stop()

    async def _run_calls(self, top: Call) -> None:
        execution, journal = self._execution, self._execution.journal
        top.run_in(start_task(self._run_root()))
        self._stopped: asyncio.Future[None] = execution.loop.create_future()
        top.watch(self._pause)
        execution.on_halt(self._stop_calls)
        if execution.mailbox.cancel:
            execution.halt(execution.mailbox.cancel)
        execution.committer.watch(journal.thread.key, execution.notice_mail)
        try:
            if not execution.halted:
                await self._stopped
        finally:
            execution.committer.unwatch(journal.thread.key, execution.notice_mail)
            execution.halt(asyncio.CancelledError())
            if not top.task.done():
                await asyncio.wait([top.task], timeout=_CLEAN_UP)

    async def _end(self, ending: Outcome | _Pause | Cancel | BaseException) -> RunResult[Any]:
        execution, writer = self._execution, self._execution.writer
        cells = EMPTY
        if isinstance(ending, Outcome | _Pause):
            cells = applied(self._spec.cells, ending.writes, self._spec.schema)
            # Other threads must not see what may yet be undone.
            is_held_back = execution.undoer and isinstance(ending, _Pause)
            if not is_held_back and (
                changes := changes_to_memory(self._state, cells, ending.writes, execution.memory)
                + changes_taken_back(self._state, ending.writes, execution.memory)
            ):
                try:
                    await remember(execution, changes)
                except (StateConflict, UsageError, UnsupportedValue) as error:
                    ending = error
        if isinstance(ending, Outcome):
            # Nobody reads a worker's result, so a class that only the result needs must not hold the thread up.
            output = None if self._program.worker else decode(ending.output)
            writer.complete(ending, self._state.totals(cells, ending.writes, is_end=True), execution.memory)
            cells = without_temporary(cells, self._turn, ending.writes)
            return self._result("completed", output, _Pause({}, [], None), cells)
        if isinstance(ending, _Pause):
            checkpoint = self._checkpoint(ending.bookmarks) if ending.bookmarks else None
            totals = self._state.totals(cells, ending.writes, is_end=False)
            writer.pause(ending.wake_at, list(ending.questions), ending.writes, totals)
            if checkpoint:
                execution.journal.save(Snapshot.of(execution.journal.seq, checkpoint))
            return self._result("paused", None, ending, cells)
        if isinstance(ending, Cancel):
            if execution.store.remote:  # Whoever cancelled it may have missed a call that was just being sent off.
                await withdraw_calls_of(execution.committer, execution.journal.thread.key)
            writer.cancel(by_caller=ending.by_caller, totals=await self._keep_finished())
            return self._result("cancelled", None, _Pause({}, [], None), self._spec.cells)
        if execution.unread and ending is execution.unread.error:  # No node is to blame, so no failure is recorded.
            raise CannotReplay(str(ending)) if self._program.worker and isinstance(ending, Damaged) else ending
        if isinstance(ending, ReplayDivergence) and self._program.worker and self._replays and self._was_cut_short:
            raise CannotReplay(str(ending))
        if isinstance(ending, RatoonError):
            failure = failure_of(ending, self._turn.name)
            if (
                execution.has_caught
                and not self._was_cut_short
                and records_to_retry(await execution.recorded(self._turn.id))
            ):
                failure = failure._replace(message=f"{failure.message}\n{ADVICE}")
                if isinstance(ending, NodeFailed):
                    ending.advice = ADVICE
                else:
                    ending.args = (failure.message,)
            writer.fail(failure, totals=await self._keep_finished())
            raise ending.with_traceback(None)
        raise ending

    async def _keep_finished(self) -> Totals | None:
        """What has finished stays in the thread's state, and goes to memory, if the turn goes no further.

        Returns the totals to record.
        """
        execution, state = self._execution, self._state
        if execution.memory.touched or self._turn.given_keys:
            with suppress(RatoonError):  # A conflict comes up again if the turn is resumed.
                writes = state.kept_writes(cast(Turn, await execution.recorded(self._turn.id)))
                changes = changes_to_memory(state, applied(state.cells, writes, state.schema), writes, execution.memory)
                if changes and not (execution.undoer and undoable_in([self._turn], self._turn)):
                    await remember(execution, changes)
        if self._spec.schema.has_reducers:
            with suppress(RatoonError):  # The error that ends the turn matters more.
                await self._execution.recorded(self._turn.id)
                return self._state.totals_if_cut_short()
        return None

    def _checkpoint(self, bookmarks: dict[int, Bookmark]) -> Checkpoint:
        journal, last = self._execution.journal, self._state.loaded.checkpoint
        made = self._state.checkpoint(self._program.bookmarks_rest_on, bookmarks)
        if journal.seq // _RECORDS_PER_BOOKMARKED > (last.seq if last else self._turn.id) // _RECORDS_PER_BOOKMARKED:
            journal.append(Bookmarked(self._turn.id, made.shape, made.bookmarks))
        return made

    def _result(self, status: Status, output: Any, at: _Pause, cells: Cells) -> RunResult[Any]:
        execution = self._execution
        state = {} if self._program.worker else values_of(cells, is_strict=bool(execution.settings.dry_run))
        thread_id, questions = execution.journal.thread.thread_id, list(at.questions.values())
        writer, wake_at = execution.writer, moment(at.wake_at)
        usage = writer.usage, None, wake_at, writer.thread_usage
        return RunResult(thread_id, status, output, state, questions, *usage, execution.journal.thread.queued)

    async def _run_root(self) -> None:
        execution = self._execution
        on_misfit.set(self._cannot_replay if self._program.worker else None)
        self._top.open_children().run_as_graph(self)
        try:
            if self._turn.totals and execution.on_divergence == "fail":
                changed = changed_totals(self._turn.totals, self._spec.schema)
                check_paused_totals(changed, self._spec.schema, self._cells_at_last_pause)
            outcome = await run_call(root := Call(execution, self._top, self._spec))
            follow(root, outcome)
            execution.halt(outcome)
        except BaseException as error:
            execution.halt(error)  # `run` raises it, once the thread is let go.

    def _cells_at_last_pause(self, schema: Schema) -> Cells:
        cells = ThreadState(self._state.loaded, schema, self._program.shares_state).cells
        return applied(cells, self._turn.progress.writes(), schema)

    def _stop_calls(self) -> None:
        # An error that comes once the root has ended is a failure that it has recorded.
        self._was_cut_short = bool(self._top.children and self._top.children.open)
        if self._was_cut_short:
            self._top.stop("halted")
        self._top.move("halted")
        if not self._stopped.done():  # After the calls' tasks, so that those have mostly ended when `run` wakes.
            self._stopped.set_result(None)

    def _cannot_replay(self, error: RatoonError) -> None:
        self._execution.on_loop(self._execution.halt, CannotReplay(str(error)))

    def _pause(self, waiting: bool) -> None:
        if waiting:
            execution = self._execution
            try:
                wake_at = min(execution.mailbox.deadlines.values(), default=None)
                questions, writes = execution.questions(), list(self._top.writes_so_far())
                self.note_totals(self._spec.schema)
                if not self._turn.origin:
                    park_below(self._top)
                execution.halt(_Pause(questions, writes, wake_at, self.bookmarks()))
            except RatoonError as error:
                execution.halt(error)

    def targets(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        gotos = (steering.goto or steering.goto_parent or ()) if steering else ()
        # The graph of a remote call's caller follows its result.
        if not self._turn.origin and (targets := [target for target in gotos if target != "END"]):
            raise UnknownRouteTarget(f"{node!r} has no parent graph in which to go to {targets[0]!r}.")
        return ()

    def in_order(self, steps: list[Call]) -> list[Call]:
        return steps

    def writes_so_far(self, unfinished: list[Write]) -> Sequence[Write]:
        return unfinished

    def step_waits(self, step: Call) -> None:
        """Nothing else is left to run, so the turn pauses."""
        self._top.wait_with(step)

    def note_wait_in(self, step: int) -> None:
        """It has no steps to count."""

    def note_totals(self, root: Schema) -> None:
        """Has every graph do so. The turn's own go with its pause."""
        for call in (calls := list(self._top.open_children().open)):
            if call.children:
                calls += call.children.open
                if call.children.graph:
                    call.children.graph.note_totals(root)

    def bookmarks(self) -> dict[int, Bookmark]:
        """None unless a checkpoint is due."""
        execution = self._execution
        if execution.undoer:  # An undo needs the records of the past steps, and a resume may go back to them.
            return {}
        if execution.halted or self._turn.origin or not self._state.is_checkpoint_due(execution.journal.seq):
            return {}
        root = next(iter(self._top.open_children().open), None)
        graph = root.children.graph if root and root.children else None
        return graph.bookmarks() if graph and self._program.bookmarks_rest_on else {}


def follow(step: Call, outcome: Outcome) -> Sequence[str]:
    """Where a step's outcome leads. If nowhere, mending either the node or the edges lets a resume go on."""
    assert step.parent and step.parent.children and step.parent.children.graph
    try:
        return step.parent.children.graph.targets(step.node.name, outcome.output, outcome.steering)
    except UnknownRouteTarget as error:
        if step.record and step.record.output is not None and not step.record.refused:
            misfit(error)  # The code that recorded the result may have the edge.
        if not step.execution.halted:
            step.execution.journal.append(Refused(step.id))
        raise
