"""From a request to its result: take the thread, begin its turn or go on with it, execute, and let it go.

Whatever was read of a thread before it was owned may be out of date, so each step looks again once it owns it.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic, time
from typing import Any, Literal, TypeAlias, get_args

from ratoon.engine.answering import Answers
from ratoon.engine.cancelling import cancel_unowned
from ratoon.engine.caught import records_to_retry
from ratoon.engine.execution import Execution
from ratoon.engine.inputs import Input
from ratoon.engine.listener import Listener
from ratoon.engine.program import Program, begin_turn, checked_turn
from ratoon.engine.queued_inputs import begin_queued, enqueue, read_queued
from ratoon.engine.repeats import check_same_request
from ratoon.engine.thread_state import ThreadState, new_salt
from ratoon.engine.turn import TurnRun
from ratoon.errors import NotAllowed, RatoonError, ThreadBusy, ThreadExists, ThreadNotFound, UsageError
from ratoon.ledger.failures import error_of
from ratoon.ledger.history import History
from ratoon.ledger.records import ENDED, OnDivergence, StatusChanged
from ratoon.ledger.results import RunResult
from ratoon.stores.committer import LOCK_TIMEOUT, POLL, Committer
from ratoon.stores.journal import Journal, owning
from ratoon.stores.protocol import ThreadInfo, not_found

log = logging.getLogger("ratoon")
Retry: TypeAlias = Literal["failed"]
_SAME_REQUEST = 2.0
"""How long a request waits for an owner that has recorded no turn yet, and so may be the same request."""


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
    _turn: int = 0
    """That of the turn that it last ran."""
    _left_queue: bool = False

    async def run(self, given: Input) -> RunResult[Any]:
        """On a thread that may exist already."""
        began = monotonic()
        # Looking first spares a busy thread a claim, but over a network it costs as much as the claim itself.
        looks_first = given.request_id is not None or given.if_busy != "refuse" or not self.committer.store.remote
        while True:
            if looks_first and (thread := await self._find()):
                _check_user(thread, given)
                if turn := await self._turn_of(thread, given):
                    return await self._repeated(thread, turn, given)
                if _is_busy(thread) and given.expect != "new" and await self._may_queue(thread, given):
                    with suppress(_Moved):
                        return await self._queued(thread, given)
                    continue
                self._check_may_start(thread, given)
            try:
                return await self.start(given)
            except _Moved:
                continue
            except ThreadBusy:
                if self._seq or (given.if_busy == "refuse" and given.request_id is None):
                    raise
                if monotonic() - began > (_SAME_REQUEST if given.if_busy == "refuse" else LOCK_TIMEOUT):
                    raise
                await asyncio.sleep(POLL)

    async def start(self, given: Input) -> RunResult[Any]:
        program = self.program
        async with owning(self.committer, self.thread_id, program.root.name) as journal:
            if (thread := journal.thread).head.turn:
                _check_user(thread, given)
                if await self._turn_of(thread, given) or (given.if_busy != "refuse" and _is_busy(thread)):
                    raise _Moved
                self._check_may_start(thread, given)
            elif given.expect == "existing":
                raise not_found(self.thread_id, self.committer.store)
            state = begin_turn(journal, given, *checked_turn(program, await program.load_owned(journal), given))
            self._seq = journal.seq
            if given.later:
                return RunResult(self.thread_id, "running")
            result = await self._execute(journal, state)
        self._left_queue = journal.left_queue
        return result if result.status == "completed" and not journal.left_queue else await self._settled(result)

    async def resume(self, thread: ThreadInfo, answers: Answers, retry: Retry | None) -> RunResult[Any]:
        check_workflow(self.program, thread)
        if thread.has_ended:
            state = await self.program.load(self.committer, thread)
            await answers.post(self.committer, state.loaded)
            if thread.queued and not answers.values and await self._begin_queued():
                return await self._settled(await self._go_on(None))
            return state.result()
        return await self._settled(await self._go_on(answers, retry=retry))

    async def run_queue(self) -> None:
        """Runs the queued inputs until one does not end, or somebody else takes over. Their results are on record."""
        driver = replace(self, listener=None, on_divergence="fail")
        try:
            while await driver._begin_queued():
                await driver._caught_up(await driver._go_on(None, lambda journal: journal.thread.is_handed_on))
        except (ThreadBusy, ThreadNotFound, _Moved):
            pass
        except RatoonError as error:  # It is not the failure of this caller's turn.
            log.warning("A queued input of the thread %r failed: %r", self.thread_id, str(error))

    async def finish_cancel(self, turn: int) -> None:
        """Runs the undo calls that a cancel has left, or waits for whoever does. Raises what one of them does."""
        while (thread := await self._info()).head.turn == turn and not thread.has_ended:
            try:
                await self._go_on(None, lambda journal: journal.head.turn == turn)
            except (ThreadBusy, _Moved):
                await asyncio.sleep(POLL)

    async def result_of(self, thread: ThreadInfo, turn: int) -> ThreadState:
        """How the thread stood at the end of the turn with that seq, or stands now if that is its latest."""
        state = await self.program.load(self.committer, thread)
        if (loaded := state.loaded).turn.id == turn:
            return state
        before = loaded.snapshot if loaded.snapshot and loaded.snapshot.seq < turn else None
        start = before.seq if before else 0
        rows = await self.committer.read(self.committer.store.read, thread.key, start)
        end = next(each.id for each in History(start, rows).turns if each.id > turn)
        history = History(start, rows[: end - 1 - start])
        return self.program.state_of(replace(loaded, history=history, snapshot=before, checkpoint=None))

    async def _settled(self, result: RunResult[Any]) -> RunResult[Any]:
        """Whoever ends a turn runs the inputs that were queued behind it, and gets the result of their own."""
        result = await self._caught_up(result)
        if not self._left_queue or self.program.dry_run:
            return result
        if result.status in ENDED:
            await self.run_queue()
        return replace(result, queued=thread.queued if (thread := await self._find()) else 0)

    async def _begin_queued(self) -> bool:
        while (thread := await self._find()) and thread.is_between_turns:
            try:
                async with owning(self.committer, self.thread_id) as journal:
                    if journal.thread.is_between_turns:
                        await begin_queued(self.program, journal)
            except ThreadBusy:  # Its owner may be one that only looks, and runs nothing.
                await asyncio.sleep(POLL)
                continue
            if journal.head.status == "running" and journal.head.turn != journal.thread.head.turn:
                return True
        return False

    async def _may_queue(self, thread: ThreadInfo, given: Input) -> bool:
        """The repeat of a request that was queued is no second message, whatever its `if_busy`."""
        if given.if_busy != "refuse" or given.request_id is None or not thread.queued:
            return given.if_busy != "refuse"
        return any(item.request_id == given.request_id for _, item in await read_queued(self.committer, thread))

    async def _queued(self, thread: ThreadInfo, given: Input) -> RunResult[Any]:
        """Waits for its own turn, unless one before it has stopped for a person or a timer."""
        check_workflow(self.program, thread)
        is_repeatable = given.request_id is not None
        given = given._replace(request_id=given.request_id or f"queued-{new_salt()}")
        if not await enqueue(self.program, self.committer, thread, given, is_repeatable):
            raise _Moved
        if self.listener and given.request_id:
            self.listener.hand_over(self.thread_id, given.request_id)
        driver, stops = replace(self, listener=None), thread.head.turn if given.if_busy == "interrupt" else 0
        with self.committer.store.subscribers.follow(self.thread_id) as follower:
            while True:
                thread = await self._info()
                if turn := await self._turn_of(thread, given):
                    return await driver._repeated(await self._info(), turn, given)
                is_to_stop = thread.head.turn == stops and not thread.has_ended
                if not is_to_stop and not given.later and thread.status_at(self.program.clock.now()) != "running":
                    return (await self.program.load(self.committer, thread)).result()
                try:
                    if is_to_stop:
                        if not await cancel_unowned(self.committer, self.thread_id, stops) and not given.later:
                            await driver._go_on(None, lambda journal: journal.head.turn == stops)
                    elif not given.later:
                        await driver._take_further(thread)
                except (ThreadBusy, _Moved):
                    if not given.later:
                        await follower.wait(POLL)
                if given.later:
                    return RunResult(self.thread_id, "running")

    async def _take_further(self, thread: ThreadInfo) -> None:
        """For a thread that is due, whose owner may have died. A failure is on record, and is another turn's."""
        if thread.is_between_turns:
            await self._begin_queued()
            return
        try:
            await self._caught_up(await self._go_on(None, lambda journal: journal.thread.is_under_way))
        except RatoonError as error:
            if isinstance(error, ThreadBusy) or (await self._info()).status != "failed":
                raise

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
            result = await self._execute(journal, state)
        self._left_queue = journal.left_queue
        return result

    async def _execute(self, journal: Journal, state: ThreadState) -> RunResult[Any]:
        execution = Execution(self.program, journal, state.loaded, self.on_divergence, self.listener)
        result = await TurnRun(self.program, execution, state).run()
        self._seq, self._turn = journal.seq, execution.turn.id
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
        if result.status == "cancelled" and self._turn:
            return (await self.result_of(await self._info(), self._turn)).result()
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
                return await self._settled(result)
            except (ThreadBusy, _Moved):
                await asyncio.sleep(POLL)
                thread = await self._info()
        state = await self.result_of(thread, turn)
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

    def _check_may_start(self, thread: ThreadInfo, given: Input) -> None:
        if given.expect == "new":
            raise ThreadExists(f"There is a thread {thread.thread_id!r} already. Use another id, or send it a turn.")
        if _is_busy(thread):
            status = thread.status if not thread.has_ended else "it has inputs queued"
            answers = ", answers" if thread.head.questions else ""
            raise ThreadBusy(
                f"The thread {thread.thread_id!r} is unfinished ({status}), so it cannot take a new input. "
                f"Go on with `runner.resume({thread.thread_id!r}{answers})`, end it with `runner.cancel`, "
                'use another id, or pass if_busy="queue".'
            )
        check_workflow(self.program, thread)


def _is_busy(thread: ThreadInfo) -> bool:
    return not thread.has_ended or thread.queued > 0


def _check_user(thread: ThreadInfo, given: Input) -> None:
    if given.user is not None and given.user != thread.user:
        raise NotAllowed(f"The thread {thread.thread_id!r} does not belong to the user {given.user!r}. Use another id.")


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
