"""What a worker does, for a store on one machine. There is no queue: it asks the store what is due."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from time import time
from typing import Any

from ratoon.client.threads import Threads
from ratoon.errors import StoreError
from ratoon.stores.protocol import Store
from ratoon.workers.dispatcher import Crew, log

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
        self._concurrency, self._was_full = concurrency, False
        self._started: set[str] = set()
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
            await self._start_due()
            self.ready.set()
            while not self._stopping:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK):
                        await self._news.wait()
                self._news.clear()
                try:
                    await self._start_due()
                except StoreError as error:
                    log.warning("%s", error)
        finally:
            await self.crew.finish(self._grace)

    async def _start_due(self) -> None:
        self._was_full = len(self._started) >= self._concurrency
        if self._was_full or self._stopping:  # A long backlog is not read again and again.
            return
        for thread in await self._threads._committer.read(self._threads.store.due, time()):
            if self.crew.shift.name in thread.head.tried_by:
                continue
            if thread.workflow in self.crew.served and thread.thread_id not in self._started:
                self._started.add(thread.thread_id)
                task = self.crew.start(thread.workflow, thread.thread_id)
                task.add_done_callback(partial(self._ended, thread.thread_id))

    def _ended(self, thread_id: str, _: object) -> None:
        self._started.remove(thread_id)
        if self._was_full and len(self._started) < self._concurrency:
            self.nudge()
