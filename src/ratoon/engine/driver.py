"""From a request to its result: take the thread, begin its turn or go on with it, execute, and let it go.

Whatever was read of a thread before it was owned may be out of date, so each step looks again once it owns it.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from ratoon.engine.answering import Answers
from ratoon.engine.collector import Burst
from ratoon.engine.execution import Execution
from ratoon.engine.listener import Listener
from ratoon.engine.loading import Ledger
from ratoon.engine.owner import owning
from ratoon.engine.program import OnDivergence, Program
from ratoon.engine.reading import Reading
from ratoon.errors import ThreadBusy, UsageError
from ratoon.ledger import records as r
from ratoon.ledger.failures import error_of
from ratoon.ledger.results import RunResult
from ratoon.stores.committer import POLL, Committer
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import ThreadInfo, not_found

_PATIENCE = 2.0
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
    """Serves one call of `run` or `resume`."""

    program: Program
    committer: Committer
    thread_id: str
    listener: Listener | None
    on_divergence: OnDivergence = "fail"
    _seq: int = 0
    """That of the last record that it wrote."""

    async def run(self, given: Input) -> RunResult:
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
                if given.request_id is None or self._seq or monotonic() - began > _PATIENCE:
                    raise
                await asyncio.sleep(POLL)

    async def start(self, given: Input) -> RunResult:
        with closing(Burst.among(self.committer.backlog)) as burst:
            async with owning(self.committer, self.thread_id, self.program.root.name) as journal:
                if (thread := journal.lease.thread).head.turn:
                    if await self._turn_of(thread, given):
                        raise _Moved
                    self._check_may_start(thread)
                ledger = await Ledger.owned(self.program, journal, burst)
                record, snapshot = ledger.begin_turn(given.blob, given.state, given.request_id)
                root, path = self.program.root, f"{self.program.root.name}@{record[3]}"
                root.check_input(given.blob, ledger.cells, ledger.schema, path, self.program.substitute)
                turn = self._seq = journal.append(record)
                journal.save(snapshot, *([] if given.request_id is None else [(given.request_id, turn)]))
                if given.later:
                    journal.summarise(thread.head._replace(status="running", turn=turn, wake_at=0.0))
                    return RunResult(self.thread_id, "running")
                result = await self._execute(journal, ledger, burst)
        return result if result.status == "completed" else await self._caught_up(result)

    async def resume(self, thread: ThreadInfo, answers: Answers) -> RunResult:
        check_workflow(self.program, thread)
        if thread.has_ended:
            ledger = await Ledger.load(self.program, self.committer, thread)
            await answers.post(self.committer, ledger.reading)
            return ledger.result()
        return await self._caught_up(await self._go_on(answers))

    async def _go_on(self, answers: Answers | None, still: Callable[[Journal], bool] = bool) -> RunResult:
        with closing(Burst.among(self.committer.backlog)) as burst:
            async with owning(self.committer, self.thread_id) as journal:
                ledger = await Ledger.owned(self.program, journal, burst)
                if not still(journal):
                    raise _Moved
                while answers and not await answers.post(self.committer, ledger.reading):
                    ledger.reading = await Reading.latest(self.committer, await self._info())
                if journal.lease.thread.has_ended:
                    return ledger.result()
                self._seq = journal.append(r.status(journal.head.turn, "running"))
                return await self._execute(journal, ledger, burst)

    async def _execute(self, journal: Journal, ledger: Ledger, burst: Burst) -> RunResult:
        result = await Execution(self.program, journal, ledger, self.on_divergence, self.listener, burst).run()
        self._seq = journal.seq
        return result

    async def _caught_up(self, result: RunResult) -> RunResult:
        """Mail that came just as the run paused was meant for this executor, so it goes on."""
        while result.status == "paused" and not self.program.rehearsal:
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
            return (await Ledger.load(self.program, self.committer, await self._info())).result()
        return result

    async def _repeated(self, thread: ThreadInfo, turn: int, given: Input) -> RunResult:
        check_workflow(self.program, thread)
        if given.later:
            return RunResult(self.thread_id, thread.status)
        while thread.head[:2] == ("running", turn):
            try:  # The first request may have died with its process.
                result = await self._go_on(None, lambda journal: journal.head[:2] == ("running", turn))
                return await self._caught_up(result)
            except (ThreadBusy, _Moved):
                await asyncio.sleep(POLL)
                thread = await self._info()
        ledger = await Ledger.load(self.program, self.committer, thread)
        if ledger.reading.history.turns[-1].id != turn:
            reading = await Reading.of(self.committer, thread, 0)
            reading.history.turns = [each for each in reading.history.turns if each.id <= turn]
            ledger = Ledger(self.program, reading)
        if failure := ledger.reading.history.turns[-1].failure:
            error = error_of(failure)
            error.thread_id = self.thread_id
            raise error
        return ledger.result()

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
