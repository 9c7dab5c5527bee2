"""A worker: procrastinate hands it jobs, and each job wakes one thread.

A job is only a hint. Whether a thread is due stands in the thread's own row, and who may run it is decided by
its lease. So a job that comes twice does nothing, and one that is lost is made again by the sweep. Timers are
found by that sweep too, through an index: as scheduled jobs, every fetch would have to step over all of them.

A thread that some worker could not replay gets no job, which the same worker might take again and again. Each worker
looks for those that it has not tried.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from ratoon.client.threads import Threads
from ratoon.errors import StoreError, UsageError
from ratoon.stores import store_at
from ratoon.stores.protocol import Store
from ratoon.workers.dispatcher import DEFAULT_QUEUE, Crew, log
from ratoon.workers.schedule import Schedule

if TYPE_CHECKING:
    from ratoon.stores.postgres import PostgresStore
    from ratoon.workers.queue import Queue

_SWEEP = 0.5
_THOROUGH = 6
"""Every so many sweeps also looks for the jobs of dead workers."""
_TRIES_AHEAD = 200
"""How many more threads that others could not replay a worker picks than it has places for."""


class Worker:
    """Runs the threads that are submitted to a PostgreSQL store, and wakes those that sleep::

        await Worker([workflow], store="postgresql://...").run()

    It runs `concurrency` threads at a time. `queues` may name those of `node(queue=)`; workflows themselves are
    on "default". If `store` is a pooler, the worker looks for work five times a second. With the server's own
    address as `direct`, it is told at once. Other options are a `Runner`'s.
    """

    def __init__(
        self,
        workflows: Iterable[Any],
        *,
        store: str | os.PathLike[str] | Store | None = None,
        concurrency: int = 20,
        queues: Sequence[str] = (DEFAULT_QUEUE,),
        schedules: Iterable[Schedule] = (),
        direct: str | None = None,
        grace: float = 30.0,
        **runner_options: Any,
    ) -> None:
        self._threads = Threads(store if isinstance(store, Store) else store_at(store))
        if not self._threads.store.remote:
            raise UsageError(
                f"A worker needs a postgresql:// store, not {self._threads.store}. On one machine, `ratoon serve` "
                "runs and wakes the threads of a SQLite store."
            )
        self._store = cast("PostgresStore", self._threads.store)
        if isinstance(queues, str):
            raise UsageError(f"queues is a list: [{queues!r}].")
        self._schedules = list(schedules) if DEFAULT_QUEUE in queues else []
        roots = [*workflows, *(schedule.workflow for schedule in self._schedules)]
        self.crew = Crew(roots, self._store, concurrency=concurrency, queues=queues, **runner_options)
        if not self.crew.served:  # To procrastinate, no queue means every queue.
            raise UsageError("A worker needs something to run: give it a workflow, or the queue of a node.")
        self._concurrency, self._direct, self._grace = concurrency, direct, grace
        self._stopping = asyncio.Event()
        self._trying: dict[str, asyncio.Task[None]] = {}
        self.ready = asyncio.Event()
        """Set once it has reached the store."""

    @property
    def addresses(self) -> list[str]:
        """Those that it connects to, with their passwords."""
        return [self._store.connections.url, *([self._direct] if self._direct else [])]

    def stop(self) -> None:
        """`run` lets the calls in flight finish, for `grace` seconds at most, hands their threads on, and returns."""
        self.crew.wind_down()
        self._stopping.set()

    async def run(self) -> None:
        from ratoon.workers.queue import Queue  # It needs the extra, and by now the store has shown that to be there.

        queue = Queue(self._store, self._direct, self.crew, self._schedules)
        try:
            await self._sweep(thorough=True)
            async with queue.opened():
                chores = [asyncio.create_task(queue.serve(self._concurrency)), asyncio.create_task(self._patrol(queue))]
                self.ready.set()
                work = [*self.crew.served, *(f"{each.name} at {each.cron!r}" for each in self._schedules)]
                log.info("Ready on %s, %d at a time: %s.", self._store, self._concurrency, ", ".join(work))
                try:
                    stopping = asyncio.create_task(self._stopping.wait())
                    done, _ = await asyncio.wait([stopping, *chores], return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
                finally:
                    self.crew.wind_down()
                    for task in (stopping, *chores):
                        task.cancel()
                    await asyncio.gather(*chores, return_exceptions=True)
        finally:
            await self.crew.finish(self._grace)
            await self._threads.close()

    async def _sweep(self, *, thorough: bool) -> None:
        await self._threads._committer.submit(partial(self._store.sweep, list(self.crew.served), thorough=thorough))

    async def _try_set_aside(self) -> None:
        crew, most = self.crew, self._concurrency + _TRIES_AHEAD
        self._trying = {thread_id: task for thread_id, task in self._trying.items() if not task.done()}
        found = await self._threads._committer.read(self._store.untried, list(crew.served), crew.shift.name, most)
        for thread_id, workflow in found:
            if thread_id not in self._trying and len(self._trying) < most:
                self._trying[thread_id] = crew.start(workflow, thread_id)

    async def _patrol(self, queue: "Queue") -> None:
        for turn in count(1):
            await asyncio.sleep(_SWEEP)
            thorough = not turn % _THOROUGH
            try:
                await self._sweep(thorough=thorough)
                await self._try_set_aside()
            except StoreError as error:
                log.warning("%s", error)
            if thorough:
                await queue.retry_stalled()
