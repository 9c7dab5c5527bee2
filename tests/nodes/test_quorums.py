import asyncio
from collections import Counter

import pytest

from ratoon import END, Event, JoinNode, ReplayDivergence, RequestInput, Workflow, node
from ratoon.testing import Clock, Harness, check_crash_safety


def taking(name, delay, starts):
    async def work(ctx):
        starts[name] += 1
        await asyncio.sleep(delay)
        ctx.state[name] = True
        return name

    return node(work, name=name)


@node(rerun_on_resume=True)
async def confirm(ctx, node_input):
    await ctx.ask("Go on?")
    return sorted(node_input)


@node(rerun_on_resume=True)
async def nap(ctx):
    await ctx.sleep(7200)


def person():
    return RequestInput(message="Your view?")


@pytest.mark.parametrize("join", [{"quorum": 2}, {"timeout": 0.2}])
@pytest.mark.parametrize("before", [[], ["j"]])
@pytest.mark.steady
def test_a_straggler_is_cancelled_and_never_starts_again(graph, join, before):
    starts = Counter()
    branches = (taking("slow", 30, starts), person, taking("a", 0, starts), taking("b", 0.01, starts))
    thread = graph(("START", branches, JoinNode("j", **join), confirm), interrupt_before=before)
    result = thread.run()
    while result.status == "paused":
        result = thread.answer(True)
    assert (result.output, result.state) == (["a", "b"], {"a": True, "b": True})
    assert starts == {"slow": 1, "a": 1, "b": 1}


@pytest.mark.steady
def test_a_straggler_that_had_not_begun_does_not_begin_in_a_replay(graph):
    starts = Counter()
    late = taking("late", 0, starts)
    edges = ("START", (late, taking("a", 0.01, starts)), JoinNode("j", quorum=1), confirm)
    thread = graph(edges, interrupt_before=[late])
    (question,) = thread.run().questions
    events = thread.events(answers={question.id: True})
    assert [event for event in events if event.kind == "question"] == []
    assert (events[-1].data.output, starts) == (["a"], {"a": 1})


@pytest.mark.steady
def test_a_timeout_needs_no_slot_of_the_workflow(graph):
    starts = Counter()
    branches = taking("a", 0, starts), taking("slow", 30, starts), taking("queued", 0, starts)
    thread = graph(("START", branches, JoinNode("j", timeout=0.05), confirm), max_concurrency=1)
    thread.run()
    assert (thread.answer(True).output, starts) == (["a"], {"a": 1, "slow": 1})


def test_a_long_timeout_passes_while_the_thread_is_paused(thread_of):
    edges = [("START", (person, taking("a", 0, Counter())), JoinNode("j", timeout=3600))]
    thread = thread_of(Workflow("w", edges), clock=(clock := Clock()))
    thread.run()
    clock.advance(3599)
    assert thread.resume().status == "paused"
    clock.advance(2)
    done = thread.resume()
    assert (done.output, done.questions) == ({"a": "a"}, [])


def rounds(starts, **join):
    def fan():
        pass

    def decide(node_input, won=()):
        return Event(state={"won": (*won, *node_input)}, route="again" if len(won) < 2 else "done")

    branches = taking("slow", 30, starts), taking("a", 0, starts)
    return Workflow(
        "w", [("START", fan, branches, JoinNode("j", **join), confirm, decide, {"again": fan, "done": END})]
    )


@pytest.mark.parametrize("join", [{"quorum": 1}, {"timeout": 0.02}])
def test_each_round_of_a_cycle_is_decided_once(thread_of, join):
    thread = thread_of(rounds(starts := Counter(), **join))
    thread.run()
    assert [thread.answer(True).status for _ in range(3)] == ["paused", "paused", "completed"]
    assert (thread.get().state["won"], starts) == (("a",) * 3, {"slow": 3, "a": 3})


def test_a_quorum_in_a_cycle_survives_a_crash_at_any_commit():
    assert check_crash_safety(rounds(Counter(), quorum=1), answers={"Go on?": True}) > 10


@pytest.mark.steady
def test_a_late_branch_that_is_needed_elsewhere_finishes(graph):
    starts = Counter()
    slow, join = taking("slow", 0.1, starts), JoinNode("j", quorum=1)
    thread = graph(("START", (slow, taking("a", 0, starts)), join, confirm), (slow, taking("audit", 0, starts)))
    thread.run()
    assert thread.answer(True).output == {"confirm": ["a"], "audit": "audit"}
    assert set(starts.values()) == {1}


def test_a_node_added_ahead_of_a_decided_join_is_a_divergence_not_a_skip(thread_of):
    def build(*ahead):
        return Workflow("w", [("START", *ahead, (person, taking("a", 0, Counter())), JoinNode("j", quorum=1), confirm)])

    thread = thread_of(build())
    thread.run()
    thread.workflow = build(taking("new", 0, Counter()))
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


@pytest.mark.parametrize("pause", [{}, {"interrupt_before": ["j"]}, {"interrupt_after": ["a"]}])
def test_branches_of_several_steps_and_a_timeout_survive_a_crash_at_any_commit(pause):
    a, b, c = (taking(name, 0, Counter()) for name in "abc")
    join = JoinNode("j", quorum=2, timeout=3600)
    workflow = Workflow("w", [("START", a, join, confirm), ("START", b, nap, c, join)], **pause)
    assert Harness(workflow, answers=lambda _: True).play_sync().state == {"a": True}
    assert check_crash_safety(workflow, answers=lambda _: True) > 5
