"""All that a worker asks of procrastinate."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from hashlib import sha256
from time import time
from typing import Any

import psycopg
from procrastinate import App, JobContext, PsycopgConnector, RetryStrategy
from procrastinate.exceptions import ProcrastinateException
from procrastinate.jobs import Status
from procrastinate.manager import JobManager
from psycopg_pool import AsyncConnectionPool

from ratoon.errors import RatoonError, RequestReused, StoreError, UsageError
from ratoon.stores.connections import without_password
from ratoon.stores.postgres import WAKE, PostgresStore, queue_of, woken_thread
from ratoon.workers.dispatcher import Dispatcher, log
from ratoon.workers.schedule import Schedule
from ratoon.workers.timetable import Timetable

_TROUBLE = (ProcrastinateException, psycopg.Error, OSError)
_FIRST = 2**31 - 1
"""The priority of a tick, which only submits a thread and must not wait behind a backlog."""
_FINISH_TRIES = 4
"""One more than the pool has connections, each of which may have been lost."""
_LOOK, _LOOK_UNTOLD = 1.0, 0.2
"""Seconds between looks for jobs, where the server tells of new ones and where it cannot."""
_BEGIN = "SET LOCAL search_path = ratoon; SET LOCAL idle_in_transaction_session_timeout = '10s'"
"""The event loop may be held up by a commit, which at a full pooler waits for this very connection."""
_ADOPT_TICKS = """
UPDATE procrastinate_periodic_defers SET periodic_id = %(id)s WHERE task_name = %(task)s AND periodic_id = ''
AND NOT EXISTS (SELECT FROM procrastinate_periodic_defers WHERE task_name = %(task)s AND periodic_id = %(id)s)
"""
"""Format 1 kept a schedule's last tick without its timetable."""
_SKIP_TICK = """
INSERT INTO procrastinate_periodic_defers (task_name, periodic_id, defer_timestamp)
SELECT %(task)s::varchar, %(id)s::varchar, %(tick)s
WHERE NOT EXISTS (SELECT FROM procrastinate_periodic_defers WHERE task_name = %(task)s AND periodic_id = %(id)s)
ON CONFLICT DO NOTHING
"""


class _Pool(AsyncConnectionPool[Any]):
    @asynccontextmanager
    async def connection(self, timeout: float | None = None) -> AsyncIterator[Any]:
        """One transaction in our schema. Behind a pooler, a setting of the session would reach other programs."""
        async with super().connection(timeout) as connection:
            await connection.execute(_BEGIN)
            try:
                yield connection
            except psycopg.errors.ReadOnlySqlTransaction:
                await self.drain()  # They all lead to a server that has been demoted.
                raise


class _Jobs(JobManager):
    async def finish_job_by_id_async(self, job_id: int, status: Status, delete_job: bool) -> None:
        """procrastinate tries once, in a task that nobody awaits, and a job that stays would hide its thread."""
        for _ in range(_FINISH_TRIES):
            try:
                return await super().finish_job_by_id_async(job_id, status, delete_job)
            except _TROUBLE as error:
                if isinstance(error.__cause__, psycopg.errors.RaiseException):
                    return  # This worker seemed dead, and another has finished the job.


