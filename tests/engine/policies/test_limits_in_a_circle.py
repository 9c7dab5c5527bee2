"""Limited nodes that call each other do not wait for each other for ever."""

import asyncio

import pytest

from ratoon import Context, Runner, node


@pytest.mark.parametrize(("count", "limit"), [(2, 1), (3, 1), (2, 2)])
def test_limited_nodes_that_call_each_other_finish_within_their_limits(count, limit):
    inside, most = [0] * count, [0] * count

    async def main():
        all_in = asyncio.Barrier(count * limit)

        def limited(at):
            async def body(ctx: Context, node_input):
                if node_input == "outer":
                    await all_in.wait()
                    return await asyncio.gather(*(ctx.run_node(nodes[(at + 1) % count], n) for n in range(3)))
                inside[at] += 1
                most[at] = max(most[at], inside[at])
                await asyncio.sleep(0.001)
                inside[at] -= 1
                return node_input

            return node(body, name=f"limited_{at}", rerun_on_resume=True, max_concurrency=limit)

        nodes = [limited(at) for at in range(count)]
        return await asyncio.gather(*(Runner(each, store="memory").run("outer") for each in nodes * limit))

    assert [result.output for result in asyncio.run(main())] == [[0, 1, 2]] * (count * limit)
    assert max(most) <= limit
