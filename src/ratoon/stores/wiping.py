"""Leaves nothing in a SQLite store's files but the rows that it still has.

`secure_delete` alone would not do: moving rows between pages leaves copies of them in the pages' unused middles.
VACUUM would, but it takes its own lock, which a guard cannot hold for it. So each table is written afresh.
"""

import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path

# From https://sqlite.org/fileformat2.html#walformat
_LOG_HEADER, _FRAME_HEADER = 32, 24
_PAGE_SIZE, _SALT, _SALT_OF_FRAME = slice(8, 12), slice(16, 24), slice(8, 16)


def drop_free_pages(db: sqlite3.Connection) -> None:
    # Python takes one step of a statement that gives no columns, and each step frees one page.
    for _ in range(db.execute("PRAGMA freelist_count").fetchall()[0][0]):
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()


def rewrite_tables(db: sqlite3.Connection, tables: Iterable[str]) -> None:
    """Call it in a transaction."""
    db.execute("PRAGMA secure_delete = ON").fetchall()
    drop_free_pages(db)  # First too, since a page that is used again can keep some of what it had.
    for table in tables:
        db.execute(f"CREATE TEMP TABLE kept AS SELECT * FROM {table}")
        db.execute(f"DELETE FROM {table}")
        db.execute(f"INSERT INTO {table} SELECT * FROM temp.kept")
        db.execute("DROP TABLE temp.kept")
    drop_free_pages(db)


def salt_of(log: Path) -> bytes:
    """It changes when the log starts again, which is only once the database has all that was in it."""
    with log.open("rb") as file:
        return file.read(_LOG_HEADER)[_SALT]


def cut_old_frames(log: Path) -> None:
    """Removes what is left from before the log last started again. Call it in a transaction, so that nobody writes."""
    with log.open("r+b", buffering=0) as file:
        header, end = file.read(_LOG_HEADER), _LOG_HEADER
        while file.read(_FRAME_HEADER)[_SALT_OF_FRAME] == header[_SALT] != b"":
            end = file.seek(int.from_bytes(header[_PAGE_SIZE]), os.SEEK_CUR)
        if end < log.stat().st_size:
            file.truncate(end)
            os.fsync(file.fileno())
