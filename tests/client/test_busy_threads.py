"""An input that comes while the thread is busy is refused, queued, or interrupts the turn."""

import asyncio
import subprocess
import sys
from typing import TypedDict

import pytest

from ratoon import NodeFailed, Runner, ThreadBusy, Threads, UsageError, Worker, Workflow, node


@node(rerun_on_resume=True)
async def reply(ctx, node_input: str):
    ctx.state["heard"] = [*ctx.state.get("heard", []), node_input]
    ctx.emit_token(node_input)
    if node_input == "ask":
        await ctx.ask("Refund?")
    if node_input == "hang":
        ctx.deps.set()
        await asyncio.Event().wait()
    if node_input == "fail":
        raise OSError("down")
    await asyncio.sleep(0.001)
    return node_input.upper()


CHAT = Workflow("chat", [("START", reply)])


@pytest.fixture
def play(store):
    def play(steps):
        async def main():
            async with Runner(CHAT, store=store, deps=(hanging := asyncio.Event())) as runner, asyncio.timeout(60):
                runner.hanging = hanging
                return await steps(runner)

        return asyncio.run(main())

    return play


def test_inputs_behind_a_question_wait_durably_and_then_run_in_order(play):
    paused = play(lambda runner: runner.run("ask", thread_id="t"))
    with pytest.raises(ThreadBusy, match="if_busy"):
        play(lambda runner: runner.run("a", thread_id="t"))
    waiting = play(lambda runner: runner.run("a", thread_id="t", if_busy="queue", labels={"mood": "calm"}))
    assert (waiting.status, waiting.questions, waiting.queued) == ("paused", paused.questions, 1)
    play(lambda runner: runner.submit("b", thread_id="t", if_busy="queue", state={"n": 1}))

    done = play(lambda runner: runner.resume("t", {paused.questions[0].id: True}))
    assert (done.output, done.queued) == ("ASK", 0)
    last = play(lambda runner: runner.get("t"))
    assert (last.output, last.state) == ("B", {"heard": ["ask", "a", "b"], "n": 1})
    assert play(lambda runner: runner.info("t")).labels == {"mood": "calm"}


def test_inputs_that_race_each_get_their_own_turn_and_result(play, store):
    words = [f"m{number}" for number in range(12)]

    async def steps(runner):
        async with Runner(CHAT, store=store) as other:
            sending = ((runner, other)[at % 2].run(w, thread_id="t", if_busy="queue") for at, w in enumerate(words))
            return await asyncio.gather(*sending), await runner.get("t")

    results, last = play(steps)
    assert [each.output for each in results] == [word.upper() for word in words]
    assert (sorted(last.state["heard"]), last.queued) == (sorted(words), 0)


@pytest.mark.parametrize("first", ["hang", "ask", "fail"])
def test_an_interrupt_cancels_the_turn_and_starts_the_next(play, first):
    async def steps(runner):
        running = asyncio.create_task(runner.run(first, thread_id="t"))
        await (runner.hanging.wait() if first == "hang" else asyncio.wait([running]))
        second = await runner.run("now", thread_id="t", if_busy="interrupt")
        (ended,) = await asyncio.gather(running, return_exceptions=True)
        return second.output, getattr(ended, "status", "failed"), (await runner.history("t", turn=1)).status

    status = {"hang": "cancelled", "ask": "paused", "fail": "failed"}[first]
    assert play(steps) == ("NOW", status, "failed" if first == "fail" else "cancelled")


def test_a_queued_turns_failure_is_not_that_of_whoever_ran_it(play):
    async def steps(runner):
        paused = await runner.run("ask", thread_id="t")
        for word in ("fail", "after"):
            await runner.submit(word, thread_id="t", if_busy="queue", request_id=word)
        assert (await runner.resume("t", {paused.questions[0].id: 1})).output == "ASK"
        with pytest.raises(NodeFailed):
            await runner.run("fail", thread_id="t", request_id="fail")
        assert (await runner.get("t")).queued == 1
        assert (await runner.cancel("t")).status == "cancelled"
        return (await runner.get("t")).output

    assert play(steps) == "AFTER"


