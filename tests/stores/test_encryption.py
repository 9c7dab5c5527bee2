"""With RATOON_KEY, a store shows nothing but ids, names and labels, and the wrong key changes nothing."""

import asyncio
import hashlib
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgpack
import pytest
from postgres import sql as postgres_sql

from ratoon import CachePolicy, Runner, StoreError, Threads, Worker, Workflow, node
from ratoon.errors import Damaged
from ratoon.stores.database import named_statements
from ratoon.stores.journal import owning

OLD, NEW, OTHER = "a1" * 32, "B2" * 32, "c3" * 32
SECRET = "card-4111-1111"
LONG = SECRET * 2000
TABLES = ["keyring", "threads", "ledger", "mail", "snapshots", "large_values", "requests", "cache", "memory", "tags"]
on_disk = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
looked_up = []


@node(cache=CachePolicy(key="shared"))
def look_up(node_input):
    looked_up.append(node_input)
    return f"found {node_input}"


@node(rerun_on_resume=True)
async def work(ctx, node_input):
    found = await ctx.run_node(look_up, SECRET)
    ctx.state["file"] = {"pages": [LONG, LONG + "!"]}
    ctx.state[f"user:{SECRET}"] = ctx.state["app:last"] = SECRET
    answer = await ctx.ask(f"Charge {SECRET}?") if node_input == "ask" else None
    return [found, answer, ctx.state["file"]["pages"][1] == LONG + "!"]


FLOW = Workflow("w", [("START", work)])
DONE = [f"found {SECRET}", "yes", True]


def sql(store, statement):
    if store.startswith("postgres"):
        return postgres_sql(store, statement.replace("main.", "ratoon."))
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(statement).fetchall()


def content(store):
    return {table: sorted(sql(store, f"SELECT * FROM main.{table}"), key=repr) for table in TABLES}


@pytest.fixture
def play(store, monkeypatch):
    """play(keys, step): with a runner of its own."""

    def play(keys, step):
        async def main():
            async with Runner(FLOW, store=store) as runner:
                return await step(runner)

        monkeypatch.delenv("RATOON_KEY", raising=False) if keys is None else monkeypatch.setenv("RATOON_KEY", keys)
        return asyncio.run(main())

    looked_up.clear()
    return play


async def pause(runner, thread_id="t"):
    await runner.run(SECRET, thread_id=thread_id, user="ann", labels={"plan": "pro"}, request_id=SECRET)
    await runner.run("ask", thread_id=thread_id)
    await runner.send(thread_id, "topic", LONG + "?")
    await runner.submit(SECRET, thread_id=thread_id, if_busy="queue")


async def finish(runner, thread_id="t"):
    (question,) = await runner.questions(thread_id)
    return (await runner.resume(thread_id, {question.id: "yes"})).output


@on_disk
def test_nothing_but_ids_names_and_labels_can_be_read_or_guessed(store, play):
    async def set_aside(runner):
        async with owning(runner._committer, "t") as journal:
            journal.summarise(journal.head._replace(misfit=f"{SECRET} is no int"))

    for _ in range(4):  # Enough for a snapshot.
        play(OLD, lambda runner: runner.run(SECRET, thread_id="t", user="ann"))
    play(OLD, pause)
    play(OLD, set_aside)
    rows = content(store)
    assert all(rows.values())
    shown = repr(rows)
    assert "'t'" in shown and "ann" in shown and "pro" in shown
    assert SECRET not in shown and "Charge" not in shown
    assert hashlib.sha256(msgpack.packb(LONG)).digest() not in [row[1] for row in rows["large_values"]]
    assert play(OLD, lambda runner: runner.info("t")).head.misfit == f"{SECRET} is no int"
    again = play(OLD, lambda runner: runner.run(SECRET, thread_id="t", request_id=SECRET))
    assert again.output == [f"found {SECRET}", None, True]
    assert play(OLD, finish) == DONE
    assert play(OLD, lambda runner: runner.run(user="ann")).state[f"user:{SECRET}"] == SECRET
    assert looked_up == [SECRET]


@on_disk
@pytest.mark.parametrize("keys", [None, OTHER, "", OLD[:-1], f"{OLD},", "z" * 64], ids=range(6))
def test_a_missing_wrong_or_malformed_key_changes_nothing(store, play, keys):
    play(OLD, pause)
    before = content(store)
    steps = [
        lambda runner: runner.run(SECRET),
        lambda runner: runner.submit(SECRET, thread_id="new"),
        lambda runner: runner.resume("t"),
        lambda runner: runner.cancel("t"),
        lambda runner: runner.threads(),
        lambda runner: runner.clear_cache(),
        lambda runner: runner.erase(user="ann"),
        lambda runner: asyncio.wait_for(Worker([FLOW], store=runner.store).run(), 30),
    ]
    for step in steps:
        with pytest.raises(StoreError, match="RATOON_KEY") as caught:
            play(keys, step)
        assert type(caught.value) is StoreError
        assert not any(key[:16] in str(caught.value) for key in (OLD, OTHER, "z" * 64))
    assert content(store) == before


