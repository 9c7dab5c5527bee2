"""What the server does with threads, whichever protocol asks. A request only records; a worker beside it runs."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from time import time
from typing import Any

from ratoon.client.runner import Runner
from ratoon.client.shown_state import returned_state
from ratoon.client.threads import Threads, status_of
from ratoon.errors import NodeNotFound, ThreadBusy, ThreadNotFound, UsageError, near_misses
from ratoon.ledger.failures import error_of
from ratoon.ledger.records import OnDivergence, Status
from ratoon.ledger.results import RunResult
from ratoon.nodes.base import BaseNode
from ratoon.nodes.inputs import fitted_input
from ratoon.stores.protocol import Store, ThreadInfo
from ratoon.values.json.outward import readable
from ratoon.workers.schedule import Schedule
from ratoon.workers.worker import Worker

_WORKERS_OWN = ("concurrency", "queues", "direct", "grace")


class _ThreadsWithClasses(Threads):
    """The server has the app, so values are read with their classes and go out by those classes' rules."""

    _plain = False


class Desk:
    def __init__(
        self,
        workflows: Iterable[Any],
        store: str | os.PathLike[str] | Store | None,
        run_threads: bool,
        schedules: Iterable[Schedule],
        options: Mapping[str, Any],
    ) -> None:
        self.threads = _ThreadsWithClasses(store, durability=options.get("durability", "power"))
        self.threads.store.has_workers = self.threads.store.subscribers.expected = True
        self._without_app = Threads(self.threads.store)
        self._run_threads, self._schedules, self._options = run_threads, list(schedules), options
        if not self.threads.store.remote and (self._schedules or "direct" in options or "queues" in options):
            raise UsageError(f"Schedules, queues and `direct` need a postgresql:// store, not {self.threads.store}.")
        for_runners = {name: value for name, value in options.items() if name not in _WORKERS_OWN}
        roots = dict.fromkeys([*workflows, *(schedule.workflow for schedule in self._schedules)])
        runners = [Runner(each, store=self.threads.store, **for_runners) for each in roots]
        self.runners = {runner.workflow.name: runner for runner in runners}
        if not runners or len(self.runners) < len(runners):
            raise UsageError("The server needs one or more workflows, each with a name of its own.")
        self._worker: Worker | None = None
        self._working: asyncio.Task[None] | None = None
        self._stopped = asyncio.Event()

    @property
    def addresses(self) -> list[str]:
        """The databases that it connects to, with their passwords."""
        store: Any = self.threads.store
        return list(filter(None, [store.connections.url, self._options.get("direct")])) if store.remote else []

    async def open(self) -> None:
        """Starts the worker. Each request calls it too, because an app that is mounted gets no start of its own."""
        if not self._run_threads or self._stopped.is_set() or (self._working and not self._working.done()):
            return
        workflows, store = [runner.workflow for runner in self.runners.values()], self.threads.store
        options = self._options if store.remote else {"concurrency": 200, **self._options}  # No other worker helps.
        self._worker = Worker(workflows, store=store, schedules=self._schedules, **options)
        # A context of its own, or every thread would inherit the variables of the request that came first.
        self._working = working = asyncio.create_task(self._worker.run(), context=Context())
        ready = asyncio.create_task(self._worker.ready.wait())
        await asyncio.wait([working, ready], return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        if working.done():
            working.result()

    async def stop(self) -> None:
        """Lets the calls in flight finish and starts no more. Requests stop waiting, but can still read and record."""
        self._stopped.set()
        if self._worker and self._working and not self._working.done():
            self._worker.stop()
            await self._working

    async def close(self) -> None:
        """It can be opened again, also on another event loop."""
        await self.stop()
        await self.threads.close()
        self._stopped = asyncio.Event()

    def runner(self, workflow: str | None) -> Runner:
        if workflow is None and len(self.runners) > 1:
            raise UsageError(f"Say which workflow: {', '.join(map(repr, self.runners))}.")
        if workflow is not None and workflow not in self.runners:
            raise NodeNotFound(f"This server has no workflow {workflow!r}. {near_misses(workflow, self.runners)}")
        return self.runners[workflow or next(iter(self.runners))]

    async def runner_of(self, thread_id: str) -> Runner:
        return self.runner((await self.threads.info(thread_id)).workflow)

    async def reader_of(self, thread_id: str) -> Threads:
        """A store may also hold the threads of other apps. Those can be read and answered, but not run."""
        return self.runners.get((await self.threads.info(thread_id)).workflow, self._without_app)

    async def root_of(self, thread_id: str) -> BaseNode[Any] | None:
        reader = await self.reader_of(thread_id)
        return reader.workflow if isinstance(reader, Runner) else None

    async def returned_state(self, reader: Threads, thread_id: str | None, sent: Any) -> Any:
        """State from a client, which may be sending back what it was shown of the thread's."""
        if not sent or not isinstance(reader, Runner):
            return sent
        reader._program.encoder.encode(sent, "The state")  # Limits first: validating what is too deep could crash.
        state: dict[str, Any] = {}
        with suppress(ThreadNotFound):
            state = (await reader.get(thread_id)).state if thread_id else {}
        return returned_state(reader.workflow, reader._program.schema, sent, state)

    async def start(
        self, workflow: str | None, thread_id: str | None, given: Any, state: Any, request_id: str | None
    ) -> str:
        if workflow is None and thread_id is not None:
            with suppress(LookupError):
                workflow = (await self.threads.info(thread_id)).workflow
        runner = self.runner(workflow)
        runner._program.encoder.encode(given, "The input")  # Limits first: validating what is too deep could crash.
        value = fitted_input(runner.workflow, given)
        state = await self.returned_state(runner, thread_id, state)
        started = await runner.submit(value, thread_id=thread_id, state=state, request_id=request_id)
        self._nudge()
        return started

    async def answer(self, thread_id: str, answers: Mapping[str, Any], state: Any = None) -> None:
        reader = await self.reader_of(thread_id)
        await reader.answer(thread_id, answers, state=await self.returned_state(reader, thread_id, state))
        if (await self.threads.info(thread_id)).status == "failed":
            with suppress(ThreadBusy):
                await self.threads.resubmit(thread_id)
        self._nudge()

    async def send(self, thread_id: str, topic: str, value: Any) -> None:
        await self.threads.send(thread_id, topic, value)
        self._nudge()

    async def resume(self, thread_id: str, on_divergence: OnDivergence = "fail") -> None:
        await self.threads.resubmit(thread_id, on_divergence=on_divergence)
        self._nudge()

    async def listed(
        self, status: Status | None, workflow: str | None, search: str | None, limit: int, before: str | None
    ) -> list[ThreadInfo]:
        """A page of threads, filtered by the status that is shown, which for a due thread is not the stored one."""
        last = None if before is None else await self.threads.info(before)
        page = partial(self.threads.threads, status=status, workflow=workflow, search=search, limit=limit)
        found = more = await page(before=last)
        if status == "running":
            due = await self.threads._committer.read(self.threads.store.due, time())
            fitting = [each for each in due if workflow in (None, each.workflow) and (search or "") in each.thread_id]
            by_key = {each.key: each for each in [*fitting, *found] if last is None or each.key < last.key}
            found = [by_key[key] for key in sorted(by_key, reverse=True)]
        found = [each for each in found if status in (None, status_of(each))]
        while len(found) < limit == len(more):
            more = await page(before=more[-1])
            found += [each for each in more if status in (None, status_of(each))]
        return found[:limit]

    async def result(self, thread_id: str, wait: float = 0) -> RunResult:
        """With `wait`, after up to so many seconds of waiting for the next pause or end."""
        reader = await self.reader_of(thread_id)
        if wait:
            ends = [asyncio.create_task(reader._until_at_rest(thread_id)), asyncio.create_task(self._stopped.wait())]
            try:
                await asyncio.wait(ends, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in ends:
                    each.cancel()
                await asyncio.gather(*ends, return_exceptions=True)  # LoadedThread the thread meets their errors again.
        thread = await self.threads.info(thread_id)
        result = await (reader.get(thread_id) if isinstance(reader, Runner) else self._without_state(thread_id))
        return replace(result, status="running") if result.status == "paused" != status_of(thread) else result

    async def _without_state(self, thread_id: str) -> RunResult:
        reading = await self.threads._load(thread_id)
        turn = reading.history.turns[-1]
        output = readable(turn.root.output) if turn.root and turn.root.output else None
        error = str(error_of(turn.failure)) if turn.failure else None
        return RunResult(thread_id, turn.status, output, {}, reading.questions(), turn.total, error, turn.wake_at)

    def _nudge(self) -> None:
        if self._worker:
            self._worker.nudge()
