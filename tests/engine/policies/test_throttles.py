import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratoon import Runner, UsageError, Workflow, node


class Gauge:
    def __init__(self):
        self.inside, self.most = [], 0

    async def stay(self, seconds):
        self.inside.append(None)
        self.most = max(self.most, len(self.inside))
        await asyncio.sleep(seconds)
        self.inside.pop()


def on_many_loops(work, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: Runner(work, store="memory").run_sync(), range(count)))


def test_max_concurrency_holds_across_event_loops():
    gauge = Gauge()
    on_many_loops(node(lambda: gauge.stay(0.1), name="work", max_concurrency=2), 6)
    assert gauge.most == 2


def test_a_rate_limit_holds_across_event_loops():
    starts, began = [], time.monotonic()
    on_many_loops(node(lambda: starts.append(time.monotonic()), name="work", rate_limit=(2, 0.1)), 6)
    assert all(start - began >= index // 2 * 0.099 for index, start in enumerate(sorted(starts)))


@pytest.mark.parametrize("limit", [{"max_concurrency": 1}, {"rate_limit": 5}])
def test_cancelled_calls_hold_nobody_up(limit):
    @node(**limit)
    async def work(node_input):
        await asyncio.sleep(node_input)
        return "done"

    @node(rerun_on_resume=True)
    async def parent(ctx):
        lanes = [asyncio.create_task(ctx.run_node(work, 600)) for _ in range(500)]
        await asyncio.sleep(0.05)
        for lane in lanes:
            lane.cancel()
        return await asyncio.wait_for(ctx.run_node(work, 0), 20)

    assert Runner(parent, store="memory").run_sync().output == "done"


@pytest.mark.steady
def test_a_call_gives_its_slot_up_for_a_question_and_takes_it_again():
    gauge = Gauge()

    @node(rerun_on_resume=True, max_concurrency=1)
    async def work(ctx, node_input):
        if node_input == "ask":
            await ctx.ask("Go on?")
        await gauge.stay(0.3)

    async def busy():
        await asyncio.sleep(0.5)

    async def main():
        runner = Runner(Workflow("w", [("START", (work, busy))]), store="memory")
        async for event in runner.stream("ask", thread_id="t"):
            if event.kind == "question":
                other = asyncio.create_task(runner.run("no"))
                while not gauge.inside:
                    await asyncio.sleep(0.005)
                await runner.answer("t", {event.data.id: True})
        return event.data.status, (await other).status

    assert (asyncio.run(asyncio.wait_for(main(), 20)), gauge.most) == (("completed", "completed"), 1)


@pytest.mark.parametrize("limit", [0, True, "5", (0, 1), (1, 0)])
def test_an_unfit_rate_is_refused(limit):
    with pytest.raises(UsageError, match="rate_limit"):
        node(print, rate_limit=limit)
