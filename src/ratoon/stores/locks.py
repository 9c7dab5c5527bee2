"""File locks that belong to one descriptor.

An ordinary POSIX lock, which is what SQLite takes, belongs to the process: it is dropped when the process closes *any*
descriptor of the file, as a node does that copies, zips or searches the folder. The locks here outlast that. They are
Linux's open-file-description locks on a range of bytes, and `flock` on a whole file. A forked child inherits both.
"""

import errno
import os
import sqlite3
import struct
import sys
from functools import cache
from pathlib import Path
from typing import Literal

from ratoon.stores.protocol import Locked

try:
    import fcntl
except ImportError:
    IS_POSIX = False
else:
    IS_POSIX = True

Kind = Literal["shared", "exclusive", "free"]


def has_range_locks(descriptor: int) -> bool:
    """Ask before the descriptor holds any. Some sandboxes have the constant, and refuse the call."""
    if sys.platform != "linux" or not hasattr(fcntl, "F_OFD_SETLK"):
        return False
    try:
        lock_range(descriptor, "free", 0, 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
        return False
    return True


def lock_range(descriptor: int, kind: Kind, start: int, length: int) -> None:
    """It conflicts with ordinary locks too, even this process's. A length of 0 means all the rest."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _request(kind, start, length))
    except (BlockingIOError, PermissionError):
        raise Locked from None
    except OSError as error:
        if error.errno == errno.EBADF and not is_writable(descriptor):
            raise PermissionError("its files are read-only for this user") from None
        raise


def lock_for_process(descriptor: int, kind: Kind, start: int, length: int) -> None:
    """The ordinary lock."""
    try:
        fcntl.lockf(descriptor, _operation(kind), length, start)
    except (BlockingIOError, PermissionError):
        raise Locked from None


def lock_file(descriptor: int, kind: Kind) -> None:
    try:
        fcntl.flock(descriptor, _operation(kind))
    except BlockingIOError:
        raise Locked from None


def lock_through_sqlite(path: Path) -> sqlite3.Connection:
    """For Windows, where every lock belongs to its handle. The empty file is locked until the connection is closed."""
    lock = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=0, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    except BaseException:
        lock.close()
        raise
    return lock


def open_for_locks(path: Path) -> int:
    """One who may only read the file can still take shared locks."""
    try:
        return os.open(path, os.O_RDWR)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        return os.open(path, os.O_RDONLY)


def is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


@cache
def _request(kind: Kind, start: int, length: int) -> bytes:
    """Linux's `struct flock`."""
    code = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "free": fcntl.F_UNLCK}[kind]
    return struct.pack("hhqqi4x", code, os.SEEK_SET, start, length, 0)


@cache
def _operation(kind: Kind) -> int:
    return fcntl.LOCK_UN if kind == "free" else fcntl.LOCK_NB | (fcntl.LOCK_SH if kind == "shared" else fcntl.LOCK_EX)
