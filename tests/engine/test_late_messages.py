"""When a message was sent decides whether it is in time, not when its thread resumes."""

import asyncio

import pytest

from ratoon import Context, Runner, node
from ratoon.testing import Clock


@node(rerun_on_resume=True)
async def auction(ctx: Context):
    return [await ctx.receive("bid", 60, default="closed"), await ctx.receive("bid", 0, default="none")]


@pytest.mark.parametrize(("sent_after", "expected"), [(59, ["bid", "none"]), (61, ["closed", "bid"])])
def test_a_late_message_is_left_for_the_next_receive(store, sent_after, expected):
    async def main():
        clock = Clock()
        async with Runner(auction, store=store, clock=clock) as runner:
            thread_id = (await runner.run()).thread_id
            clock.advance(seconds=sent_after)
            await runner.send(thread_id, "bid", "bid")
            clock.advance(days=1)
            return await runner.resume(thread_id)

    assert asyncio.run(main()).output == expected
