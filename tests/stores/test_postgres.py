"""The PostgreSQL store's format, and its connections: pooled, lost, and refused."""

import asyncio
import logging
import subprocess
import sys
import time
import traceback
from contextlib import closing
from functools import partial

import psycopg
import pytest
from postgres import sql
from preloading import POSTGRES
from proxy import Proxy

from ratoon import Context, Runner, StoreError, UsageError, Workflow, node
from ratoon.stores import store_at
from ratoon.stores.protocol import Batch, Head

pytestmark = pytest.mark.preloaded(*POSTGRES)


def job(store, method, *arguments):
    return store.commit([], [partial(method, *arguments)])[1][0]


def counting(ran, before=lambda n: None):
    async def step(node_input):
        before(node_input)
        ran.append(node_input)
        return node_input

    @node(rerun_on_resume=True)
    async def count(ctx: Context, node_input):
        return [await ctx.run_node(step, n) for n in range(node_input)]

    return count


STARTER = """
import sys
import procrastinate
from ratoon.stores.postgres import PostgresStore
print(flush=True)
input()
print(PostgresStore(sys.argv[1]).threads())
"""


def test_many_processes_make_the_tables_at_once(postgres):
    url = postgres.url(postgres.new_database())
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    processes = [subprocess.Popen([sys.executable, "-c", STARTER, url], text=True, **pipes) for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate(timeout=60)[0] for process in processes] == ["[]\n"] * 6
    assert sql(url, "SELECT count(*) FROM ratoon.format") == [(1,)]
    assert sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_newer_format_is_refused_untouched(postgres):
    url = postgres.url(postgres.new_database())
    with closing(store_at(url)) as store:
        store.threads()
    sql(url, "UPDATE ratoon.format SET version = 99")
    with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
        Runner(counting([]), store=url).run_sync(1)
    assert sql(url, "SELECT version, (SELECT count(*) FROM ratoon.threads) FROM ratoon.format") == [(99, 0)]


@pytest.mark.parametrize("table", ["threads (id int)", "format (version int)", "format AS SELECT 1 AS version"])
def test_somebody_elses_tables_are_refused_untouched(postgres, table):
    url = postgres.url(postgres.new_database())
    sql(url, f"CREATE SCHEMA ratoon; CREATE TABLE ratoon.{table}")
    with pytest.raises(StoreError, match="has other tables"):
        Runner(counting([]), store=url).run_sync(1)
    assert sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'ratoon'") == [(table.split()[0],)]


@pytest.fixture
def pooled_url(behind_pgbouncer):
    """Each transaction gets the next server connection, which is then reset."""
    return behind_pgbouncer(
        default_pool_size=3, server_round_robin=1, server_reset_query="DISCARD ALL", server_reset_query_always=1
    )


def test_the_ledger_works_behind_a_transaction_pooler(pooled_url):
    ran = []

    @node(rerun_on_resume=True)
    async def asking(ctx: Context):
        return await ctx.run_node(counting(ran), 10), await ctx.ask("ok?"), await ctx.receive("in", 60)

    async def one(runner, thread_id):
        (question,) = (await runner.run(None, thread_id=thread_id)).questions
        await runner.send(thread_id, "in", thread_id)
        assert (await runner.resume(thread_id, {question.id: "yes"})).output == ([*range(10)], "yes", thread_id)

    async def several(prefix):
        async with Runner(asking, store=pooled_url) as runner:
            await asyncio.gather(*(one(runner, f"{prefix}{n}") for n in range(4)))

    async def main():
        await asyncio.gather(*map(several, "abc"))

    asyncio.run(main())
    assert sorted(ran) == sorted([*range(10)] * 12)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_run_outlasts_a_restart_of_the_server(postgres, postgres_url, mode):
    ran, starting = [], []

    def go_down(n):
        if n == 3:
            postgres.stop(mode)
            starting.append(
                asyncio.get_running_loop().run_in_executor(None, lambda: time.sleep(1.5) or postgres.start())
            )

    assert Runner(counting(ran, go_down), store=postgres_url).run_sync(6).output == ran == [*range(6)]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("cut", ["claim", "append", "post", "release"])
