"""`run` and `resume`: a thread in this process, from its first event to the exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from ratoon.cli import exits
from ratoon.cli.commands.submit import resubmit
from ratoon.cli.parsing.apps import LoadedApp
from ratoon.cli.parsing.arguments import (
    Answer,
    App,
    Attach,
    By,
    Input,
    InputFile,
    Json,
    Label,
    Model,
    NewThread,
    NoAsk,
    Priority,
    RequestId,
    State,
    Store,
    Thread,
    User,
    WhenBusy,
)
from ratoon.cli.parsing.files import input_text
from ratoon.cli.parsing.values import answer_values, input_value, pairs, state_values
from ratoon.cli.render.output import dim, line, remark, reserve_stdout, safe, say_json
from ratoon.cli.render.pauses import prompt, question_list, question_text, say_result, waits
from ratoon.cli.render.shell import command, model_options
from ratoon.client.deps import entered_deps
from ratoon.client.runner import TurnOptions
from ratoon.client.service import ThreadService
from ratoon.client.shown_state import with_shown_state
from ratoon.engine.driver import Retry
from ratoon.errors import InvalidAnswer, NodeFailed, RatoonError, ReplayDivergence, ThreadBusy, UsageError
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.records import OnDivergence
from ratoon.ledger.results import RunResult
from ratoon.stores.in_memory import MemoryStore

T = TypeVar("T")
_IN_MEMORY = "The thread was kept in memory only, so it cannot be resumed."


def run(
    app: App,
    text: Input = None,
    input_file: InputFile = None,
    attach: Attach = None,
    thread: NewThread = None,
    state: State = None,
    request_id: RequestId = None,
    user: User = None,
    label: Label = None,
    if_busy: WhenBusy = "refuse",
    priority: Priority = None,
    model: Model = None,
    store: Store = None,
    as_json: Json = False,
    no_ask: NoAsk = False,
) -> None:
    """Start a thread, or its next turn."""
    text, values = input_text(text, input_file), pairs("--state", "KEY=VALUE", state or ())
    labels = pairs("--label", "KEY=VALUE", label or ())
    options = TurnOptions(request_id=request_id, user=user, labels=labels, if_busy=if_busy, priority=priority)
    RunCommand(app, thread, store, model, as_json=as_json, ask=not no_ask).run(text, attach or (), values, options)


def resume(
    app: App,
    thread: Thread,
    answer: Answer = None,
    state: State = None,
    by: By = None,
    on_divergence: Annotated[
        OnDivergence, typer.Option(help="What to do when the code has left its recorded path.")
    ] = "fail",
    retry: Annotated[
        Retry | None, typer.Option(help="Also run again the failed calls that a parent caught before it failed.")
    ] = None,
    later: Annotated[bool, typer.Option("--later", help="Hand it to a worker or a server, and run nothing.")] = False,
    model: Model = None,
    store: Store = None,
    as_json: Json = False,
    no_ask: NoAsk = False,
) -> None:
    """Go on after a pause, a failure or a crash."""
    answers, values = pairs("--answer", "ID=VALUE", answer or ()), pairs("--state", "KEY=VALUE", state or ())
    if later:
        if model is not None:
            raise UsageError("With --later a worker runs the thread, so --model would do nothing.")
        return resubmit(app, thread, answers, values, on_divergence, retry, by, store, as_json)
    here = RunCommand(app, thread, store, model, as_json=as_json, ask=not no_ask)
    here.resume(answers, values, on_divergence, retry, by)


class RunCommand:
    """Owns the terminal, the signals and the event loop while a thread runs in this process.

    It keeps one loop across the questions that it asks, since an app's clients may be bound to it.
    """

    def __init__(
        self, app: str, thread_id: str | None, store: str | None, model: str | None, *, as_json: bool, ask: bool
    ) -> None:
        if model is not None and not model.strip():
            raise UsageError("--model is empty. Give one such as openai:gpt-5, or leave it out.")
        if as_json:
            reserve_stdout()
        self._app, self._store, self._as_json = app, store, as_json
        self._is_named = thread_id is not None
        self._thread_id = os.urandom(6).hex() if thread_id is None else thread_id
        loaded = LoadedApp(app)
        self._service = ThreadService(store, [loaded.root()], model=model)
        self._deps, self._is_over = loaded.deps(), asyncio.Event()
        self._holding_deps: asyncio.Task[None] | None = None
        self._runner = self._service.runner()
        self._is_in_memory = isinstance(self._runner.store, MemoryStore)
        self._kept = model_options(model)
        self._loop = asyncio.Runner()
        self._began = False
        """Whether the run has begun. An error before that is wrong usage."""
        self._signal = 0
        self._on_divergence: OnDivergence = "fail"
        self._by: str | None = None
        watched = not as_json and sys.stderr.isatty()
        self._asks = ask and watched and sys.stdin.isatty()
        self._tree = None
        if watched and os.environ.get("TERM") != "dumb":
            from ratoon.cli.render.live import LiveTree

            self._tree = LiveTree()

    def run(
        self, text: str | None, attached: Sequence[str], state: Mapping[str, str], options: TurnOptions
    ) -> NoReturn:
        root = self._runner.workflow
        node_input = input_value(root, text, attached)
        options["state"] = state_values(root, state)

        async def start() -> RunResult:
            try:
                if options["request_id"] is not None and not self._is_named:  # The request names its thread.
                    self._thread_id = await self._runner.submit(node_input, **options)
                options["thread_id"] = self._thread_id
                return await self._follow(self._runner.stream(node_input, **options))
            except ThreadBusy:
                if self._began or options["if_busy"] != "refuse":
                    raise
                raise ThreadBusy(
                    f"The thread {self._thread_id!r} is unfinished, so it cannot take a new input. "
                    f"Use --if-busy queue or another --thread, cancel it, or go on with:\n  {self._resume_command()}"
                ) from None

        raise typer.Exit(self._run_to_exit_code(start))

    def resume(
        self,
        answers: Mapping[str, str],
        state: Mapping[str, str],
        on_divergence: OnDivergence,
        retry: Retry | None,
        by: str | None,
    ) -> NoReturn:
        self._on_divergence, self._by = on_divergence, by
        writes = state_values(self._runner.workflow, state)

        async def start() -> RunResult:
            values = await answer_values(self._service, self._thread_id, answers)
            if self._tree and (root := (await self._service.load(self._thread_id)).turn.root):
                self._tree.recall(root)
            return await self._go_on(values, writes, retry)

        raise typer.Exit(self._run_to_exit_code(start))

    def _run_to_exit_code(self, start: Callable[[], Coroutine[Any, Any, RunResult]]) -> int:
        try:
            self._wait_for(self._open_deps())
            result = self._wait_for(start())
            with suppress(EOFError):
                while self._asks and result.questions:
                    result = self._ask_first(result)
            waiting = ""
            if result.status == "paused" and not self._as_json:
                loaded = self._wait_for(self._service.load(self._thread_id))
                waiting = waits(loaded, self._app, self._store, self._kept, resumable=not self._is_in_memory)
        except KeyboardInterrupt:
            self._signal = signal.SIGINT
            exits.after_grace(self._leave)
            self._close_and_leave()
        except SystemExit as end:
            return self._failed(RatoonError(f"A node called sys.exit({end.code!r}). Return or raise instead."))
        except RatoonError as error:
            # A repeated request gets the first one's failure without beginning.
            if not self._began and not isinstance(error, NodeFailed):
                raise
            return self._failed(error)
        finally:
            self._wait_for(self._close_deps())
            self._runner.store.close()
            # Left to the collector, it may outlive its sockets. Closing the asyncio.Runner would wait for stuck nodes.
            self._loop.get_loop().close()
        return self._ended(result, waiting)

    async def _open_deps(self) -> None:
        """One task enters and leaves them, as a task group inside them would require."""
        is_open = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with entered_deps(self._deps, [self._runner]):
                is_open.set_result(None)
                await self._is_over.wait()

        holding = asyncio.create_task(hold())
        await asyncio.wait([holding, is_open], return_when=asyncio.FIRST_COMPLETED)
        if holding.done():
            holding.result()
        self._holding_deps = holding

    async def _close_deps(self) -> None:
        self._is_over.set()
        if holding := self._holding_deps:
            self._holding_deps = None
            try:
                await holding
            except Exception as error:  # The thread's outcome is on record, and is still to be told.
                remark(f"The app's `deps` could not be closed: {line(f'{type(error).__name__}: {error}')}")

    def _ask_first(self, paused: RunResult) -> RunResult:
        """Each answer is stored before the next question is put, so that leaving midway loses none."""
        question, waiting = paused.questions[0], len(paused.questions) - 1
        remark(f"\n{question_text(question)}" + (dim(f"\n  {waiting:,} more after this one") if waiting else ""))
        while True:
            try:
                answer = prompt(question)
            except EOFError:
                remark("\n")
                raise
            self._began = False
            try:
                return self._wait_for(self._go_on({question.id: answer}))
            except InvalidAnswer as error:
                if self._began:
                    raise
                remark(safe(str(error)))
            is_late = question.deadline and question.deadline <= datetime.now(UTC)
            if is_late or question.id not in [q.id for q in self._wait_for(self._runner.questions(self._thread_id))]:
                return self._wait_for(self._go_on({}))  # It was closed while the person typed.

    async def _go_on(
        self, answers: Mapping[str, Any], state: Mapping[str, Any] | None = None, retry: Retry | None = None
    ) -> RunResult:
        events = self._runner.stream_resume(
            self._thread_id, answers, state=state, on_divergence=self._on_divergence, retry=retry, by=self._by
        )
        return await self._follow(events)

    async def _follow(self, events: AsyncIterator[StreamEvent]) -> RunResult:
        async with self._runner:
            event = await anext(events)
            if event.kind == "started" and not self._as_json:
                remark(dim(f"Thread {line(self._thread_id)}"))  # Now, since a kill leaves no time to say it.
            self._began = True
            with self._tree.shown() if self._tree else nullcontext():
                while True:
                    if self._tree:
                        self._tree.add(event)
                    if event.kind == "result":
                        result: RunResult = event.data
                        await anext(events, None)  # Left open, its clean-up would be a task that the loop never runs.
                        return result
                    event = await anext(events)

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """The first signal cancels the run. A second, or a node that will not stop, ends the process."""
        loop = self._loop.get_loop()
        task = loop.create_task(work)

        def interrupt(number: int, _: object) -> None:
            if self._signal:
                self._leave()
            self._signal = number
            loop.call_soon_threadsafe(task.cancel)
            exits.after_grace(self._leave)

        before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            return loop.run_until_complete(task)
        finally:
            if self._signal:
                self._close_and_leave()
            for number, handler in before.items():
                signal.signal(number, handler)

    def _close_and_leave(self) -> NoReturn:
        try:
            if self._holding_deps:
                self._loop.get_loop().run_until_complete(self._close_deps())
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        try:
            if self._tree:
                self._tree.hide()
            remark(f"\nInterrupted. {self._how_to('Finished work is kept. Go on with')}")
        finally:
            exits.exit_now(exits.SIGNALLED + self._signal)

    def _ended(self, result: RunResult, waiting: str) -> int:
        if self._as_json:
            say_json(with_shown_state(self._runner.workflow, result))
        elif self._is_in_memory:
            say_result(result, waiting, "\n\n".join([*map(question_text, result.questions), _IN_MEMORY]))
        else:
            questions = question_list(result.questions, self._app, self._thread_id, self._store, kept=self._kept)
            say_result(result, waiting, questions)
        return exits.code_of(result.status)

    def _failed(self, error: RatoonError) -> int:
        exits.report(error)
        if isinstance(error, ReplayDivergence) and '"reuse"' in str(error):
            remark(self._how_to("To take the recorded result (or `rerun` the call)", "--on-divergence", "reuse"))
        elif isinstance(error, ReplayDivergence):
            remark(self._how_to("To go on all the same", "--on-divergence", "rerun"))
        elif 'retry="failed"' in str(error):
            remark(self._how_to("To run the call that failed again", "--retry", "failed"))
        else:
            remark(self._how_to("Finished work is kept. Try again with"))
        if self._as_json:
            result = RunResult(self._thread_id, "failed")
            with suppress(RatoonError):  # It may be the store that failed.
                result = with_shown_state(self._runner.workflow, asyncio.run(self._runner.get(self._thread_id)))
            say_json(replace(result, status="failed", error=result.error or str(error)))
        return exits.FAILED

    def _how_to(self, lead: str, *options: str) -> str:
        return _IN_MEMORY if self._is_in_memory else f"{lead}:\n  {self._resume_command(*options)}"

    def _resume_command(self, *options: str) -> str:
        return command("resume", [self._app, self._thread_id], [*options, *self._kept], store=self._store)
