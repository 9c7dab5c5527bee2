"""A store in PostgreSQL, which many machines can share. Its tables and its job queue are in the schema `ratoon`."""

import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache, partial
from hashlib import sha256
from itertools import count
from time import perf_counter, time
from typing import Any, ClassVar, TypeVar

from psycopg.errors import InsufficientPrivilege

from ratoon.errors import StoreError
from ratoon.ledger.records import Origin, Row
from ratoon.stores.appending import CAN_POLL, SentAppend
from ratoon.stores.committer import LOCK_TIMEOUT
from ratoon.stores.connections import Connection, Connections, without_password
from ratoon.stores.database import Cursor, named_statements, shared_queries
from ratoon.stores.lease import Heartbeat, died_here, lease_seconds, log
from ratoon.stores.limits import SharedLimits
from ratoon.stores.protocol import Batch, Claim, Committed, Job, Lease, Sent, name_of, thread_id_of
from ratoon.stores.relay import TokenRelay
from ratoon.stores.sql import SqlStore
from ratoon.values.packing import unpack

T = TypeVar("T")
WAKE = "ratoon.wake"
_BAND = 2_000_000
"""How many of procrastinate's priorities, which have 32 bits, stand for one of ours."""
_OWN = named_statements("postgres.sql")
_VERSIONS = [script for name, script in _OWN.items() if name.isdigit()]
_MIGRATING = int.from_bytes(b"ratoon")
_EMPTIED = ("ledger", "large_values", "snapshots", "threads", "mail", "requests", "tags", "memory", "cache")
_NEARBY = 0.002
"""The event loop itself waits for a server whose appends take less than this."""
_SHARED = shared_queries("ratoon")
_AT_ONCE = {_SHARED[name]: _OWN[f"{name}_at_once"] for name in ("add_records", "release")}
"""Forms that take an array for each column. The server would parse and plan a statement anew for each row."""


