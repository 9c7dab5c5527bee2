"""`prune` drops the past rounds of a cycle, and the thread goes on."""

import asyncio
import operator
import os
import time
from typing import Annotated, TypedDict

import pytest

from ratoon import END, Context, Event, ReplayDivergence, Runner, UsageError, Workflow, node
from ratoon.client.checking import check_threads
from ratoon.client.copying import copy_thread


class State(TypedDict, total=False):
    total: Annotated[int, operator.add]
    first: str


@node(rerun_on_resume=True)
async def review(ctx: Context, node_input: int):
    answer = await ctx.ask("How many?")
    if node_input == 0:
        ctx.state["first"] = "kept"
    return Event(output=node_input + 1, state={"total": answer}, route="again" if answer else "done")


def cycle(step=review, then=END):
    return Workflow("w", [("START", step), (step, {"again": step, "done": then})], state_schema=State)


async def answer(runner, *answers, thread_id="t"):
    result = await runner.get(thread_id)
    for each in answers:
        result = await runner.resume(thread_id, {result.questions[0].id: each})
    return result


async def pruned_after(runner, rounds):
    await runner.run(0, thread_id="t")
    before = await answer(runner, *[1] * rounds)
    assert await runner.prune(0) == 0
    assert await runner.get("t") == before


def test_a_pruned_thread_goes_on_and_says_what_is_missing(thread_of):
    async def main(runner):
        await pruned_after(runner, 30)
        root = await runner.history("t")
        assert [call.input for call in root.children] == list(range(root.pruned // 2, 31))
        assert len(root.children) <= 3
        events = [event async for event in runner.events("t")]
        assert [event.data for event in events if event.name == "$pruned"] == [{"calls": root.pruned}]
        assert [verdict.problem async for verdict in check_threads(runner)] == [None]
        await answer(runner, *[1] * 20)
        await runner.prune(0)
        assert len((await runner.history("t")).children) <= 3
        done = await answer(runner, 1, 0)
        assert (done.output, done.state) == (52, {"total": 51, "first": "kept"})
        assert (await runner.run(5, thread_id="t")).state == done.state

    thread_of(cycle()).with_runner(main)


def test_it_can_be_copied_and_forked_after_what_was_pruned(thread_of, tmp_path):
    async def main(runner):
        await pruned_after(runner, 30)
        await answer(runner, 1, 1)
        with pytest.raises(UsageError, match="early rounds were pruned"):
            await runner.fork("t", at="w@1/review@3")
        with pytest.raises(UsageError, match="Fork at a call that began later"):
            await runner.fork("t", at=(await runner.history("t")).children[0].path)
        await runner.fork("t", at="w@1/review@32", new_thread_id="fork")
        assert (await runner.resume("fork")).state["total"] == 31
        async with Runner(cycle(), store=tmp_path / "copy.db") as other:
            await copy_thread(runner, other, "t")
            assert (await answer(other, 1, 0)).state == {"total": 33, "first": "kept"}

    thread_of(cycle()).with_runner(main)


def test_other_edges_go_on_from_where_it_was_pruned_if_that_node_is_still_there(thread_of):
    thread = thread_of(cycle())
    thread.with_runner(lambda runner: pruned_after(runner, 30))
    thread.workflow = cycle(node(review, name="renamed"))
    with pytest.raises(ReplayDivergence, match="review"):
        thread.with_runner(lambda runner: runner.resume("t"))
    thread.workflow = cycle(then=node(lambda total: f"{total} in all", name="report"))
    assert thread.with_runner(lambda runner: answer(runner, *[1] * 10, 0)).output == "40 in all"


def test_rounds_that_are_not_old_enough_stay(monkeypatch):
    async def main():
        runner = Runner(cycle(), store="memory")
        await runner.run(0, thread_id="t")
        await answer(runner, *[1] * 60)
        await runner.prune(3600)
        assert len((await runner.history("t")).children) == 61
        cutoff = time.time()
        await answer(runner, *[1] * 60)
        monkeypatch.setattr("ratoon.client.threads.time", lambda: cutoff + 3600)
        await runner.prune(3600)
        assert 61 <= len((await runner.history("t")).children) < 100
        assert (await answer(runner, 1, 0)).state["total"] == 121

    asyncio.run(main())


def test_the_file_loses_the_large_values_of_pruned_rounds_and_keeps_those_in_use(tmp_path):
    @node(rerun_on_resume=True)
    async def fetch(ctx: Context, node_input: bytes):
        if await ctx.ask("Another?"):
            return Event(output=os.urandom(100_000), route="again")
        return Event(output=len(node_input) + len(await ctx.receive("note")), route="done")

    async def main():
        async with Runner(cycle(fetch), store=tmp_path / "ledger.db") as runner:
            await runner.run(b"", thread_id="t")
            await answer(runner, *[True] * 40)
            await runner.send("t", "note", "x" * 50_000)
            await runner.prune(0)
        assert (tmp_path / "ledger.db").stat().st_size < 2_000_000
        assert (await answer(runner, False)).output == 150_000

    asyncio.run(main())


def test_a_pruned_cycle_beside_a_branch_needs_the_edge_that_led_into_its_rounds(thread_of):
    @node(rerun_on_resume=True)
    async def beside(ctx: Context):
        await ctx.receive("never")

    def workflow(again):
        edges = [("START", (review, beside)), (review, {"again": again, "done": END})]
        return Workflow("w", edges, state_schema=State)

    thread = thread_of(workflow(review))
    thread.with_runner(lambda runner: pruned_after(runner, 30))
    thread.workflow = workflow((review, node(lambda: None, name="more")))
    with pytest.raises(ReplayDivergence, match="were pruned"):
        thread.with_runner(lambda runner: runner.resume("t"))
    assert thread.with_runner(lambda runner: runner.get("t")).state == {"total": 30, "first": "kept"}
