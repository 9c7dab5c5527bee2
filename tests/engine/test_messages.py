"""Messages wait in order, and each is used once."""

import asyncio
import datetime as dt
import random

import pytest

from ratoon import (
    Context,
    NodeFailed,
    NodeTimeoutError,
    RetryConfig,
    Runner,
    ThreadNotFound,
    UsageError,
    Workflow,
    node,
)
from ratoon.testing import Clock

rerun = node(rerun_on_resume=True)


def send(thread, *values, topic="in"):
    async def each(runner):
        for value in values:
            await runner.send(thread.id, topic, value)

    thread.with_runner(each)


@rerun
async def two(ctx: Context):
    return [await ctx.receive("in"), await ctx.receive("in")]


def test_messages_wait_in_order_across_pauses_and_turns(thread_of):
    thread = thread_of(Workflow("w", [("START", Workflow("inner", [("START", two)]))]), clock=Clock())
    assert thread.run().status == "paused"
    send(thread, "elsewhere", topic="other")
    send(thread, None)
    assert thread.resume().status == "paused"
    send(thread, (1, b"2"), 3)
    assert thread.resume().output == [None, (1, b"2")]
    send(thread, 4, 5)
    assert thread.run().output == [3, 4]
    assert thread.run().status == "paused"
    thread.with_runner(lambda runner: runner.cancel(thread.id))
    send(thread, 6, 7)
    assert thread.run().output == [6, 7]


def test_a_retry_and_a_resume_get_the_same_message_again(thread_of):
    seen = []

    @node(rerun_on_resume=True, retry_config=RetryConfig(max_attempts=2))
    async def flaky(ctx: Context):
        seen.append(await ctx.receive("in"))
        if len(seen) < 3:
            raise OSError("not yet")
        return await ctx.poll("in")

    thread = thread_of(flaky, clock=Clock())
    thread.run()
    send(thread, 1, 2, 3)
    with pytest.raises(NodeFailed):
        thread.resume()
    assert (thread.resume().output, seen) == ([2, 3], [1, 1, 1])


def test_lanes_on_one_topic_share_its_messages(thread_of):
    @rerun
    async def lanes(ctx: Context):
        return await asyncio.gather(*(ctx.receive("in") for _ in range(3)), ctx.run_node(two))

    thread = thread_of(lanes, clock=Clock())
    thread.run()
    for value in range(5):
        send(thread, value)
        result = thread.resume()
    assert sorted([*result.output[:3], *result.output[3]]) == [0, 1, 2, 3, 4]


def test_a_poll_replays_what_it_found_even_if_that_was_nothing(thread_of):
    @rerun
    async def steer(ctx: Context):
        found = []
        for _ in range(3):
            found.append(await ctx.poll("in"))
            await ctx.ask("more?")
        return found

    thread = thread_of(steer)
    thread.run()
    send(thread, 1, 2)
    thread.answer("y")
    send(thread, 3)
    thread.answer("y")
    assert thread.answer("y").output == [[], [1, 2], [3]]


def test_a_receive_that_timed_out_leaves_a_later_message_for_the_next(thread_of):
    @rerun
    async def wait(ctx: Context):
        first = await ctx.receive("in", dt.timedelta(days=1), default="nothing")
        try:
            await ctx.receive("in", 0)
        except NodeTimeoutError:
            return first, await ctx.receive("in")

    thread = thread_of(wait, clock=(clock := Clock()))
    thread.run()
    clock.advance(days=1)
    assert thread.resume().status == "paused"
    send(thread, "late")
    assert thread.resume().output == ("nothing", "late")


def test_a_running_thread_gets_messages_as_they_come(thread_of):
    ready = asyncio.Event()

    @rerun
    async def listen(ctx: Context):
        ready.set()
        return [await ctx.receive("in", 30) for _ in range(50)]

    async def main(runner):
        run = asyncio.create_task(runner.run(thread_id=thread.id))
        await ready.wait()
        for value in range(50):
            await runner.send(thread.id, "in", value)
        return (await run).output

    thread = thread_of(listen)
    assert thread.with_runner(main) == list(range(50))


@pytest.mark.parametrize("turns", range(0, 60, 6))
def test_a_message_that_is_stored_before_the_run_lets_go_is_used(thread_of, turns):
    ready = asyncio.Event()

    @rerun
    async def listen(ctx: Context):
        ready.set()
        return await ctx.receive("in")

    async def main(runner):
        run = asyncio.create_task(runner.run(thread_id=thread.id))
        await ready.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        await runner.send(thread.id, "in", "hello")
        in_time = (await runner.info(thread.id)).status == "running"
        assert (await run).status == "completed" or not in_time
        return (await runner.resume(thread.id)).output

    thread = thread_of(listen, clock=Clock())
    assert thread.with_runner(main) == "hello"


def test_a_message_needs_a_thread_and_a_topic(thread_of):
    thread = thread_of(two, clock=Clock())
    with pytest.raises(ThreadNotFound):
        send(thread, 1)
    thread.run()
    with pytest.raises(UsageError, match="topic"):
        send(thread, 1, topic="")


@pytest.mark.parametrize("seed", range(5))
def test_lanes_keep_what_they_got_however_messages_and_resumes_interleave(thread_of, seed):
    got, chance = {}, random.Random(seed)

    @rerun
    async def lanes(ctx: Context):
        async def lane(number):
            for step in range(4):
                now = [await ctx.receive("ab"[number % 2]), await ctx.uuid(), await ctx.poll("side")]
                assert got.setdefault((number, step), now) == now

        await asyncio.gather(*map(lane, range(4)))

    thread = thread_of(lanes, clock=Clock())
    thread.run()
    for value, topic in enumerate(chance.sample("ab" * 8, 16)):
        send(thread, value, topic=topic)
        send(thread, value, topic="side")
        if chance.random() < 0.7:
            thread.resume()
    assert thread.resume().status == "completed"
    assert sorted(each[0] for each in got.values()) == list(range(16))
    assert sorted(value for each in got.values() for value in each[2]) == list(range(16))


def test_a_message_whose_receiver_is_cancelled_at_the_last_moment_is_put_back(store):
    @node(rerun_on_resume=True)
    async def impatient(ctx: Context):
        receiving = asyncio.Task(ctx.receive("in"))  # Not eager, or it would be done before the cancel.
        await asyncio.sleep(0)
        receiving.cancel()
        await asyncio.wait([receiving])
        await ctx.ask("Go on?")
        return await ctx.poll("in")

    async def main():
        async with Runner(impatient, store=store) as runner:
            await runner.submit(thread_id="t")
            for value in (1, 2):
                await runner.send("t", "in", value)
            paused = await runner.resume("t")
            return await runner.resume("t", {paused.questions[0].id: "yes"})

    assert asyncio.run(main()).output == [1, 2]
