"""The runner: where a program starts and resumes threads."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Generic, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from ratoon.client.blocking import block_on
from ratoon.client.call_state import CallStates
from ratoon.client.following import ThreadFollower
from ratoon.client.fork import forked
from ratoon.client.threads import Threads
from ratoon.engine.budget import Budget
from ratoon.engine.clock import Clock
from ratoon.engine.context import Async, Sync, TheirAgent, Untyped
from ratoon.engine.driver import Driver, Retry, check_resume_options, check_workflow
from ratoon.engine.inputs import Expect, IfBusy, Input, checked_id, checked_labels, checked_mapping
from ratoon.engine.listener import Listener
from ratoon.engine.loading import LoadedThread
from ratoon.engine.memory import inherited_by_fork, record_of
from ratoon.errors import Damaged, UsageError
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import OnDivergence
from ratoon.ledger.results import RunResult
from ratoon.nodes.base import BaseNode
from ratoon.nodes.programs import program_of, schema_at
from ratoon.state.schema import Schema
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Durability, Head, Store, ThreadInfo, listed_roles
from ratoon.values.packing import pack

T = TypeVar("T", default=Any)
R = TypeVar("R")
"""Without a default, so that no async function fits `Sync[R]`."""
State = Mapping[str, Any] | None


class RunnerOptions(TypedDict, total=False):
    store: str | os.PathLike[str] | Store | None
    model: Any
    deps: Any
    budget: Budget | None
    durability: Durability
    clock: Clock | None
    max_depth: int
    max_value_bytes: int
    max_value_depth: int


class TurnOptions(TypedDict, total=False):
    thread_id: str | None
    state: State
    request_id: str | None
    """One that the thread has had before starts nothing, and gets the result of that first request."""
    user: str | None
    """Whose thread it is. Another user's turn on it is refused."""
    labels: Mapping[str, str] | None
    if_busy: IfBusy
    """If a turn is unfinished: "refuse" this one, "queue" it behind that, or queue it and "interrupt" that."""
    priority: int | None
    """Workers take the threads with a higher one first."""


class ResumeOptions(TypedDict, total=False):
    state: State
    on_divergence: OnDivergence
    retry: Retry | None
    by: str | None
    """Who gives the answers."""


