"""Keeps a SQLite connection safe in a process whose nodes may open and close the store's files.

That drops all of SQLite's locks (see locks.py), and SQLite does not notice. Another process then believes that it is
alone: it writes at the same time, rebuilds the log's index under us, or deletes the log that we go on writing to.

A guard also keeps every checkpoint apart from every commit. Before 3.51.3, SQLite can lose a commit that restarts the
log just as another connection begins a checkpoint: https://sqlite.org/wal.html#walresetbug
"""

import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from ratoon.errors import StoreError
from ratoon.stores import locks
from ratoon.stores.locks import lock_file, lock_for_process, lock_range
from ratoon.stores.protocol import Locked

T = TypeVar("T")

# Each is a start and a length, from https://sqlite.org/walformat.html. In the database:
_CONNECTED = 0x40000002, 510
"""Shared by all connections. One that can have it alone when it closes deletes the log."""
_CONNECTING = 0x40000200, 1
"""ratoon's own, just past SQLite's."""
# In the log's index, which is the -shm file:
_WRITER = 120, 1
_FIRST_READER = 123, 1
"""While it is shared, no checkpoint writes to the database."""
_LAST_READER = 127, 1
"""While it is shared, no commit restarts the log."""
_ALL_READERS = 123, 5
_INDEX_IN_USE = 128, 1
"""Shared by all connections. One that can have it alone when it opens empties the index."""
_INDEX_HEADER = 48
"""How many bytes at the start of the index change with every commit."""


class Guard:
    """Owns the locks around one connection. Its methods raise `Locked` rather than wait.

    This one is for Windows, which loses no locks, so writers only take turns.
    """

    def __init__(self, path: Path, owners: Path) -> None:
        self.path, self._owners = path, owners

    def connection_lock(self) -> AbstractContextManager[object]:
        """One connection at a time opens or closes, since then it has only SQLite's own locks."""
        return nullcontext()

    def attach(self) -> None:
        """Call it under `connection_lock`, once the connection has read the database in WAL mode."""

    def read(self, work: Callable[[], T]) -> T:
        return work()

    def without_writers(self, work: Callable[[], T]) -> T:
        """For a checkpoint."""
        if sqlite3.sqlite_version_info >= (3, 51, 3):
            return work()
        if not (turn := self._owners / "writer.lock").exists():
            self._owners.mkdir(mode=0o700, exist_ok=True)
            turn.touch(0o600)
        with closing(locks.lock_through_sqlite(turn)):
            return work()

    def write(self, db: sqlite3.Connection, work: Callable[[], T]) -> T:
        """Does the work in a transaction. SQLite's automatic checkpoint is part of the commit."""
        return self.without_writers(lambda: in_transaction(db, work))

    def close(self, db: sqlite3.Connection) -> None:
        """The last connection to close moves the log into the database, and deletes it."""
        db.close()


def guard_for(path: Path, owners: Path) -> Guard:
    if not locks.IS_POSIX:
        return Guard(path, owners)
    database = _descriptor_of(path)
    return (_RangeGuard if locks.has_range_locks(database) else _WatchingGuard)(path, owners, database)


def in_transaction(db: sqlite3.Connection, work: Callable[[], T]) -> T:
    with db:
        db.execute("BEGIN IMMEDIATE")
        return work()


class _PosixGuard(Guard, ABC):
    """Owns a descriptor of the database and, once it is attached, one of the log's index."""

    def __init__(self, path: Path, owners: Path, database: int) -> None:
        super().__init__(path, owners)
        self._database, self._descriptors, self._is_attached = database, [database], False

    def attach(self) -> None:
        self._index = _descriptor_of(_index_of(self.path))
        self._descriptors.insert(0, self._index)
        self._is_attached = True

    def close(self, db: sqlite3.Connection) -> None:
        with ExitStack() as stack:
            stack.callback(self._release_descriptors)
            for _ in range(50 if self._is_attached else 1):
                try:
                    stack.enter_context(self.connection_lock())
                except (Locked, OSError, StoreError):
                    time.sleep(0.001)
                else:
                    return self._close(db, may_clean_up=True)
            self._close(db, may_clean_up=False)

    @abstractmethod
    def _close(self, db: sqlite3.Connection, *, may_clean_up: bool) -> None: ...

    def _release_descriptors(self) -> None:
        _idle_descriptors.extend((self.path, descriptor) for descriptor in self._descriptors)
        _close_unused()


