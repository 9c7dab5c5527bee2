"""The worker that a server runs beside its requests, which themselves only record."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import nullcontext
from contextvars import Context
from typing import Any

from ratoon.client.deps import entered_deps
from ratoon.client.service import ThreadService
from ratoon.errors import UsageError
from ratoon.stores.protocol import Store
from ratoon.workers.schedule import Schedule
from ratoon.workers.worker import Worker

_WORKERS_OWN = ("concurrency", "queues", "direct", "grace")


class ServerWorker:
    """Owns the `Worker`, its task and its deps, and makes the service that nudges it. It may be told to start none."""

    def __init__(
        self,
        workflows: Iterable[Any],
        store: str | os.PathLike[str] | Store | None,
        run_threads: bool = True,
        schedules: Iterable[Schedule] = (),
        *,
        deps: Any = None,
        **options: Any,
    ) -> None:
        self._run_threads, self._schedules, self._options = run_threads, list(schedules), options
        for_runners = {name: value for name, value in options.items() if name not in _WORKERS_OWN}
        roots = [*workflows, *(schedule.workflow for schedule in self._schedules)]
        if not roots:
            raise UsageError("The server needs one or more workflows, each with a name of its own.")
        self.service = ThreadService(store, roots, lambda: self.current.nudge(), **for_runners)
        self.service.store.subscribers.is_served = True
        self.current = self._new_worker()  # Now, so that options that cannot work are refused before the server starts.
        self._working: asyncio.Task[None] | None = None
        self._deps, self._entered = deps, None
        self._holding: asyncio.Task[None] | None = None
        self._is_entered, self._is_unneeded = asyncio.Event(), asyncio.Event()

    async def deps(self) -> Any:
        """A task of its own enters and leaves them, since in a mounted app the first to ask is just some request."""
        if self._deps is None:
            return None
        if self._holding is None or self._holding.done():
            self._is_entered, self._is_unneeded = asyncio.Event(), asyncio.Event()
            self._holding = asyncio.create_task(self._hold_deps(), context=Context())
        if not self._is_entered.is_set():
            await _until_set(self._is_entered, self._holding)
        return self._entered

    async def _hold_deps(self) -> None:
        async with entered_deps(self._deps) as self._entered:
            self._is_entered.set()
            await self._is_unneeded.wait()

    async def open(self) -> None:
        """Starts the worker. Each request calls it too, because an app that is mounted gets no start of its own."""
        deps = await self.deps()
        if not self._run_threads or self.service.stopping.is_set() or (self._working and not self._working.done()):
            return
        if self._working or deps is not None:  # A worker runs only once.
            self.current = self._new_worker(deps)
        # A context of its own, or every thread would inherit the variables of the request that came first.
        self._working = asyncio.create_task(self.current.run(), context=Context())
        await _until_set(self.current.ready, self._working)

    async def stop(self) -> None:
        """Lets the calls in flight finish and starts no more."""
        self.service.stop_waiting()
        if self._working and not self._working.done():
            self.current.stop()
            await self._working

    async def close(self) -> None:
        """It can be opened again, also on another event loop."""
        try:
            await self.stop()
        finally:
            self._is_unneeded.set()
            if self._holding and not self._holding.done():
                await self._holding
            await self.service.close()

    def _new_worker(self, deps: Any = None) -> Worker:
        workflows, store = [runner.workflow for runner in self.service.runners.values()], self.service.store
        options = self._options if store.remote else {"concurrency": 200, **self._options}  # No other worker helps.
        # They are open already, and many a pool is its own context manager.
        return Worker(workflows, store=store, schedules=self._schedules, deps=nullcontext(deps), **options)


async def _until_set(event: asyncio.Event, task: asyncio.Task[None]) -> None:
    """Raises the error of the task that should have set it."""
    is_set = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([task, is_set], return_when=asyncio.FIRST_COMPLETED)
    finally:
        is_set.cancel()
    if task.done():
        task.result()
