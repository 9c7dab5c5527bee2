import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ratoon import Runner, StoreError, ThreadNotFound


async def work():
    return "done"


def used(path):
    async def main():
        async with Runner(work, store=path) as runner:
            await runner.run(thread_id="t")

    asyncio.run(main())
    return path


def execute(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [db.execute(statement).fetchall() for statement in statements]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_default_store_is_made_on_first_use_for_its_owner_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RATOON_STORE", raising=False)
    runner = Runner(work)
    with pytest.raises(ThreadNotFound):
        runner.resume_sync("t")
    assert not list(tmp_path.iterdir())
    runner.run_sync()
    assert (tmp_path / ".ratoon/ratoon.db-wal").exists()
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(("durability", "synchronous"), [("power", 2), ("process", 1)])
def test_durability_sets_how_far_a_commit_is_synced(tmp_path, durability, synchronous):
    runner = Runner(work, store=tmp_path / "a b é?#%.db", durability=durability)
    runner.run_sync()
    assert runner.store.execute("PRAGMA synchronous").fetchall() == [(synchronous,)]
    assert runner.store.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_every_commit_but_a_claim_is_synced(tmp_path):
    runner, statements = Runner(work, store=tmp_path / "ledger.db"), []

    async def main():
        await runner.run()
        runner.store._db.set_trace_callback(statements.append)
        await runner.run()
        await runner.close()

    asyncio.run(main())
    writes = [" ".join(each.split()[:4]) for each in statements if each.startswith(("PRAGMA sync", "INSERT"))]
    assert writes[:3] == ["PRAGMA synchronous = NORMAL", "INSERT INTO main.threads (name,", "PRAGMA synchronous = FULL"]
    assert set(writes[3:]) == {"INSERT INTO main.ledger (id,"}


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: path.write_text("notes " * 500), "not a ratoon store"),
        (lambda path: path.write_text("\n"), "not a ratoon store"),
        (lambda path: execute(path, "CREATE TABLE threads (x)"), "not a ratoon store"),
        (lambda path: execute(path, "PRAGMA journal_mode = WAL", "CREATE TABLE t (x)"), "not a ratoon store"),
        (lambda path: execute(used(path), "PRAGMA user_version = 99"), "version 99, from a newer ratoon"),
    ],
)
def test_another_file_is_refused_and_left_untouched(tmp_path, make, says):
    make(path := tmp_path / "file.db")
    before = path.read_bytes(), sorted(tmp_path.iterdir())
    with pytest.raises(StoreError, match=says):
        used(path)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE ledger SET records = CAST(replace(records, 'done', 'gone') AS BLOB)",
        "DELETE FROM ledger WHERE id % 2 = 1",
    ],
)
def test_a_damaged_ledger_is_an_error_and_never_another_value(tmp_path, damage):
    execute(path := used(tmp_path / "ledger.db"), damage)
    with pytest.raises(StoreError, match="damaged"):
        Runner(work, store=path).resume_sync("t")


@pytest.mark.parametrize("missing", [1, 100, 512, 2048, 4095])
def test_a_file_that_is_cut_within_its_last_page_is_damaged(tmp_path, missing):
    path = used(tmp_path / "ledger.db")
    os.truncate(path, path.stat().st_size - missing)
    with pytest.raises(StoreError, match="ends in the middle of a page"):
        Runner(work, store=path).resume_sync("t")


def test_a_row_that_has_become_null_is_damage(tmp_path):
    path = used(tmp_path / "ledger.db")
    execute(path, "PRAGMA writable_schema = ON", "UPDATE sqlite_master SET sql = replace(sql, 'BLOB NOT NULL', 'BLOB')")
    execute(path, "UPDATE ledger SET records = NULL")
    with pytest.raises(StoreError, match="damaged"):
        Runner(work, store=path).resume_sync("t")


def test_many_processes_make_and_use_one_store_at_once(tmp_path):
    program = "import sys, ratoon\nfor n in range(30): ratoon.Runner(lambda: 1, store=sys.argv[1]).run_sync()"
    processes = [subprocess.Popen([sys.executable, "-c", program, tmp_path / "ledger.db"]) for _ in range(5)]
    assert [process.wait(60) for process in processes] == [0] * 5
    assert execute(tmp_path / "ledger.db", "SELECT count(*) FROM threads WHERE status = 'completed'") == [[(150,)]]


def test_an_sqlite_that_is_too_old_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"needs SQLite 3\.35\.0 or later, and this Python has SQLite 3\.34\.1"):
        used(tmp_path / "ledger.db")
    assert not list(tmp_path.iterdir())
