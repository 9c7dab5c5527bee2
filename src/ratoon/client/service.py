"""What the command line, HTTP, MCP and AG-UI do with threads, so that all of them tell the same story.

The service only reads and records. Threads are run by a worker, or by a front end through one of its runners.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from time import time
from typing import Any, NamedTuple, cast

from ratoon.client.call_state import CallStates
from ratoon.client.question_status import QuestionStatus, question_status
from ratoon.client.runner import Runner
from ratoon.client.shown_call_state import ShownStates
from ratoon.client.shown_state import returned_state
from ratoon.client.threads import Threads
from ratoon.engine.answering import questions_in
from ratoon.engine.driver import Retry, check_workflow
from ratoon.engine.inputs import Expect, checked_id
from ratoon.engine.loading import LoadedThread
from ratoon.errors import (
    Damaged,
    NodeNotFound,
    RatoonError,
    StoreError,
    ThreadBusy,
    ThreadNotFound,
    UsageError,
    near_misses,
)
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.failures import error_of
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import CallStarted, OnDivergence, Status, from_row
from ratoon.ledger.results import Question, RunResult
from ratoon.ledger.tree import turn_of
from ratoon.nodes.base import BaseNode
from ratoon.nodes.inputs import fitted_input
from ratoon.stores.protocol import Store, ThreadInfo
from ratoon.stores.unread import UnreadValues
from ratoon.values.codec import NONE
from ratoon.values.json.outward import jsonable, readable

_LOOK = 0.5
"""Seconds between looks at whether another process has ended a turn."""


class Page(NamedTuple):
    threads: list[ThreadInfo]
    next: str | None
    """The `before` of the following page, if there is one."""


class Asked(NamedTuple):
    question: Question
    as_json: Any
    at: float


class Inbox(NamedTuple):
    asking: list[tuple[ThreadInfo, list[Asked]]]
    unreadable: list[tuple[ThreadInfo, str]]
    """Each with the reason."""


class ThreadService(Threads):
    """Owns a store and a runner for each workflow of an app. Other apps' threads can be read and answered, not run.

    It calls `nudge` when it has recorded something that a worker should take up. Other options are a `Runner`'s.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None,
        workflows: Iterable[Any] = (),
        nudge: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> None:
        super().__init__(store, durability=options.get("durability", "power"))
        runners = [Runner(each, store=self.store, **options) for each in dict.fromkeys(workflows)]
        self.runners = {runner.workflow.name: runner for runner in runners}
        if len(self.runners) < len(runners):
            raise UsageError("The server needs one or more workflows, each with a name of its own.")
        self._nudge, self.stopping = nudge, asyncio.Event()

    def stop_waiting(self) -> None:
        """Until it is closed, `result` returns at once. Everything can still be read and recorded."""
        self.stopping.set()

    async def close(self) -> None:
        """It can be used again, also on another event loop."""
        await super().close()
        self.stopping = asyncio.Event()

    def runner(self, workflow: str | None = None) -> Runner:
        if workflow is None and len(self.runners) > 1:
            raise UsageError(f"Say which workflow: {', '.join(map(repr, self.runners))}.")
        if workflow is not None and workflow not in self.runners:
            raise NodeNotFound(f"This server has no workflow {workflow!r}. {near_misses(workflow, self.runners)}")
        return self.runners[workflow or next(iter(self.runners))]

    async def runner_for(self, workflow: str | None, thread_id: str | None) -> Runner:
        return self.runner(await self.workflow_for(workflow, thread_id))

    async def workflow_for(self, workflow: str | None, thread_id: str | None) -> str | None:
        """The one that a turn is meant for. A thread that exists need not name its workflow."""
        if workflow is None and thread_id is not None:
            with suppress(LookupError):
                workflow = (await self.info(thread_id)).workflow
        return workflow

    async def runner_of(self, thread_id: str) -> Runner:
        return self.runner((await self.info(thread_id)).workflow)

    async def reader_of(self, thread_id: str) -> Threads:
        """Its runner, which knows its classes and its state's schema, if the app has its workflow."""
        return self.runners.get((await self.info(thread_id)).workflow, self)

    async def root_of(self, thread_id: str) -> BaseNode[Any] | None:
        reader = await self.reader_of(thread_id)
        return reader.workflow if isinstance(reader, Runner) else None

    async def start(
        self,
        workflow: str | None,
        thread_id: str | None,
        given: Any,
        state: Any,
        request_id: str | None,
        *,
        expect: Expect | None = None,
        **options: Any,
    ) -> str:
        """Submits a turn whose input and state came as JSON, with `submit`'s options. Returns the thread's id."""
        if expect == "existing" and thread_id is None:
            raise UsageError('expect="existing" needs the thread_id of that thread.')
        runner = await self.runner_for(workflow, thread_id)
        runner._encoder.encode(given, "The input")  # Limits first: validating what is too deep could crash.
        value, state = fitted_input(runner.workflow, given), await _sent_state(runner, thread_id, state)
        options |= {"thread_id": thread_id, "state": state, "request_id": request_id}
        started = await runner._run(value, None, True, expect, **options)
        self._nudge()
        return started.thread_id

    async def answer_and_resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any],
        state: Any = None,
        *,
        by: str | None = None,
        check: Callable[[Recorded, Any], None] | None = None,
    ) -> None:
        """`check` gets each question, as it stands when it is answered, with its answer. It may raise."""
        reader = await self.reader_of(thread_id)
        given = reader._answers(answers, await _sent_state(reader, thread_id, state), by)

        def may_answer(question: Recorded) -> None:
            if check and question.asked:  # A key that is not its id is an interrupt_id.
                check(question, answers.get(question.asked.id))

        await reader._post_answers(thread_id, replace(given, may_answer=may_answer))
        if (await self.info(thread_id)).status == "failed":
            with suppress(ThreadBusy):
                await self.resubmit(thread_id)
        self._nudge()

    async def send(self, thread_id: str, topic: str, value: Any = None) -> None:
        await super().send(thread_id, topic, value)
        self._nudge()

    async def cancel(self, thread_id: str, *, turn: int | None = None) -> ThreadInfo:
        """With a turn's number, only if that is still the latest."""
        return await self.cancel_turn(await self.info(thread_id), turn)

    async def cancel_turn(self, thread: ThreadInfo, number: int | None = None) -> ThreadInfo:
        """The turn that was its latest when `thread` was read."""
        await self.check_latest(thread, number, "cancelled")
        try:
            return await self._cancel(thread)
        finally:
            self._nudge()  # Inputs may be queued behind it.

    async def check_latest(self, thread: ThreadInfo, number: int | None, done: str) -> None:
        """Refuses what was meant for another turn than the latest. `done` is the verb for that."""
        if number is not None:
            latest = (await LoadedThread.latest(self._committer, thread)).turn
            if (latest.number, latest.id) != (number, thread.head.turn):
                raise ThreadBusy(
                    f"The latest turn of the thread {thread.thread_id!r} is {latest.number}, not {number}, "
                    f"so nothing was {done}."
                )

    async def expect_listener(self, thread_id: str | None) -> None:
        """Before a turn is submitted, so that a worker in another process streams its very first reply."""
        if relay := self.store.subscribers.relay:
            await self.read_store(relay.announce, "" if thread_id is None else checked_id("thread id", thread_id))

    async def resume(self, thread_id: str, on_divergence: OnDivergence = "fail", retry: Retry | None = None) -> None:
        await self.resubmit(thread_id, on_divergence=on_divergence, retry=retry)
        self._nudge()

    async def fork(self, thread_id: str, at: str, new_thread_id: str | None, state: Any) -> str:
        """`state` may send back what was shown of the state at that call."""
        runner = await self.runner_of(thread_id)
        if state and (found := await self.call_at(thread_id, at)):
            runner._encoder.encode(state, "The state")  # Limits first: validating what is too deep could crash.
            known = found[1].whole.state(found[0])
            state = returned_state(runner.workflow, runner._schema_at(found[0]), state, known.values if known else {})
        return (await runner.fork(thread_id, at=at, new_thread_id=new_thread_id, state=state)).thread_id

    async def call_at(self, thread_id: str, path: str) -> tuple[Recorded, ShownStates] | None:
        loaded = await self._load(thread_id, all_turns=True)
        call = next((each for each in reversed(loaded.history.calls.values()) if each.path == path), None)
        return (call, await self.states_in(loaded, turn_of(loaded.history, call))) if call and call.parent else None

    async def states_in(self, loaded: LoadedThread, turn: Turn) -> ShownStates:
        """Another app's thread must have been loaded with all its turns."""
        if (runner := self.runners.get(loaded.thread.workflow)) is None:
            return ShownStates(CallStates.without_app(loaded.history, turn), None)
        whole = await CallStates.load(runner._program, runner.workflow, self._committer, loaded, turn)
        return ShownStates(whole, runner.workflow)

    async def turn_seq(self, thread_id: str, number: int) -> int:
        if (latest := (await self._latest(thread_id)).turn).number == number:
            return latest.id
        return (await self.load_turn(thread_id, number))[1].id

    async def page(self, limit: int, before: ThreadInfo | str | None, **only: Any) -> Page:
        """It takes the filters of `threads`, and goes by `status_of`, which for a due thread is not the stored one."""
        found = await self._newest(limit + 1, before, at=time(), **only)
        return Page(found[:limit], found[limit - 1].thread_id if len(found) > limit else None)

    async def inbox(self, threads: Sequence[ThreadInfo]) -> Inbox:
        """Their open questions. One thread that cannot be read does not hide the others."""
        inbox, plain = Inbox([], []), not self.runners
        for thread in threads:
            try:
                loaded = await LoadedThread.latest(self._committer, thread)
                at = {call.asked.id: call.started_at for call in loaded.turn.open.values() if call.asked}
                if asked := [Asked(each, jsonable(each), at[each.id]) for each in loaded.questions(plain=plain)]:
                    inbox.asking.append((thread, asked))
            except RatoonError as error:
                if isinstance(error, StoreError) and not isinstance(error, Damaged):
                    raise  # The store is out of reach, which says nothing about the thread.
                now = await self._committer.read(self.store.find, thread.thread_id)
                if now and now.key == thread.key:  # Otherwise it was deleted after it was listed.
                    inbox.unreadable.append((thread, str(error)))
        return inbox

    load = Threads._load
    """A thread's records and mail, for a front end to show."""

    async def load_turn(self, thread_id: str, number: int | None) -> tuple[LoadedThread, Turn]:
        """The turn with that number, or the latest."""
        loaded = await self._load(thread_id, all_turns=number is not None)
        if number is not None and number > (count := loaded.turn.number):
            raise NodeNotFound(f"The thread {thread_id!r} has {count:,} turn{'s' * (count > 1)}, so no turn {number}.")
        return loaded, loaded.history.turns[number - 1 if number else -1]

    async def question(self, thread_id: str, question_id: str) -> QuestionStatus | None:
        """What has become of a question of any turn."""
        loaded = await self._latest(thread_id)
        call = questions_in(loaded.history).get(question_id)
        if call is None or call.id not in loaded.turn.open or (call.asked and call.asked.changed):
            loaded = await self._load(thread_id, all_turns=call is None)  # The quick way leaves out past values.
            call = questions_in(loaded.history).get(question_id)
        plain = loaded.thread.workflow not in self.runners
        return question_status(loaded, call, self._clock.now(), plain=plain) if call else None

    async def current(self, thread_id: str) -> ThreadInfo:
        """As a list shows it, without the questions whose answers are in the mail."""
        return await self._less_answered(await self.info(thread_id))

    async def last_seq(self, thread: ThreadInfo, known: int = 0) -> int:
        """It reads only the records after a seq that is `known`, and none of their large values."""
        after, unread = max(known, thread.head.turn), UnreadValues(self._committer, thread.key)
        return after + len(await self._committer.read(self.store.read_lazily, thread.key, after, unread.stand_in))

    async def read_store(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function that reads the store itself, again for as long as the store is locked."""
        return await self._committer.read(read, *arguments)

    async def call_input(self, thread: ThreadInfo, seq: int) -> Any:
        """That of the call which started at that seq."""
        records = await self._committer.read(self.store.read, thread.key, seq - 1)
        return readable(cast(CallStarted, from_row(records[0])).input or NONE)

    async def turn_of_request(self, thread: ThreadInfo, request_id: str) -> int:
        """The seq of the turn that the request began, or 0."""
        return await self._committer.read(self.store.request, thread.key, request_id)

    def keys_with_reducers(self, workflow: str) -> set[str]:
        return {key for key, field in self.runner(workflow)._program.schema.fields.items() if field.reducer}

    def check_workflow(self, workflow: str, thread: ThreadInfo) -> None:
        check_workflow(self.runner(workflow)._program, thread)

    async def result(self, thread_id: str, wait: float = 0, *, of: int | str | None = None) -> RunResult:
        """With `wait`, after up to so many seconds of waiting for the next pause or end.

        It is that of the latest turn, unless `of` is a turn's seq or the id of a request. Then it is never the output
        of another turn: while the request is queued, it shows only a pause or a failure that holds it up.
        """
        await self.wait_for(thread_id, wait, of)
        reader = await self.reader_of(thread_id)
        thread = await self.info(thread_id)
        if (turn := await self._seq_of(thread, of)) > thread.head.turn:
            thread = await self.info(thread_id)
        if isinstance(reader, Runner):
            result = await (reader._result_of(thread, turn) if turn else reader.get(thread_id))
        else:
            result = await self._without_state(thread, turn)
        if of and not turn and result.status in ("completed", "cancelled", "running"):
            return RunResult(thread_id, "running", state=result.state, queued=result.queued)
        return replace(result, status="running") if result.status == "paused" != status_of(thread) else result

    async def wait_for(self, thread_id: str, wait: float, of: int | str | None = None) -> None:
        """Up to so many seconds, until the thread rests or the turn of `result` is over."""
        if wait:
            over = [self._until_over(thread_id, of)] if of else []
            await _first_of([self._until_at_rest(thread_id), self.stopping.wait(), *over], wait)

    async def events_of(self, thread_id: str, of: int | str) -> AsyncIterator[StreamEvent]:
        """Those of one turn, as in `result`, from its start up to its next pause or end. The last is its result."""
        if not (turn := await self._seq_of(await self.info(thread_id), of)):
            await _first_of([self._until_at_rest(thread_id), self._until_over(thread_id, of, has_begun=True)], None)
            turn = await self._seq_of(await self.info(thread_id), of)
        reader, seq = await self.reader_of(thread_id), 0
        if turn:
            async with aclosing(cast(Any, reader.events(thread_id, after=turn - 1))) as events:
                async for event in events:
                    is_root = event.kind == "started" and "/" not in event.path
                    if event.kind == "result" or (is_root and await self._is_past(thread_id, turn, event.seq)):
                        break
                    seq = event.seq
                    yield event
        yield StreamEvent("result", data=await self.result(thread_id, of=of), seq=seq)

    async def _is_past(self, thread_id: str, turn: int, seq: int) -> bool:
        """Whether the record at that seq belongs to a later turn."""
        if (thread := await self.info(thread_id)).head.turn == turn:
            return False
        return any(
            turn < each.id < seq for each in (await LoadedThread.of(self._committer, thread, turn - 1)).history.turns
        )

    async def _seq_of(self, thread: ThreadInfo, of: int | str | None) -> int:
        return await self.turn_of_request(thread, of) if isinstance(of, str) else of or 0

    async def _until_over(self, thread_id: str, of: int | str, *, has_begun: bool = False) -> None:
        """Or only until it `has_begun`. The thread need not rest then, since inputs may be queued."""
        with self.store.subscribers.follow(thread_id) as follower:
            while True:
                thread = await self.info(thread_id)
                of = await self._seq_of(thread, of) or of
                is_over = isinstance(of, int) and (of, True) <= (thread.head.turn, thread.has_ended)
                if is_over or (has_begun and isinstance(of, int)):
                    return
                await follower.wait(_LOOK)

    async def _without_state(self, thread: ThreadInfo, seq: int) -> RunResult:
        loaded = await LoadedThread.of(self._committer, thread, (seq or thread.head.turn) - 1)
        thread_id, turn = thread.thread_id, loaded.history.turns[0 if seq else -1]
        questions = loaded.questions() if turn is loaded.turn else []
        output = readable(turn.root.output) if turn.root and turn.root.output else None
        error = str(error_of(turn.failure)) if turn.failure else None
        result = RunResult(thread_id, turn.status, output, {}, questions, turn.total, error, turn.wake_at)
        return replace(result, thread_usage=turn.thread_usage, queued=thread.queued)


async def _first_of(waits: Iterable[Coroutine[Any, Any, Any]], timeout: float | None) -> None:
    tasks = list(map(asyncio.create_task, waits))
    try:
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)  # Reading the thread meets their errors again.


def status_of(thread: ThreadInfo) -> Status:
    """The status that front ends show, so that a client knows to wait for a thread that is about to go on."""
    return thread.status_at(time())


def summary(thread: ThreadInfo, **questions: int) -> dict[str, Any]:
    """A thread in a list, as JSON. The front ends have their own names for the number of open questions."""
    named = {name: getattr(thread, name) for name in ("thread_id", "workflow", "created_at", "updated_at", "waits_for")}
    tags = {"user": thread.user, "labels": thread.labels, "queued": thread.queued}
    return {**named, "status": status_of(thread), "tokens": thread.head.tokens, **tags, **questions}


def traceable(thread_id: str | None, request_id: str | None) -> str | None:
    """A request id by which to find a request's own turn. None for a new thread, where that is the first."""
    if request_id is not None:
        return checked_id("request id", request_id)
    return None if thread_id is None else f"request-{os.urandom(12).hex()}"


async def _sent_state(reader: Threads, thread_id: str | None, sent: Any) -> Any:
    """State from a client, which may be sending back what it was shown of the thread's."""
    if not sent or not isinstance(reader, Runner):
        return sent
    reader._encoder.encode(sent, "The state")  # Limits first: validating what is too deep could crash.
    state: dict[str, Any] = {}
    with suppress(ThreadNotFound):
        state = (await reader.get(thread_id)).state if thread_id else {}
    return returned_state(reader.workflow, reader._program.schema, sent, state)
