"""A worker that takes a thread over in the middle of undoing."""

import asyncio

import pytest

from ratoon import NodeFailed, Runner, Worker, Workflow, node


@pytest.mark.parametrize("failure", ["at the root", "nested", "caught"])
def test_a_failure_stands_when_another_worker_finishes_the_undoing(tmp_path, failure):
    log, down, undoing = [], {"ship"}, asyncio.Event()

    async def release(node_input):
        if not undoing.is_set():
            undoing.set()
            await asyncio.Event().wait()
        log.append("release")

    @node(undo=release)
    async def reserve():
        log.append("reserve")

    async def ship():
        if down:
            raise ConnectionError("the carrier is down")
        return "shipped"

    @node(rerun_on_resume=True)
    async def outer(ctx):
        try:
            return await ctx.run_node(order)
        except NodeFailed as error:
            if failure == "caught":
                return error.message
            raise

    order = Workflow("order", [("START", reserve, ship)])
    root = order if failure == "at the root" else outer

    async def with_a_worker(runner, work):
        working = asyncio.create_task((worker := Worker([root], store=runner.store, grace=0)).run())
        try:
            return await work
        finally:
            worker.stop()
            await working

    async def main():
        async with Runner(root, store=tmp_path / "a.db") as runner, asyncio.timeout(30):
            await runner.submit(thread_id="t")
            await with_a_worker(runner, undoing.wait())
            result = await with_a_worker(runner, runner.wait("t"))
            assert log == ["reserve", "release"]
            assert "the carrier is down" in (result.output if failure == "caught" else result.error)
            if failure != "caught":
                down.clear()
                await runner.resubmit("t")
                assert (await with_a_worker(runner, runner.wait("t"))).output == "shipped"

    asyncio.run(main())