class Runner(Threads, Generic[T]):
    """Runs a workflow, or any node, on the threads of a store::

        runner = Runner(workflow)
        paused = await runner.run("input", thread_id="acme")
        done = await runner.resume("acme", {paused.questions[0].id: True})

    `store` is `"memory"`, the path of a SQLite file, or another runner's `store`. The default is
    `RATOON_STORE`, else `.ratoon/ratoon.db`. With `durability="process"` a commit survives the death of the
    process but not a power cut, and is faster. `model` is for agents that name none, and `clock` for tests.
    `budget` limits what each thread spends on models. Nodes, tools and hooks get `deps` as `ctx.deps`.
    The other options limit how deep calls nest, and the size and depth of one value.
    """

    _plain = False

    @overload
    def __init__(self: "Runner[Any]", workflow: Untyped | TheirAgent, **options: Unpack[RunnerOptions]) -> None: ...
    @overload
    def __init__(self, workflow: BaseNode[T] | Callable[..., Async[T]], **options: Unpack[RunnerOptions]) -> None: ...
    @overload
    def __init__(self: "Runner[R]", workflow: Callable[..., Sync[R]], **options: Unpack[RunnerOptions]) -> None: ...
    def __init__(
        self,
        workflow: Any,
        *,
        store: str | os.PathLike[str] | Store | None = None,
        model: Any = None,
        deps: Any = None,
        budget: Budget | None = None,
        durability: Durability = "power",
        clock: Clock | None = None,
        max_depth: int = 100,
        max_value_bytes: int = 64 * 2**20,
        max_value_depth: int = 200,
    ) -> None:
        super().__init__(store, durability=durability)
        self.workflow, self._program = program_of(workflow, model, clock, max_depth, max_value_bytes, max_value_depth)
        if not isinstance(budget, Budget | None):
            raise UsageError(f"budget is a Budget, such as Budget(cost=0.50), not {budget!r}.")
        if budget or deps is not None:
            self._configure(budget=budget or None, deps=deps)
        self._encoder, self._clock = self._program.encoder, self._program.clock
        self._streamed: set[asyncio.Task[RunResult[T]]] = set()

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

    async def run(self, node_input: Any = None, **options: Unpack[TurnOptions]) -> RunResult[T]:
        """Starts a thread, or its next turn, and returns when that pauses or ends. A failure is raised.

        An input that is queued behind a paused or failed turn gets that turn's result, which counts it in `queued`.
        """
        return await self._run(node_input, None, **options)

    async def resume(self, thread_id: str, answers: State = None, **options: Unpack[ResumeOptions]) -> RunResult[T]:
        """Goes on after a pause, a failure or a crash. `answers` maps question ids to values.

        `state` goes with one answer, and counts as a write of the node that asked. A failure that a parent caught
        before it failed itself stays caught, since the parent may have made up for it. `retry="failed"` runs it again.
        """
        return await self._resume(thread_id, answers, None, **options)

    async def get(self, thread_id: str) -> RunResult[T]:
        """Where the thread stands. Nothing runs."""
        return (await self._program.load(self._committer, await self.info(thread_id))).result()

    def stream(self, node_input: Any = None, **options: Unpack[TurnOptions]) -> AsyncIterator[StreamEvent]:
        """`run`, with its events as they happen. The last is the `result`. If you stop listening, it runs on."""
        return self._stream(partial(self._run, node_input, **options))

    def stream_resume(
        self, thread_id: str, answers: State = None, **options: Unpack[ResumeOptions]
    ) -> AsyncIterator[StreamEvent]:
        """`resume`, with its events as they happen."""
        return self._stream(partial(self._resume, thread_id, answers, **options))

    def run_sync(self, node_input: Any = None, **options: Unpack[TurnOptions]) -> RunResult[T]:
        """`run` for code that is not async. It also works where a loop is running, as in a notebook."""
        return block_on(self.run(node_input, **options))

    def resume_sync(self, thread_id: str, answers: State = None, **options: Unpack[ResumeOptions]) -> RunResult[T]:
        """`resume` for code that is not async."""
        return block_on(self.resume(thread_id, answers, **options))

    async def submit(self, node_input: Any = None, **options: Unpack[TurnOptions]) -> str:
        """Records a turn for a worker or a server to run, and returns the thread's id."""
        return (await self._run(node_input, None, True, **options)).thread_id

    async def wait(self, thread_id: str) -> RunResult[T]:
        """The thread's result at its next pause or end, whoever runs it. It waits through sleeps of up to a minute."""
        while True:
            await ThreadFollower(self._committer, await self.info(thread_id), expects_worker=True).until_at_rest()
            if (result := await self.get(thread_id)).status != "running":
                return result

    async def answer(
        self, thread_id: str, answers: Mapping[str, Any], *, state: State = None, by: str | None = None
    ) -> None:
        """Checks answers and stores them, and runs nothing. An executor that has the thread picks them up."""
        check_workflow(self._program, await self.info(thread_id))
        await super().answer(thread_id, answers, state=state, by=by)

    async def cancel(self, thread_id: str) -> RunResult[T]:
        """Ends the unfinished turn, wherever it runs, and returns once it has stopped. A finished one stays.

        Its finished calls that have an `undo` are undone first. If an undo fails, that is raised: cancel again.
        """
        thread = await self._cancel(before := await self.info(thread_id))
        try:
            if thread.is_between_turns and thread.workflow == self.workflow.name:
                await Driver(self._program, self._committer, thread_id, None).run_queue()
            return await self._result_of(await self.info(thread_id), before.head.turn)
        except Damaged as error:
            return RunResult(thread_id, thread.status, error=str(error))

    async def fork(
        self, thread_id: str, *, at: str, new_thread_id: str | None = None, state: State = None
    ) -> RunResult[T]:
        """Makes a paused thread that has what finished before the call at that path began.

        Resuming it runs that call and the rest anew, with `state` as the call's first writes.
        """
        check_workflow(self._program, thread := await self.info(thread_id))
        records = await self._committer.read(self.store.read, thread.key, 0)
        records = forked(thread_id, records, at, checked_mapping("state", state), self._encoder, self._schema_at)
        new_id = os.urandom(8).hex() if new_thread_id is None else checked_id("thread id", new_thread_id)
        turns = (history := History(0, records)).turns
        remembered = inherited_by_fork(self._program.state_of(LoadedThread(thread, history, [])), self._schema_at)
        async with owning(self._committer, new_id, thread.workflow) as journal:
            if journal.head.turn:
                raise UsageError(f"There is a thread {new_id!r} already. A fork needs a new id.")
            journal.append_copies(records[:-1])
            if remembered:  # Before the pause, which is the last record of a thread at rest.
                journal.append(record_of(turns[-1], remembered))
            journal.append_copies(records[-1:])
            tokens = sum(turn.total.total_tokens for turn in turns)
            roles = listed_roles(call.asked and call.asked.to for call in turns[-1].open.values())
            journal.summarise(Head("paused", turns[-1].id, len(turns[-1].open), tokens, addressed=roles))
            journal.tag(turns[-1].tags)
        return await self.get(new_id)

    def _configure(self, **settings: Any) -> None:
        """For a worker or a harness, before anything runs. The settings are fields of `Program`."""
        self._program = replace(self._program, **settings)

    async def _run(
        self,
        node_input: Any,
        listener: Listener | None,
        later: bool = False,
        expect: Expect | None = None,
        /,
        *,
        thread_id: str | None = None,
        state: State = None,
        request_id: str | None = None,
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        if_busy: IfBusy = "refuse",
        priority: int | None = None,
    ) -> RunResult[T]:
        blob, state = self._encoder.encode(node_input, "The run's input"), checked_mapping("state", state)
        labels = {} if labels is None else checked_labels(labels)
        (given := Input(blob, state, request_id, later, user, labels, priority, if_busy, expect)).check()
        if request_id is not None and thread_id is None:  # Two users may choose one request id.
            thread_id = sha256(pack([self.workflow.name, request_id, *filter(None, [user])])).hexdigest()[:24]
        if thread_id is None:
            return await Driver(self._program, self._committer, os.urandom(8).hex(), listener).start(given)
        return await Driver(self._program, self._committer, checked_id("thread id", thread_id), listener).run(given)

    async def _resume(
        self,
        thread_id: str,
        answers: State,
        listener: Listener | None,
        /,
        *,
        state: State = None,
        on_divergence: OnDivergence = "fail",
        retry: Retry | None = None,
        by: str | None = None,
    ) -> RunResult[T]:
        check_resume_options(on_divergence, retry)
        given, thread = self._answers(answers, state, by), await self.info(thread_id)
        driver = Driver(self._program, self._committer, thread_id, listener, on_divergence)
        return await driver.resume(thread, given, retry)

    async def _until_undone(self, thread: ThreadInfo) -> ThreadInfo:
        if thread.workflow != self.workflow.name:
            return await super()._until_undone(thread)
        await Driver(self._program, self._committer, thread.thread_id, None).finish_cancel(thread.head.turn)
        return await self.info(thread.thread_id)

    async def _result_of(self, thread: ThreadInfo, turn: int) -> RunResult[T]:
        """That of the turn with that seq, though later ones may have begun."""
        driver = Driver(self._program, self._committer, thread.thread_id, None)
        return (await driver.result_of(thread, turn)).result()

    async def _stream(
        self, start: Callable[[Listener], Coroutine[Any, Any, RunResult[T]]]
    ) -> AsyncIterator[StreamEvent]:
        listener = Listener()
        run = asyncio.create_task(start(listener))
        self._streamed.add(run)
        run.add_done_callback(self._forget)
        async with aclosing(listener.events(run)) as events:
            async for event in events:
                yield event
        seq = listener.seq
        if listener.queued_as:
            follower = ThreadFollower(self._committer, await self.info(listener.queued_as[0]))
            async with aclosing(follower.events_of_request(listener.queued_as[1], run)) as events:
                async for event in events:
                    seq = event.seq
                    yield event
            await asyncio.wait([run])
        yield StreamEvent("result", data=run.result(), name=self.workflow.name, seq=seq)

    def _forget(self, run: "asyncio.Task[RunResult[T]]") -> None:
        self._streamed.discard(run)
        if not run.cancelled():
            run.exception()  # If nobody listens any more, the failure is in the ledger.

    def _own_runs(self) -> "list[asyncio.Task[RunResult[T]]]":
        return [run for run in self._streamed.copy() if run.get_loop() is asyncio.get_running_loop()]

    async def _states(self, loaded: LoadedThread, turn: Turn) -> CallStates | None:
        if loaded.thread.workflow != self.workflow.name:
            return None
        return await CallStates.load(self._program, self.workflow, self._committer, loaded, turn)

    def _schema_at(self, call: Recorded) -> Schema:
        return schema_at(self.workflow, self._program.schema, call)

    async def _last_event(self, thread_id: str, seq: int) -> StreamEvent | None:
        return StreamEvent("result", data=await self.get(thread_id), name=self.workflow.name, seq=seq)
