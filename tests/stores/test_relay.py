"""Tokens from one store object to another, which share nothing but PostgreSQL."""

import asyncio

import pytest
from postgres import sql

from ratoon import Context, Runner
from ratoon.client.service import ThreadService

PIECES = ["secret ", "é\ud800\0", "x" * 100_000, "end"]


@pytest.mark.parametrize("key", [None, "ab" * 32])
def test_tokens_of_any_size_arrive_once_and_before_their_output(behind_pgbouncer, monkeypatch, key):
    if key:
        monkeypatch.setenv("RATOON_KEY", key)
    url, heard = behind_pgbouncer(default_pool_size=1), []

    async def speak(ctx: Context):
        while not heard or heard[-1].kind != "token":
            ctx.emit_token(".")
            await asyncio.sleep(0.02)
        for piece in PIECES:
            ctx.emit_token(piece)
        return "said"

    async def main():
        async with Runner(speak, store=url) as worker, ThreadService(url) as server:
            await worker.submit(thread_id="t", user="ann")
            await server.expect_listener("t")
            running = asyncio.create_task(worker.resume("t"))
            async for event in server.events("t", through_pauses=True):
                heard.append(event)
            await running
            assert [each.data for each in heard if each.kind != "started" and each.data != "."] == [*PIECES, "said"]
            if key:
                assert not [row for (row,) in sql(url, "SELECT sealed FROM ratoon.tokens") if b"secret" in row]
            await worker.erase(user="ann")
            assert sql(url, "SELECT FROM ratoon.tokens") == []

    asyncio.run(main())


def test_nothing_streams_or_is_sent_for_a_thread_that_nobody_listens_to(postgres_url):
    async def speak(ctx: Context):
        ctx.emit_token("Hello")
        return ctx.has_listener

    async def main():
        async with Runner(speak, store=postgres_url) as worker, ThreadService(postgres_url) as server:
            assert (await worker.run()).output is False
            await server.expect_listener("another")
            await worker.run()
            assert sql(postgres_url, "SELECT FROM ratoon.tokens") == []

    asyncio.run(main())