def test_a_repeated_request_is_queued_once(play):
    async def steps(runner):
        await runner.run("ask", thread_id="t")
        await asyncio.gather(*(runner.submit("a", thread_id="t", if_busy="queue", request_id="r") for _ in range(5)))
        with pytest.raises(UsageError, match="another input"):
            await runner.submit("b", thread_id="t", if_busy="queue", request_id="r")
        return (await runner.run("a", thread_id="t", request_id="r")).queued

    assert play(steps) == 1


def test_a_stream_has_the_events_of_its_own_turn_alone(play):
    async def steps(runner):
        running = asyncio.create_task(runner.run("hang", thread_id="t"))
        await runner.hanging.wait()
        await runner.submit("before", thread_id="t", if_busy="queue")
        events = [event async for event in runner.stream("mine", thread_id="t", if_busy="interrupt")]
        await running
        return [event.data for event in events if event.kind == "output"], events[-1].data.output

    assert play(steps) == (["MINE", "MINE"], "MINE")


@pytest.mark.parametrize("by_worker", [True, False])
def test_a_queue_that_nobody_ran_is_due_and_keeps_its_place(play, by_worker):
    async def steps(runner):
        await runner.run("ask", thread_id="t")
        for word in "ab":
            await runner.submit(word, thread_id="t", if_busy="queue")
        await Threads(runner.store).cancel("t")
        assert await runner.prune(0) == 0
        with pytest.raises(ThreadBusy, match="queued"):
            await runner.run("overtakes", thread_id="t")
        if by_worker:
            working = asyncio.create_task((worker := Worker([CHAT], store=runner.store)).run())
            await runner.wait("t")
            worker.stop()
            await working
        else:
            await runner.resume("t")
        return (await runner.get("t")).state["heard"]

    assert play(steps) == ["a", "b"]


def test_an_unfit_input_is_refused_at_once_and_one_that_a_deploy_made_unfit_holds_nothing_up(play, store):
    class State(TypedDict):
        heard: list[str]

    async def steps(runner):
        await runner.run("ask", thread_id="t")
        with pytest.raises(UsageError, match="node_input"):
            await runner.submit([1], thread_id="t", if_busy="queue")
        await runner.submit("a", thread_id="t", if_busy="queue", state={"gone": 1}, request_id="a")
        await runner.submit("b", thread_id="t", if_busy="queue")
        async with Runner(Workflow("chat", [("START", reply)], state_schema=State), store=store) as deployed:
            await deployed.cancel("t")
            return (await deployed.get("t")).output, await deployed._result_of(
                await deployed.info("t"), await turn_of_a()
            )

    async def turn_of_a():
        async with Threads(store) as threads:
            return threads.store.request((await threads.info("t")).key, "a")

    output, unfit = play(steps)
    assert (output, unfit.status) == ("B", "cancelled")
    assert "'gone'" in unfit.error


EARLIER_RELEASE = """
import asyncio, dataclasses, sys
from ratoon import Runner, Workflow

@dataclasses.dataclass
class RetiredCoupon:
    size: int

runner = Runner(Workflow("chat", [("START", lambda: None)]), store=sys.argv[1])
asyncio.run(runner.submit("a", thread_id="t", if_busy="queue", state={"coupon": RetiredCoupon(1)}))
"""


@pytest.mark.parametrize("by_worker", [False, True])
def test_a_queued_input_whose_class_is_gone_does_not_hold_up_the_rest(tmp_path, by_worker):
    store = tmp_path / "ledger.db"

    async def steps(runner):
        await runner.run("ask", thread_id="t")
        await asyncio.to_thread(subprocess.run, [sys.executable, "-c", EARLIER_RELEASE, store], check=True)
        await runner.submit("b", thread_id="t", if_busy="queue")
        if not by_worker:
            await runner.cancel("t")
            return await runner.get("t")
        working = asyncio.create_task((worker := Worker([CHAT], store=runner.store)).run())
        await (threads := Threads(runner.store)).cancel("t")
        while not (await runner.info("t")).head.misfit:
            await asyncio.sleep(0.01)
        await threads.cancel("t")
        result = await runner.wait("t")
        worker.stop()
        await working
        return result

    assert asyncio.run(asyncio.wait_for(steps(Runner(CHAT, store=store)), 60)).state == {"heard": ["b"]}
