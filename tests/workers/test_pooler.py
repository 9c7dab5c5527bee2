"""A worker behind PgBouncer, whose connections other programs share."""

import asyncio
import socket
import subprocess
import time
from contextlib import suppress
from shutil import rmtree

import fleet_app as app
import pytest
from postgres import UNPRIVILEGED, free_port, program, server_folder, sql

from ratoon import Runner, Schedule, Worker

SESSION = """
SELECT (SELECT jsonb_object_agg(name, setting) FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'),
    (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""


@pytest.fixture
def shared_url(postgres, lacking):
    """Every client gets the same server connection, which nothing resets."""
    if not program("pgbouncer"):
        lacking("PgBouncer is not installed.")
    folder, port = server_folder(), free_port()
    (folder / "pool.ini").write_text(
        f"[databases]\nshared = host=127.0.0.1 port={postgres.port} dbname={postgres.new_database()} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    with subprocess.Popen([program("pgbouncer"), "--quiet", "pool.ini"], cwd=folder, **UNPRIVILEGED) as pooler:
        try:
            while pooler.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            yield f"postgresql://postgres@127.0.0.1:{port}/shared"
        finally:
            pooler.kill()
    rmtree(folder)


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
