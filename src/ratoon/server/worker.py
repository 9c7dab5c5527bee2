"""The worker that a server runs beside its requests, which themselves only record."""

import asyncio
import os
from collections.abc import Iterable
from contextvars import Context
from typing import Any

from ratoon.client.service import ThreadService
from ratoon.errors import UsageError
from ratoon.stores.protocol import Store
from ratoon.workers.schedule import Schedule
from ratoon.workers.worker import Worker

_WORKERS_OWN = ("concurrency", "queues", "direct", "grace")


class ServerWorker:
    """Owns the `Worker` and its task, and makes the service that nudges it. With `run_threads` off it starts none."""

    def __init__(
        self,
        workflows: Iterable[Any],
        store: str | os.PathLike[str] | Store | None,
        run_threads: bool = True,
        schedules: Iterable[Schedule] = (),
        **options: Any,
    ) -> None:
        self._run_threads, self._schedules, self._options = run_threads, list(schedules), options
        for_runners = {name: value for name, value in options.items() if name not in _WORKERS_OWN}
        roots = [*workflows, *(schedule.workflow for schedule in self._schedules)]
        if not roots:
            raise UsageError("The server needs one or more workflows, each with a name of its own.")
        self.service = ThreadService(store, roots, lambda: self.current.nudge(), **for_runners)
        self.service.store.subscribers.expected = True
        self.current = self._new_worker()  # Now, so that options that cannot work are refused before the server starts.
        self._working: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Starts the worker. Each request calls it too, because an app that is mounted gets no start of its own."""
        if not self._run_threads or self.service.stopping.is_set() or (self._working and not self._working.done()):
            return
        if self._working:  # A worker runs only once.
            self.current = self._new_worker()
        # A context of its own, or every thread would inherit the variables of the request that came first.
        self._working = working = asyncio.create_task(self.current.run(), context=Context())
        ready = asyncio.create_task(self.current.ready.wait())
        await asyncio.wait([working, ready], return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        if working.done():
            working.result()

    async def stop(self) -> None:
        """Lets the calls in flight finish and starts no more."""
        self.service.stop_waiting()
        if self._working and not self._working.done():
            self.current.stop()
            await self._working

    async def close(self) -> None:
        """It can be opened again, also on another event loop."""
        await self.stop()
        await self.service.close()

    def _new_worker(self) -> Worker:
        workflows, store = [runner.workflow for runner in self.service.runners.values()], self.service.store
        options = self._options if store.remote else {"concurrency": 200, **self._options}  # No other worker helps.
        return Worker(workflows, store=store, schedules=self._schedules, **options)
