"""Whether the owner of a thread is still alive, on one machine.

Each owner holds a lock on an empty file of its own, which the system frees the moment the process dies.
A process id would not do: ids are reused, and containers that share a volume have their own.
"""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ratoon.stores import locks
from ratoon.stores.protocol import Locked

_descriptors: set[int] = set()


class Presence:
    """It clears away the files of the dead, once they are `keep` seconds old.

    With none kept, make it only under the store's write lock, so that nobody finds its file before it is locked.
    Otherwise its own file stays when it leaves, and tells others that it has gone.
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
        self.leave = weakref.finalize(self, _leave, _lock(path), None if keep else path, os.getpid())


def is_present(folder: Path, name: str) -> bool:
    return name.isalnum() and not has_died(folder, name) and (folder / name).exists()


def has_died(folder: Path, name: str) -> bool:
    """Whether its file is here, and nobody holds the lock."""
    if not name.isalnum():
        return False
    try:
        _share(folder / name)
    except (Locked, OSError, sqlite3.OperationalError):
        return False
    return True


def _share(path: Path) -> None:
    """Takes a shared lock for a moment, so that two who ask do not see each other."""
    if not locks.IS_POSIX:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=0)) as reader:
            reader.execute("PRAGMA schema_version")
        return
    with path.open("rb", buffering=0) as file:
        locks.lock_for_process(file.fileno(), "shared", 0, 0)
        locks.lock_file(file.fileno(), "shared")


def _lock(path: Path) -> Callable[[], None]:
    """Returns what frees the lock."""
    if not locks.IS_POSIX:
        return locks.lock_through_sqlite(path).close
    _descriptors.add(descriptor := os.open(path, os.O_RDWR))

    def free() -> None:
        _descriptors.discard(descriptor)
        os.close(descriptor)

    try:
        if locks.has_range_locks(descriptor):
            locks.lock_range(descriptor, "exclusive", 0, 0)
        else:
            locks.lock_file(descriptor, "exclusive")
    except BaseException:
        free()
        raise
    return free


def _leave(free: Callable[[], None], path: Path | None, pid: int) -> None:
    if pid == os.getpid():
        free()
        if path:
            with suppress(OSError):
                path.unlink()


def _close_inherited() -> None:
    """Or a forked child would keep a dead parent's threads busy for as long as it lived."""
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
