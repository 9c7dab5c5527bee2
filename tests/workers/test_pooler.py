"""A worker behind PgBouncer, whose connections other programs share."""

import asyncio

import fleet_app as app
import psycopg
import pytest
from postgres import sql

from ratoon import Runner, Schedule, Worker

SESSION = """
SELECT (SELECT jsonb_object_agg(name, setting) FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'),
    (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""


@pytest.fixture
def shared_url(behind_pgbouncer):
    """Every client gets the same server connection, which nothing resets."""
    return behind_pgbouncer(default_pool_size=1)


def test_closing_a_runner_does_not_hold_up_the_task_that_has_the_poolers_connection(shared_url):
    async def main():
        runner = Runner(app.double, store=shared_url)
        await runner.run(1)
        async with await psycopg.AsyncConnection.connect(shared_url) as other:
            await other.execute("SET LOCAL idle_in_transaction_session_timeout = '20s'")
            closing = asyncio.create_task(runner.close())
            await asyncio.sleep(0.1)
            found = await (await other.execute("SELECT 1")).fetchall()
        await closing
        return found

    assert asyncio.run(main()) == [(1,)]


def test_a_worker_without_direct_works_and_leaves_nothing_on_shared_connections(shared_url):
    async def main():
        worker = Worker([app.double], store=shared_url, schedules=[Schedule(app.double, "0 3 * * *", 1)])
        running = asyncio.create_task(worker.run())
        async with Runner(app.double, store=shared_url) as runner, asyncio.timeout(30):
            outputs = [(await runner.wait(await runner.submit(n))).output for n in range(7)]
        meanwhile = await asyncio.to_thread(sql, shared_url, SESSION)
        worker.stop()
        await running
        return outputs, meanwhile

    before = sql(shared_url, SESSION)
    assert asyncio.run(main()) == ([0, 2, 4, 6, 8, 10, 12], before)
    assert sql(shared_url, SESSION) == before
