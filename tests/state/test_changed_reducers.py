"""A deploy that changes a reducer does not rewrite what a thread has added up."""

import asyncio
import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, NodeFailed, ReplayDivergence, RequestInput, Runner, Workflow, node
from ratoon.client.checking import check_threads


def runner_with(reducer, store, increment=5):
    class State(TypedDict):
        n: Annotated[type(increment), reducer]

    def add(ctx: Context):
        ctx.state["n"] = increment

    def ask():
        return RequestInput("?")

    return Runner(Workflow("w", [("START", add, node(add, name="again"), ask)], state_schema=State), store=store)


def plus(total, more):
    return total + more


async def problems(runner):
    return [verdict.problem async for verdict in check_threads(runner) if verdict.problem]


@pytest.mark.parametrize(("old", "increment"), [(operator.add, 5), (plus, 5), (plus, list(range(500)))])
def test_a_reducer_that_makes_another_total_stops_the_resume(store, old, increment):
    paused = runner_with(old, store, increment).run_sync(thread_id="t")
    changed = runner_with(max, store, increment)
    assert "reducer of the state key 'n'" in asyncio.run(problems(changed))[0]
    with pytest.raises(ReplayDivergence, match="reducer of the state key 'n'"):
        changed.resume_sync("t", {paused.questions[0].id: "yes"})
    with pytest.raises(ReplayDivergence):
        changed.resume_sync("t")
    assert changed.resume_sync("t", on_divergence="reuse").state == {"n": increment}


@pytest.mark.parametrize("increment", [5, list(range(500))])
@pytest.mark.parametrize(("old", "new"), [(operator.add, plus), (plus, operator.add), (plus, lambda a, b: b + a)])
def test_another_reducer_with_the_same_total_raises_no_alarm(store, old, new, increment):
    paused = runner_with(old, store, increment).run_sync(thread_id="t")
    done = runner_with(new, store, increment).resume_sync("t", {paused.questions[0].id: "yes"})
    assert done.state == {"n": increment * 2}


def adding(reducer, store, increment=5, then=lambda: None):
    class State(TypedDict):
        n: Annotated[type(increment), reducer or "no reducer"]

    def add(ctx: Context):
        ctx.state["n"] = increment

    steps = add, node(add, name="again"), node(then, name="then")
    return Runner(Workflow("w", [("START", *steps)], state_schema=State), store=store)


@pytest.mark.parametrize("turns", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("old", [operator.add, plus])
def test_earlier_turns_keep_their_total_under_a_new_reducer(store, old, turns):
    for _ in range(turns):
        adding(old, store).run_sync(thread_id="t")
    changed = adding(operator.mul, store)
    assert changed.resume_sync("t").state == {"n": 10 * turns}
    assert changed.run_sync(thread_id="t").state == {"n": 250 * turns}
    assert adding(old, store).run_sync(thread_id="t", state={"n": 1}).state == {"n": 250 * turns + 11}
    assert adding(None, store).resume_sync("t").state == {"n": 250 * turns + 11}


@pytest.mark.parametrize("then", [lambda: RequestInput("?"), lambda: 1 / 0])
@pytest.mark.parametrize("old", [operator.add, plus])
def test_a_cancelled_turn_keeps_its_total_under_a_new_reducer(store, old, then):
    with suppress(NodeFailed):
        adding(old, store, then=then).run_sync(thread_id="t")
    asyncio.run((changed := adding(max, store)).cancel("t"))
    assert changed.run_sync(thread_id="t").state == {"n": 10}


def test_a_long_total_that_is_not_on_record_is_refused_only_if_it_would_differ(store):
    adding(plus, store, [1]).run_sync(thread_id="t", state={"n": list(range(5000))})
    before = adding(plus, store, [2]).run_sync(thread_id="t").state
    with pytest.raises(ReplayDivergence, match="in earlier turns"):
        adding(lambda total, more: more + total, store, [3]).run_sync(thread_id="t")
    assert adding(operator.add, store, [3]).run_sync(thread_id="t").state == {"n": [*before["n"], 3, 3]}


@pytest.mark.parametrize("old", [operator.add, plus])
def test_a_changed_reducer_of_a_subgraphs_own_key_stops_the_resume(store, old):
    def nested(reducer):
        class Inner(TypedDict):
            n: Annotated[int, reducer]

        def add(ctx: Context):
            ctx.state["n"] = 5

        steps = add, node(add, name="again"), node(lambda: RequestInput("?"), name="ask"), node(lambda n: n, name="end")
        return Runner(
            Workflow("w", [("START", Workflow("inner", [("START", *steps)], state_schema=Inner))]), store=store
        )

    paused = nested(old).run_sync(thread_id="t")
    assert "reducer of the state key 'n'" in asyncio.run(problems(nested(max)))[0]
    with pytest.raises(ReplayDivergence, match="reducer of the state key 'n'"):
        nested(max).resume_sync("t", {paused.questions[0].id: "yes"})
    assert nested(lambda a, b: b + a).resume_sync("t").output == 10
