"""Whether the owner of a thread is still alive, on one machine.

Each owner holds a lock on an empty file of its own, which the system frees the moment the process dies.
A process id would not do: ids are reused, and containers that share a volume have their own. The lock is
taken through SQLite, whose locking works on every platform and is not inherited by a forked child.
"""

import os
import sqlite3
import weakref
from contextlib import suppress
from pathlib import Path


class Presence:
    """Make one only while holding the store's write lock, so that nobody finds its file before it is locked."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        for other in folder.iterdir():
            is_present(folder, other.name)
        self.name = os.urandom(12).hex()
        path = folder / self.name
        path.touch(0o600)
        self.leave = weakref.finalize(self, _leave, _lock(path), path, os.getpid())


def is_present(folder: Path, name: str) -> bool:
    """Also clears away the file of an owner that has died."""
    if not name.isalnum() or not (path := folder / name).exists():
        return False
    try:
        _leave(_lock(path), path, os.getpid())
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return True
        if path.exists():
            raise
    return False


def _lock(path: Path) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=rw"
    lock = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        lock.close()
        raise
    return lock


def _leave(lock: sqlite3.Connection, path: Path, pid: int) -> None:
    if pid == os.getpid():
        lock.close()
        with suppress(OSError):
            path.unlink()