def test_a_commit_whose_connection_is_lost_is_neither_dropped_nor_doubled(postgres, postgres_url, cut, when):
    with closing(Proxy(postgres.port)) as proxy:
        store = store_at(postgres_url.replace(str(postgres.port), str(proxy.port)))

        def at(step, marker=b"COMMIT\0"):
            if step == cut:
                proxy.cut(when, marker)

        store.threads()
        at("claim")
        lease = job(store, store.claim, "t", "w")
        key = lease.thread.key
        at("append", b"ratoon.append")
        assert store.commit([Batch(lease, 1, [(1,)])])[0] == {}
        at("post")
        assert job(store, store.post, key, [(1, "topic", b"hello")], None) == 1
        at("release")
        assert store.commit([Batch(lease, 2, [(2,)], Head("paused", 1), release=True)])[0] == {}
        assert (store.read(key, 0), store.mail(key, 0), proxy.cuts) == ([(1,), (2,)], [(1, (1, "topic", b"hello"))], 1)
        assert sql(postgres_url, "SELECT owner, epoch, posted FROM ratoon.threads") == [(None, 1, 1)]
        assert sql(postgres_url, "SELECT count(*) FROM ratoon.procrastinate_jobs") == [(1,)]
        assert not store.holds_any()
        store.close()


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_append_that_the_loop_sent_itself_outlasts_a_lost_connection(postgres, postgres_url, when, monkeypatch):
    monkeypatch.setattr("ratoon.stores.postgres._NEARBY", 60)
    with closing(Proxy(postgres.port)) as proxy:
        ran = []

        async def step(node_input: int):
            ran.append(node_input)
            if node_input == 3:
                proxy.cut(when, b"ratoon.append")
            return node_input + 1

        steps = Workflow("w", [("START", *(node(step, name=name) for name in "abcdef"))])
        runner = Runner(steps, store=postgres_url.replace(str(postgres.port), str(proxy.port)))
        assert runner.run_sync(0, thread_id="t").output == 6
        assert (ran, proxy.cuts) == ([*range(6)], 1)
        assert runner.resume_sync("t").output == 6
        runner.store.close()


def test_the_loop_goes_on_while_an_append_waits_for_a_lock(postgres_url, monkeypatch):
    monkeypatch.setattr("ratoon.stores.postgres._NEARBY", 60)
    seen = []
    with psycopg.connect(postgres_url) as locker:

        async def lock():
            locker.execute("LOCK ratoon.ledger")
            asyncio.get_running_loop().call_later(0.1, lambda: (seen.append("unlocked"), locker.rollback()))

        async def after():
            seen.append("after")

        runner = Runner(Workflow("w", [("START", lock, after)]), store=postgres_url)
        runner.run_sync()
        runner.store.close()
    assert seen == ["unlocked", "after"]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://nobody:hunter2@{server}/postgres",
        "postgresql://nobody:hunter2%40swordfish@{server}/postgres",
        "postgresql://postgres:hunter2@{server}/no_such_database",
        "postgresql://nobody@{server}/postgres?password=hunter2",
        "postgresql://nobody@{server}/postgres?password=hunter2@swordfish",
        "postgresql://nobody@{server}/postgres?password=hunter2&swordfish",
        "postgresql://nobody:hunter2@{server}/postgres?sslmode=sideways",
        "postgresql://nobody:hunter2@swordfish@{server}/postgres",
        "postgresql://nobody:hunter2/swordfish@{server}/postgres",
        "postgresql://nobody:hunter2\nswordfish@{server}/postgres",
        "postgresql://nobody:hunter2%zz@{server}/postgres",
        "postgresql://nobody:hunter2%ff@{server}/postgres",
        "postgresql://nobody:hunter2@[{server}/postgres",
        "postgresql:/nobody:hunter2@{server}/postgres",
        "postgresql+psycopg://nobody:hunter2@{server}/postgres",
        "host=127.0.0.1 user=nobody password=hunter2",
    ],
)
def test_a_refused_or_malformed_address_never_shows_its_password(postgres, address, caplog, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    shown = []
    with pytest.raises((StoreError, UsageError)) as caught:
        runner = Runner(counting([]), store=address.format(server=f"127.0.0.1:{postgres.port}"))
        shown += [repr(runner), repr(runner.store), str(runner.store)]
        runner.run_sync(1)
    text = "".join([*shown, repr(caught.value), *traceback.format_exception(caught.value), caplog.text])
    assert "hunter2" not in text and "swordfish" not in text
    assert list(tmp_path.iterdir()) == []


def test_a_connection_that_is_made_again_does_not_log_its_password(postgres, postgres_url, caplog):
    caplog.set_level(logging.DEBUG)
    with closing(store_at(postgres_url.replace("@", ":hunter2@"))) as store:
        store.threads()
        postgres.restart()
        missing = job(store, store.claim, "t", None)
    assert ":***@" in str(missing) and caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "nan", "inf"])
def test_a_lease_that_is_no_length_of_time_is_refused(postgres_url, monkeypatch, seconds):
    monkeypatch.setenv("RATOON_LEASE", seconds)
    with pytest.raises(UsageError, match="RATOON_LEASE"):
        store_at(postgres_url)
