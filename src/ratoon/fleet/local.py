"""What a worker does, for a store on one machine. There is no queue: it asks the store what is due."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import Any

from ratoon.core.errors import StoreError
from ratoon.fleet.crew import Crew, log
from ratoon.stores.protocol import Store, ThreadInfo
from ratoon.threads import Threads

_LOOK = 0.1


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
            page: list[ThreadInfo] = []  # What a crash left running. Those that have a live owner refuse.
            while page := await self._threads.threads(status="running", limit=1000, before=page[-1] if page else None):
                self._start(page)
            self.ready.set()
            while not self._stopping:
                self._news.clear()
                try:
                    self._start(await self._threads.committer.read(self._threads.store.due, time()))
                except StoreError as error:
                    log.warning("%s", error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _LOOK)
        finally:
            await self.crew.finish(self._grace)

    def _start(self, threads: list[ThreadInfo]) -> None:
        for thread in threads:
            if thread.workflow in self.crew.served and not self.crew.is_running(thread.thread_id):
                self.crew.start(thread.workflow, thread.thread_id)
