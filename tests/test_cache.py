import math
import operator
import os
import re
import subprocess
import sys
from typing import Annotated, TypedDict

import pytest

from ratoon import Agent, CachePolicy, Event, RequestInput, SubgraphNode, Workflow, node
from ratoon.testing import Clock, ScriptedModel


def cached(work, **options):
    return node(work, cache=CachePolicy(**options))


def test_a_result_is_reused_for_the_same_input_and_state_until_it_expires(thread_of):
    ran, clock = [], Clock()

    def price(ctx, node_input, rate):
        ran.append(1)
        return node_input * rate + ctx.state.get("fee", 0)

    work = cached(price, ttl=60)

    def run(amount, **state):
        return thread_of(work, clock=clock).run(amount, state=state).output, len(ran)

    assert [run(2, rate=3), run(2, rate=3, other=1), run(3, rate=3)] == [(6, 1), (6, 1), (9, 2)]
    assert [run(2, rate=4), run(2, rate=4, fee=1)] == [(8, 3), (9, 4)]
    clock.advance(61)
    assert run(3, rate=3) == (9, 5)


class Table:
    def __init__(self, *rows):
        self.rows = rows

    def __call__(self, _):
        return self.rows


@pytest.mark.parametrize(
    ("one", "other", "given"),
    [(math.sin, math.cos, 0), (re.compile("a").findall, re.compile("b").findall, "ab"), (Table(1), Table(2), 0)],
)
def test_closures_that_differ_share_no_result(thread_of, one, other, given):
    def make(function):
        return cached(node(lambda node_input: function(node_input), name="apply"))

    assert [thread_of(make(each)).run(given).output for each in (one, other)] == [one(given), other(given)]


APP = """
from ratoon import CachePolicy, Runner, node
RATES = {"a": 1}
@node
def child(): return 10
@node(cache=CachePolicy(), rerun_on_resume=True)
async def work(ctx):
    print("ran", end=" ")
    return RATES["a"] + await ctx.run_node(child) + ("x" in {"x", "y", "z"})
print(Runner(work, store="ledger.db").run_sync().output, end="")
"""


def test_another_process_reuses_a_result_unless_the_code_has_changed(tmp_path):
    versions = [APP, "\n\n" + APP, APP.replace('"a": 1', '"a": 2'), APP.replace("10", "20")]
    printed = [
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(n)})
        for n, code in enumerate(versions)
    ]
    assert printed == [b"ran 12", b"12", b"ran 13", b"ran 22"]


def test_a_result_that_rests_on_an_answer_is_not_kept(thread_of):
    work = cached(Workflow("w", [("START", node(lambda: RequestInput(message="Name?"), name="ask"))]))
    for name in "ab":
        thread = thread_of(work)
        assert thread.run().status == "paused"
        assert thread.answer(name).output == name


def test_a_fallback_is_not_kept(thread_of):
    divisors = [1, 0]
    risky = node(lambda: 1 / divisors.pop(), name="risky", on_error=lambda error: "fallback")
    work = cached(Workflow("w", [("START", risky)]))
    assert [thread_of(work).run().output for _ in range(3)] == ["fallback", 1, 1]


def test_a_cached_workflow_follows_state_that_a_subgraph_renames(thread_of):
    inner = Workflow("inner", [("START", node(lambda ctx: ctx.state["x"], name="read"))])
    work = cached(Workflow("w", [("START", SubgraphNode(inner, inputs={"user": "x"}))]))
    assert [thread_of(work).run(state={"user": user}).output for user in "ab"] == ["a", "b"]


def test_a_hit_adds_to_its_own_threads_state(chain):
    class State(TypedDict):
        log: Annotated[list[str], operator.add]

    work = cached(node(lambda: Event(state={"log": ["noted"]}), name="note"))
    logs = [chain(work, state_schema=State).run(state={"log": [user]}).state["log"] for user in "ab"]
    assert logs == [["a", "noted"], ["b", "noted"]]


def test_a_cached_agent_asks_the_model_once_for_each_prompt_and_conversation(thread_of):
    model = ScriptedModel(["one", "two", "three"])
    agent = cached(Agent("poet", "Write on {topic}.", model=model, mode="chat"))
    threads = [thread_of(agent) for _ in range(3)]
    assert [t.run("go", state={"topic": topic}).output for t, topic in zip(threads, "aab", strict=True)] == [
        "one",
        "one",
        "two",
    ]
    assert threads[1].run("go").output == "three"
