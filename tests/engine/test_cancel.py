"""A turn can be cancelled in whatever state it is."""

import asyncio
import threading

import pytest

from ratoon import Context, InvalidAnswer, NodeFailed, Runner, ThreadNotFound, Workflow, node
from ratoon.testing import Clock


def first(ctx: Context, node_input):
    ctx.state["first"] = node_input
    return node_input


@node(rerun_on_resume=True)
async def second(ctx: Context, node_input):
    if node_input == "ask":
        await ctx.ask("ok?")
    elif node_input == "sleep":
        await ctx.sleep(1000)
    elif node_input == "receive":
        await ctx.receive("in")
    elif node_input == "fail":
        raise OSError("down")
    return node_input


def cancel(thread):
    return thread.with_runner(lambda runner: runner.cancel(thread.id))


@pytest.mark.parametrize("how", ["ask", "sleep", "receive", "fail", "submit"])
def test_a_stopped_turn_is_cancelled_and_the_next_starts_afresh(thread_of, how):
    thread = thread_of(Workflow("w", [("START", first, Workflow("inner", [("START", second)]))]), clock=Clock())
    if how == "fail":
        with pytest.raises(NodeFailed):
            thread.run(how)
    elif how == "submit":
        thread.with_runner(lambda runner: runner.submit(how, thread_id=thread.id))
    else:
        thread.run(how)
    result = cancel(thread)
    assert (result.status, result.output, result.questions) == ("cancelled", None, [])
    assert (result.error, result.wake_at, result.state) == (None, None, {} if how == "submit" else {"first": how})
    assert thread.resume() == cancel(thread) == result
    assert thread.run("fine").output == cancel(thread).output == "fine"


def test_a_cancel_withdraws_the_questions(chain):
    thread = chain(second)
    (question,) = thread.run("ask").questions
    cancel(thread)
    for _ in range(2):
        with pytest.raises(InvalidAnswer, match="withdrawn"):
            thread.resume({question.id: "yes"})
        assert thread.run("fine").status == "completed"


@pytest.mark.parametrize("how", ["works", "swallows it", "sleeps", "blocks a thread"])
def test_a_running_turn_ends_cancelled_and_never_as_a_partial_success(chain, store, how):
    began, let_go, after = threading.Event(), threading.Event(), []

    def blocks():
        began.set()
        let_go.wait(30)

    @node(rerun_on_resume=True)
    async def work(ctx: Context):
        if how == "blocks a thread":
            return await ctx.run_node(blocks)
        began.set()
        try:
            await (ctx.sleep(1000) if how == "sleeps" else asyncio.sleep(1000))
        except asyncio.CancelledError:
            if how != "swallows it":
                raise

    def last():
        after.append(1)

    async def main(runner):
        run = asyncio.create_task(runner.run(1, thread_id=thread.id))
        await asyncio.to_thread(began.wait, 30)
        async with Runner(thread.workflow, store=store) as other:
            results = await asyncio.gather(other.cancel(thread.id), other.cancel(thread.id), run)
        let_go.set()
        return results

    thread = chain(first, Workflow("inner", [("START", work)]), last)
    for result in thread.with_runner(main):
        assert (result.status, result.output, result.state, after) == ("cancelled", None, {"first": 1}, [])


@pytest.mark.parametrize("how", ["fine", "ask"])
@pytest.mark.parametrize("turns", [0, 2, 5, 20])
def test_a_cancel_that_races_with_the_end_of_a_turn_spares_the_next(chain, how, turns):
    async def main(runner):
        run = asyncio.create_task(runner.run(how, thread_id=thread.id))
        while not await runner.threads():
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        ended = await runner.cancel(thread.id)
        assert (await run).status in (ended.status, "paused")
        return await runner.run("next", thread_id=thread.id)

    thread = chain(first, second)
    assert thread.with_runner(main).output == "next"


def test_an_unknown_thread_cannot_be_cancelled(chain):
    with pytest.raises(ThreadNotFound):
        cancel(chain(first))
