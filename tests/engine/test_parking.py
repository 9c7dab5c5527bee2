"""Among many children that wait, one answer runs only the child that it is for."""

import asyncio
import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest

from ratoon import END, Event, NodeFailed, ReplayDivergence, RequestInput, Runner, Workflow, node
from ratoon.testing import Clock

WIDE = 120


class Log(TypedDict):
    log: Annotated[list[int], operator.add]


class Reviews:
    def __init__(self, **options):
        self.ran, self.wording, self.items = [], "Is {} right?", list(range(WIDE))

        @node(rerun_on_resume=True)
        async def review(ctx, node_input):
            self.ran.append(node_input)
            ctx.state["log"] = [node_input]
            return await ctx.ask(self.wording.format(node_input), **(options if node_input > 1 else {}))

        @node(rerun_on_resume=True)
        async def gather(ctx, node_input=None):
            return await asyncio.gather(*(ctx.run_node(review, item) for item in self.items))

        self.review, self.gather = review, gather

    def workflow(self, body=None):
        return Workflow("w", [("START", body or self.gather)], state_schema=Log)


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    return "memory" if request.param == "memory" else tmp_path / "ledger.db"


def answers(result, *places):
    return {result.questions[place].id: "yes" for place in places or range(len(result.questions))}


@pytest.mark.parametrize("shape", ["gather", "worker", "subgraphs"])
def test_an_answer_runs_only_its_child_and_the_rest_stand_as_they_were(shape, store):
    reviews = Reviews()
    worker = reviews.review if shape == "worker" else Workflow("one", [("START", reviews.review)], state_schema=Log)
    body = reviews.gather if shape == "gather" else node(worker, parallel_worker=True)
    runner = Runner(reviews.workflow(body), store=store)
    first = runner.run_sync(reviews.items, thread_id="t")
    reviews.ran.clear()

    second = runner.resume_sync("t", answers(first, 7))
    third = runner.resume_sync("t", answers(second, 0))
    assert reviews.ran == [7, 0]
    assert third.questions == first.questions[1:7] + first.questions[8:]
    assert sorted(third.state["log"]) == reviews.items
    assert asyncio.run(runner.get("t")) == third

    done = runner.resume_sync("t", answers(third))
    assert (done.output, done.state["log"]) == (["yes"] * WIDE, reviews.items)


def test_the_branches_of_a_graph_keep_their_requests_and_give_no_events():
    async def ask():
        return RequestInput(message="Right?")

    branches = tuple(node(ask, name=f"ask{number}") for number in range(WIDE))
    runner = Runner(Workflow("w", [("START", branches)]), store="memory")
    first = runner.run_sync(thread_id="t")

    async def resumed():
        return [each.name async for each in runner.stream_resume("t", answers(first, 3)) if each.kind == "resumed"]

    assert asyncio.run(resumed()) == ["w", "ask3"]
    assert runner.resume_sync("t", answers(first)).output == {f"ask{number}": "yes" for number in range(WIDE)}


@pytest.mark.parametrize("answered", [(), (50,)])
def test_changed_questions_are_all_asked_anew(answered):
    reviews = Reviews()
    runner = Runner(reviews.workflow(), store="memory")
    first = runner.run_sync(thread_id="t")
    reviews.wording = "Is {} wrong?"

    second = runner.resume_sync("t", answers(first, *answered) if answered else None)
    assert {each.message for each in second.questions} == {f"Is {item} wrong?" for item in reviews.items}
    assert all(each.changed for each in second.questions)


def test_an_answer_to_a_question_that_changed_unseen_is_not_used():
    reviews = Reviews()
    runner = Runner(reviews.workflow(), store="memory")
    second = runner.resume_sync("t", answers(runner.run_sync(thread_id="t"), 0))
    reviews.wording = "Is {} wrong?"

    assert len(runner.resume_sync("t", answers(second)).questions) == WIDE - 1


def test_a_parent_cannot_drop_an_answered_child():
    reviews = Reviews()
    runner = Runner(reviews.workflow(), store="memory")
    first = runner.run_sync(thread_id="t")
    reviews.items.remove(5)

    with pytest.raises(ReplayDivergence):
        runner.resume_sync("t", answers(first))


def test_a_deadline_that_has_passed_is_seen():
    reviews, clock = Reviews(timeout=3600, default="late"), Clock()
    runner = Runner(reviews.workflow(), store="memory", clock=clock)
    first = runner.run_sync(thread_id="t")
    assert runner.resume_sync("t", answers(first, 0)).wake_at == first.wake_at

    clock.advance(3601)
    assert runner.resume_sync("t", answers(first, 1)).output == ["yes"] * 2 + ["late"] * (WIDE - 2)


