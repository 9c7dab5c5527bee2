"""One `run` or `resume` command, from its first event to its exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NoReturn

from ratoon.cli import exits
from ratoon.cli.apps import load_app
from ratoon.cli.ledgers import Ledgers
from ratoon.cli.output import dim, mark, remark, reserve_stdout, say, say_json
from ratoon.cli.questions import described, listed, prompt
from ratoon.cli.reading import answer_value, input_value, state_value
from ratoon.cli.shell import command, model_options
from ratoon.cli.text import line, safe, value_block
from ratoon.core.errors import InvalidAnswer, RatoonError, ReplayDivergence, ThreadBusy, UsageError
from ratoon.core.events import StreamEvent
from ratoon.core.results import RunResult
from ratoon.runner import Runner
from ratoon.runtime.program import OnDivergence
from ratoon.stores.memory import MemoryStore

_CODES = {"completed": exits.COMPLETED, "paused": exits.PAUSED}


class Sitting:
    """It keeps one event loop across the questions that it asks, since an app's clients may be bound to it."""

    def __init__(
        self, app: str, thread_id: str, store: str | None, model: str | None, *, as_json: bool, ask: bool
    ) -> None:
        if model is not None and not model.strip():
            raise UsageError("--model is empty. Give one such as openai:gpt-5, or leave it out.")
        if as_json:
            reserve_stdout()
        self._app, self._thread_id, self._store, self._as_json = app, thread_id, store, as_json
        self._runner = Runner(load_app(app), store=store, model=model)
        self._kept = model_options(model)
        self._loop = asyncio.Runner()
        self._began = False
        """Whether the run has begun. An error before that is wrong usage."""
        self._signal = 0
        self._on_divergence: OnDivergence = "fail"
        watched = not as_json and sys.stderr.isatty()
        self._asks = ask and watched and sys.stdin.isatty()
        self._tree = None
        if watched and os.environ.get("TERM") != "dumb":
            from ratoon.cli.live import LiveTree

            self._tree = LiveTree()

    def run(self, text: str | None, state: Mapping[str, str]) -> int:
        root = self._runner.workflow
        node_input = input_value(root, text)
        values = {key: state_value(root, key, each) for key, each in state.items()}

        async def start() -> RunResult:
            try:
                return await self._follow(self._runner.stream(node_input, thread_id=self._thread_id, state=values))
            except ThreadBusy:
                if self._began:
                    raise
                raise ThreadBusy(
                    f"The thread {self._thread_id!r} is unfinished, so it cannot take a new input. "
                    f"Use another --thread, or go on with:\n  {self._resume_command()}"
                ) from None

        return self._see_through(start)

    def resume(self, answers: Mapping[str, str], on_divergence: OnDivergence) -> int:
        self._on_divergence = on_divergence

        async def start() -> RunResult:
            ledgers = Ledgers(self._runner.store)
            thread = await ledgers.find(self._thread_id)
            asked = await ledgers.questions(thread, answers)
            values = {key: answer_value(asked[key], text) if key in asked else text for key, text in answers.items()}
            if self._tree and (root := (await ledgers.history(thread)).turns[-1].root):
                self._tree.recall(root)
            return await self._go_on(values)

        return self._see_through(start)

    def _see_through(self, start: Callable[[], Coroutine[Any, Any, RunResult]]) -> int:
        try:
            result = self._wait_for(start())
            with suppress(EOFError):
                while self._asks and result.questions:
                    result = self._ask_first(result)
        except KeyboardInterrupt:
            self._signal = signal.SIGINT
            self._leave()
        except SystemExit as end:
            return self._failed(RatoonError(f"A node called sys.exit({end.code!r}). Return or raise instead."))
        except RatoonError as error:
            if not self._began:
                raise
            return self._failed(error)
        finally:
            self._runner.store.close()
            # Left to the collector, it may outlive its sockets. Closing the asyncio.Runner would wait for stuck nodes.
            self._loop.get_loop().close()
        return self._ended(result)

    def _ask_first(self, paused: RunResult) -> RunResult:
        """Each answer is stored before the next question is put, so that leaving midway loses none."""
        question, waiting = paused.questions[0], len(paused.questions) - 1
        remark(f"\n{described(question)}" + (dim(f"\n  {waiting:,} more after this one") if waiting else ""))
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

    async def _go_on(self, answers: Mapping[str, Any]) -> RunResult:
        events = self._runner.stream_resume(self._thread_id, answers, on_divergence=self._on_divergence)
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
                        return result
                    event = await anext(events)

    def _wait_for(self, work: Coroutine[Any, Any, RunResult]) -> RunResult:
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
                self._leave()
            for number, handler in before.items():
                signal.signal(number, handler)

    def _leave(self) -> NoReturn:
        try:
            if self._tree:
                self._tree.hide()
            remark(f"\nInterrupted. {self._how_to('Finished work is kept. Go on with')}")
        finally:
            exits.exit_now(exits.SIGNALLED + self._signal)

    def _ended(self, result: RunResult) -> int:
        if self._as_json:
            say_json(result)
        else:
            if result.questions and isinstance(self._runner.store, MemoryStore):
                say("\n\n".join([*map(described, result.questions), self._how_to("Go on with")]))
            elif result.questions:
                say(listed(result.questions, self._app, self._thread_id, self._store, kept=self._kept))
            elif result.output is not None:
                say(value_block(result.output))
            remark(f"{mark(result.status)} Thread {line(self._thread_id)} {result.status}.")
        return _CODES.get(result.status, exits.FAILED)

    def _failed(self, error: RatoonError) -> int:
        exits.report(error)
        if isinstance(error, ReplayDivergence):
            remark(self._how_to("To take the recorded result (or `rerun` the call)", "--on-divergence", "reuse"))
        else:
            remark(self._how_to("Finished work is kept. Try again with"))
        if self._as_json:
            result = RunResult(self._thread_id, "failed")
            with suppress(RatoonError):  # It may be the store that failed.
                result = asyncio.run(self._runner.get(self._thread_id))
            say_json(replace(result, status="failed", error=result.error or str(error)))
        return exits.FAILED

    def _how_to(self, lead: str, *options: str) -> str:
        if isinstance(self._runner.store, MemoryStore):
            return "The thread was kept in memory only, so it cannot be resumed."
        return f"{lead}:\n  {self._resume_command(*options)}"

    def _resume_command(self, *options: str) -> str:
        return command("resume", [self._app, self._thread_id], [*options, *self._kept], store=self._store)