class PostgresStore(SqlStore):
    """Owns the connections, the threads that wait for them, and the heartbeat that keeps its leases."""

    quick, remote, has_workers = False, True, True
    searched = "position(lower(encode(?, 'escape') COLLATE \"C\") IN lower(encode(name, 'escape') COLLATE \"C\")) > 0"
    limit_of_tagged = "(SELECT ?)"
    """One that it cannot see makes the planner walk the index from its end, even when it has no statistics."""
    for_update = " FOR UPDATE"
    queries: ClassVar = _SHARED | _OWN | {"old": _SHARED["old"] + " FOR UPDATE SKIP LOCKED"}

    def __init__(self, url: str) -> None:
        super().__init__()
        self.connections = Connections(url, partial(_prepare, partial(self.keyring.check_plain, without_password(url))))
        self.lease_seconds = lease_seconds()
        self.limits = SharedLimits(self.connections, self.lease_seconds)
        self.relay = self.subscribers.relay = TokenRelay(
            self.connections, _OWN, self.keyring, self.subscribers.hand_out
        )
        self._local = threading.local()
        self._writing = threading.Lock()
        self._receipts = count(1)
        self._heartbeat: Heartbeat | None = None
        self._abandoned: list[Lease] = []
        self._may_terminate = True
        self._append_time = 0.0
        self.executor = ThreadPoolExecutor(5, thread_name_prefix="ratoon-store")

    def __str__(self) -> str:
        return without_password(self.connections.url)

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> Cursor:
        connection: Connection = self._local.connection
        sql = sql.replace("?", "%s")  # psycopg's placeholder
        if self._local.limits_waits:
            return connection.execute(sql, arguments, binary=True)
        with connection.pipeline():
            connection.execute(_OWN["limit_waits"])
            return connection.execute(sql, arguments, binary=True)

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        if len(rows) == 1:
            self.execute(sql, rows[0])
        elif rows and sql == _SHARED["head"]:  # As text, since psycopg takes no array of both ints and floats.
            columns = [[None if each is None else str(each) for each in column] for column in zip(*rows, strict=True)]
            self.execute(_OWN["head_at_once"], columns)
        elif rows and sql in _AT_ONCE:
            self.execute(_AT_ONCE[sql], [list(column) for column in zip(*rows, strict=True)])
        elif rows:
            self._local.connection.cursor().executemany(sql.replace("?", "%s"), rows)

    def reading(self, work: Callable[[], T], if_missing: T) -> T:
        # A commit may read a large value, to store it for another thread. A pooler may have no second connection.
        if getattr(self._local, "connection", None):
            return work()
        return self.connections.use(partial(self._on_connection, work))

    def read(self, key: int, after: int) -> list[Row]:
        if (rows := super().read(key, after)) and not getattr(self._local, "connection", None):
            self.relay.catch_up(key)
        return rows

    def writing(self, work: Callable[[], T], statements: int) -> T:
        if self.relay.has_unsent:
            self.relay.send()
        if statements <= 1:  # An append can be repeated as it is.
            began = perf_counter()
            appended = self.connections.use(partial(self._on_connection, work, limits_waits=True))
            self._note_append(perf_counter() - began)
            return appended
        with self._writing:
            seconds, receipt = self.lease_seconds, next(self._receipts)
            begin = _OWN["begin"].format(
                owner=self.owner(), seconds=seconds, wait=seconds / 5, receipt=receipt, process=self.relay.name
            )
            outcome: list[T] = []

            def transaction(connection: Connection) -> T:
                begun = connection.execute(begin)
                while begun.nextset():
                    pass
                if begun.rowcount:  # Otherwise the receipt is there: the last try did commit.
                    self.relay.is_wanted = begun.fetchall()[0][0]
                    self._local.touched = touched = set[int]()
                    outcome[:] = [self._on_connection(work, connection, limits_waits=True)]
                    if touched:
                        enqueue = partial(self._enqueue, "id = ANY(?)", list(touched))
                        self._on_connection(enqueue, connection, limits_waits=True)
                connection.execute("COMMIT")
                return outcome[0]

            return self.connections.use(transaction)

    def commit_claims(self, jobs: Sequence[Job], claims: Sequence[Claim]) -> Committed:
        """Threads that start together are made by one statement, which saves a round trip for each."""
        if len(claims) < 2 or not all(claim.workflow for claim in claims):
            return self.commit((), jobs)

        def create_all() -> None:
            names, now = [name_of(claim.thread_id) for claim in claims], time()
            given = now, now, self.owner(), names, [claim.workflow for claim in claims]
            made = self.execute(_OWN["create_at_once"], given).fetchall()
            self._local.created = {name: (key, at) for name, key, at, _ in made}
            self.has_app_memory |= any(row[-1] for row in made)

        try:
            fenced, results = self.commit((), [create_all, *jobs])
        finally:
            self._local.created = None
        return fenced, results[1:]

    def create(self, name: bytes, workflow: str) -> tuple[int, float] | None:
        created: dict[bytes, tuple[int, float]] | None = getattr(self._local, "created", None)
        return super().create(name, workflow) if created is None else created.pop(name, None)

    def may_be_due(self, key: int) -> None:
        self._local.touched.add(key)

    def send(self, batch: Batch) -> Sent | None:
        arguments = self.as_append(batch) if CAN_POLL and self._append_time < _NEARBY else None
        if not arguments or self.relay.has_unsent or not (idle := self.connections.idle()):
            return None

        def done(seconds: float) -> None:
            idle[1]()
            self._note_append(seconds)

        return SentAppend(idle[0], arguments, done)

    def _note_append(self, seconds: float) -> None:
        self._append_time += (min(seconds, 4 * _NEARBY) - self._append_time) / 16  # One stall says little.

    def owner(self) -> str:
        if self._heartbeat is None:
            renew = weakref.WeakMethod(self._renew)  # The thread must not keep a forgotten store alive.
            self._heartbeat = Heartbeat(self.lease_seconds, lambda name: (bound := renew()) and bound(name))
            self._stop_beating = weakref.finalize(self, self._heartbeat.stop)
        self.name = self._heartbeat.name
        return self.name

    def term(self) -> int:
        return self._heartbeat.term() if self._heartbeat else 0

    def is_present(self, owner: str) -> bool:
        return bool(self.execute(_OWN["owners"], (owner,)).fetchall()) and not died_here(owner)

    def abandon(self, lease: Lease) -> None:
        self.hold(lease, False)
        self._abandoned.append(lease)  # The next heartbeat that gets through lets it go.

    def sweep(self, workflows: Sequence[str], *, thorough: bool) -> None:
        """A job: queues the threads whose timers are due or whose owners are gone."""
        for (owner,) in self.execute(_OWN["owners"], (None,)).fetchall():
            if owner != self.owner() and died_here(owner):
                self.execute(_OWN["expire"], (owner,))
        if thorough:
            self.execute(_OWN["forget_jobs"], (self.lease_seconds,))
            self.execute(_OWN["forget_owners"])
            self.execute(_OWN["forget_tokens"])
        self._enqueue(_OWN["candidates"], list(workflows))

    def untried(self, workflows: Sequence[str], worker: str, limit: int) -> list[tuple[str, str]]:
        """The id and workflow of threads that other workers could not replay, and that this one has not tried."""
        found = self._select(_OWN["untried"], list(workflows), worker, limit)
        return [(thread_id_of(name), workflow) for name, workflow in found]

    def wipe(self) -> None:
        self.connections.use(lambda db: db.execute(_OWN["forget_tokens"]))
        super().wipe()

    def shrink(self) -> None:
        # Not FULL, which would lock everybody out. This frees the space for reuse, and the files' empty ends.
        tables = ", ".join(f"ratoon.{table}" for table in _EMPTIED)
        self.connections.use(lambda db: db.execute(f"VACUUM {tables}"))

    def is_in_format_1(self) -> bool:
        if self.connections.is_open:
            return False
        with closing(Connections(self.connections.url, lambda _: None)) as probe:
            return probe.use(_version) == 1

    def close(self) -> None:
        if not self.holds_any():
            self.limits.close()
            self.relay.close()
            if self._heartbeat is not None:
                heartbeat, self._heartbeat = self._heartbeat, None
                self._stop_beating()
                resign = partial(self.execute, _OWN["resign"], (heartbeat.name,))
                with suppress(StoreError):
                    if self.connections.use(partial(self._on_connection, resign), 0.1).rowcount:
                        heartbeat.remove_file()
            self.connections.close()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # Its threads are gone, and its sockets are the parent's.
            self.connections.disown()
            PostgresStore.__init__(self, self.connections.url)

    def _on_connection(self, work: Callable[[], T], connection: Connection, *, limits_waits: bool = False) -> T:
        """`limits_waits` says that the work sets its own limit on waiting for a lock."""
        self._local.connection, self._local.limits_waits = connection, limits_waits
        try:
            return work()
        finally:
            self._local.connection = None

    def _renew(self, name: str) -> None:
        def work() -> None:
            self._end_stalled()
            renewed = self.execute(_OWN["renew"], (name, self.lease_seconds, self.relay.name))
            self.relay.is_wanted = renewed.fetchall()[0][0]
            for lease in self._abandoned[:]:
                self.execute(_OWN["release_abandoned"], (lease.thread.key, lease.epoch, name))
                self._abandoned.remove(lease)

        self.connections.use(partial(self._on_connection, work), self.lease_seconds / 5)

    def _end_stalled(self) -> None:
        if self._may_terminate:
            try:
                self.execute(_OWN["end_stalled"], (self.lease_seconds,))
            except InsufficientPrivilege:
                self._may_terminate = False
                log.warning(
                    "The store %s does not let ratoon call pg_terminate_backend. A process that freezes in the middle "
                    "of a commit will hold its threads until its connection ends.",
                    self,
                )

    def _enqueue(self, which: str, argument: list[Any]) -> None:
        """In the same transaction as whatever made them due. A thread has one job at most."""
        if due := sorted(self.execute(_OWN["to_wake"].format(which=which, band=_BAND), (argument,)).fetchall()):
            from procrastinate.exceptions import ConnectorException
            from procrastinate.jobs import Job as QueuedJob

            behind: defaultdict[str, Iterator[int]] = defaultdict(count)
            jobs = [
                QueuedJob(
                    queue=queue_of(workflow),
                    task_name=WAKE,
                    lock=None,
                    queueing_lock=None,
                    priority=max(priority - next(behind[line]), bottom),
                    task_kwargs={"thread": name.hex(), "line": line},
                )
                for _, name, workflow, line, bottom, priority in due
            ]
            try:
                queued = _job_manager().batch_defer_jobs(jobs, connection=self._local.connection)
            except ConnectorException as error:
                raise error.__cause__ or error from None  # psycopg's own, so that a lost connection is retried.
            self.execute_many(_OWN["queued"], [(job.id, row[0]) for job, row in zip(queued, due, strict=True)])


