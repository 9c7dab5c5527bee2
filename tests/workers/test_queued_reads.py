"""State that a caller wrote and its queued child read tells that call from another."""

import asyncio
import os
import uuid
from contextlib import suppress

import pytest
from working import until, working

from ratoon import NodeFailed, ReplayDivergence, Runner, Workflow, node


def payroll_of(rows, queue, manner="reads"):
    @node(queue=queue)
    def pay(ctx):
        who = ctx.state["who"]
        if manner == "updates":
            ctx.state["who"] = f"{who}, paid"
        elif manner == "fails":
            raise ValueError(who)
        return who

    @node(rerun_on_resume=True)
    async def payroll(ctx):
        paid = []
        for who in rows:
            ctx.state.update(who=who, trace=uuid.uuid4().hex)
            with suppress(NodeFailed):
                paid.append(await ctx.run_node(pay))
        await ctx.ask("Close the books?")
        return paid

    return Workflow("w", [("START", payroll)])


async def asked(runner):
    async def has_a_question():
        return bool((await runner.get("t")).questions)

    await until(has_a_question)
    return (await runner.get("t")).questions[0].id


@pytest.mark.parametrize("manner", ["reads", "updates", "fails"])
def test_a_queued_call_is_not_taken_for_one_that_read_something_else(postgres_url, manner):
    workflow = payroll_of(rows := ["ann"], queue := os.urandom(4).hex(), manner)

    async def main():
        async with Runner(workflow, store=postgres_url) as runner:
            async with working(workflow, postgres_url, "default", queue):
                await runner.submit(thread_id="t")
                question = await asked(runner)
            rows[0] = "bob"
            with pytest.raises(ReplayDivergence, match="was 'ann' and is now 'bob'"):
                await runner.resume("t", {question: True})
            rows[0] = "ann"
            assert (await runner.resume("t")).status == "completed"

    asyncio.run(main())


def test_state_that_changes_while_a_call_is_on_its_queue_is_a_divergence(postgres_url, caplog):
    workflow = payroll_of(rows := ["ann"], queue := os.urandom(4).hex())

    async def main():
        async with Runner(workflow, store=postgres_url) as runner, working(workflow, postgres_url):

            async def has_paused():
                return (await runner.get("t")).status == "paused"

            async def has_diverged():
                return "was 'ann' and is now 'bob'" in caplog.text

            await runner.submit(thread_id="t")
            await until(has_paused)
            rows[0] = "bob"
            async with working(workflow, postgres_url, queue):
                await until(has_diverged)
        async with Runner(workflow, store=postgres_url) as runner:
            with pytest.raises(ReplayDivergence):
                await runner.resume("t")
            question = (await runner.resume("t", on_divergence="rerun")).questions[0].id
            assert (await runner.resume("t", {question: True})).output == ["bob"]

    asyncio.run(main())