@on_disk
def test_a_key_refuses_a_plain_store(store, play):
    play(None, pause)
    before = content(store)
    for step in (lambda runner: runner.run(SECRET), finish):
        with pytest.raises(StoreError, match=r"not encrypted.*ratoon copy"):
            play(OLD, step)
    assert content(store) == before


@on_disk
@pytest.mark.parametrize(("first", "second"), [(None, OLD), (OLD, None), (OLD, OTHER)], ids=range(3))
def test_a_process_that_saw_the_store_empty_cannot_write_with_another_key(store, play, first, second):
    play(None, lambda runner: runner.threads())

    async def steps(runner):
        assert await runner.threads() == []
        await asyncio.to_thread(play, second, pause)
        before = content(store)
        with pytest.raises(StoreError, match="RATOON_KEY"):
            await runner.run(SECRET)
        assert content(store) == before

    play(first, steps)


@on_disk
def test_a_store_that_was_replaced_by_an_encrypted_one_gets_no_plain_text(store, play):
    async def steps(runner):
        await runner.run(SECRET, user="ann")
        for table in TABLES:
            sql(store, f"DELETE FROM main.{table}")
        await asyncio.to_thread(play, OLD, pause)
        with pytest.raises(StoreError, match="RATOON_KEY"):
            await step(runner)
        assert SECRET not in repr(content(store))

    for step in (lambda runner: runner.run(SECRET), lambda runner: runner.send("t", "topic", SECRET)):  # noqa: B007
        play(None, steps)
        for table in TABLES:
            sql(store, f"DELETE FROM main.{table}")


@on_disk
def test_the_first_key_writes_and_all_read(store, play):
    play(OLD, pause)
    play(OLD, lambda runner: pause(runner, "old"))
    assert play(f"{NEW}, {OLD}", finish) == DONE
    play(f"{NEW},{OLD}", lambda runner: pause(runner, "new"))
    assert looked_up == [SECRET]
    assert play(NEW, lambda runner: runner.get("new")).status == "paused"
    before = content(store)
    for keys, thread_id in [(NEW, "old"), (OLD, "new")]:
        for method in (Runner.get, Runner.resume, Runner.cancel, Runner.delete):
            with pytest.raises(StoreError, match="RATOON_KEY lacks") as caught:
                play(keys, lambda runner: method(runner, thread_id))  # noqa: B023
            assert type(caught.value) is StoreError
    assert content(store) == before


@on_disk
@pytest.mark.parametrize(
    "change",
    [
        "ledger SET records = (SELECT records FROM main.ledger ORDER BY id LIMIT 1)",
        "ledger SET records = substr(records, 1, length(records) - 1)",
        "ledger SET records = substr(records, 2)",
        "mail SET item = (SELECT item FROM main.mail ORDER BY id LIMIT 1)",
        "large_values SET packed = (SELECT records FROM main.ledger ORDER BY id LIMIT 1)",
    ],
    ids=range(5),
)
def test_a_row_that_was_changed_or_moved_is_damage(store, play, change):
    play(OLD, pause)
    sql(store, f"UPDATE main.{change}")
    with pytest.raises(Damaged):
        play(OLD, finish)


@on_disk
def test_one_users_memory_cannot_be_passed_off_as_anothers(store, play):
    play(OLD, pause)
    bob = "'bob'::bytea" if store.startswith("postgres") else "CAST('bob' AS BLOB)"
    sql(store, f"UPDATE main.memory SET holder = {bob} WHERE length(holder) = 3")
    with pytest.raises(Damaged):
        play(OLD, lambda runner: runner.run(user="bob"))


@on_disk
def test_rows_that_prune_writes_again_are_encrypted_too(store, play):
    play(OLD, pause)
    play(OLD, lambda runner: runner.prune(0))
    assert play(OLD, finish) == DONE


def test_a_key_leaves_a_store_of_the_first_format_as_it_is(tmp_path, monkeypatch):
    old = Path(__file__).parents[1] / "formats/v1/store.db"
    (path := tmp_path / "old.db").write_bytes(old.read_bytes())
    monkeypatch.setenv("RATOON_KEY", OLD)
    with pytest.raises(StoreError, match="not encrypted"):
        asyncio.run(Threads(path).threads())
    assert sql(str(path), "PRAGMA user_version") == [(1,)]


def test_a_key_does_not_migrate_a_database_of_the_first_format(postgres, monkeypatch):
    url = postgres.url(postgres.new_database())
    sql(url, f"CREATE SCHEMA ratoon; SET search_path = ratoon; {named_statements('postgres.sql')['1']}")
    sql(url, "CREATE TABLE main.format AS SELECT 1 AS version")
    monkeypatch.setenv("RATOON_KEY", OLD)
    with pytest.raises(StoreError, match="not encrypted"):
        asyncio.run(Threads(url).threads())
    assert sql(url, "SELECT version FROM main.format") == [(1,)]


def test_a_program_without_a_key_does_not_import_cryptography(tmp_path):
    program = (
        "import asyncio, sys, ratoon\n"
        "asyncio.run(ratoon.Runner(ratoon.node(lambda: 1, name='n'), store=sys.argv[1]).run())\n"
        "assert 'cryptography' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.db"], check=True)
