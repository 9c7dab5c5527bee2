"""A worker that polls a store with more due threads than it reads at once."""

import asyncio

import pytest
from working import until, working

from ratoon import Runner
from ratoon.stores.protocol import DUE_AT_ONCE


def double(node_input: int) -> int:
    return node_input * 2


def elsewhere():
    return "No worker has this workflow."


@pytest.mark.parametrize("place", ["memory", "ledger.db"])
def test_a_backlog_of_another_app_keeps_no_thread_from_its_turn(place, tmp_path):
    async def main():
        async with Runner(double, store=place if place == "memory" else tmp_path / place) as runner:

            async def all_are_done():
                return not await runner.threads(workflow="double", status="running")

            other = Runner(elsewhere, store=runner.store)
            await runner.submit(1, thread_id="before")
            await asyncio.gather(*(other.submit() for _ in range(DUE_AT_ONCE + 10)))
            await runner.submit(2, thread_id="behind")
            async with working(double, runner.store):
                await until(all_are_done)
                await runner.submit(3, thread_id="before")
                await until(all_are_done)
            return [(await runner.get(name)).output for name in ("before", "behind")]

    assert asyncio.run(main()) == [6, 4]
