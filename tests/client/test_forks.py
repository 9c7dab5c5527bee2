"""A fork has what finished before a call, and runs the rest anew."""

import asyncio
import copy
import operator
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, JoinNode, RequestInput, RetryConfig, SubgraphNode, UsageError, Workflow, node


class State(TypedDict, total=False):
    tone: str
    log: Annotated[list[str], operator.add]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def step(ran):
    def step(name):
        async def body(ctx: Context, tone="plain"):
            ran.append(name)
            ctx.state["log"] = [name]
            return f"{name} {tone}"

        return node(body, name=name)

    return step


def fork(thread, at, **options):
    forked = copy.copy(thread)
    forked.id = thread.with_runner(lambda runner: runner.fork(thread.id, at=at, **options)).thread_id
    return forked


@pytest.mark.parametrize(
    ("at", "anew"),
    [("w@1", "abcd"), ("w@1/a@1", "abcd"), ("w@1/in@1", "bcd"), ("w@1/in@1/c@1", "cd"), ("w@1/d@1", "d")],
)
def test_a_fork_runs_the_rest_with_its_state_and_leaves_the_original(chain, step, ran, at, anew):
    thread = chain(step("a"), Workflow("in", [("START", step("b"), step("c"))]), step("d"), state_schema=State)
    original = thread.run()
    ran.clear()
    forked = fork(thread, at, state={"tone": "warm", "log": ["!"]})
    assert (forked.get().status, forked.get().state["tone"], ran) == ("paused", "warm", [])
    result = forked.resume()
    log = [*"abcd"[: -len(anew)], "!", *anew]
    assert (result.output, result.state, ran) == ("d warm", {"tone": "warm", "log": log}, list(anew))
    assert (forked.get(), thread.get()) == (result, original)


def test_a_fork_in_an_earlier_turn_has_the_state_of_then_and_takes_more_turns(chain, step):
    thread = chain(step("a"), step("b"), state_schema=State)
    for _ in range(9):
        thread.run()
    forked = fork(thread, "w@2/b@1", new_thread_id="what if")
    assert (forked.id, forked.get().state["log"]) == ("what if", list("aba"))
    assert forked.resume().state["log"] == list("abab")
    assert forked.run().state["log"] == list("ababab")
    assert fork(forked, "w@3/a@1").resume().state["log"] == list("ababab")


def test_a_fork_in_a_fan_out_gives_its_state_to_that_branch_alone(graph, step):
    join = JoinNode(name="join")
    thread = graph(("START", step("a"), step("b"), join), ("START", step("c"), step("d"), join), state_schema=State)
    original = thread.run()
    result = fork(thread, "w@1/b@1", state={"tone": "warm"}).resume()
    assert (result.output, result.state["log"]) == ({"b": "b warm", "d": "d plain"}, original.state["log"])


def test_a_fork_among_children_keeps_earlier_results_and_has_new_keys(thread_of):
    async def key(ctx: Context, node_input):
        return ctx.idempotency_key

    @node(rerun_on_resume=True)
    async def parent(ctx: Context):
        return [await ctx.run_node(key, 0), *await asyncio.gather(*(ctx.run_node(key, n) for n in (1, 2)))]

    thread = thread_of(parent)
    before, after = thread.run().output, fork(thread, "parent@1/key@2").resume().output
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, False]


@pytest.mark.parametrize("at", ["w@1/gate@1", "w@1/gate@1/$request@1"])
def test_a_fork_at_a_question_takes_another_answer(chain, at):
    thread = chain(node(lambda: RequestInput(message="ok?"), name="gate"))
    thread.run()
    thread.answer("yes")
    forked = fork(thread, at, state={"tone": "warm"})
    assert forked.resume().state == {"tone": "warm"}
    result = forked.answer("no")
    assert (result.output, result.state, thread.get().output) == ("no", {"tone": "warm"}, "yes")


def test_a_forks_state_counts_once_through_retries_and_pauses(chain):
    @node(rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0, jitter=0))
    async def flaky(ctx: Context, log=()):
        if ctx.attempt_count < 2:
            raise OSError("down")
        await ctx.ask("ok?")
        return log

    thread = chain(flaky, state_schema=State)
    thread.run()
    forked = fork(thread, "w@1/flaky@1", state={"log": ["!"]})
    assert forked.resume().state == {"log": ["!"]}
    result = forked.answer("yes")
    assert (result.output, result.state) == (["!"], {"log": ["!"]})


def test_a_forks_state_stays_inside_an_isolated_subgraph(chain, step):
    thread = chain(SubgraphNode(Workflow("in", [("START", step("a"))]), isolated=True))
    thread.run()
    forked = fork(thread, "w@1/in@1/a@1", state={"tone": "warm"})
    assert forked.get().state == {}
    result = forked.resume()
    assert (result.output, result.state) == ("a warm", {})


def test_a_fork_that_cannot_be_made_says_why_and_leaves_nothing(chain, step):
    thread = chain(step("a"), state_schema=State)
    thread.run()
    for at, options, why in [
        ("w@1/a", {}, "w@1/a@1"),
        (["a"], {}, "path of a call"),
        ("w@1/a@1", {"new_thread_id": thread.id}, "already"),
        ("w@1/a@1", {"state": {"tone": 3}}, "tone"),
    ]:
        with pytest.raises(UsageError, match=why):
            fork(thread, at, **options)
    assert len(thread.with_runner(lambda runner: runner.threads())) == 1
