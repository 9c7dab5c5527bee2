"""A node with `max_concurrency` that calls itself."""

import asyncio

import pytest

from ratoon import Context, Runner, node


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("sleeps", [False, True])
def test_a_limited_node_that_calls_itself_finishes_within_its_limit(limit, sleeps):
    working, counts = set(), []

    @node(rerun_on_resume=True)
    async def between(ctx: Context, node_input: int):
        return await ctx.run_node(walk, node_input)

    @node(rerun_on_resume=True, max_concurrency=limit)
    async def walk(ctx: Context, node_input: int):
        if node_input:
            return sum(await asyncio.gather(*(ctx.run_node(each, node_input - 1) for each in (walk, between, walk))))
        if sleeps:
            await ctx.sleep(0.01)
        working.add(ctx)
        counts.append(len(working))
        await asyncio.sleep(0.01)
        working.remove(ctx)
        return 1

    async def main():
        runner = Runner(walk, store="memory")
        return await asyncio.wait_for(asyncio.gather(runner.run(2), runner.run(2)), 20)

    assert [result.output for result in asyncio.run(main())] == [9, 9]
    assert max(counts) <= limit
