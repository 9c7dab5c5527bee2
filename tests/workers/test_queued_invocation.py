"""A queued call runs in a thread of its own, and still belongs to its caller's turn."""

import asyncio
import os

from working import working

from ratoon import Runner, node


def test_queued_calls_at_any_depth_have_the_invocation_id_of_their_turn(postgres_url):
    near, far = os.urandom(4).hex(), os.urandom(4).hex()

    @node(queue=far)
    def inner(ctx):
        return ctx.invocation_id

    @node(queue=near, rerun_on_resume=True)
    async def outer(ctx):
        return [ctx.invocation_id, await ctx.run_node(inner)]

    @node(rerun_on_resume=True)
    async def root(ctx):
        return [ctx.invocation_id, *await ctx.run_node(outer)]

    async def main():
        async with Runner(root, store=postgres_url) as runner, working(root, postgres_url, "default", near, far):
            await runner.submit(thread_id="t")
            return await asyncio.wait_for(runner.wait("t"), 60)

    own, *queued = asyncio.run(main()).output
    assert queued == [own, own]
