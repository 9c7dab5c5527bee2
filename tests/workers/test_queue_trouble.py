"""A worker's queue, when its connections go bad or a person overrules a divergence."""

import asyncio

import psycopg
import pytest
from working import working

from ratoon import Context, Runner, node
from ratoon.workers.queue import _Pool


def test_the_queue_replaces_all_of_its_connections_when_one_is_read_only(postgres_url):
    async def main():
        async with _Pool(postgres_url, min_size=2, max_size=2, open=False) as pool:
            async with pool.connection() as one, pool.connection() as other:
                for each in (one, other):
                    await each.execute("SET default_transaction_read_only = on")
            with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                async with pool.connection() as connection:
                    await connection.execute("CREATE TABLE public.written ()")
            async with pool.connection() as one, pool.connection() as other:
                return [await (await each.execute("SHOW transaction_read_only")).fetchone() for each in (one, other)]

    assert asyncio.run(main()) == [("off",), ("off",)]


def test_resume_later_passes_the_answer_and_on_divergence_to_the_worker(fleet):
    paid = []

    def shop(amount):
        def pay(node_input):
            paid.append(node_input)
            return node_input

        @node(rerun_on_resume=True)
        async def order(ctx: Context):
            return [await ctx.run_node(pay, amount), await ctx.ask("Ship?", response_schema=bool)]

        return order

    (fleet.folder / "app.py").write_text("from ratoon import node\n\n@node\ndef order(): ...\n")

    async def main():
        async with Runner(shop(1), store=fleet.url) as runner, working(shop(2), fleet.url), asyncio.timeout(30):
            answer = f"{(await runner.run(thread_id='t')).questions[0].id}=true"
            options = ["--later", "--on-divergence", "reuse", "--answer", answer, "--store", fleet.url]
            await asyncio.to_thread(fleet.command, "resume", "app.py:order", "t", *options)
            return (await runner.wait("t")).output

    assert asyncio.run(main()) == [1, True] and paid == [1]
