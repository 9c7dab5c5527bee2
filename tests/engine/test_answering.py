"""Answers that are stored without running anything, and the state that comes with an answer."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, InvalidAnswer, JoinNode, RequestInput, Runner, UsageError, Workflow, node


class State(TypedDict, total=False):
    limit: int
    log: Annotated[list[str], operator.add]


@node(name="asker", rerun_on_resume=True)
async def asks(ctx: Context):
    return await ctx.ask("ok?")


@node(name="asker")
def requests():
    return RequestInput(message="ok?")


@node(name="asker", rerun_on_resume=True)
def requests_and_reruns(ctx: Context):
    return ctx.resume_inputs.get("ok") or RequestInput(message="ok?", interrupt_id="ok")


each_asker = pytest.mark.parametrize("asker", [asks, requests, requests_and_reruns], ids=["ask", "request", "rerun"])


def answer(thread, answers, **options):
    return thread.with_runner(lambda runner: runner.answer(thread.id, answers, **options))


@each_asker
@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_is_picked_up_while_another_branch_runs(graph, store, asker, nested):
    answered = asyncio.Event()

    async def slow():
        await answered.wait()

    async def then(node_input, limit):
        answered.set()
        return node_input, limit

    async def main(runner):
        async with Runner(thread.workflow, store=store) as other:
            async for event in runner.stream(thread_id=thread.id):
                if event.kind == "question":
                    assert (await other.get(thread.id)).questions == [event.data]
                    await other.answer(thread.id, {event.data.id: "yes"}, state={"limit": 3})
        return event.data

    first = Workflow("inner", [("START", asker)]) if nested else asker
    thread = graph(("START", first, then, join := JoinNode(name="join")), ("START", slow, join))
    assert thread.with_runner(main).output["then"] == ("yes", 3)


@each_asker
def test_a_stored_answer_runs_nothing_and_is_final(chain, asker):
    thread = chain(asker)
    (question,) = thread.run().questions
    for status in ("paused", "completed"):
        answer(thread, {question.id: "yes"}, state={"limit": 1})
        assert (thread.get().status, thread.get().questions) == (status, [])
        with pytest.raises(InvalidAnswer, match="final"):
            answer(thread, {question.id: "no"})
        with pytest.raises(InvalidAnswer, match="final"):
            answer(thread, {question.id: "yes"}, state={"limit": 2})
        assert thread.resume().output == "yes"


@each_asker
def test_state_with_an_answer_is_one_write_of_the_node_that_asked(chain, asker):
    @node(rerun_on_resume=True)
    async def again(ctx: Context, log):
        await ctx.ask("again?")
        return log

    thread = chain(Workflow("inner", [("START", asker)]), again, state_schema=State)
    (question,) = thread.run(state={"log": ["a"]}).questions
    for unfit in ({"limit": "many"}, {"unknown": 1}):
        with pytest.raises(InvalidAnswer):
            thread.answer("yes", state=unfit)
    assert thread.answer("yes", state={"log": ["b"]}).state == {"log": ["a", "b"]}
    thread.resume({question.id: "yes"}, state={"log": ["b"]})
    result = thread.answer("yes", state={"log": ["c"]})
    assert (result.output, result.state, thread.get().state) == (["a", "b"], *[{"log": ["a", "b", "c"]}] * 2)


def test_a_node_that_reruns_for_each_answer_gets_each_ones_state_once(chain):
    @node(rerun_on_resume=True)
    def form(ctx: Context):
        missing = [key for key in "abc" if key not in ctx.resume_inputs]
        return RequestInput(message=missing[0], interrupt_id=missing[0]) if missing else ctx.state["log"]

    thread = chain(form, state_schema=State)
    thread.run()
    for count, key in enumerate("abc", 1):
        assert thread.answer(1, state={"log": [key]}).state == thread.get().state == {"log": list("abc"[:count])}
    assert thread.get().output == ["a", "b", "c"]


def test_state_goes_with_exactly_one_answer(chain):
    thread = chain(asks)
    thread.run()
    with pytest.raises(UsageError, match="exactly one"):
        thread.resume(state={"limit": 1})


@each_asker
def test_of_different_answers_at_once_one_is_kept(chain, asker):
    thread = chain(asker)
    (question,) = thread.run().questions

    async def race(runner):
        answers = [runner.answer(thread.id, {question.id: value}) for value in "abcd"]
        return await asyncio.gather(*answers, return_exceptions=True)

    outcomes = thread.with_runner(race)
    assert sum(isinstance(each, InvalidAnswer) for each in outcomes) == 3
    assert thread.resume().output == "abcd"[outcomes.index(None)]


@each_asker
def test_an_answer_that_comes_just_as_the_run_pauses_is_not_left_waiting(chain, store, asker):
    async def main(runner):
        async with Runner(thread.workflow, store=store) as other:
            run = asyncio.create_task(heard(runner.stream(thread_id=thread.id)))
            while not await other.threads(asking=True):
                await asyncio.sleep(0.005)
            (question,) = await other.questions(thread.id)
            await other.answer(thread.id, {question.id: "yes"})
            stored.set()
            assert await run == await heard(other.events(thread.id))
            return run.result()[-1].data

    async def heard(events):
        return [event async for event in events]

    async def slow():
        await stored.wait()

    stored = asyncio.Event()
    thread = chain((asker, slow), JoinNode(name="join"))
    assert thread.with_runner(main).output["asker"] == "yes"


def test_state_shows_while_a_node_waits_for_its_other_answers(chain):
    def form():
        yield RequestInput(message="a", interrupt_id="a")
        yield RequestInput(message="b", interrupt_id="b")

    thread = chain(form, state_schema=State)
    first, _ = thread.run().questions
    assert thread.resume({first.id: 1}, state={"log": ["a"]}).state == thread.get().state == {"log": ["a"]}
    result = thread.answer(2, state={"log": ["b"]})
    assert (result.output, result.state) == ({"a": 1, "b": 2}, {"log": ["a", "b"]})
