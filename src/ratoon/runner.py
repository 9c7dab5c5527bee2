"""The runner: where a program starts and resumes threads."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing, closing
from functools import partial
from hashlib import sha256
from time import time
from typing import Any

from ratoon.blocking import block_on
from ratoon.core import records as r
from ratoon.core.errors import ThreadBusy, UsageError
from ratoon.core.events import StreamEvent
from ratoon.core.failures import error_of
from ratoon.core.history import History, Recorded
from ratoon.core.results import RunResult
from ratoon.core.schema import Schema
from ratoon.core.values import pack
from ratoon.nodes.base import BaseNode
from ratoon.nodes.programs import program_of, schema_at
from ratoon.runtime.answering import Answers
from ratoon.runtime.clock import Clock
from ratoon.runtime.collector import MANY, Burst
from ratoon.runtime.execution import Execution
from ratoon.runtime.fork import forked
from ratoon.runtime.ledger import Ledger
from ratoon.runtime.listener import Listener
from ratoon.runtime.owner import owning
from ratoon.runtime.program import OnDivergence
from ratoon.runtime.reading import Reading
from ratoon.stores.committer import POLL
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Durability, Head, Store, ThreadInfo
from ratoon.threads import Threads, checked_id, checked_mapping

State = Mapping[str, Any] | None


class Runner(Threads):
    """Runs a workflow, or any node, on the threads of a store::

        runner = Runner(workflow)
        paused = await runner.run("input", thread_id="acme")
        done = await runner.resume("acme", {paused.questions[0].id: True})

    `store` is `"memory"`, the path of a SQLite file, or another runner's `store`. The default is
    `RATOON_STORE`, else `.ratoon/ratoon.db`. With `durability="process"` a commit survives the death of the
    process but not a power cut, and is faster. `model` is for agents that name none, and `clock` for tests.
    The other options limit how deep calls nest, and the size and depth of one value.
    """

    _plain = False

    def __init__(
        self,
        workflow: BaseNode[Any] | Callable[..., Any],
        *,
        store: str | os.PathLike[str] | Store | None = None,
        model: Any = None,
        durability: Durability = "power",
        clock: Clock | None = None,
        max_depth: int = 100,
        max_value_bytes: int = 64 * 2**20,
        max_value_depth: int = 200,
    ) -> None:
        super().__init__(store, durability=durability)
        self.workflow, self.program = program_of(workflow, model, clock, max_depth, max_value_bytes, max_value_depth)
        self._encoder, self._clock = self.program.encoder, self.program.clock
        self._streamed: set[asyncio.Task[RunResult]] = set()

    async def __aexit__(self, kind: object = None, *_: object) -> None:
        if kind is not None:
            for run in self._own_runs():
                run.cancel()
        await self.close()

    async def close(self) -> None:
        """Waits for runs whose listener has left, and frees the store's files. Forgetting it loses nothing."""
        try:
            await asyncio.gather(*self._own_runs(), return_exceptions=True)
        finally:
            await super().close()

    async def run(
        self,
        node_input: Any = None,
        *,
        thread_id: str | None = None,
        state: State = None,
        request_id: str | None = None,
    ) -> RunResult:
        """Starts a thread, or its next turn, and returns when that pauses or ends. A failure is raised.

        A `request_id` that the thread has had before starts nothing, and gets the result of that first request.
        """
        return await self._run(node_input, thread_id, state, request_id, None)

    async def resume(
        self, thread_id: str, answers: State = None, *, state: State = None, on_divergence: OnDivergence = "fail"
    ) -> RunResult:
        """Goes on after a pause, a failure or a crash. `answers` maps question ids to values.

        `state` goes with one answer, and counts as a write of the node that asked.
        """
        return await self._resume(thread_id, answers, state, on_divergence, None)

    async def get(self, thread_id: str) -> RunResult:
        """Where the thread stands. Nothing runs."""
        return (await Ledger.load(self.program, self.committer, await self.info(thread_id))).result()

    def stream(
        self,
        node_input: Any = None,
        *,
        thread_id: str | None = None,
        state: State = None,
        request_id: str | None = None,
    ) -> AsyncIterator[StreamEvent]:
        """`run`, with its events as they happen. The last is the `result`. If you stop listening, it runs on."""
        return self._stream(partial(self._run, node_input, thread_id, state, request_id))

    def stream_resume(
        self, thread_id: str, answers: State = None, *, state: State = None, on_divergence: OnDivergence = "fail"
    ) -> AsyncIterator[StreamEvent]:
        """`resume`, with its events as they happen."""
        return self._stream(partial(self._resume, thread_id, answers, state, on_divergence))

    def run_sync(
        self,
        node_input: Any = None,
        *,
        thread_id: str | None = None,
        state: State = None,
        request_id: str | None = None,
    ) -> RunResult:
        """`run` for code that is not async. It also works where a loop is running, as in a notebook."""
        return block_on(self.run(node_input, thread_id=thread_id, state=state, request_id=request_id))

    def resume_sync(
        self, thread_id: str, answers: State = None, *, state: State = None, on_divergence: OnDivergence = "fail"
    ) -> RunResult:
        """`resume` for code that is not async."""
        return block_on(self.resume(thread_id, answers, state=state, on_divergence=on_divergence))

    async def submit(
        self,
        node_input: Any = None,
        *,
        thread_id: str | None = None,
        state: State = None,
        request_id: str | None = None,
    ) -> str:
        """Records a turn for a worker or a server to run, and returns the thread's id."""
        return (await self._run(node_input, thread_id, state, request_id, None, later=True)).thread_id

    async def wait(self, thread_id: str) -> RunResult:
        """The thread's result at its next pause or end, whoever runs it. It waits through a sleep."""
        with self.store.audience.follow(thread_id) as follower:
            while not await self._rests(thread_id) or (result := await self.get(thread_id)).status == "running":
                await follower.wait(POLL)
        return result

    async def cancel(self, thread_id: str) -> RunResult:
        """Ends the unfinished turn, wherever it runs, and returns once it has stopped. A finished one stays."""
        await super().cancel(thread_id)
        return await self.get(thread_id)

    async def fork(
        self, thread_id: str, *, at: str, new_thread_id: str | None = None, state: State = None
    ) -> RunResult:
        """Makes a paused thread that has what finished before the call at that path began.

        Resuming it runs that call and the rest anew, with `state` as the call's first writes.
        """
        self._check_workflow(thread := await self.info(thread_id))
        records = await self.committer.read(self.store.read, thread.key, 0)
        records = forked(records, at, checked_mapping("state", state), self._encoder, self._schema_at)
        new_id = os.urandom(8).hex() if new_thread_id is None else checked_id("thread id", new_thread_id)
        turns = History(0, records).turns
        async with owning(self.committer, new_id, thread.workflow) as journal:
            if journal.head.turn:
                raise UsageError(f"There is a thread {new_id!r} already. A fork needs a new id.")
            for record in records:
                journal.append(record)
            tokens = sum(turn.total.total_tokens for turn in turns)
            journal.summarise(Head("paused", turns[-1].id, len(turns[-1].open), tokens))
        return await self.get(new_id)

    async def _run(
        self,
        node_input: Any,
        thread_id: str | None,
        state: State,
        request_id: str | None,
        listener: Listener | None,
        later: bool = False,
    ) -> RunResult:
        blob, given = self._encoder.encode(node_input, "The run's input"), checked_mapping("state", state)
        if request_id is None:
            if thread_id is None:
                thread_id = os.urandom(8).hex()
            elif thread := await self.committer.read(self.store.find, checked_id("thread id", thread_id)):
                self._check_may_start(thread)
            return await self._start(thread_id, blob, given, None, listener, later)
        named = sha256(pack([self.workflow.name, checked_id("request id", request_id)])).hexdigest()[:24]
        thread_id = named if thread_id is None else checked_id("thread id", thread_id)
        for patience in range(40, -1, -1):
            thread = await self.committer.read(self.store.find, thread_id)
            if thread and (turn := await self._turn_of(thread, request_id)):
                return await self._repeated(thread, turn, listener, later)
            try:
                return await self._start(thread_id, blob, given, request_id, listener, later)
            except _Repeated:
                continue
            except ThreadBusy:  # The owner may be the same request, about to record its turn.
                if not patience or (thread and not thread.has_ended):
                    raise
                await asyncio.sleep(POLL)
        raise AssertionError

    async def _start(
        self,
        thread_id: str,
        blob: bytes,
        state: Mapping[str, Any],
        request_id: str | None,
        listener: Listener | None,
        later: bool,
    ) -> RunResult:
        with closing(self._burst()) as burst:
            async with owning(self.committer, thread_id, self.workflow.name) as journal:
                if (thread := journal.lease.thread).head.turn:
                    if request_id is not None and await self._turn_of(thread, request_id):
                        raise _Repeated
                    self._check_may_start(thread)
                ledger = await self._load(journal, burst)
                record, snapshot = ledger.begin_turn(blob, state, request_id)
                turn = journal.append(record)
                journal.save(snapshot, *([] if request_id is None else [(request_id, turn)]))
                if later:
                    journal.summarise(thread.head._replace(status="running", turn=turn, wake_at=0.0))
                    return RunResult(thread_id, "running")
                execution = Execution(self.program, journal, ledger, "fail", listener, burst)
                result = await execution.run()
        return await self._caught_up(result, execution, listener)

    async def _resume(
        self, thread_id: str, answers: State, state: State, on_divergence: OnDivergence, listener: Listener | None
    ) -> RunResult:
        if on_divergence not in ("fail", "reuse", "rerun"):
            raise UsageError(f"on_divergence is 'fail', 'reuse' or 'rerun', not {on_divergence!r}.")
        given = self._answers(answers, state)
        self._check_workflow(thread := await self.info(thread_id))
        if thread.has_ended:
            ledger = await Ledger.load(self.program, self.committer, thread)
            await given.post(self.committer, ledger.reading)
            return ledger.result()
        return await self._go_on(thread_id, given, on_divergence, listener)

    async def _go_on(
        self, thread_id: str, given: Answers, on_divergence: OnDivergence, listener: Listener | None
    ) -> RunResult:
        with closing(self._burst()) as burst:
            async with owning(self.committer, thread_id) as journal:
                ledger = await self._load(journal, burst)
                while not await given.post(self.committer, ledger.reading):
                    ledger.reading = await Reading.of(self.committer, await self.info(thread_id), journal.head.turn - 1)
                if journal.lease.thread.has_ended:
                    return ledger.result()
                journal.append((r.STATUS, time(), journal.head.turn, "running", None, None, None, None))
                execution = Execution(self.program, journal, ledger, on_divergence, listener, burst)
                result = await execution.run()
        return await self._caught_up(result, execution, listener)

    async def _caught_up(self, result: RunResult, execution: Execution, listener: Listener | None) -> RunResult:
        """Mail that came just as the run paused was meant for this executor, so it goes on."""
        if result.status == "cancelled":
            return await self.get(result.thread_id)
        if result.status == "paused" and not self.program.rehearsal:
            thread = await self.committer.read(self.store.find, result.thread_id)
            if thread and thread.status == "paused" and thread.posted > thread.head.seen:
                try:
                    return await self._go_on(
                        result.thread_id, self._answers(None, None), execution.on_divergence, listener
                    )
                except ThreadBusy:
                    pass  # Somebody else has seen to it.
        return result

    async def _repeated(self, thread: ThreadInfo, turn: int, listener: Listener | None, later: bool) -> RunResult:
        self._check_workflow(thread)
        if later:
            return RunResult(thread.thread_id, thread.status)
        while thread.head.turn == turn and thread.status == "running":
            try:  # The first request may have died with its process.
                return await self._resume(thread.thread_id, None, None, "fail", listener)
            except ThreadBusy:
                await asyncio.sleep(POLL)
                thread = await self.info(thread.thread_id)
        ledger = await Ledger.load(self.program, self.committer, thread)
        if ledger.reading.history.turns[-1].id != turn:
            reading = await Reading.of(self.committer, thread, 0)
            reading.history.turns = [each for each in reading.history.turns if each.id <= turn]
            ledger = Ledger(self.program, reading)
        if failure := ledger.reading.history.turns[-1].failure:
            raise error_of(failure)
        return ledger.result()

    async def _turn_of(self, thread: ThreadInfo, request_id: str) -> int:
        return await self.committer.read(self.store.request, thread.key, request_id)

    async def _load(self, journal: Journal, burst: Burst) -> Ledger:
        ledger = await Ledger.load(self.program, self.committer, journal.lease.thread, burst)
        journal.seq = journal.committed = ledger.reading.history.seq
        return ledger

    def _burst(self) -> Burst:
        burst = Burst()
        if self.committer.backlog == MANY // 10:
            burst.begin()
        return burst

    async def _stream(self, start: Callable[[Listener], Coroutine[Any, Any, RunResult]]) -> AsyncIterator[StreamEvent]:
        listener = Listener()
        run = asyncio.create_task(start(listener))
        self._streamed.add(run)
        run.add_done_callback(self._forget)
        async with aclosing(listener.events(run)) as events:
            async for event in events:
                yield event
        yield StreamEvent("result", data=run.result(), name=self.workflow.name, seq=listener.seq)

    def _forget(self, run: "asyncio.Task[RunResult]") -> None:
        self._streamed.discard(run)
        if not run.cancelled():
            run.exception()  # If nobody listens any more, the failure is in the ledger.

    def _own_runs(self) -> "list[asyncio.Task[RunResult]]":
        return [run for run in self._streamed.copy() if run.get_loop() is asyncio.get_running_loop()]

    def _schema_at(self, call: Recorded) -> Schema:
        return schema_at(self.workflow, self.program.schema, call)

    async def _last_event(self, thread_id: str, seq: int) -> StreamEvent | None:
        return StreamEvent("result", data=await self.get(thread_id), name=self.workflow.name, seq=seq)

    def _check_workflow(self, thread: ThreadInfo) -> None:
        if thread.workflow != self.workflow.name:
            raise UsageError(
                f"The thread {thread.thread_id!r} belongs to the workflow {thread.workflow!r}, not to "
                f"{self.workflow.name!r}. Use another thread id, or keep the workflow's name."
            )

    def _check_may_start(self, thread: ThreadInfo) -> None:
        if not thread.has_ended:
            answers = ", answers" if thread.head.questions else ""
            raise ThreadBusy(
                f"The thread {thread.thread_id!r} is unfinished ({thread.status}), so it cannot take a new input. "
                f"Go on with `runner.resume({thread.thread_id!r}{answers})`, end it with `runner.cancel`, "
                "or use another id."
            )
        self._check_workflow(thread)


class _Repeated(Exception):
    """The same request got its turn while this one waited for the thread."""
