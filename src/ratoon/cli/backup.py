"""`backup`: a SQLite store in one new file, while others go on using it."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from ratoon.cli.options import Store
from ratoon.cli.output import remark
from ratoon.cli.stored import existing, with_threads
from ratoon.cli.text import line
from ratoon.errors import StoreError, UsageError
from ratoon.stores.memory import MemoryStore
from ratoon.stores.sqlite import SqliteStore


def backup(
    target: Annotated[Path, typer.Argument(metavar="FILE", help="The file to make. It must not be there yet.")],
    store: Store = None,
) -> None:
    """Copy a SQLite store to a new file, even while it is in use."""
    threads, target = existing(store), target.expanduser()
    if isinstance(source := threads.store, MemoryStore):
        raise UsageError("A store in memory belongs to one process, so there is nothing to back up. Give --store FILE.")
    if not isinstance(source, SqliteStore):
        raise UsageError(
            "`ratoon backup` is for SQLite stores. Back up PostgreSQL with its own tools, such as pg_dump, "
            "or copy its threads to a file with `ratoon copy`."
        )
    _refuse_existing(target)
    if not target.parent.is_dir():
        raise UsageError(f"There is no folder {target.parent}. Make it first.")
    if not source.path.stat().st_size:
        raise UsageError(f"There is no store at {source}: the file is empty.")
    try:
        with_threads(threads, lambda threads: threads._committer.read(_write, source, target))
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"No backup of {source} was made at {target}: {error}.") from error
    remark(f"Backed up {line(str(source))} to {line(str(target))}.")


def _refuse_existing(target: Path) -> None:
    """SQLite would apply a log that another database has left under that name."""
    for suffix in ("", "-wal", "-journal"):
        if os.path.lexists(taken := f"{target}{suffix}"):
            raise UsageError(f"{taken} is there already, and was left as it is. Give the backup another name.")


def _write(source: SqliteStore, target: Path) -> None:
    """It gets its name only when it is whole, so a backup that was cut short is never taken for one."""
    with tempfile.TemporaryDirectory(prefix=".ratoon-backup-", dir=target.parent) as folder:
        (draft := Path(folder, "draft")).touch(0o600)
        with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
            copy.execute("PRAGMA fullfsync = ON")
            source.copy_into(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # One file, which can be read where nothing can be written.
            if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise source.damaged(verdict)
        try:
            os.link(draft, target)  # Unlike a rename, it replaces nothing.
        except OSError:  # The name has been taken since, or the file system has no links.
            _refuse_existing(target)
            draft.rename(target)
    with suppress(OSError):  # Windows cannot sync a folder.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
