"""A worker finds the threads that are due, and has its dispatcher run them.

On one machine it polls the store. On PostgreSQL, procrastinate hands it jobs, and each job wakes one thread.

A job is only a hint. Whether a thread is due stands in the thread's own row, and who may run it is decided by
its lease. So a job that comes twice does nothing, and one that is lost is made again by the sweep. Timers are
found by that sweep too, through an index: as scheduled jobs, every fetch would have to step over all of them.

A thread that some worker could not replay gets no job, which the same worker might take again and again. Each worker
looks for those that it has not tried.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import count
from time import monotonic, time
from typing import TYPE_CHECKING, Any, cast

from ratoon.client.deps import entered_deps
from ratoon.client.threads import Threads
from ratoon.engine.clock import Span, seconds
from ratoon.errors import StoreError, UsageError
from ratoon.stores.in_memory import MemoryStore
from ratoon.stores.protocol import DUE_AT_ONCE, Store
from ratoon.workers.backlog import Backlog
from ratoon.workers.dispatcher import DEFAULT_QUEUE, Dispatcher, log
from ratoon.workers.schedule import Schedule

if TYPE_CHECKING:
    from ratoon.stores.postgres import PostgresStore
    from ratoon.workers.queue import Queue

_POLL = 0.1
_PER_REREAD = 0.0002
"""The seconds that a busy worker lets pass for each waiting thread that it has read again, to keep that cheap."""
_SWEEP = 0.5
_THOROUGH = 6
"""Every so many sweeps also looks for the jobs of dead workers."""
_TRIES_AHEAD = 200
"""How many more threads that others could not replay a worker picks than it has places for."""


class Worker:
    """Runs the threads that are submitted to a store, and wakes those that sleep::

        await Worker([workflow], store="postgresql://...").run()

    It runs `concurrency` threads at a time. Other options are a `Runner`'s. Three need PostgreSQL: `schedules`,
    `queues`, which may name those of `node(queue=)` besides the workflows' own "default", and `direct`. If `store`
    is a pooler, the worker looks for work five times a second. With the server's own address as `direct`, it is
    told at once. If `deps` is an async context manager, the worker enters it for as long as it runs.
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
        grace: Span = 30.0,
        deps: Any = None,
        **runner_options: Any,
    ) -> None:
        self._threads = Threads(store, durability=runner_options.get("durability", "power"))
        if isinstance(self._threads.store, MemoryStore) and self._threads.store is not store:
            raise UsageError("Nobody could reach a worker's own memory store. Use a file, or pass `runner.store`.")
        store = self._threads.store
        if isinstance(queues, str):
            raise UsageError(f"queues is a list: [{queues!r}].")
        self._schedules = list(schedules) if DEFAULT_QUEUE in queues else []
        if not store.remote and (self._schedules or direct or set(queues) != {DEFAULT_QUEUE}):
            raise UsageError(f"Schedules, queues and `direct` need a postgresql:// store, not {store}.")
        roots = [*workflows, *(schedule.workflow for schedule in self._schedules)]
        self._dispatcher = Dispatcher(
            roots, store, concurrency=concurrency, queues=queues if store.remote else None, **runner_options
        )
        if not self._dispatcher.served:  # To procrastinate, no queue means every queue.
            raise UsageError("A worker needs something to run: give it a workflow, or the queue of a node.")
        self._concurrency, self._direct, self._grace = concurrency, direct, seconds(grace, "grace")
        self._stopping, self._nudged = asyncio.Event(), asyncio.Event()
        self._picked: set[str] = set()
        """The running threads that it found by itself, and not through a job."""
        self._backlog, self._deps = Backlog(), deps
        self.ready = asyncio.Event()
        """Set once it has reached the store."""
        store.expect_workers()

    @property
    def addresses(self) -> list[str]:
        """Those that it connects to, with their passwords."""
        return list(filter(None, [self._postgres.connections.url, self._direct])) if self._threads.store.remote else []

    def nudge(self) -> None:
        """Something has just become due, so a worker that polls looks at once."""
        self._nudged.set()

    def stop(self) -> None:
        """`run` lets the calls in flight finish, for `grace` at most, hands their threads on, and returns."""
        self._dispatcher.state.stop()
        self._stopping.set()
        self.nudge()

    async def run(self) -> None:
        """Works until `stop` is called."""
        dispatcher = self._dispatcher
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._threads.close)
            runners = {*dispatcher.runners.values(), *dispatcher.served.values()}
            await stack.enter_async_context(entered_deps(self._deps, runners))
            stack.push_async_callback(dispatcher.finish, self._grace)
            await (self._serve_queue() if self._threads.store.remote else self._poll())

    def _announce(self) -> None:
        self.ready.set()
        work = [*self._dispatcher.served, *(f"{each.name} at {each.cron!r}" for each in self._schedules)]
        log.info("Ready on %s, %d at a time: %s.", self._threads.store, self._concurrency, ", ".join(work))

    def _pick(self, workflow: str, thread_id: str) -> None:
        def ended(task: "asyncio.Task[bool]") -> None:
            self._picked.remove(thread_id)
            had_backlog = bool(self._backlog.keys)
            self._fill_places()
            if (had_backlog and not self._backlog.keys) or (not task.cancelled() and task.result()):
                self.nudge()

        if thread_id not in self._picked:
            self._picked.add(thread_id)
            self._dispatcher.start(workflow, thread_id).add_done_callback(ended)

    def _fill_places(self) -> None:
        while self._backlog.keys and len(self._picked) < self._concurrency and not self._dispatcher.state.is_stopping:
            self._pick(*self._backlog.pop())

    async def _poll(self) -> None:
        reread = await self._pick_due()
        self._announce()
        while not self._stopping.is_set():
            not_before = monotonic() + reread * _PER_REREAD
            await self._until_nudged(_POLL)
            while self._backlog.keys and not self._stopping.is_set() and (left := not_before - monotonic()) > 0:
                await self._until_nudged(left)
            try:
                reread = await self._pick_due()
            except StoreError as error:
                log.warning("%s", error)

    async def _until_nudged(self, longest: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(longest):
                await self._nudged.wait()
        self._nudged.clear()

    async def _pick_due(self) -> int:
        """It looks at all due threads, since the last may be the most urgent. Returns how many it read in vain."""
        store, read, dispatcher = self._threads.store, self._threads._committer.read, self._dispatcher
        after, reread, waiting = 0, 0, self._backlog.keys
        while not self._stopping.is_set():
            page = await read(store.due, time(), after)
            for thread in page:
                is_ours = thread.workflow in dispatcher.served and dispatcher.state.name not in thread.head.tried_by
                if is_ours and thread.key not in waiting and thread.thread_id not in self._picked:
                    self._backlog.add(thread)
                else:
                    reread += 1
            if len(page) < DUE_AT_ONCE:
                break
            after = page[-1].key
            while after + 1 in waiting:  # Threads that were submitted together need not be read again.
                after += 1
            await asyncio.sleep(0)
        self._fill_places()
        return reread

    @property
    def _postgres(self) -> "PostgresStore":
        return cast("PostgresStore", self._threads.store)

    async def _serve_queue(self) -> None:
        from ratoon.workers.queue import Queue  # It needs the extra, and by now the store has shown that to be there.

        queue = Queue(self._postgres, self._direct, self._dispatcher, self._schedules)
        await self._sweep(thorough=True)
        async with queue.opened():
            work = queue.serve(self._concurrency), self._sweep_regularly(queue), self._stopping.wait()
            tasks = [asyncio.create_task(each) for each in work]
            self._announce()
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                self._dispatcher.state.stop()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _sweep(self, *, thorough: bool) -> None:
        served = list(self._dispatcher.served)
        await self._threads._committer.submit(partial(self._postgres.sweep, served, thorough=thorough))

    async def _pick_set_aside(self) -> None:
        served, name, most = self._dispatcher.served, self._dispatcher.state.name, self._concurrency + _TRIES_AHEAD
        for thread_id, workflow in await self._threads._committer.read(self._postgres.untried, [*served], name, most):
            if len(self._picked) < most:
                self._pick(workflow, thread_id)

    async def _sweep_regularly(self, queue: "Queue") -> None:
        for turn in count(1):
            await asyncio.sleep(_SWEEP)
            thorough = not turn % _THOROUGH
            try:
                await self._sweep(thorough=thorough)
                await self._pick_set_aside()
            except StoreError as error:
                log.warning("%s", error)
            if thorough:
                await queue.retry_stalled()
