"""A thread goes to another store while its queued calls are partly done."""

import asyncio

import pytest
from working import until, working

from ratoon import Context, Runner, Threads, UsageError, Workflow, node
from ratoon.client.copying import copy_thread

paid = []


def pay(node_input):
    paid.append(node_input)


@node(queue="copied", rerun_on_resume=True)
async def inner(ctx: Context):
    await ctx.run_node(pay, "inner")
    return await ctx.ask("Go on?")


@node(queue="copied", rerun_on_resume=True)
async def outer(ctx: Context):
    await ctx.run_node(pay, "outer")
    return await ctx.run_node(inner)


workflow = Workflow("w", [("START", outer)])


async def pause(runner, url):
    paid.clear()
    async with working(workflow, url, "default", "copied"):
        await runner.submit(thread_id="t")
        await until(lambda: runner.threads(asking=True))

        async def all_paused():
            return len(await runner.threads(status="paused")) == 3

        await until(all_paused)


@pytest.mark.parametrize("move", [True, False])
def test_queued_calls_go_with_their_caller_and_pay_once(postgres, postgres_url, move):
    other = postgres.url(postgres.new_database())

    async def main():
        async with Runner(workflow, store=postgres_url) as old, Runner(workflow, store=other) as new:
            await Runner(node(lambda: 0), store=new.store).run(thread_id="makes the keys differ")
            await pause(old, postgres_url)
            await copy_thread(old, new, "t", move=move)
            assert len(await old.threads()) == (0 if move else 3)
            async with working(workflow, other, "default", "copied"), Threads(other) as threads, asyncio.timeout(30):
                (call,) = await until(lambda: threads.threads(asking=True))
                await threads.answer(call.thread_id, {(await threads.questions(call.thread_id))[0].id: "yes"})
                assert (await new.wait("t")).output == "yes"
            await new.delete("t")
            assert len(await new.threads()) == 1

    asyncio.run(main())
    assert paid == ["outer", "inner"]


def test_a_store_without_queues_is_refused_a_call_that_is_partly_done(postgres_url, tmp_path):
    async def main():
        async with Runner(workflow, store=postgres_url) as old, Threads(tmp_path / "new.db") as new:
            await pause(old, postgres_url)
            with pytest.raises(UsageError, match="partly done"):
                await copy_thread(old, new, "t", move=True)
            assert len(await old.threads(status="paused")) == 3

    asyncio.run(main())
