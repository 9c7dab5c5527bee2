"""Whether the owner of a thread is still alive, on one machine.

Each owner holds a lock on an empty file of its own, which the system frees the moment the process dies.
A process id would not do: ids are reused, and containers that share a volume have their own. The lock is
taken through SQLite, whose locking works on every platform and is not inherited by a forked child.
"""

import os
import sqlite3
import time
import weakref
from contextlib import closing, suppress
from pathlib import Path


class Presence:
    """It clears away the files of the dead, once they are `keep` seconds old.

    With none kept, make it only under the store's write lock, so that nobody finds its file before it is locked.
    """

    def __init__(self, folder: Path, keep: float = 0) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        for other in folder.iterdir():
            with suppress(OSError):
                if (not keep or other.stat().st_mtime < time.time() - keep) and has_died(folder, other.name):
                    other.unlink()
        self.name = os.urandom(12).hex()
        path = folder / self.name
        path.touch(0o600)
        self.leave = weakref.finalize(self, _leave, _lock(path), path, os.getpid())


def is_present(folder: Path, name: str) -> bool:
    return name.isalnum() and not has_died(folder, name) and (folder / name).exists()


def has_died(folder: Path, name: str) -> bool:
    """Whether its file is here, and nobody holds the lock."""
    if not name.isalnum() or not (folder / name).exists():
        return False
    try:
        with closing(_connect(folder / name)) as reader:  # A shared lock, so that two who ask do not see each other.
            reader.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        return False
    return True


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=rw"
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)


def _lock(path: Path) -> sqlite3.Connection:
    lock = _connect(path)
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
