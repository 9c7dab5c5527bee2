import asyncio
import time
from contextlib import suppress

import pytest

from ratoon import Agent, JoinNode, NodeFailed, ReplayDivergence, RequestInput, RetryConfig, Runner, Workflow, node
from ratoon.client.checking import check_threads
from ratoon.testing import Clock, Harness, ScriptedModel, ToolCall
from ratoon.testing.crashes import _Remembering


def first():
    return 1


def approve():
    return RequestInput(message="Fine?")


def nested(*nodes):
    return Workflow("w", [("START", Workflow("inner", [("START", *nodes)]))])


async def problems(runner):
    return [verdict.problem async for verdict in check_threads(runner)]


def test_added_nodes_and_edited_bodies_just_work(thread_of):
    thread = thread_of(nested(first, approve))
    thread.run()
    thread.workflow = nested(
        node(lambda: 1 / 0, name="first"), approve, node(lambda node_input: [node_input], name="n")
    )
    assert thread.with_runner(problems) == [None]
    assert thread.answer("yes").output == ["yes"]


@pytest.mark.parametrize(
    ("nodes", "name"), [((approve,), "first"), ((first,), "approve"), ((node(first, name="new"), approve), "first")]
)
def test_a_removed_node_is_named_and_the_old_code_resumes_with_the_answer(thread_of, nodes, name):
    thread = thread_of(nested(first, approve))
    thread.run()
    thread.workflow = nested(*nodes)
    assert name in thread.with_runner(problems)[0]
    with pytest.raises(ReplayDivergence, match=name):
        thread.answer("yes")
    thread.workflow = nested(first, approve)
    assert thread.resume().output == "yes"


def test_a_check_finds_unused_work_and_neither_runs_nor_writes_anything(thread_of):
    ran = []

    def parent(child):
        async def body(ctx):
            await ctx.run_node(child)
            await ctx.ask("Fine?")

        return node(body, rerun_on_resume=True)

    async def stored(runner):
        thread = await runner.info("t")
        return thread, runner.store.read(thread.key, 0)

    thread = thread_of(parent(first))
    thread.id = "t"
    thread.run()
    before, thread.workflow = thread.with_runner(stored), parent(node(lambda: ran.append(1), name="other"))
    assert "body@1/first@1" in thread.with_runner(problems)[0]
    assert (ran, thread.with_runner(stored)) == ([], before)


def test_a_check_runs_no_error_handler_and_accepts_a_failed_thread(thread_of):
    handled = []

    @node(rerun_on_resume=True, on_error=lambda error: handled.append(1) or 1 / 0)
    async def parent(ctx):
        await ctx.run_node(first)
        raise ValueError

    thread = thread_of(parent)
    with pytest.raises(NodeFailed):
        thread.run()
    assert (thread.with_runner(problems), handled) == ([None], [1])


def test_a_later_turn_is_checked_with_the_state_of_earlier_ones(thread_of):
    @node(rerun_on_resume=True)
    async def parent(ctx, user):
        await ctx.run_node(first, {"user": user})
        await ctx.ask("Fine?")

    thread = thread_of(parent)
    thread.run(state={"user": "a"})
    thread.answer(True)
    thread.run()
    assert thread.with_runner(problems) == [None]


def test_a_healthy_thread_raises_no_alarm_wherever_it_crashed():
    ran = []

    async def work(node_input):
        ran.append(time.time())
        await asyncio.sleep(0.002 * (node_input % 3))

    @node(rerun_on_resume=True, retry_config=RetryConfig())
    async def parent(ctx):
        await asyncio.gather(*(ctx.run_node(work, n) for n in range(3)))
        with suppress(NodeFailed):
            await ctx.run_node(work, "unfit")
        await ctx.sleep(3600)
        1 / (ctx.attempt_count - 1)
        return ctx.resume_inputs.get("ok") or RequestInput(message="Fine?", interrupt_id="ok")

    agent = Agent("clerk", "Help.", model=ScriptedModel([ToolCall("first", {}), "Done."]), tools=[first])
    race = Workflow("race", [("START", (approve, first), JoinNode("j", quorum=1))])
    workflow = Workflow("w", [("START", race, agent, parent)], interrupt_after=[agent])
    store = _Remembering(clock := Clock())
    store.is_on = True
    done = Harness(workflow, store=store, clock=clock, answers=lambda _: "yes").play_sync(thread_id="crash-test")
    ran.clear()
    found = [asyncio.run(problems(Runner(workflow, store=left))) for left, _ in store.moments]
    assert (done.output, ran) == ("yes", [])
    assert {problem for each in found for problem in each} == {None}
