"""A store in one SQLite file, which several processes on one machine can share."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic, perf_counter, sleep
from typing import Any, NoReturn, TypeVar

from ratoon.errors import StoreError
from ratoon.stores.committer import LOCK_TIMEOUT
from ratoon.stores.database import Cursor, named_statements, shared_queries
from ratoon.stores.guards import guard_for, in_transaction
from ratoon.stores.presence import Presence, is_present
from ratoon.stores.protocol import Claim, Committed, Durability, Job, Lease, Locked
from ratoon.stores.sql import SqlStore
from ratoon.stores.wiping import cut_old_frames, drop_free_pages, rewrite_tables, salt_of

T = TypeVar("T")
APPLICATION_ID = int.from_bytes(b"RTOO")
_VERSIONS = list(named_statements("sqlite.sql").values())
_TABLES = re.findall(r"CREATE TABLE (\w+)", "".join(_VERSIONS))
"""An app may keep tables of its own in the file."""
_OLDEST_SQLITE = (3, 35, 0)
"""The first with RETURNING."""
_SLOW = 0.002
"""A disk whose commits take longer than this is waited for on a thread."""


class SqliteStore(SqlStore):
    """Owns one connection, its guard, and the locked file that shows other processes that this one is alive."""

    queries = shared_queries("main")

    def __init__(self, path: Path, durability: Durability) -> None:
        super().__init__()
        self.path, self._durability = path, durability
        self._owners = path.with_name(path.name + "-owners")
        self._db: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        self._presence: Presence | None = None
        self._commit_time = 0.0
        self._only_claims = False
        self._syncs = False
        """Whether the connection is set to sync each commit."""

    def __str__(self) -> str:
        return str(self.path)

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> Cursor:
        assert self._db is not None
        return self._db.execute(sql, arguments)

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        assert self._db is not None
        if rows:
            self._db.executemany(sql, rows)

    def exists(self) -> bool:
        return self._db is not None or self.path.exists()

    def reading(self, work: Callable[[], T], if_missing: T) -> T:
        if not self.exists():
            return if_missing
        return self._connected(work, False)

    def writing(self, work: Callable[[], T], statements: int) -> T:
        began = perf_counter()
        outcome = self._connected(work, True)
        self._commit_time += (perf_counter() - began - self._commit_time) / 16
        self.quick = self._commit_time < _SLOW
        return outcome

    def commit_claims(self, jobs: Sequence[Job], claims: Sequence[Claim]) -> Committed:
        if not self._lock.acquire(blocking=False):
            raise Locked
        try:
            self._only_claims = True
            return self.commit((), jobs)
        finally:
            self._only_claims = False
            self._lock.release()

    def owner(self) -> str:
        self._presence = self._presence or Presence(self._owners)
        self.name = self._presence.name
        return self.name

    def is_present(self, owner: str) -> bool:
        return is_present(self._owners, owner)

    def abandon(self, lease: Lease) -> None:
        # The row still names this owner. Leaving lets other processes take the thread too.
        with self._lock:
            self.hold(lease, False)
            if not self.holds_any():
                self._leave()

    def shrink(self) -> None:
        def restart_log() -> None:
            """The first commit after a whole checkpoint starts the log again, and cuts its file to the limit."""
            self.execute("PRAGMA journal_size_limit = 0").fetchall()
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")

        if not self.exists():
            return
        if not self._lock.acquire(blocking=False):
            raise Locked
        try:
            self._connected(lambda: drop_free_pages(self._db or self._open()), True)
            self._checkpoint()
            try:
                self._connected(restart_log, True)
            finally:
                self.execute("PRAGMA journal_size_limit = -1").fetchall()
        except (sqlite3.Error, OSError) as error:
            self._fail(error)
        finally:
            self._lock.release()

    def wipe(self) -> None:
        if self.exists():  # On a connection of its own, so that this one can read meanwhile.
            with closing(SqliteStore(self.path, self._durability)) as own:
                try:
                    own._wipe()
                except (sqlite3.Error, OSError) as error:
                    self._fail(error)

    def _wipe(self) -> None:
        def restart_log() -> None:
            """The first commit after a whole checkpoint does that, unless somebody is reading."""
            self._checkpoint()
            self._connected(lambda: self.execute(f"PRAGMA application_id = {APPLICATION_ID}"), True)
            if salt_of(log) == salt:
                raise Locked

        self._until_unlocked(lambda: self._connected(lambda: rewrite_tables(self._db or self._open(), _TABLES), True))
        salt = salt_of(log := self.path.with_name(self.path.name + "-wal"))
        self._until_unlocked(restart_log)
        self._until_unlocked(lambda: self._connected(lambda: cut_old_frames(log), True))

    def _until_unlocked(self, step: Callable[[], None]) -> None:
        deadline = monotonic() + LOCK_TIMEOUT
        while monotonic() < deadline:
            with suppress(Locked):
                return step()
            sleep(0.002)
        raise StoreError(
            f"Another process has kept the store {self} busy for {LOCK_TIMEOUT:.0f} seconds, so what was deleted may "
            "still be in its files. Try again."
        )

    def _checkpoint(self) -> None:
        """A TRUNCATE checkpoint would want the write lock that the guard holds."""
        self._guard.without_writers(lambda: self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall())

    def is_in_format_1(self) -> bool:
        if not self.path.is_file() or not self.path.stat().st_size:
            return False
        try:
            db = (probe := SqliteStore(self.path, "process"))._connect()
        except (sqlite3.Error, OSError) as error:
            self._fail(error)
        try:
            return probe._version(db) == 1
        finally:
            probe._close()

    def copy_into(self, target: sqlite3.Connection) -> None:
        """Copies the store as it is at one instant, and in the format that it has. Others go on writing."""
        source = SqliteStore(self.path, self._durability)
        try:
            db = source._connect()
        except (sqlite3.Error, OSError) as error:
            self._fail(error)
        try:
            db.backup(target)  # In one step, since a copy in several starts again after each commit.
        finally:
            source._close()

    def close(self) -> None:
        with self._lock:
            if not self.holds_any():
                self._leave()
                self._disconnect()

    def before_fork(self) -> None:
        self._lock.acquire()
        self._disconnect()

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child:
            self._presence, self.name, self._lock = None, None, threading.RLock()
        else:
            self._lock.release()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db = None
            self.keyring.forget()
            self._close()

    def _leave(self) -> None:
        if self._presence:
            self._presence.leave()
            self._presence = None

    def _connected(self, work: Callable[[], T], writes: bool) -> T:
        if not self._lock.acquire(blocking=False):
            raise Locked
        try:
            db = self._db or self._open()
            if db.in_transaction:
                return work()
            if writes and (syncs := self._durability == "power" and not self._only_claims) != self._syncs:
                self._guard.read(lambda: self._sync_commits(db, syncs))
            return self._guard.write(db, work) if writes else self._guard.read(work)
        except (sqlite3.Error, OSError) as error:
            self._fail(error)
        finally:
            self._lock.release()

    def _sync_commits(self, db: sqlite3.Connection, syncs: bool) -> None:
        """A commit that is synced makes those before it durable too, since they are in the same log."""
        self._syncs &= syncs  # If this is interrupted, the next commit must not take syncing for granted.
        db.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
        self._syncs = syncs

    def _fail(self, error: sqlite3.Error | OSError) -> NoReturn:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
            raise Locked from None
        if code == sqlite3.SQLITE_CORRUPT:
            raise self.damaged(str(error)) from error
        hint = " Its disk may be full, or over a quota." if code == sqlite3.SQLITE_IOERR else ""
        raise StoreError(f"The store {self} failed: {error}.{hint} What it had committed is kept.") from error

    def _open(self) -> sqlite3.Connection:
        db = self._connect()
        try:
            if self._guard.read(lambda: self._version(db)) < len(_VERSIONS):
                self._guard.write(db, lambda: self._migrate(db))
        except BaseException:
            self._close()
            raise
        self._db = db
        return db

    def _connect(self) -> sqlite3.Connection:
        """Makes a store that is not there, and leaves an older one in its format."""
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StoreError(
                f"The store {self} needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"SQLite {sqlite3.sqlite_version}. Use a Python with a later one, or a PostgreSQL store."
            )
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)
        self._refuse_other_files()
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        self._guard = guard_for(self.path, self._owners)
        self._close = weakref.finalize(self, self._guard.close, db)
        try:
            with self._guard.connection_lock():
                self._sync_commits(db, self._durability == "power")
                db.execute(f"PRAGMA fullfsync = {self._durability == 'power'}")  # macOS's plain fsync is not enough.
                if not self._version(db):
                    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
                    in_transaction(db, lambda: self._migrate(db))
                db.execute("PRAGMA journal_mode = WAL")
                # A short log is soon reused, and syncing a file that does not grow takes half the time.
                db.execute("PRAGMA wal_autocheckpoint = 128")
                self._version(db)  # The first read in WAL mode makes the log's index.
                self._guard.attach()
        except BaseException:
            self._close()
            raise
        return db

    def _refuse_other_files(self) -> None:
        """Looks without locks or a journal: an ordinary connection can recover or checkpoint what it opens."""
        if self.path.is_dir():
            raise StoreError(f"The store {self} is a folder. Name a file, such as {self.path / 'ratoon.db'}.")
        if not self.path.stat().st_size:
            return
        # Another process may make the store in the middle of a look. Then the next look sees that.
        if not (self._looks_like_ours() or self._looks_like_ours()):
            raise self._not_ours()

    def _looks_like_ours(self) -> bool:
        with closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as db:
            try:
                ours = db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID or self._is_blank(db)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:
                    return True  # Without locks, a file in the middle of a write looks so too.
                if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                    raise
                return False
            if ours:
                self._version(db)
                self._refuse_cut_page(db.execute("PRAGMA page_size").fetchone()[0])
            return ours

    def _refuse_cut_page(self, page_size: int) -> None:
        """SQLite notices missing pages, but it fills half a page with zeros, in which rows vanish or become NULL."""

        def is_cut() -> bool:
            return self.path.stat().st_size % page_size > 0

        def has_log() -> bool:
            """A full disk can leave half a page too, and then the log has all of it."""
            return any(self.path.with_name(self.path.name + end).exists() for end in ("-wal", "-journal"))

        if is_cut() and not has_log() and is_cut():  # Another process may have just played its log back.
            raise self.damaged("the file ends in the middle of a page")

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """A database with nothing in it, as it is for a moment while another process makes the store."""
        facts = [
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "application_id", "user_version")
        ]
        return facts == [1, 0, 0] and not self.path.with_name(self.path.name + "-wal").exists()

    def _not_ours(self) -> StoreError:
        return StoreError(f"{self} is not a ratoon store, and was left as it is. Choose another path.")

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(_VERSIONS):
            raise StoreError(
                f"{self} has format version {version}, from a newer ratoon; this one reads up to "
                f"{len(_VERSIONS)}. The file was left as it is. Upgrade ratoon."
            )
        return version

    def _migrate(self, db: sqlite3.Connection) -> None:
        version = self._version(db)
        if not version and db.execute("SELECT 1 FROM sqlite_master").fetchall():
            raise self._not_ours()
        if version == 1:  # It is never encrypted, and one that is refused must stay readable by its own release.
            self.keyring.check_plain(str(self))
        for script in _VERSIONS[version:]:
            for statement in script.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(_VERSIONS)}")
