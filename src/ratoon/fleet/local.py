"""What a worker does, for a store on one machine. There is no queue: it asks the store what is due."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import Any

from ratoon.core.errors import StoreError
from ratoon.core.records import Status
from ratoon.fleet.crew import Crew, log
from ratoon.stores.protocol import Store, ThreadInfo
from ratoon.threads import Threads, status_of

_LOOK, _SWEEP, _PAGE = 0.1, 1.0, 500


class LocalWorker:
    def __init__(
        self,
        workflows: Iterable[Any],
        *,
        store: Store,
        concurrency: int = 200,
        grace: float = 30.0,
        **runner_options: Any,
    ) -> None:
        self.crew = Crew(workflows, store, concurrency=concurrency, **runner_options)
        self._threads, self._grace = Threads(store), grace
        self._concurrency, self._was_full = concurrency, False
        self._started: set[str] = set()
        self._swept: dict[Status, int | None] = {"running": None, "paused": None}
        """For each status, the key at which the next sweep goes on."""
        self._news, self._stopping = asyncio.Event(), False
        self.ready = asyncio.Event()
        store.has_workers = True

    def nudge(self) -> None:
        """Something has just become due."""
        self._news.set()

    def stop(self) -> None:
        self.crew.wind_down()
        self._stopping = True
        self.nudge()

    async def run(self) -> None:
        try:
            while await self._sweep("running"):
                pass
            self.ready.set()
            swept_at = monotonic()
            while not self._stopping:
                self._news.clear()
                try:
                    self._was_full = len(self._started) >= self._concurrency
                    if not self._was_full:  # Else a long backlog would be read again and again.
                        self._start(await self._threads.committer.read(self._threads.store.due, time()))
                    if monotonic() - swept_at > _SWEEP:
                        swept_at = monotonic()
                        for status in self._swept:
                            await self._sweep(status)
                except StoreError as error:
                    log.warning("%s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK):
                        await self._news.wait()
        finally:
            await self.crew.finish(self._grace)

    async def _sweep(self, status: Status) -> bool:
        """Tries a page of threads, and says whether there are more.

        The store counts no thread as due while it has an owner, even a dead one. A live owner's thread refuses.
        """
        read, store = self._threads.committer.read, self._threads.store
        page = await read(store.threads, status=status, before=self._swept[status], limit=_PAGE)
        self._swept[status] = page[-1].key if len(page) == _PAGE else None
        self._start([thread for thread in page if status_of(thread) == "running"])
        return len(page) == _PAGE

    def _start(self, threads: list[ThreadInfo]) -> None:
        for thread in threads:
            if thread.workflow in self.crew.served and thread.thread_id not in self._started:
                self._started.add(thread.thread_id)
                task = self.crew.start(thread.workflow, thread.thread_id)
                task.add_done_callback(partial(self._ended, thread.thread_id))

    def _ended(self, thread_id: str, _: object) -> None:
        self._started.remove(thread_id)
        if self._was_full and len(self._started) < self._concurrency:
            self.nudge()
