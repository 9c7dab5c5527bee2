"""A repeated request starts no second turn."""

import asyncio

import pytest

from ratoon import Context, NodeFailed, Runner, ThreadBusy, node


@pytest.fixture
def ran():
    return []


@pytest.fixture
def thread(chain, ran):
    @node(rerun_on_resume=True)
    async def work(ctx: Context, node_input):
        ran.append(node_input)
        ctx.state["last"] = node_input
        await asyncio.sleep(0.02)
        if node_input == "fail" and len(ran) == 1:
            raise OSError("down")
        return await ctx.ask("ok?") if node_input == "ask" else node_input

    return chain(work)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("given", ["a", "fail"])
def test_requests_at_once_share_one_turn(thread, store, ran, named, given):
    async def request():
        async with Runner(thread.workflow, store=store) as runner:
            return await runner.run(given, thread_id=thread.id if named else None, request_id="r")

    async def main(_):
        return await asyncio.gather(*(request() for _ in range(5)), return_exceptions=True)

    outcomes = thread.with_runner(main)
    assert ran == [given]
    assert len({(type(each), each.thread_id, str(each)) for each in outcomes}) == 1
    assert isinstance(outcomes[0], NodeFailed) == (given == "fail")


def test_a_request_gets_its_own_result_after_later_turns(thread, ran):
    results = [thread.run(n, request_id=f"r{n}") for n in range(8)]
    thread.run("ask")
    assert [thread.run("other", request_id=f"r{n}") for n in range(8)] == results
    assert ran == [*range(8), "ask"]


def test_a_request_that_paused_shows_where_its_turn_stands(thread):
    assert thread.run("ask", request_id="r") == thread.run("ask", request_id="r")
    with pytest.raises(ThreadBusy, match="unfinished"):
        thread.run("a", request_id="another")
    assert thread.answer("yes") == thread.run("ask", request_id="r")


def test_a_request_that_failed_fails_alike_until_it_is_resumed(thread, ran):
    for _ in range(2):
        with pytest.raises(NodeFailed, match="down"):
            thread.run("fail", request_id="r")
    assert ran == ["fail"]
    assert thread.resume() == thread.run("fail", request_id="r")


def test_a_request_that_was_cancelled_stays_so(thread):
    thread.run("ask", request_id="r")
    thread.with_runner(lambda runner: runner.cancel(thread.id))
    thread.run("a")
    assert thread.run("ask", request_id="r").status == "cancelled"
