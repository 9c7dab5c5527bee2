"""Undo of calls on other queues, whose caller stops before it has their results."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ratoon import Runner, Threads, Worker, Workflow, node


@asynccontextmanager
async def working(workflow, url, *queues):
    task = asyncio.create_task((worker := Worker([workflow], store=url, queues=queues)).run())
    try:
        yield
    finally:
        worker.stop()
        await task


async def until(threads, workflow, status, count=1):
    while len([each for each in await threads.threads(workflow=workflow) if each.status == status]) < count:
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("by", ["runner", "worker"])
def test_a_cancel_undoes_the_queued_calls_whose_replies_are_still_in_the_mail(postgres_url, by):
    log, queue = [], f"seats-{by}"

    def release(ctx, node_input):
        log.append((node_input, ctx.state[node_input]))

    @node(queue=queue, undo=release, parallel_worker=True)
    def reserve(ctx, node_input):
        ctx.state[node_input] = "held"
        return node_input

    trip = Workflow("trip", [("START", reserve)])

    async def main():
        async with Runner(trip, store=postgres_url) as runner, asyncio.timeout(90):
            async with working(trip, postgres_url, "default"):
                await runner.submit(["4A", "4B"], thread_id="t")
                await until(runner, "trip", "paused")
            async with working(trip, postgres_url, queue):
                await until(runner, f"reserve@{queue}", "completed", 2)
            if by == "runner":
                return await runner.cancel("t")
            await Threads(runner.store).cancel("t")
            async with working(trip, postgres_url, "default"):
                return await runner.wait("t")

    result = asyncio.run(main())
    assert (result.status, result.state) == ("cancelled", {})
    assert sorted(log) == [("4A", "held"), ("4B", "held")]


ROOMS = []


def release_room(node_input):
    ROOMS.append(f"release {node_input}")


def test_a_failure_undoes_a_queued_call_whose_reply_it_overtook_and_a_resume_sends_it_afresh(postgres_url):
    (log := ROOMS).clear()

    @node(queue="rooms", undo=release_room)
    def reserve():
        log.append(room := f"room {len(log)}")
        return room

    @node(rerun_on_resume=True)
    async def book(ctx):
        async def check():
            if await ctx.ask("In stock?") and len(log) < 2:
                raise OSError("down")

        async def reserve_once_checked():
            if len(log) == 1:  # It is slow to get back to its call, and the failure comes first.
                await asyncio.Event().wait()
            return await ctx.run_node(reserve)

        return (await asyncio.gather(check(), reserve_once_checked()))[1]

    async def main():
        async with Runner(book, store=postgres_url) as runner, asyncio.timeout(90):
            async with working(book, postgres_url, "default"):
                await runner.submit(thread_id="t")
                await until(runner, "book", "paused")
            async with working(book, postgres_url, "rooms"):
                await until(runner, "reserve@rooms", "completed")
            await runner.answer("t", {(await runner.questions("t"))[0].id: True})
            async with working(book, postgres_url, "default", "rooms"):
                await until(runner, "book", "failed")
                assert log == ["room 0", "release room 0"]
                await runner.resubmit("t")
                await until(runner, "book", "completed")
            return await runner.get("t")

    assert asyncio.run(main()).output == "room 2"


def test_no_undo_runs_while_a_queued_call_still_uses_what_it_takes_back(postgres_url):
    log, began = [], asyncio.Event()
    reserve = node(lambda: "4A", name="reserve", undo=lambda: log.append("released"))

    @node(queue="parcels")
    async def ship():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            log.append("stopped")

    order = Workflow("order", [("START", reserve, ship)])

    async def main():
        fleet = working(order, postgres_url, "default", "parcels")
        async with Runner(order, store=postgres_url) as runner, asyncio.timeout(90), fleet:
            await runner.submit(thread_id="t")
            await began.wait()
            await runner.cancel("t")

    asyncio.run(main())
    assert log == ["stopped", "released"]