def queue_of(workflow: str) -> str:
    """Each workflow has its own, so that a worker takes only what its app defines. A channel's name is short."""
    return f"{re.sub('[^A-Za-z0-9]', '_', workflow)[:20]}-{sha256(workflow.encode()).hexdigest()[:12]}"


def woken_thread(argument: str) -> str:
    return thread_id_of(bytes.fromhex(argument))


@lru_cache(1)
def _job_manager() -> Any:
    from procrastinate import SyncPsycopgConnector
    from procrastinate.manager import JobManager

    return JobManager(SyncPsycopgConnector())


def _prepare(check_plain: Callable[[], None], connection: Connection) -> None:
    """Makes or migrates the tables. Of many processes that start at once, one does it and the others wait."""
    with connection.transaction():
        connection.execute(
            f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'"
        )
        if _version(connection) == len(_VERSIONS):
            return
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATING,))
        if not (version := _version(connection)):
            if not connection.execute("SELECT FROM pg_namespace WHERE nspname = 'ratoon'").rowcount:
                connection.execute("CREATE SCHEMA ratoon")
            if _tables(connection):
                raise StoreError("The schema `ratoon` of this database has other tables, and was left as it is.")
        if version == 1:  # It is never encrypted, and one that is refused must stay readable by its own release.
            check_plain()
        connection.execute("SET LOCAL search_path = ratoon")
        if not version:
            from procrastinate.schema import SchemaManager

            connection.execute(SchemaManager.get_schema())
            connection.execute("CREATE TABLE format AS SELECT 0 AS version")
        for script in _VERSIONS[version:]:
            connection.execute(script)
        if version == 1:
            _link_calls(connection)
        connection.execute("UPDATE format SET version = %s", (len(_VERSIONS),))


def _link_calls(connection: Connection) -> None:
    """Format 1 names a queued call's caller only in its ledger, whose rows are a checksum and a list of records."""
    links = []
    with connection.cursor("turns_of_calls") as rows:
        for key, row, following in rows.execute(_OWN["turns_of_calls"]):
            with suppress(Exception):  # One damaged thread must not keep the store shut.
                links.append((Origin(*unpack(row[4:])[-1 - following][9]).key, key))
    connection.cursor().executemany("UPDATE threads SET caller = %s WHERE id = %s", links)


def _tables(connection: Connection) -> list[str]:
    return [row[0] for row in connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'ratoon'")]


def _version(connection: Connection) -> int:
    if not {"format", "ledger"}.issubset(_tables(connection)):
        return 0
    version: int = connection.execute("SELECT version FROM ratoon.format").fetchall()[0][0]
    if version > len(_VERSIONS):
        raise StoreError(
            f"The database has format version {version}, from a newer ratoon; this one reads up to "
            f"{len(_VERSIONS)}. It was left as it is. Upgrade ratoon."
        )
    return version
