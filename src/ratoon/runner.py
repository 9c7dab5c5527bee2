"""The runner: where a program starts, resumes and looks at threads."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Mapping
from contextlib import aclosing, suppress
from functools import lru_cache, partial
from time import time
from typing import Any, Self

from ratoon.blocking import block_on
from ratoon.core import records as r
from ratoon.core.errors import RatoonError, ThreadBusy, UsageError
from ratoon.core.events import StreamEvent
from ratoon.core.results import RunResult
from ratoon.core.schema import OPEN
from ratoon.core.values import MAX_DEPTH, Encoder
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import as_node
from ratoon.nodes.workflow import Workflow
from ratoon.runtime.collector import MANY, Burst
from ratoon.runtime.execution import Execution, OnDivergence, Program
from ratoon.runtime.ledger import Ledger, check_mapping
from ratoon.runtime.listener import Listener
from ratoon.runtime.retry import check_count
from ratoon.stores import store_at
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Durability, Store, ThreadInfo, not_found

_LONGEST_THREAD_ID = 500


class Runner:
    """Runs a workflow, or any node, on the threads of a store::

        runner = Runner(workflow)
        paused = await runner.run("input", thread_id="acme")
        done = await runner.resume("acme", {paused.questions[0].id: True})

    `store` is `"memory"`, the path of a SQLite file, or another runner's `store`. The default is
    `RATOON_STORE`, else `.ratoon/ratoon.db`. With `durability="process"` a commit survives the death of the
    process but not a power cut, and is faster. `model` is for agents that name none. The other options
    limit how deep calls nest, and the size and depth of one value.
    """

    def __init__(
        self,
        workflow: BaseNode[Any] | Callable[..., Any],
        *,
        store: str | os.PathLike[str] | Store | None = None,
        model: Any = None,
        durability: Durability = "power",
        max_depth: int = 100,
        max_value_bytes: int = 64 * 2**20,
        max_value_depth: int = 200,
    ) -> None:
        check_count("max_depth", max_depth)
        check_count("max_value_bytes", max_value_bytes)
        check_count("max_value_depth", max_value_depth)
        if max_value_depth > MAX_DEPTH:
            raise UsageError(f"max_value_depth is at most {MAX_DEPTH}, not {max_value_depth}.")
        self.workflow = root = as_node(workflow)
        self.store = store if isinstance(store, Store) else store_at(store, durability)
        schema = root.boundary.schema if isinstance(root, Workflow) and root.shares_state else None
        encoder = Encoder(max_value_bytes, max_value_depth)
        self._program = Program(root, schema or OPEN, encoder, max_depth, model, _remembering(as_node))
        self._local = threading.local()
        self._streamed: set[asyncio.Task[RunResult]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            for run in self._own_runs():
                run.cancel()
        await self.close()

    async def close(self) -> None:
        """Waits for runs whose listener has left, and frees the store's files. Forgetting it loses nothing."""
        try:
            await asyncio.gather(*self._own_runs(), return_exceptions=True)
        finally:
            self.store.close()

    async def run(
        self, node_input: Any = None, *, thread_id: str | None = None, state: Mapping[str, Any] | None = None
    ) -> RunResult:
        """Starts a thread, or its next turn, and returns when that pauses or completes. A failure is raised."""
        return await self._run(node_input, thread_id, state, None)

    async def resume(
        self, thread_id: str, answers: Mapping[str, Any] | None = None, *, on_divergence: OnDivergence = "fail"
    ) -> RunResult:
        """Goes on after a pause, a failure or a crash. `answers` maps question ids to values."""
        return await self._resume(thread_id, answers, on_divergence, None)

    async def get(self, thread_id: str) -> RunResult:
        """Where the thread stands. Nothing runs."""
        return (await Ledger.load(self._program, self._committer(), await self._find(thread_id))).result()

    def stream(
        self, node_input: Any = None, *, thread_id: str | None = None, state: Mapping[str, Any] | None = None
    ) -> AsyncIterator[StreamEvent]:
        """`run`, with its events as they happen. The last is the `result`. If you stop listening, it runs on."""
        return self._stream(partial(self._run, node_input, thread_id, state))

    def stream_resume(
        self, thread_id: str, answers: Mapping[str, Any] | None = None, *, on_divergence: OnDivergence = "fail"
    ) -> AsyncIterator[StreamEvent]:
        """`resume`, with its events as they happen."""
        return self._stream(partial(self._resume, thread_id, answers, on_divergence))

    def run_sync(
        self, node_input: Any = None, *, thread_id: str | None = None, state: Mapping[str, Any] | None = None
    ) -> RunResult:
        """`run` for code that is not async. It also works where a loop is running, as in a notebook."""
        return block_on(self.run(node_input, thread_id=thread_id, state=state))

    def resume_sync(
        self, thread_id: str, answers: Mapping[str, Any] | None = None, *, on_divergence: OnDivergence = "fail"
    ) -> RunResult:
        """`resume` for code that is not async."""
        return block_on(self.resume(thread_id, answers, on_divergence=on_divergence))

    async def _run(
        self, node_input: Any, thread_id: str | None, state: Mapping[str, Any] | None, listener: Listener | None
    ) -> RunResult:
        blob, given = self._program.encoder.encode(node_input, "The run's input"), check_mapping("state", state)
        if thread_id is None:
            thread_id = os.urandom(8).hex()
        elif thread := await self._committer().read(self.store.find, _checked(thread_id)):
            self._check_may_start(thread)

        async def begin(ledger: Ledger, journal: Journal) -> bool:
            if ledger.thread.head.turn:
                self._check_may_start(ledger.thread)
            record, snapshot = ledger.begin_turn(blob, given)
            journal.append(record)
            if snapshot:
                journal.save(snapshot)
            return True

        return await self._execute(thread_id, self.workflow.name, begin, "fail", listener)

    async def _resume(
        self, thread_id: str, answers: Mapping[str, Any] | None, on_divergence: OnDivergence, listener: Listener | None
    ) -> RunResult:
        if on_divergence not in ("fail", "reuse", "rerun"):
            raise UsageError(f"on_divergence is 'fail', 'reuse' or 'rerun', not {on_divergence!r}.")
        given, committer, thread = check_mapping("answers", answers), self._committer(), await self._find(thread_id)
        self._check_workflow(thread)
        if _has_ended(thread):
            ledger = await Ledger.load(self._program, committer, thread)
            await ledger.answer_records(committer, given)
            return ledger.result()

        async def begin(ledger: Ledger, journal: Journal) -> bool:
            records = await ledger.answer_records(committer, given)
            if _has_ended(ledger.thread):
                return False
            records.append((r.STATUS, time(), ledger.thread.head.turn, "running", None, None, None))
            for record in records:
                journal.append(record)
            ledger.history.extend(records)
            return True

        return await self._execute(thread_id, None, begin, on_divergence, listener)

    async def _execute(
        self,
        thread_id: str,
        create_as: str | None,
        begin: Callable[[Ledger, Journal], Awaitable[bool]],
        on_divergence: OnDivergence,
        listener: Listener | None,
    ) -> RunResult:
        """Owns the thread from before it is read until after its last record is committed."""
        committer, burst = self._committer(), Burst()
        claim = committer.submit(partial(self.store.claim, thread_id, create_as))
        if committer.backlog == MANY // 10:
            burst.begin()
        try:
            return await self._own(Journal(committer, await claim), begin, on_divergence, listener, burst)
        finally:
            burst.end()

    async def _own(
        self,
        journal: Journal,
        begin: Callable[[Ledger, Journal], Awaitable[bool]],
        on_divergence: OnDivergence,
        listener: Listener | None,
        burst: Burst,
    ) -> RunResult:
        committer, thread_id = journal.committer, journal.lease.thread.thread_id
        try:
            ledger = await Ledger.load(self._program, committer, journal.lease.thread, burst)
            journal.seq = journal.committed = ledger.history.seq
            goes_on = await begin(ledger, journal)
            if listener:
                listener.begin(journal.committed, ledger.history.calls)
                journal.on_commit = listener.committed
            if goes_on:
                execution = Execution(
                    self._program, journal, ledger.history, ledger.cells, on_divergence, listener, burst
                )
                result = await execution.run()
            else:
                result = ledger.result()
        except BaseException as error:
            if isinstance(error, RatoonError):
                error.thread_id = thread_id
            with suppress(RatoonError):
                await journal.release()
            raise
        await journal.release()
        return result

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

    def _committer(self) -> Committer:
        committer: Committer | None = getattr(self._local, "committer", None)
        if committer is None or committer.loop is not asyncio.get_running_loop():
            committer = self._local.committer = Committer(self.store)
        return committer

    async def _find(self, thread_id: str) -> ThreadInfo:
        if (thread := await self._committer().read(self.store.find, _checked(thread_id))) is None:
            raise not_found(thread_id, self.store)
        return thread

    def _check_workflow(self, thread: ThreadInfo) -> None:
        if thread.workflow != self.workflow.name:
            raise UsageError(
                f"The thread {thread.thread_id!r} belongs to the workflow {thread.workflow!r}, not to "
                f"{self.workflow.name!r}. Use another thread id, or keep the workflow's name."
            )

    def _check_may_start(self, thread: ThreadInfo) -> None:
        if not _has_ended(thread):
            answers = ", answers" if thread.head.questions else ""
            raise ThreadBusy(
                f"The thread {thread.thread_id!r} is unfinished ({thread.status}), so it cannot take a new input. "
                f"Go on with `runner.resume({thread.thread_id!r}{answers})` or `ratoon resume`, or use another id."
            )
        self._check_workflow(thread)


def _has_ended(thread: ThreadInfo) -> bool:
    return thread.status in ("completed", "cancelled")


def _checked(thread_id: Any) -> str:
    if not isinstance(thread_id, str) or not 0 < len(thread_id) <= _LONGEST_THREAD_ID:
        raise UsageError(f"A thread id is text of 1 to {_LONGEST_THREAD_ID} characters, not {thread_id!r:.80}.")
    return thread_id


def _remembering(convert: Callable[[Any], BaseNode[Any]]) -> Callable[[Any], BaseNode[Any]]:
    """Reading a function's signature takes longer than calling it as a child, so it is done once."""
    cached = lru_cache(256)(convert)
    return lambda function: cached(function) if isinstance(function, Hashable) else convert(function)