def test_an_answer_that_comes_during_the_run_reaches_its_child():
    reviews = Reviews()

    async def pass_on():
        await runner.answer("t", answers(first, *range(1, WIDE)))

    @node(rerun_on_resume=True)
    async def parent(ctx):
        lanes = [asyncio.ensure_future(ctx.run_node(reviews.review, item)) for item in reviews.items]
        await lanes[0]
        await ctx.run_node(pass_on)
        return await asyncio.gather(*lanes)

    runner = Runner(reviews.workflow(parent), store="memory")
    first = runner.run_sync(thread_id="t")
    assert runner.resume_sync("t", answers(first, 0)).output == ["yes"] * WIDE


@pytest.mark.parametrize("cleans_up", [False, True])
def test_the_losers_of_a_race_withdraw_their_questions_and_clean_up(cleans_up):
    reviews, cleaned = Reviews(), []

    async def clean(node_input):
        cleaned.append(node_input)

    @node(rerun_on_resume=True)
    async def careful(ctx, node_input):
        try:
            return await ctx.ask("Right?")
        except asyncio.CancelledError:
            await ctx.run_node(clean, node_input)
            raise

    @node(rerun_on_resume=True)
    async def race(ctx):
        child = careful if cleans_up else reviews.review
        lanes = [asyncio.ensure_future(ctx.run_node(child, item)) for item in reviews.items]
        _, losers = await asyncio.wait(lanes, return_when=asyncio.FIRST_COMPLETED)
        for lane in losers:
            lane.cancel()
        await asyncio.wait(losers)
        return await ctx.ask("Done?")

    runner = Runner(reviews.workflow(race), store="memory")
    second = runner.resume_sync("t", answers(runner.run_sync(thread_id="t"), 0))
    assert [each.message for each in second.questions] == ["Done?"]
    assert asyncio.run(runner.info("t")).head.questions == 1
    assert sorted(cleaned) == (reviews.items[1:] if cleans_up else [])
    assert runner.resume_sync("t", answers(second)).output == "yes"


def test_a_child_runs_again_only_if_it_waits_inside_a_try_or_a_with():
    ran = set()

    @node(rerun_on_resume=True)
    async def review(ctx, node_input):
        with suppress(KeyError):
            ran.add(node_input)
        if node_input == 1:
            async with asyncio.timeout(3600):
                return await ctx.ask("Right?")
        if node_input == 2:
            try:
                raise KeyError
            except KeyError:
                return await ctx.ask("Right?")
            finally:
                ran.add("finally")
        return await ctx.ask("Right?")

    runner = Runner(node(review, parallel_worker=True), store="memory")
    first = runner.run_sync(list(range(WIDE)), thread_id="t")
    ran.clear()
    runner.resume_sync("t", answers(first, 0))
    assert ran == {0, 1, 2, "finally"}


def test_a_child_that_asks_in_a_loop_does_not_store_its_writes_again_in_each_round():
    @node(rerun_on_resume=True)
    async def chat(ctx, node_input):
        while True:
            ctx.state["log"] = list(range(1000, 1300 if node_input == 0 else 1000))
            await ctx.ask("More?")

    runner = Runner(Workflow("w", [("START", node(chat, parallel_worker=True))], state_schema=Log), store="memory")
    result, sizes = runner.run_sync(list(range(WIDE)), thread_id="t"), []
    key = runner.store.find("t").key
    for _ in range(20):
        (own,) = (each for each in result.questions if each.path.endswith("/chat@1/chat@1"))
        result = runner.resume_sync("t", {own.id: "yes"})
        sizes.append(len(repr(runner.store.read(key, 0))))
    assert sizes[19] - sizes[18] < 1.5 * (sizes[9] - sizes[8])


def test_questions_outlive_a_failure_of_their_parent():
    reviews, is_broken = Reviews(), [True]

    @node(rerun_on_resume=True)
    async def parent(ctx):
        lanes = [asyncio.ensure_future(ctx.run_node(reviews.review, item)) for item in reviews.items]
        await lanes[0]
        if is_broken:
            raise ConnectionError
        return await asyncio.gather(*lanes)

    runner = Runner(reviews.workflow(parent), store="memory")
    first = runner.run_sync(thread_id="t")
    with pytest.raises(NodeFailed):
        runner.resume_sync("t", answers(first, 0))
    is_broken.clear()

    assert asyncio.run(runner.get("t")).questions == first.questions[1:]
    assert runner.resume_sync("t", answers(first)).output == ["yes"] * WIDE


def test_a_cycle_of_wide_rounds_goes_on_from_its_checkpoints(store):
    reviews = Reviews()

    async def decide(log):
        return Event(route=len(log) < 3 * WIDE)

    edges = [("START", reviews.gather, decide, {True: reviews.gather, False: END})]
    runner = Runner(Workflow("w", edges, state_schema=Log), store=store)
    result = runner.run_sync(thread_id="t")
    for rounds in (1, 2, 3):
        for _ in range(8):
            result = runner.resume_sync("t", answers(result, 0))
            assert sorted(result.state["log"]) == sorted(reviews.items * rounds)
        result = runner.resume_sync("t", answers(result))
    assert (result.status, len(reviews.ran)) == ("completed", 6 * WIDE)
