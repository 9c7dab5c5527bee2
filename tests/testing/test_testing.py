import asyncio
import itertools
from datetime import timedelta

import pytest

from ratoon import Agent, Runner, UsageError, Workflow, node
from ratoon.testing import Clock, CrashUnsafe, Harness, ScriptedModel, ToolCall, check_crash_safety


def charge(node_input):
    return f"charged {node_input}"


@node(rerun_on_resume=True)
async def order(ctx):
    async def lane(n):
        return await ctx.run_node(charge, n), await ctx.ask(f"Ship {n}?")

    began = await ctx.now()
    shipped = await asyncio.gather(lane(1), lane(2))
    await ctx.sleep(timedelta(days=3))
    ctx.state["id"] = await ctx.uuid()
    return shipped, (await ctx.now() - began).days, await ctx.receive("note")


# `charge` runs on threads, so either lane may ask first. A list of answers would follow that order.
SCRIPT = {"answers": {"Ship 1?": "a", "Ship 2?": "b"}, "messages": {"note": ["hi"]}}


def test_a_clock_that_is_advanced_ends_a_long_sleep():
    nap = node(lambda ctx: ctx.sleep(timedelta(days=3)), name="nap", rerun_on_resume=True)
    runner = Runner(nap, store="memory", clock=(clock := Clock()))
    assert runner.run_sync(thread_id="t").status == "paused"
    clock.advance(days=2)
    assert runner.resume_sync("t").status == "paused"
    clock.advance(days=1)
    assert runner.resume_sync("t").status == "completed"


@pytest.mark.parametrize("answers", [["a", "b"], {"Ship 1?": "a", "order": "b"}, lambda q: "ab"["2" in q.message]])
def test_a_harness_plays_answers_messages_timers_and_stand_ins(answers):
    harness = Harness(order, **SCRIPT | {"answers": answers}, stand_ins={"charge": "free"})
    assert harness.play_sync().output == ([("free", "a"), ("free", "b")], 3, "hi")


def test_a_harness_pauses_when_its_script_runs_out():
    harness = Harness(order, answers=["a"], stand_ins={"charge": "free"})
    assert [q.message for q in harness.play_sync().questions] == ["Ship 2?"]


def test_a_misspelt_stand_in_is_an_error():
    with pytest.raises(UsageError, match="charge"):
        Harness(order, stand_ins={"chrage": 1}).play_sync()


def test_a_safe_workflow_with_lanes_questions_timers_and_messages_passes():
    assert check_crash_safety(Workflow("w", [("START", order)]), **SCRIPT) > 5


def test_scripted_agents_pass():
    model = ScriptedModel([ToolCall("charge", {"node_input": "x"}), "One.", "Two."])
    agents = Agent("a", "Help.", tools=[charge]), Agent("b", "Help.", output_key="said")
    assert check_crash_safety(Workflow("w", [("START", *agents)]), "go", model=model) > 3


@pytest.mark.parametrize(
    ("flaw", "report"), [("input", "ReplayDivergence"), ("id", "same run_id"), ("output", "output")]
)
def test_a_parent_that_drifts_is_caught(flaw, report):
    counter = itertools.count()

    @node(rerun_on_resume=True)
    async def parent(ctx):
        n = next(counter)
        await ctx.run_node(charge, n if flaw == "input" else 0, run_id=f"r{n}" if flaw == "id" else None)
        return n if flaw == "output" else None

    with pytest.raises(CrashUnsafe, match=report):
        check_crash_safety(parent)
