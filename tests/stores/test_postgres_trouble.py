"""A PostgreSQL server that loses commits, turns read-only, withholds a privilege or has a table locked."""

import asyncio
from contextlib import closing
from functools import partial

import psycopg
import pytest
from postgres import sql

from ratoon import Context, Runner, StoreError, ThreadBusy, Threads, Workflow, node
from ratoon.stores import store_at
from ratoon.stores.connections import Connections
from ratoon.stores.protocol import Batch, Head


def job(store, method, *arguments):
    return store.commit([], [partial(method, *arguments)])[1][0]


@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?")


@pytest.mark.parametrize("next_step", [approve, node(lambda: 1, name="plain")])
def test_an_owner_whose_last_commit_was_lost_stops_and_the_thread_goes_on(postgres_url, next_step):
    lost = []

    async def failover():
        if not lost:
            lost.append(sql(postgres_url, "DELETE FROM ratoon.ledger WHERE id = (SELECT max(id) FROM ratoon.ledger)"))

    workflow = Workflow("w", [("START", node(lambda: 0, name="first"), failover, next_step)])
    with pytest.raises(StoreError, match="lost the last commits"):
        Runner(workflow, store=postgres_url).run_sync(thread_id="t")
    result = Runner(workflow, store=postgres_url).resume_sync("t")
    assert result.output == 1 or len(result.questions) == 1


@pytest.mark.parametrize("same_process", [False, True])
def test_a_claim_that_was_lost_does_not_pass_for_the_next(postgres_url, same_process):
    with closing(store_at(postgres_url)) as store, closing(store_at(postgres_url)) as other:
        store.commit([Batch(job(store, store.claim, "t", "w"), 1, [(0,)], Head("paused", 1), release=True)])
        stale = job(store, store.claim, "t", None)
        sql(postgres_url, "UPDATE ratoon.threads SET owner = NULL, epoch = epoch - 1")
        taker = store if same_process else other
        fresh = job(taker, taker.claim, "t", None)
        assert isinstance(store.commit([Batch(stale, 2, [(1,)])])[0][stale], ThreadBusy)
        assert not taker.commit([Batch(fresh, 2, [(2,)], release=True)])[0]
        store.abandon(stale)
        assert store.read(fresh.thread.key, 0) == [(0,), (2,)]


def test_a_damaged_thread_is_listed_cancelled_and_deleted_beside_the_others(postgres_url):
    async def main():
        async with Runner(Workflow("w", [("START", node(lambda: 0), approve)]), store=postgres_url) as runner:
            for name in ("damaged", "whole"):
                await runner.run(thread_id=name)
            await runner.send("damaged", "topic")
            sql(postgres_url, "DELETE FROM ratoon.ledger WHERE id = (SELECT min(id) FROM ratoon.ledger)")
            assert [each.thread_id for each in await runner.threads(asking=True)] == ["whole", "damaged"]
            cancelled = await runner.cancel("damaged")
            assert cancelled.status == "cancelled" and "damaged" in cancelled.error
            await runner.delete("damaged")
            assert [each.thread_id for each in await runner.threads()] == ["whole"]

    asyncio.run(main())


def test_connections_that_turned_read_only_are_replaced(postgres_url):
    with closing(store_at(postgres_url)) as store:
        store.connections.use(lambda connection: connection.execute("SET default_transaction_read_only = on"))
        assert [Runner(lambda: 1, store=store).run_sync().output for _ in range(3)] == [1, 1, 1]


def test_a_lease_is_renewed_without_the_right_to_end_other_sessions(postgres, monkeypatch, caplog):
    monkeypatch.setenv("RATOON_LEASE", "3")
    name = postgres.new_database()
    admin, url = postgres.url(name), f"postgresql://{name}:word@127.0.0.1:{postgres.port}/{name}"
    sql(admin, f"CREATE ROLE {name} LOGIN PASSWORD 'word'; GRANT ALL ON DATABASE {name} TO {name}")
    sql(admin, "REVOKE ALL ON FUNCTION pg_terminate_backend FROM PUBLIC")

    async def work():
        await asyncio.sleep(3.5)
        async with Threads(url) as other:
            with pytest.raises(ThreadBusy):
                await other.resubmit("t")

    assert Runner(work, store=url).run_sync(thread_id="t").status == "completed"
    assert "pg_terminate_backend" in caplog.text


@pytest.mark.parametrize("use", ["append", "read"])
def test_a_locked_table_is_not_waited_for_without_end(postgres_url, monkeypatch, use):
    with closing(store_at(postgres_url)) as store, psycopg.connect(postgres_url) as locker:
        lease = job(store, store.claim, "t", "w")
        store.commit([Batch(lease, 1, [(0,)], Head("running", 1))])
        monkeypatch.setattr(Connections.use, "__defaults__", (0.1,))
        locker.execute("LOCK ratoon.ledger")
        with pytest.raises(StoreError, match="lock timeout"):
            store.commit([Batch(lease, 2, [(1,)])]) if use == "append" else store.read(lease.thread.key, 0)
        locker.rollback()
        assert not store.commit([Batch(lease, 2, [(1,)], release=True)])[0]
