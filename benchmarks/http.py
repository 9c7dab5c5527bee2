"""A real `ratoon serve` process: requests per second, event latency with many streams, and pages of a large store."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import median, quantiles
from typing import Any
from urllib.parse import urlsplit

from benchmarks.database import connect, empty
from benchmarks.fleet import CLONE, COLUMNS
from benchmarks.http_app import TICKS
from benchmarks.processes import ENVIRONMENT, ROOT
from benchmarks.tables import figure, show
from benchmarks.trial import check

CLIENTS = 20
TOKEN = "benchmark"

CLONE_THREADS = f"""
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
INSERT INTO threads (name, {COLUMNS})
SELECT CAST(name || '-' || n AS BLOB), {COLUMNS} FROM threads, numbers WHERE name = :name
"""
CLONE_LEDGERS = """
INSERT INTO ledger SELECT l.id + ((c.id - o.id) << 32), l.records
FROM threads o CROSS JOIN ledger l CROSS JOIN threads c
WHERE o.name = :name AND l.id >> 32 = o.id AND c.id > :newest
"""


class Client:
    """One connection. A full HTTP client would cost more for each request than the server does."""

    async def open(self, port: int) -> "Client":
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        return self

    async def send(self, path: str, body: Any = None) -> bytes:
        """Returns the response's head."""
        text = "" if body is None else json.dumps(body)
        head = f"{'POST' if text else 'GET'} /api{path} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {TOKEN}\r\n"
        self.writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        answer = await self.reader.readuntil(b"\r\n\r\n")
        check(f"The status of {path}", answer.split()[1], b"200")
        return answer

    async def call(self, path: str, body: Any = None) -> Any:
        length = (await self.send(path, body)).partition(b"content-length:")[2].split()[0]
        return json.loads(await self.reader.readexactly(int(length)))

    async def run(self, workflow: str, given: Any = None, thread_id: str | None = None) -> Any:
        return await self.call("/threads?wait=60", {"workflow": workflow, "input": given, "thread_id": thread_id})

    async def latencies(self) -> list[float]:
        found: list[float] = []
        while len(found) < TICKS:
            line = await self.reader.readuntil(b"\n")
            event = json.loads(line[5:]) if line.startswith(b"data:") else {}
            if (event.get("kind"), event.get("name")) == ("output", "now"):
                found.append((time.time() - event["data"]) * 1000)
        self.writer.close()
        return found


@contextmanager
def serving(store: str, concurrency: int) -> Iterator[int]:
    command = [
        sys.executable,
        "-m",
        "ratoon",
        "serve",
        "benchmarks.http_app",
        "--port=0",
        f"--concurrency={concurrency}",
    ]
    environment = ENVIRONMENT | {"RATOON_TOKEN": TOKEN, "RATOON_STORE": store}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            if not (link := server.stdout.readline()):
                log.seek(0)
                sys.exit(log.read())
            yield urlsplit(link).port
        finally:
            server.kill()


async def rates(port: int, count: int) -> dict[str, float]:
    clients = [await Client().open(port) for _ in range(CLIENTS)]
    await clients[0].run("doubling", 21, "done")

    async def per_second(path: str, body: Any) -> float:
        async def some(client: Client) -> None:
            for _ in range(each):
                check(f"The output of {path}", (await client.call(path, body))["output"], 42)

        began, each = time.perf_counter(), max(count // CLIENTS, 1)
        await asyncio.gather(*map(some, clients))
        return each * CLIENTS / (time.perf_counter() - began)

    return {
        "read a thread, requests/s": await per_second("/threads/done", None),
        "run a thread to its end, requests/s": await per_second(
            "/threads?wait=60", {"workflow": "doubling", "input": 21}
        ),
    }


async def streams(port: int, count: int) -> dict[str, float]:
    async def cpu_seconds() -> float:
        return (await (await Client().open(port)).run("cpu"))["output"]

    client = await Client().open(port)
    paused = [await client.run("ticking", number) for number in range(count)]
    followers = [await Client().open(port) for _ in paused]
    for follower, thread in zip(followers, paused, strict=True):
        await follower.send(f"/threads/{thread['thread_id']}/events?follow=true")
    await asyncio.sleep(quiet := count / 20)  # Followers look less often once a thread has been quiet for a while.
    before, began = await cpu_seconds(), time.perf_counter()
    await asyncio.sleep(quiet / 4)
    idle = (await cpu_seconds() - before) / (time.perf_counter() - began)
    listening = asyncio.gather(*(follower.latencies() for follower in followers))
    client = await Client().open(port)
    for thread in paused:
        await client.call(f"/threads/{thread['thread_id']}/answers", {"answers": {thread["questions"][0]["id"]: True}})
    millis = [each for some in await listening for each in some]
    return {
        f"event latency with {count} streams, median ms": median(millis),
        f"event latency with {count} streams, 99th percentile ms": quantiles(millis, n=100, method="inclusive")[98],
        f"{count} idle streams, % of a core": idle * 100,
    }


def clone(store: str, name: bytes, count: int) -> None:
    if store.startswith("postgresql:"):
        with connect(store) as db:
            db.execute(CLONE, (name, count))
            db.execute("ANALYZE")
        return
    with closing(sqlite3.connect(store)) as db, db:
        values = {"name": name, "count": count, "newest": db.execute("SELECT max(id) FROM threads").fetchone()[0]}
        db.execute(CLONE_THREADS, values)
        db.execute(CLONE_LEDGERS, values)


async def pages(port: int, store: str, count: int, repeats: int) -> dict[str, float]:
    await (await Client().open(port)).run("ticking", 0, "asks")
    for name in (b"asks", b"done"):
        clone(store, name, count // 2)
    client, found = await Client().open(port), {}
    for title, path, key, length in (
        ("a list page", "/threads", "threads", 50),
        ("a page of the paused", "/threads?status=paused", "threads", 50),
        ("a page of the running", "/threads?status=running", "threads", 0),
        ("a search that reads every id", "/threads?search=nowhere", "threads", 0),
        ("the inbox", "/inbox", "questions", 20),
    ):
        millis = []
        for _ in range(repeats * 4):
            began = time.perf_counter()
            check(f"The length of {title}", len((await client.call(path))[key]), length)
            millis.append((time.perf_counter() - began) * 1000)
        found[title] = median(millis)
    return found


def run(options: Namespace) -> None:
    if not (stores := [each for each in options.stores if each != "memory"]):
        sys.exit("The http section needs the store sqlite or postgres.")
    followed, stored = options.calls // 5, options.calls * 100
    busy, paged = [], []
    for kind in stores:
        with tempfile.TemporaryDirectory() as folder:
            store = options.urls.get(kind, f"{folder}/store.db")
            if kind == "postgres":
                empty(store)
            with serving(store, max(followed, CLIENTS)) as port:
                busy.append(asyncio.run(rates(port, options.calls)) | asyncio.run(streams(port, followed)))
                paged.append(asyncio.run(pages(port, store, stored, options.repeats)))
    rows = [[name, *(figure(each[name]) for each in busy)] for name in busy[0]]
    show(f"One server process. Requests come on {CLIENTS} connections.", ["measure", *stores], rows)
    rows = [[name, *(figure(each[name]) for each in paged)] for name in paged[0]]
    show(f"ms on {stored:,} threads", ["request", *stores], rows)
