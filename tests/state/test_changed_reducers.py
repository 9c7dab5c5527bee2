"""A deploy that changes a reducer does not rewrite what a paused thread has added up."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, ReplayDivergence, RequestInput, Runner, Workflow, node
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
