"""From a request to its result: take the thread, begin its turn or go on with it, execute, and let it go.

Whatever was read of a thread before it was owned may be out of date, so each step looks again once it owns it.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from time import monotonic, time
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ratoon.engine.answering import Answers
from ratoon.engine.caught import records_to_retry
from ratoon.engine.execution import Execution
from ratoon.engine.listener import Listener
from ratoon.engine.repeats import check_same_request
from ratoon.engine.runnable import CallSpec
from ratoon.engine.thread_state import ThreadState
from ratoon.engine.turn import Program, TurnRun
from ratoon.errors import ThreadBusy, UsageError
from ratoon.ledger.failures import error_of
from ratoon.ledger.history import History
from ratoon.ledger.records import OnDivergence, StatusChanged
from ratoon.ledger.results import RunResult
from ratoon.stores.committer import POLL, Committer
from ratoon.stores.journal import Journal, owning
from ratoon.stores.protocol import ThreadInfo, not_found

Retry: TypeAlias = Literal["failed"]
_SAME_REQUEST = 2.0
"""How long a request waits for an owner that has recorded no turn yet, and so may be the same request."""


class Input(NamedTuple):
    blob: bytes
    state: Mapping[str, Any]
    request_id: str | None
    later: bool
    """Whether the turn is only recorded, for another to run."""


class _Moved(Exception):
    """Somebody else got to the thread first, and did what this step was for."""


@dataclass(slots=True)
class Driver:
    """Owns one call of `run` or `resume`."""

    program: Program
    committer: Committer
    thread_id: str
    listener: Listener | None
    on_divergence: OnDivergence = "fail"
    _seq: int = 0
    """That of the last record that it wrote."""

    async def run(self, given: Input) -> RunResult[Any]:
        """On a thread that may exist already."""
        began = monotonic()
        # Looking first spares a busy thread a claim, but over a network it costs as much as the claim itself.
        looks_first = given.request_id is not None or not self.committer.store.remote
        while True:
            if looks_first and (thread := await self._find()):
                if turn := await self._turn_of(thread, given):
                    return await self._repeated(thread, turn, given)
                self._check_may_start(thread)
            try:
                return await self.start(given)
            except _Moved:
                continue
            except ThreadBusy:
                if given.request_id is None or self._seq or monotonic() - began > _SAME_REQUEST:
                    raise
                await asyncio.sleep(POLL)

    async def start(self, given: Input) -> RunResult[Any]:
        program, root = self.program, self.program.root
        async with owning(self.committer, self.thread_id, root.name) as journal:
            if (thread := journal.thread).head.turn:
                if await self._turn_of(thread, given):
                    raise _Moved
                self._check_may_start(thread)
            before = await program.load_owned(journal)
            record, state, snapshot = before.next_turn(
                root.name, given.blob, given.state, given.request_id, program.encoder
            )
            if root.check_input:
                first = CallSpec(root, given.blob, state.cells, state.schema, None)
                root.check_input(first, f"{root.name}@{record.number}", program)
            turn = self._seq = journal.append(record)
            journal.save(snapshot, *([] if given.request_id is None else [(given.request_id, turn)]))
            if given.later:
                journal.summarise(thread.head._replace(status="running", turn=turn, wake_at=0.0))
                return RunResult(self.thread_id, "running")
            result = await self._execute(journal, state)
        return result if result.status == "completed" else await self._caught_up(result)

    async def resume(self, thread: ThreadInfo, answers: Answers, retry: Retry | None) -> RunResult[Any]:
        check_workflow(self.program, thread)
        if thread.has_ended:
            state = await self.program.load(self.committer, thread)
            await answers.post(self.committer, state.loaded)
            return state.result()
        return await self._caught_up(await self._go_on(answers, retry=retry))

    async def _go_on(
        self, answers: Answers | None, still: Callable[[Journal], bool] = bool, retry: Retry | None = None
    ) -> RunResult[Any]:
        async with owning(self.committer, self.thread_id) as journal:
            state = await self.program.load_owned(journal, whole=bool(retry))
            if not still(journal):
                raise _Moved
            while answers and not await answers.post(self.committer, state.loaded):
                shape = b"" if retry else self.program.bookmarks_rest_on
                state = await self.program.load(self.committer, await self._info(), shape)
            if journal.thread.has_ended:
                return state.result()
            for record in records_to_retry(state.loaded.turn) if retry else ():
                journal.append(record)
                state.loaded.history.apply(record, time())
            self._seq = journal.append(StatusChanged(journal.head.turn, "running"))
            return await self._execute(journal, state)

    async def _execute(self, journal: Journal, state: ThreadState) -> RunResult[Any]:
        execution = Execution(self.program, journal, state.loaded, self.on_divergence, self.listener)
        result = await TurnRun(self.program, execution, state).run()
        self._seq = journal.seq
        return result

    async def _caught_up(self, result: RunResult[Any]) -> RunResult[Any]:
        """Mail that came just as the run paused was meant for this executor, so it goes on."""
        while result.status == "paused" and not self.program.dry_run:
            thread, paused_at = await self._find(), self._seq
            if not (thread and thread.status == "paused" and thread.has_news):
                break
            try:
                result = await self._go_on(None, lambda journal: journal.seq == self._seq)
            except (ThreadBusy, _Moved):
                if self._seq != paused_at:
                    raise
                break  # Somebody else has seen to it.
        if result.status == "cancelled":
            return (await self.program.load(self.committer, await self._info())).result()
        return result

    async def _repeated(self, thread: ThreadInfo, turn: int, given: Input) -> RunResult[Any]:
        check_workflow(self.program, thread)
        first, *_ = await self.committer.read(self.committer.store.read, thread.key, turn - 1)
        check_same_request(first, given.blob, given.state, self.program.schema)
        if given.later:
            return RunResult(self.thread_id, thread.status)
        while thread.head[:2] == ("running", turn):
            try:  # The first request may have died with its process.
                result = await self._go_on(None, lambda journal: journal.head[:2] == ("running", turn))
                return await self._caught_up(result)
            except (ThreadBusy, _Moved):
                await asyncio.sleep(POLL)
                thread = await self._info()
        state = await self.program.load(self.committer, thread)
        if state.loaded.turn.id != turn:
            rows = await self.committer.read(self.committer.store.read, thread.key, 0)
            end = next(each.id for each in History(0, rows).turns if each.id > turn)
            state = self.program.state_of(replace(state.loaded, history=History(0, rows[: end - 1]), snapshot=None))
        if failure := state.loaded.turn.failure:
            error = error_of(failure)
            error.thread_id = self.thread_id
            raise error
        return state.result()

    async def _find(self) -> ThreadInfo | None:
        return await self.committer.read(self.committer.store.find, self.thread_id)

    async def _info(self) -> ThreadInfo:
        if (thread := await self._find()) is None:
            raise not_found(self.thread_id, self.committer.store)
        return thread

    async def _turn_of(self, thread: ThreadInfo, given: Input) -> int:
        if given.request_id is None:
            return 0
        return await self.committer.read(self.committer.store.request, thread.key, given.request_id)

    def _check_may_start(self, thread: ThreadInfo) -> None:
        if not thread.has_ended:
            answers = ", answers" if thread.head.questions else ""
            raise ThreadBusy(
                f"The thread {thread.thread_id!r} is unfinished ({thread.status}), so it cannot take a new input. "
                f"Go on with `runner.resume({thread.thread_id!r}{answers})`, end it with `runner.cancel`, "
                "or use another id."
            )
        check_workflow(self.program, thread)


def check_workflow(program: Program, thread: ThreadInfo) -> None:
    if thread.workflow != program.root.name:
        raise UsageError(
            f"The thread {thread.thread_id!r} belongs to the workflow {thread.workflow!r}, not to "
            f"{program.root.name!r}. Use another thread id, or keep the workflow's name."
        )


def check_resume_options(on_divergence: object, retry: object) -> None:
    if on_divergence not in get_args(OnDivergence):
        raise UsageError(f"on_divergence is 'fail', 'reuse' or 'rerun', not {on_divergence!r}.")
    if retry not in (None, *get_args(Retry)):
        raise UsageError(f"retry is 'failed' or None, not {retry!r}.")