class Queue:
    def __init__(
        self, store: PostgresStore, direct: str | None, dispatcher: Dispatcher, schedules: Sequence[Schedule]
    ) -> None:
        self._url, self._dispatcher, self._lease = direct or store.connections.url, dispatcher, store.lease_seconds
        self._workflows = {queue_of(name): name for name in dispatcher.served}
        if not self._url.startswith(("postgresql://", "postgres://")):
            raise UsageError("direct is the server's own postgresql:// address.")
        self._options = store.connections.options()
        self._schedules, self._listens = schedules, False
        connector = PsycopgConnector(
            conninfo=self._url,
            kwargs=self._options,
            pool_factory=_Pool,
            min_size=1,
            max_size=3,
            reconnect_timeout=1,
            timeout=5,
        )
        self._app = App(connector=connector)
        self._app.job_manager = _Jobs(connector)
        self._app.task(name=WAKE, pass_context=True)(self._wake)
        for schedule in schedules:
            self._add(schedule)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            # By itself first. A pool would hide a wrong address or password behind its retries.
            async with await psycopg.AsyncConnection.connect(self._url, **self._options) as connection:
                self._listens = await _has_own_session(connection)
                await connection.execute("SET LOCAL search_path = ratoon")
                # In one order, so that workers that start together cannot deadlock.
                for schedule in sorted(self._schedules, key=_task_of):
                    await _begin_ticks(connection, schedule)
            await self._app.open_async()
        except _TROUBLE as error:
            raise StoreError(
                f"The queue at {without_password(self._url)} cannot be reached: {self._why(error)}"
            ) from None
        try:
            yield
        finally:
            await self._app.close_async()

    async def serve(self, concurrency: int) -> None:
        """procrastinate's worker ends when it loses the database. The threads run on, and it is started again."""
        while True:
            try:
                await self._app.run_worker_async(
                    queues=list(self._workflows),
                    concurrency=concurrency,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    listen_notify=self._listens,
                    fetch_job_polling_interval=_LOOK if self._listens else _LOOK_UNTOLD,
                    shutdown_graceful_timeout=0,
                    update_heartbeat_interval=self._lease / 5,
                    stalled_worker_timeout=3600,
                )
            except _TROUBLE as error:
                log.warning("The queue is out of reach: %s", self._why(error))
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            await asyncio.sleep(0.5)

    async def retry_stalled(self) -> None:
        jobs = self._app.job_manager
        with suppress(*_TROUBLE):  # Another worker was quicker, or the next sweep will do it.
            for job in await jobs.get_stalled_jobs(seconds_since_heartbeat=self._lease):
                await jobs.retry_job(job)

    async def _wake(self, context: JobContext, thread: str, line: str = "") -> None:
        """`line` only orders the jobs."""
        # The job holds a place for as long as the thread runs, but the thread does not depend on the job.
        await asyncio.shield(self._dispatcher.start(self._workflows[context.job.queue], woken_thread(thread)))

    def _add(self, schedule: Schedule) -> None:
        if (name := _task_of(schedule)) in self._app.tasks:
            raise UsageError(f"The app has two schedules named {schedule.name!r}. Give one a `name=`.")

        async def tick(timestamp: int) -> None:
            """It may be called twice for one tick, if a worker dies in it. The request id makes that harmless."""
            runner = self._dispatcher.runners[schedule.workflow.name]
            thread_id = f"{schedule.name}-{datetime.fromtimestamp(timestamp, UTC):%Y%m%dT%H%M%SZ}"
            try:
                await runner.submit(schedule.node_input, thread_id=thread_id, state=schedule.state, request_id="tick")
            except RequestReused:
                pass  # A worker whose schedule has another input has started this tick.
            except RatoonError as error:
                log.warning("The schedule %r started no thread: %s", schedule.name, error)
                raise

        # A queue of its own, so that only workers that know the schedule take its ticks.
        self._workflows[queue := queue_of(f"$tick {schedule.name}")] = schedule.workflow.name
        retry = RetryStrategy(max_attempts=100, wait=2, retry_exceptions=[StoreError, asyncio.CancelledError])  # type: ignore[list-item]
        task = self._app.task(name=name, queue=queue, retry=retry, priority=_FIRST)(tick)
        periodic = self._app.periodic_registry.register_task(task, schedule.cron, _timetable_of(schedule), {})
        # procrastinate knows no time zones. This fills the cached property from which it takes the ticks.
        vars(periodic)["croniter"] = Timetable(schedule.cron, schedule.zone)

    def _why(self, error: BaseException) -> str:
        return without_password(self._url, " ".join(str(error.__cause__ or error).split()))


async def _has_own_session(connection: "psycopg.AsyncConnection[Any]") -> bool:
    """A pooler greets with a process id of its own making. There, a LISTEN would stay on a shared connection."""
    found = await connection.execute("SELECT pg_backend_pid()")
    return await found.fetchone() == (connection.info.backend_pid,)


async def _begin_ticks(connection: "psycopg.AsyncConnection[Any]", schedule: Schedule) -> None:
    """procrastinate catches up on the latest tick. For a timetable that is new, that one is put down as done."""
    names = {"task": _task_of(schedule), "id": _timetable_of(schedule)}
    await connection.execute(_ADOPT_TICKS, names)
    (ticks := Timetable(schedule.cron, schedule.zone)).set_current(time())
    await connection.execute(_SKIP_TICK, names | {"tick": round(ticks.get_prev())})


def _task_of(schedule: Schedule) -> str:
    return f"ratoon.tick.{queue_of(schedule.name)}"


def _timetable_of(schedule: Schedule) -> str:
    return sha256(f"{schedule.cron} {schedule.zone}".encode()).hexdigest()[:12]
