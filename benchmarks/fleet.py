"""Real worker processes on PostgreSQL: how soon they start a thread, how they add up, and what waiting costs."""

import asyncio
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

from benchmarks import fleet_app as app
from benchmarks.database import connect, empty
from benchmarks.processes import ENVIRONMENT, ROOT
from benchmarks.tables import figure, show
from benchmarks.trial import ANSWER, STEPS_PER_RUN, check
from ratoon import Runner

CONCURRENCY = 20

COLUMNS = "workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, seen, posted, epoch"
CLONE = f"""
WITH original AS (SELECT * FROM ratoon.threads WHERE name = %s), clones AS (
    INSERT INTO ratoon.threads (name, {COLUMNS})
    SELECT name || convert_to('-' || n, 'UTF8'), {COLUMNS} FROM original, generate_series(1, %s) n RETURNING id
)
INSERT INTO ratoon.ledger
SELECT l.id + ((c.id - o.id) << 32), l.records FROM clones c, original o JOIN ratoon.ledger l ON l.id >> 32 = o.id
"""
BYTES = "SELECT pg_total_relation_size('ratoon.threads') + pg_total_relation_size('ratoon.ledger')"
SERVER_MILLIS = "SELECT active_time FROM pg_stat_database WHERE datname = current_database()"
UNFINISHED = "SELECT count(*) FROM ratoon.threads WHERE status = 'running'"

Process = subprocess.Popen[str]


def cpu_seconds(workers: list[Process]) -> float:
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return sum(float(worker.stdout.readline()) for worker in workers)


@contextmanager
def fleet_of(count: int, url: str) -> Iterator[list[Process]]:
    command = [sys.executable, "-m", "benchmarks.fleet_app", url, str(CONCURRENCY)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, **pipes)) for _ in range(count)
        ]
        for worker in workers:
            stack.callback(worker.kill)
        for worker in workers:
            check("A worker's first line", worker.stdout.readline(), "loaded\n")
        cpu_seconds(workers)
        yield workers


def value_of(db: Any, query: str) -> Any:
    return db.execute(query).fetchone()[0]


async def pickup_millis(runner: Runner, samples: int) -> float:
    waits = []
    for _ in range(samples + 1):
        sent = time.time()
        waits.append((await runner.wait(await runner.submit())).output[0] - sent)
    return median(waits[1:]) * 1e3  # The first also waits for connections to open.


async def at_rest(runner: Runner, workers: list[Process], db: Any, calls: int) -> list[float]:
    """The pickup in ms, then the ms that the worker and the server are busy in an idle second."""
    pickup, seconds = await pickup_millis(runner, max(1, calls // 20)), calls * 0.004
    await asyncio.sleep(seconds / 3)  # The server reports its statistics late.
    worker, server = cpu_seconds(workers), value_of(db, SERVER_MILLIS)
    await asyncio.sleep(seconds)
    return [pickup, (cpu_seconds(workers) - worker) * 1e3 / seconds, (value_of(db, SERVER_MILLIS) - server) / seconds]


async def show_waiting(url: str, calls: int) -> None:
    empty(url)
    count = calls * 100
    with fleet_of(1, url) as workers, connect(url) as db:
        async with Runner(app.stamp, store=url) as runner, Runner(app.parked, store=runner.store) as parking:
            without = await at_rest(runner, workers, db, calls)
            size = value_of(db, BYTES)
            for kind in ("asks", "sleeps"):
                await parking.wait(await parking.submit(kind, thread_id=kind))
            with connect(url) as cloning:  # Closing it reports its statistics now, not in the idle seconds.
                cloning.cursor().executemany(CLONE, [(kind, count // 2 - 1) for kind in (b"asks", b"sleeps")])
                cloning.execute("VACUUM ANALYZE")  # Or else autovacuum does it while the server is being watched.
            size = value_of(db, BYTES) - size
            among = await at_rest(runner, workers, db, calls)
            paused = value_of(db, "SELECT count(*) FROM ratoon.threads WHERE status = 'paused'")
            check("The number of paused threads", paused, count)
            await parking.answer("asks-1", {(await parking.questions("asks-1"))[0].id: ANSWER})
            check("The result of a clone", (await parking.wait("asks-1")).output, ANSWER)
    labels = "submit to first node, ms", "idle worker's CPU, ms per second", "idle server's queries, ms per second"
    rows = [[label, figure(a), figure(b)] for label, a, b in zip(labels, without, among, strict=True)]
    rows.append(["bytes per waiting thread", "", figure(size / count)])
    show("One idle worker", ["measure", "no threads", f"{count:,} waiting"], rows)


async def throughput(url: str, workflow: Any, count: int, threads: int) -> tuple[float, float]:
    """Threads per second through a backlog, from the first node's start to the last one's end, and CPU ms for each."""
    empty(url)
    async with Runner(workflow, store=url) as runner:
        ids = await asyncio.gather(*(runner.submit() for _ in range(threads)))
        with fleet_of(count, url) as workers, connect(url) as db:
            before = cpu_seconds(workers)
            while value_of(db, UNFINISHED):
                await asyncio.sleep(0.1)
            spent = cpu_seconds(workers) - before
        results = await asyncio.gather(*map(runner.get, ids))
    check("The threads' statuses", {result.status for result in results}, {"completed"})
    starts, ends = zip(*(result.output for result in results), strict=True)
    return threads / (max(ends) - min(starts)), spent / threads * 1e3


async def show_throughput(url: str, calls: int) -> None:
    label, rows = f"{STEPS_PER_RUN} nodes that wait {app.NODE_SECONDS * 1e3:g} ms", []
    (one, one_cpu), (four, four_cpu) = [await throughput(url, app.errands, n, n * calls // 5) for n in (1, 4)]
    rows.append([label, "1", figure(one), figure(one_cpu)])
    rows.append([label, "4", figure(four), figure(four_cpu)])
    rows.append(["1 node that does nothing", "1", *map(figure, await throughput(url, app.stamp, 1, calls))])
    header = ["thread", "workers", "threads per second", "worker's CPU, ms per thread"]
    show(f"A backlog, at a concurrency of {CONCURRENCY} each", header, rows)


def run(options: Namespace) -> None:
    patience = options.timeout * 4  # A thread that no worker takes would be waited for without end.
    for part in (show_waiting, show_throughput):
        asyncio.run(asyncio.wait_for(part(options.urls["postgres"], options.calls), patience))
