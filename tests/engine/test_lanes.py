"""A pause waits for the lanes that a parent awaits, and for no others."""

import asyncio
import logging

import anyio
import pytest

from ratoon import Context, node
from ratoon.engine import lanes

parent = node(rerun_on_resume=True)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(lanes, "_BENEFIT_OF_DOUBT", 0.02)
    monkeypatch.setattr(lanes, "_LOG_AFTER", 0.05)


async def gathered(*lanes):
    await asyncio.gather(*lanes)


async def as_completed(*lanes):
    for each in asyncio.as_completed(lanes):
        await each


async def shielded(*lanes):
    await asyncio.gather(*map(asyncio.shield, lanes))


async def in_anyio(*lanes):
    async with anyio.create_task_group() as group:
        for lane in lanes:
            group.start_soon(lambda lane=lane: lane)


async def through_a_queue(*lanes):
    queue = asyncio.Queue()

    async def work():
        await (await queue.get())
        queue.task_done()

    workers = [asyncio.create_task(work()) for lane in lanes if not queue.put_nowait(lane)]
    await queue.join()
    await asyncio.gather(*workers)


@pytest.mark.parametrize("together", [gathered, as_completed, shielded, in_anyio, through_a_queue])
@pytest.mark.steady
def test_a_pause_waits_for_a_busy_lane_and_the_log_names_it(chain, caplog, together):
    fetched = []

    @parent
    async def both(ctx: Context):
        async def download():
            await asyncio.sleep(0.25)
            fetched.append(True)

        async def ask():
            await ctx.ask("Go on?")

        await together(download(), ask())

    with caplog.at_level(logging.WARNING, "ratoon"):
        assert (chain(both).run().status, fetched) == ("paused", [True])
    assert "download" in caplog.text


@pytest.mark.steady
def test_a_lane_that_waits_for_something_outside_is_waited_for(chain):
    outside = []

    @parent
    async def stoppable(ctx: Context):
        outside.append(asyncio.Event())
        asyncio.get_running_loop().call_later(0.7, outside[0].set)
        work, stop = asyncio.create_task(outside[0].wait()), asyncio.create_task(ctx.receive("stop"))
        await asyncio.wait([work, stop], return_when="FIRST_COMPLETED")
        stop.cancel()

    assert chain(stoppable).run().status == "completed"


@pytest.mark.steady
def test_a_heartbeat_and_a_lane_that_waits_for_the_answer_do_not_hold_up_a_pause(chain):
    @parent
    async def both(ctx: Context):
        async def beat():
            while True:
                await asyncio.sleep(0.01)

        async def ask():
            await ctx.ask("Go on?")
            answered.set_result(None)

        answered, heart = asyncio.Future(), asyncio.create_task(beat())
        try:
            await asyncio.gather(ask(), answered)
        finally:
            heart.cancel()

    thread = chain(both)
    assert (thread.run().status, thread.answer(True).status) == ("paused", "completed")


def test_a_pause_400_levels_down_is_answered(chain):
    @parent
    async def down(ctx: Context, node_input):
        if node_input:
            return await ctx.run_node(down, node_input - 1)
        return await ctx.ask(f"Is {ctx.idempotency_key} deep enough?")

    thread = chain(down)
    thread.options["max_depth"] = 500
    assert (thread.run(400).status, thread.answer("yes").output) == ("paused", "yes")
