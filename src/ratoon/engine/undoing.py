"""When finished calls are undone: once a call above them has failed for good or was left unfinished, or at a cancel.

The way of it, for one *scope*, which is such a call or the whole turn::

    record that it has begun ─> find the undos ─> run each, last finished first ─> reset the calls, and record the end

Until the end is on record, a resume runs nothing else. Undo calls have a task and an execution of their own, so
neither a parent that stops waiting, nor a pause, nor a cancel cuts one off.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ratoon.engine.aside import WAITS, AsideParent, run_aside
from ratoon.engine.call import Call
from ratoon.engine.execution import Execution, UndoTracker
from ratoon.engine.late_results import record_late_replies, record_late_return
from ratoon.engine.runnable import CallSpec, UndoFunction
from ratoon.engine.undo_search import find_undos
from ratoon.errors import RatoonError, ReplayDivergence, StoreError, UnsupportedValue, UsageError
from ratoon.ledger import records as r
from ratoon.ledger.failures import error_of, failure_of
from ratoon.ledger.mail import Cancel
from ratoon.ledger.recorded import UNDO, Recorded
from ratoon.ledger.resets import every_child, ids_upwards, may_need_undoing, resets_after, undoable_in
from ratoon.state.schema import applied
from ratoon.values.codec import NONE

_NOT_THE_NODES_FAULT = (StoreError, ReplayDivergence, UnsupportedValue)
"""The store or the code has to be mended, and then the turn goes on where it was."""


class Undoer:
    """Owns the calls of one stretch that are, or lead to, undoable ones, and the tasks that undo them."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._turn, self._journal = execution, execution.turn, execution.journal
        self._known: dict[int, Call] = {}
        self._unfinished: dict[int, set[int]] = {}
        """By parent, the children with something to undo in them that have not handed it a result."""
        self._holders: set[int] = set()
        self._acted: set[int] = set()
        self._tasks: dict[asyncio.Task[None], set[int]] = {}
        """Each with the ids of its scopes and of the calls above them."""
        self._on_threads: dict[int, tuple[Call, Future[Any]]] = {}
        """The undoable calls that were cancelled while their sync body ran, each with that body."""
        self._error: BaseException | None = None
        self._is_dry = bool(execution.settings.dry_run)
        failing = self._turn.failing.items() if execution.settings.worker else ()
        self._failing = {call.id: failure for call, (seq, failure) in failing if call.called_again_at < seq}
        for record in may_need_undoing([self._turn], self._turn):
            while record.parent and record.id not in self._holders:
                self._hold(record.id, record.parent.id, is_finished=record.output is not None and not record.withdrawn)
                record = record.parent

    @classmethod
    def of(cls, execution: Execution) -> UndoTracker:
        if (undoer := execution.undoer) is None:
            execution.set_undoer(undoer := cls(execution))
        return undoer

    # What the calls tell it.

    def note_root(self, call: Call) -> None:
        if root := self._turn.root:
            call.match(root)
            self._known[root.id] = call

    def note_replayed(self, call: Call) -> None:
        self._known[call.id], record = call, call.record
        if record and record.output is not None and not (record.has_undo_mark or record.withdrawn or record.fell_back):
            self.note_finished(call)  # A deploy has given its node an undo.

    def note_started(self, call: Call) -> None:
        if call.node.undo and call.node.is_sent_off:
            self._journal.append(r.Undoable(call.id, call.node.undo.label))
            self._hold_with_ancestors(call, is_finished=False)

    def note_thread_left(self, call: Call, body: Future[Any]) -> None:
        """It no longer waits for its sync body. One that is past its own timeout may never return."""
        has_begun = body.running() or (body.done() and not body.cancelled())
        if has_begun and call.state != "timed_out" and (call.stopped or call.task.cancelling()):
            self._on_threads[call.id] = call, body
            self._hold_with_ancestors(call, is_finished=False)

    def note_acted(self, call: Call) -> None:
        """Its work is done, though it may yet fail. As if it had finished, that is undone only with a call above."""
        self._acted.add(call.id)
        if undo := call.node.undo:
            self._journal.append(r.Undoable(call.id, undo.label, NONE))
            self._hold_with_ancestors(call, is_finished=False)

    def note_finished(self, call: Call) -> None:
        self._on_threads.pop(call.id, None)
        if call.spec.node.undo and not call.node.undo:
            self._journal.append(r.Undoable(call.id, None))
        elif undo := call.node.undo:
            self._journal.append(r.Undoable(call.id, undo.label))
            self._hold_with_ancestors(call, is_finished=True)
        self._unfinished.get(call.start.parent, set()).discard(call.id)

    def note_unused(self, call: Call) -> None:
        """Its parent had stopped waiting just before it finished."""
        if call.id in self._holders:
            self._hold(call.id, call.start.parent, is_finished=False)

    def held_back_failure(self, call: Call) -> RatoonError | None:
        """What it was about to fail with when its last worker stopped. Only a person's resume runs it afresh."""
        failure = self._failing.pop(call.id, None)
        return error_of(failure) if failure else None

    async def before_finish(self, call: Call) -> None:
        """What it has cancelled, or left behind, will never be of use."""
        if (left := self._unfinished.get(call.id)) and not self._is_dry:
            await self._wait(self._start(sorted(left), call))

    async def after_failure(self, call: Call, error: RatoonError, *, is_for_good: bool) -> None:
        """Its children have stopped. It neither tries again nor hands on the error while an undo runs below it."""
        if call.id not in self._holders or self._is_dry or self._execution.halted:
            return
        undoes = is_for_good and call.id not in self._acted and not isinstance(error, _NOT_THE_NODES_FAULT)
        try:
            await self._wait(self._start([call.id] if undoes else [], call, error))
        except asyncio.CancelledError:
            if not self._execution.halted and call.parent:
                self._journal.append(r.Cancelled(call.id, not call.parent.stopped))
            raise
        if undoes:
            self._unfinished.get(call.start.parent, set()).discard(call.id)

    def times_undone(self, parent: int, name: str, run_id: int | str) -> int:
        """How many of the parent's calls with that explicit run id have had their children undone."""
        record = self._execution.as_last_read(parent)
        calls = every_child(record) if record else ()
        return sum(bool(each.reopened_at) and (each.name, each.start.run_id) == (name, run_id) for each in calls)

    def _hold_with_ancestors(self, call: Call, *, is_finished: bool) -> None:
        for each in (call, *call.ancestors()):
            self._known[each.id] = each
            self._hold(each.id, each.start.parent, is_finished=is_finished and each is call)

    def _hold(self, call: int, parent: int, *, is_finished: bool) -> None:
        self._holders.add(call)
        if not is_finished:
            self._unfinished.setdefault(parent, set()).add(call)

    # What the turn asks of it.

    async def go_on(self) -> Any:
        """Finishes the undoing that an earlier stretch began. Returns how this one ends, if the root is not to run."""
        if self._turn in self._turn.undoing:
            return Cancel(self._turn.id)
        if self._turn.undoing and not (self._execution.mailbox.cancel or self._is_dry):
            await self._start([each.id for each in self._turn.undoing])
        return self._error

    async def at_end(self, ending: Any) -> Any:
        """The turn's calls have stopped. Returns how the stretch ends after all."""
        is_cancel = isinstance(ending, Cancel)
        is_cut_off = isinstance(ending, BaseException) and not isinstance(ending, RatoonError)
        if is_cut_off or (is_cancel and not ending.undoes):
            await self.stop()
            return ending
        self._execution.halt(ending)
        if self._tasks:
            await asyncio.wait(self._tasks)
        if is_cancel and self._is_dry:
            await self._execution.recorded(self._turn.id)
            await find_undos(self._execution, self._known, undoable_in([self._turn], self._turn))
        elif is_cancel:
            self._execution.writer.begin_cancel()
            if not self._error:
                await self._start([self._turn.id])
        if self._on_threads and not isinstance(ending, StoreError):  # A later stretch may have to undo them.
            await self._record_late_returns([await self._execution.recorded(self._turn.id)])
        return self._error or ending

    async def stop(self) -> None:
        """The process is to let the thread go. The undo calls in flight run again, as after a crash."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    # Undoing.

    def _start(self, scopes: list[int], at: Call | None = None, cause: RatoonError | None = None) -> asyncio.Task[None]:
        """It comes after those that are under way below that call."""
        earlier = [task for task, above in self._tasks.items() if at and at.id in above]
        task = asyncio.create_task(self._undo_or_halt(scopes, earlier, cause))
        self._tasks[task] = {each.id for each in (at, *at.ancestors())} if at else set()
        task.add_done_callback(self._tasks.pop)
        return task

    async def _wait(self, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task])
        if self._execution.halted:
            raise asyncio.CancelledError

    async def _undo_or_halt(self, ids: list[int], earlier: list[asyncio.Task[None]], cause: RatoonError | None) -> None:
        """A failed undo ends the run, or a parent could catch that and go on as if all were undone."""
        try:
            if earlier:
                await asyncio.wait(earlier)
            if ids and not self._error:
                await self._undo([await self._execution.recorded(each) for each in ids], cause)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            if isinstance(error, RatoonError) and not isinstance(error, StoreError):
                if cause:
                    self._journal.append(r.Failed(ids[0], *failure_of(cause, self._known[ids[0]].path)))
                error = _explained(error, cause, self._turn.name)
            self._error = self._error or error
            self._execution.halt(error)

    async def _undo(self, scopes: Sequence[Recorded], cause: RatoonError | None) -> None:
        execution, journal, turn = self._execution, self._journal, self._turn
        if not (may_need_undoing(scopes, turn) or turn.undoing or self._threads_under(scopes)):
            return
        for scope in scopes:
            if scope not in turn.undoing:
                journal.append(r.Undoing(scope.id, False, failure_of(cause, scope.path) if cause else None))
        await journal.commit()
        await record_late_replies(execution, scopes)
        await self._record_late_returns(scopes)
        records = undoable_in(scopes, turn)
        found = await find_undos(execution, self._known, [each for each in records if not each.is_undone])
        for record, (undo, spec) in found.items():
            await self._run(record, undo, spec)
        await execution.recorded(turn.id)
        for reset in resets_after(records, scopes, turn):
            journal.append(reset)
            self._acted.discard(reset.call)
            if isinstance(reset, r.Cancelled):
                execution.writer.close_question(reset.call)
        ids = {scope.id for scope in scopes}
        for each in turn.undoing:
            if each is not turn and not ids.isdisjoint(ids_upwards(each)):
                journal.append(r.Undoing(each.id, True))
        await execution.recorded(turn.id)

    def _threads_under(self, scopes: Sequence[Recorded]) -> list[int]:
        ids, record_of = {scope.id for scope in scopes}, self._execution.as_last_read
        return [each for each in self._on_threads if not ids.isdisjoint(ids_upwards(record_of(each)))]

    async def _record_late_returns(self, scopes: Sequence[Recorded]) -> None:
        if late := [self._on_threads.pop(each) for each in self._threads_under(scopes)]:
            await asyncio.gather(*(record_late_return(call, body) for call, body in late))
            await self._execution.recorded(self._turn.id)

    async def _run(self, record: Recorded, undo: UndoFunction, of_call: CallSpec) -> None:
        """The undo sees the state as the call left it. What it writes goes nowhere."""
        assert record.undoable
        settings = replace(self._execution.settings, worker=None, longest_wait=None)
        execution, node, schema = self._execution.aside(settings), undo.runnable(settings), of_call.schema
        if record.undo_call:
            node = replace(node, name=record.undo_call.name)
        cells = applied(of_call.cells, record.writes, schema)
        spec = CallSpec(node, record.undoable.output, cells, schema, record.start.branch, run_id=UNDO)
        top = AsideParent(execution, None, of_call, self._turn)
        ending = await run_aside(AsideParent(execution, top, of_call, record), spec, record.undo_call)
        if ending is WAITS:
            await execution.recorded(self._turn.id)
            for question in self._turn.open.values():
                if record.id in ids_upwards(question):
                    execution.writer.withdraw(question.id)
            raise UsageError(
                f"{record.path}/{node.name}@{UNDO} waits for an answer, a message or another queue, but an undo cannot "
                "pause. Do that in the workflow, after catching the failure."
            )
        if isinstance(ending, asyncio.CancelledError):
            raise RatoonError(f"{record.path}/{node.name}@{UNDO} was cancelled.")
        if isinstance(ending, BaseException):
            raise ending


def _explained(error: RatoonError, cause: RatoonError | None, path: str) -> RatoonError:
    why = f" They were being undone because {cause}" if cause else ""
    failure = failure_of(error, path)
    advice = f"Not all calls have been undone yet. Resume or cancel the thread to go on with that.{why}"
    explained = error_of(failure._replace(message=f"{failure.message}\n{advice}"))
    explained.__cause__ = error.__cause__
    return explained
