"""Which of the waiting threads a worker takes next."""

import asyncio

import pytest
from working import until, working

from ratoon import Runner
from ratoon.stores.protocol import DUE_AT_ONCE


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return "memory" if request.param == "memory" else tmp_path / "ledger.db"


def order_of(place, submit, count):
    """The first inputs that a worker with one place runs."""
    ran = []

    async def work(node_input):
        ran.append(node_input)

    async def has_enough():
        return len(ran) >= count

    async def main():
        async with Runner(work, store=place) as runner:
            await submit(runner)
            async with working(runner.workflow, runner.store, concurrency=1):
                await until(has_enough)

    asyncio.run(main())
    return ran[:count]


def test_a_higher_priority_goes_first_and_equals_go_in_order(place):
    async def submit(runner):
        for name, priority in [("last", -1000), ("a", None), ("b", 0), ("high", 1), ("c", 0), ("first", 1000)]:
            await runner.submit(name, priority=priority)

    assert order_of(place, submit, 6) == ["first", "high", "a", "b", "c", "last"]


@pytest.mark.parametrize("flooder", ["ann", None])
def test_a_flood_does_not_hold_up_another_user(place, flooder):
    async def submit(runner):
        await asyncio.gather(*(runner.submit("flood", user=flooder) for _ in range(DUE_AT_ONCE + 100)))
        for name in ("bob 1", "bob 2"):
            await runner.submit(name, user="bob")

    order = order_of(place, submit, 6)
    assert [each for each in order if each != "flood"] == ["bob 1", "bob 2"]
    assert order[order.index("bob 1") + 1] == "flood"


def test_a_user_who_comes_while_a_flood_is_being_run_is_served_before_it_ends(place):
    ran = []

    async def work(node_input):
        ran.append(node_input)
        if "bob" not in ran:
            await asyncio.sleep(0.1)

    async def main():
        async with Runner(work, store=place) as runner:
            await runner.run("bob", thread_id="old", user="bob")
            ran.clear()
            await asyncio.gather(*(runner.submit("ann", user="ann") for _ in range(500)))
            async with working(runner.workflow, runner.store, concurrency=1):
                await runner.wait(await runner.submit("bob", thread_id="old", user="bob"))

    asyncio.run(main())
    assert ran.index("bob") < 400


def test_inputs_queued_on_one_thread_take_turns_with_other_users(place):
    async def submit(runner):
        for number in range(30):
            await runner.submit(number, thread_id="chat", user="ann", if_busy="queue")
        await runner.submit("bob", user="bob")

    order = order_of(place, submit, 6)
    assert [each for each in order if each != "bob"] == [0, 1, 2, 3, 4]
