"""The worker that a server runs beside its requests, which themselves only record."""

import asyncio
import os
from collections.abc import Iterable, Mapping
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
        run_threads: bool,
        schedules: Iterable[Schedule],
        options: Mapping[str, Any],
    ) -> None:
        self._run_threads, self._schedules, self._options = run_threads, list(schedules), options
        for_runners = {name: value for name, value in options.items() if name not in _WORKERS_OWN}
        roots = [*workflows, *(schedule.workflow for schedule in self._schedules)]
        if not roots:
            raise UsageError("The server needs one or more workflows, each with a name of its own.")
        self.service = ThreadService(store, roots, self._nudge, **for_runners)
        self.service.store.expect_workers()
        self.service.store.subscribers.expected = True
        if not self.service.store.remote and (self._schedules or "direct" in options or "queues" in options):
            raise UsageError(f"Schedules, queues and `direct` need a postgresql:// store, not {self.service.store}.")
        self._worker: Worker | None = None
        self._working: asyncio.Task[None] | None = None

    @property
    def addresses(self) -> list[str]:
        """The databases that it connects to, with their passwords."""
        store: Any = self.service.store
        return list(filter(None, [store.connections.url, self._options.get("direct")])) if store.remote else []

    async def open(self) -> None:
        """Starts the worker. Each request calls it too, because an app that is mounted gets no start of its own."""
        if not self._run_threads or self.service.stopping.is_set() or (self._working and not self._working.done()):
            return
        workflows, store = [runner.workflow for runner in self.service.runners.values()], self.service.store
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
        """Lets the calls in flight finish and starts no more."""
        self.service.stop_waiting()
        if self._worker and self._working and not self._working.done():
            self._worker.stop()
            await self._working

    async def close(self) -> None:
        """It can be opened again, also on another event loop."""
        await self.stop()
        await self.service.close()

    def _nudge(self) -> None:
        if self._worker:
            self._worker.nudge()
