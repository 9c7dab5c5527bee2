"""What has finished or paused is in the store, not in the process."""

import asyncio
import gc
import os
import threading
import tracemalloc

import pytest

from ratoon import END, Event, Runner, Workflow, node

SIZE = 50_000
STEPS = 300


@pytest.fixture
def path(tmp_path):
    tracemalloc.start()
    yield tmp_path / "ledger.db"
    tracemalloc.stop()


def held():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def produce(node_input=None):
    return os.urandom(SIZE)


def cycle(marks):
    async def step(count: int = 0):
        if count in (20, STEPS):
            marks.append(held())
        return Event(output=await produce(), state={"count": count + 1}, route=count < STEPS)

    return Workflow("w", [("START", step, {True: step, False: END})])


def parent(marks):
    @node(rerun_on_resume=True)
    async def supervise(ctx):
        for count in range(STEPS + 1):
            if count in (20, STEPS):
                marks.append(held())
            await ctx.run_node(produce, count)

    return supervise


async def listen(runner):
    async for _ in runner.stream():
        pass


@pytest.mark.parametrize("loop", [cycle, parent])
@pytest.mark.parametrize("start", [Runner.run, listen])
def test_a_long_loop_keeps_no_finished_outputs(loop, start, path):
    marks = []

    async def main():
        async with Runner(loop(marks), store=path) as runner:
            await start(runner)

    asyncio.run(main())
    early, late = marks
    assert late - early < 10 * SIZE


def test_a_paused_thread_holds_no_memory_task_or_file_handle(path):
    threads = 300

    @node(rerun_on_resume=True)
    async def review(ctx):
        draft = await ctx.run_node(produce)
        return len(draft), await ctx.ask("Send it?")

    def handles():
        return len(asyncio.all_tasks()) + threading.active_count() + len(os.listdir("/dev/fd"))

    async def main():
        async with Runner(Workflow("w", [("START", review)]), store=path) as runner:

            async def pause(name):
                for i in range(threads):
                    assert (await runner.run(thread_id=f"{name}{i}")).status == "paused"
                await asyncio.sleep(0)
                return held(), handles()

            # The first round fills the caches that have a limit, such as sqlite3's list of cursors.
            (first, handles_before), (second, _), (third, handles_after) = [await pause(name) for name in "abc"]
            assert min(second - first, third - second) / threads < 100  # A leak shows in both, a table's growth in one.
            assert handles_after - handles_before < threads / 5  # Pools of threads grow to a fixed size when they like.
            (question,) = (await runner.get("b7")).questions
            assert (await runner.resume("b7", {question.id: True})).output == (SIZE, True)

    asyncio.run(main())
