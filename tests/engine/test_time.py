"""Timers, and questions with deadlines."""

import asyncio
import datetime as dt

import pytest

from ratoon import Context, InvalidAnswer, JoinNode, NodeTimeoutError, UsageError, Workflow, node
from ratoon.testing import Clock

DAY = dt.timedelta(days=1)
rerun = node(rerun_on_resume=True)


def today(clock):
    return dt.datetime.fromtimestamp(clock.now(), dt.UTC)


@pytest.mark.parametrize("form", ["seconds", "timedelta", "datetime"])
def test_a_resume_waits_only_for_what_is_left_of_a_sleep(thread_of, form):
    clock = Clock()
    end = today(clock) + 3 * DAY

    @rerun
    async def nap(ctx: Context):
        await ctx.sleep({"seconds": 3 * 86400, "timedelta": 3 * DAY, "datetime": end}[form])
        return await ctx.now()

    thread = thread_of(Workflow("w", [("START", Workflow("inner", [("START", nap)]))]), clock=clock)
    assert thread.run().wake_at == end
    clock.advance(days=2)
    assert (thread.resume().status, thread.get().wake_at) == ("paused", end)
    clock.advance(days=1)
    assert thread.resume().output == end


def test_lanes_and_loops_each_keep_their_own_deadline(thread_of):
    clock = Clock()
    began = today(clock)

    @rerun
    async def lanes(ctx: Context):
        async def lane(days):
            woke = []
            for _ in range(2):
                await ctx.sleep(days * DAY)
                woke.append((await ctx.now() - began).days)
            return woke

        return await asyncio.gather(lane(3), lane(1), lane(2))

    thread = thread_of(lanes, clock=clock)
    result = thread.run()
    while result.status == "paused":
        clock.advance_to(result.wake_at.timestamp())
        result = thread.resume()
    assert result.output == [[3, 6], [1, 2], [2, 4]]


def test_a_plain_runner_sleeps_in_place(thread_of):
    @rerun
    async def nap(ctx: Context):
        before = await ctx.now()
        await ctx.sleep(-1)
        await ctx.sleep(0.05)
        return (await ctx.now() - before).total_seconds()

    assert thread_of(nap).run().output >= 0.049


@pytest.mark.parametrize("duration", ["3", None, float("nan"), dt.datetime(2030, 1, 1)])
def test_a_sleep_of_no_clear_length_is_refused(thread_of, duration):
    @rerun
    async def nap(ctx: Context):
        await ctx.sleep(duration)

    with pytest.raises(UsageError, match="sleep"):
        thread_of(nap).run()


@rerun
async def approve(ctx: Context):
    return await ctx.ask("ok?", response_schema=bool, timeout=DAY, default=None)


def test_past_its_deadline_a_question_closes_with_the_default_and_takes_no_answer(thread_of):
    thread = thread_of(approve, clock=(clock := Clock()))
    (question,) = thread.run().questions
    assert question.deadline == thread.get().questions[0].deadline == today(clock) + DAY
    clock.advance(DAY)
    for _ in range(2):
        with pytest.raises(InvalidAnswer, match="deadline"):
            thread.resume({question.id: True})
        result = thread.resume()
        assert (result.status, result.output, result.questions) == ("completed", None, [])


def test_an_answer_that_was_stored_in_time_counts_after_the_deadline(thread_of):
    thread = thread_of(approve, clock=(clock := Clock()))
    (question,) = thread.run().questions
    thread.with_runner(lambda runner: runner.answer(thread.id, {question.id: True}))
    clock.advance(9 * DAY)
    assert thread.resume().output is True


def test_without_a_default_the_deadline_raises_and_that_replays(thread_of):
    @rerun
    async def escalate(ctx: Context):
        try:
            return await ctx.ask("clerk?", timeout=DAY)
        except NodeTimeoutError:
            return "boss: " + await ctx.ask("boss?")

    thread = thread_of(escalate, clock=(clock := Clock()))
    (first,) = thread.run().questions
    clock.advance(DAY)
    assert [question.message for question in thread.resume().questions] == ["boss?"]
    with pytest.raises(InvalidAnswer):
        thread.resume({first.id: "late"})
    assert thread.answer("yes").output == "boss: yes"


def test_a_run_that_failed_at_a_deadline_asks_again_with_a_new_one(thread_of):
    @rerun
    async def strict(ctx: Context):
        return await ctx.ask("ok?", timeout=DAY)

    thread = thread_of(strict, clock=(clock := Clock()))
    thread.run()
    clock.advance(DAY)
    with pytest.raises(NodeTimeoutError):
        thread.resume()
    assert thread.resume().questions[0].deadline == today(clock) + DAY
    assert thread.answer("yes").output == "yes"


@pytest.mark.parametrize("head_start", range(-6, 7, 2))
def test_of_an_answer_and_its_deadline_exactly_one_wins(thread_of, head_start):
    clock, done = Clock(), asyncio.Event()

    async def busy():
        await done.wait()

    async def after(turns, step):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await step()

    async def expire():
        clock.advance(DAY)

    async def race(runner):
        run = asyncio.create_task(runner.run(thread_id=thread.id))
        while not await runner.threads(asking=True):
            await asyncio.sleep(0.005)
        (question,) = await runner.questions(thread.id)
        answer = after(-head_start, lambda: runner.answer(thread.id, {question.id: True}))
        refusal, _ = await asyncio.gather(answer, after(head_start, expire), return_exceptions=True)
        done.set()
        return type(refusal), (await run).output["approve"]

    thread = thread_of(Workflow("w", [("START", (approve, busy), JoinNode(name="join"))]), clock=clock)
    assert thread.with_runner(race) in [(type(None), True), (InvalidAnswer, None)]