class _RangeGuard(_PosixGuard):
    """Holds SQLite's locks in a form that cannot be dropped, so every program that uses SQLite respects them."""

    @contextmanager
    def connection_lock(self) -> Iterator[None]:
        try:
            lock_range(self._database, "exclusive" if locks.is_writable(self._database) else "shared", *_CONNECTING)
            yield
        finally:
            lock_range(self._database, "free", *_CONNECTING)

    def attach(self) -> None:
        lock_range(self._database, "shared", *_CONNECTED)
        super().attach()
        lock_range(self._index, "shared", *_INDEX_IN_USE)

    def read(self, work: Callable[[], T]) -> T:
        try:
            lock_range(self._index, "shared", *_FIRST_READER)
            lock_range(self._index, "shared", *_LAST_READER)
            return work()
        finally:
            lock_range(self._index, "free", *_ALL_READERS)

    def without_writers(self, work: Callable[[], T]) -> T:
        try:
            lock_range(self._index, "exclusive", *_WRITER)
            return work()
        finally:
            lock_range(self._index, "free", *_WRITER)

    def write(self, db: sqlite3.Connection, work: Callable[[], T]) -> T:
        """SQLite cannot begin while we hold the write lock. So it begins, and we take the lock over."""
        index = self._index
        header = os.pread(index, _INDEX_HEADER, 0)
        try:
            with db:
                try:
                    db.execute("BEGIN IMMEDIATE")
                    lock_for_process(index, "free", *_WRITER)
                    lock_range(index, "exclusive", *_WRITER)
                    if os.pread(index, _INDEX_HEADER, 0) != header:  # Somebody committed in between.
                        raise Locked
                except BaseException:
                    db.commit()  # Of nothing. A rollback would tidy the index, which another writer may be using.
                    raise
                return work()
        finally:
            lock_range(index, "free", *_WRITER)

    def _close(self, db: sqlite3.Connection, *, may_clean_up: bool) -> None:
        if may_clean_up:
            lock_range(self._database, "free", *_CONNECTED)
        else:
            with suppress(Locked):
                lock_range(self._database, "shared", *_CONNECTED)
        db.close()

    def _release_descriptors(self) -> None:
        for descriptor in self._descriptors:
            lock_range(descriptor, "free", 0, 0)
        super()._release_descriptors()


class _WatchingGuard(_PosixGuard):
    """For systems without lasting locks on a range, such as macOS.

    ratoon's processes take turns, by a lock on the owners' folder. A process cannot ask whether it still has SQLite's
    locks, so each turn takes them again, and stops if another process has made use of their absence.
    """

    _index_size, _is_lost = 0, False

    @contextmanager
    def connection_lock(self, kind: locks.Kind = "exclusive") -> Iterator[None]:
        if not self._owners.exists():
            self._owners.mkdir(mode=0o700, exist_ok=True)
        folder = os.open(self._owners, os.O_RDONLY)
        try:
            lock_file(folder, kind)
            if not self._is_attached:  # SQLite has one index for all of a process's connections, however stale.
                for other in [each for each in list(_watching) if each.path == self.path]:
                    other._check()
            yield
        finally:
            lock_file(folder, "free")
            os.close(folder)

    def attach(self) -> None:
        super().attach()
        _watching.add(self)
        self._check()

    def read(self, work: Callable[[], T]) -> T:
        return self._checked("shared", work)

    def without_writers(self, work: Callable[[], T]) -> T:
        return self._checked("exclusive", work)

    def _checked(self, kind: locks.Kind, work: Callable[[], T]) -> T:
        with self.connection_lock(kind):
            self._check()
            outcome = work()
            self._check()
            return outcome

    def _has_lost(self) -> bool:
        index = os.fstat(self._index)
        self._is_lost |= not index.st_nlink or index.st_size < self._index_size
        self._index_size = index.st_size
        return self._is_lost

    def _check(self) -> None:
        try:
            lock_for_process(self._database, "shared", *_CONNECTED)
            lock_for_process(self._index, "shared", *_INDEX_IN_USE)
        except Locked:  # Nobody could have them alone if we had kept them.
            self._is_lost = True
        if self._has_lost():
            raise StoreError(
                f"This process has lost its locks on the store {self.path}, and stopped. That happens on this system "
                "when a process opens the store's files, as a copy, a zip or a search of their folder does. What it "
                "had committed is kept: resume in a new process. Leave those files out, or use `ratoon backup`."
            )

    def _close(self, db: sqlite3.Connection, *, may_clean_up: bool) -> None:
        _watching.discard(self)
        with ExitStack() as stack:
            if self._is_attached and (self._has_lost() or not may_clean_up):
                # The log that it would delete may be another process's. It leaves the log alone if it is not
                # the last connection, and one that only reads never deletes it.
                with suppress(sqlite3.Error):
                    last = sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True, timeout=1)
                    stack.enter_context(closing(last)).execute("PRAGMA schema_version")
            db.close()


_watching: set[_WatchingGuard] = set()
_idle_descriptors: list[tuple[Path, int]] = []
"""Descriptors that no guard uses. Closing one would drop the locks of this process's other connections to its store."""


def _index_of(path: Path) -> Path:
    return path.with_name(path.name + "-shm")


def _descriptor_of(file: Path) -> int:
    wanted = file.stat()
    for idle in list(_idle_descriptors):
        with suppress(OSError, ValueError):  # Another thread has taken it.
            is_enough = locks.is_writable(idle[1]) or not os.access(file, os.W_OK)
            if is_enough and os.path.samestat(os.fstat(idle[1]), wanted):
                _idle_descriptors.remove(idle)
                return idle[1]
    return locks.open_for_locks(file)


def _close_unused() -> None:
    """A store without an index has no connections."""
    for idle in list(_idle_descriptors):
        path, descriptor = idle
        with suppress(OSError, ValueError):
            if not os.fstat(descriptor).st_nlink or not _index_of(path).exists():
                _idle_descriptors.remove(idle)
                os.close(descriptor)


def _close_inherited() -> None:
    """A child that used one would share its parent's locks, and so not be kept out by them."""
    while _idle_descriptors:
        os.close(_idle_descriptors.pop()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
