import asyncio
import enum

import pytest

from ratoon import (
    DEFAULT_ROUTE,
    END,
    Edge,
    Event,
    GraphError,
    JoinNode,
    NodeOutput,
    RequestInput,
    UnknownRouteTarget,
    Workflow,
    node,
)


def says(name, delay=0.0):
    async def body():
        await asyncio.sleep(delay)
        return name

    return node(body, name=name)


def gives(name, result):
    return node(lambda: result, name=name)


def started(events):
    return [e.path.rpartition("/")[2] for e in events if e.kind == "started" and "/" in e.path]


a, b, c, d, slow = says("a"), says("b"), says("c"), says("d"), says("slow", 0.03)
join = JoinNode(name="join")


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("route", "output"),
    [("x", "a"), (Colour.RED, "b"), (False, {"c": "c", "d": "d"}), (["red", "x"], {"a": "a", "b": "b"}), ("?", None)],
)
def test_a_mapping_routes(chain, route, output):
    routes = {"x": a, Colour.RED: b, False: (c, d), DEFAULT_ROUTE: END}
    assert chain(gives("pick", Event(route=route)), routes).run().output == output


def test_an_edge_is_the_long_form(graph):
    def pick(ctx, node_input):
        ctx.route = node_input

    edges = Edge("START", pick), Edge(from_node=pick, to_node=a, route=["x", "y"]), Edge(pick, b, "z")
    assert [graph(*edges).run(route).output for route in "xyz"] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([(a, b)], "no start"),
        ([("START", a, says("a"))], "two nodes named 'a'"),
        ([("START", a), (b, c)], r"nodes=\[b\]"),
        ([("START", a, {})], "empty"),
        ([("START", a, {1.5: b})], "A route is"),
        ([("START", a, {"x": 3})], "A node is a function"),
        ([("START", {"x": a})], "START cannot route"),
        ([("START", a, END, b)], "follow END"),
        ([("START", slow, "slwo")], "'slow'"),
        (("START", a), "Each entry"),
    ],
)
def test_a_mistake_in_the_edges_is_refused_when_the_workflow_is_built(edges, message):
    with pytest.raises(GraphError, match=message):
        Workflow("w", edges)


@pytest.mark.parametrize(("result", "message"), [(Event(route="yse"), "'yes'"), ("yes", r"Event\(route='yes'\)")])
def test_a_result_that_matches_no_route_shows_the_fix(chain, result, message):
    with pytest.raises(UnknownRouteTarget, match=message):
        chain(gives("pick", result), {"yes": a}).run()


def test_a_branch_does_not_wait_for_its_sibling(graph):
    released = asyncio.Event()

    async def wait():
        await released.wait()
        return 1

    async def release():
        released.set()

    assert graph(("START", wait), ("START", a, b, release)).run().output == 1


@pytest.mark.steady
def test_max_concurrency_limits_running_nodes_and_not_paused_ones(chain):
    running, peaks = [], []

    async def work():
        running.append(1)
        peaks.append(len(running))
        await asyncio.sleep(0.01)
        running.pop()

    asks = [gives(f"ask{n}", RequestInput("Go?")) for n in range(3)]
    thread = chain((*asks, *(node(work, name=f"n{n}") for n in range(5))), join, max_concurrency=2)
    questions = thread.run().questions
    assert (len(questions), len(peaks), max(peaks)) == (3, 5, 2)
    assert len(thread.resume({q.id: 1 for q in questions}).output) == 8


def test_a_fan_out_makes_sub_branches_and_a_join_ends_them(graph):
    inner = JoinNode("inner")
    events = graph(("START", a, (b, c), inner, d, join), ("START", slow, join)).events()
    assert {e.path.rpartition("/")[2]: e.branch for e in events if e.kind == "started"} == {
        "w@1": None,
        "a@1": "a@1",
        "b@1": "a@1.b@1",
        "c@1": "a@1.c@1",
        "inner@1": "a@1",
        "d@1": "a@1",
        "slow@1": "slow@1",
        "join@1": None,
    }


def test_a_plain_node_runs_once_per_arrival(chain):
    assert chain((slow, a), node(lambda node_input: node_input, name="end")).run().output == {"end": ["slow", "a"]}


def test_a_join_does_not_wait_for_a_branch_that_routing_skipped(graph):
    pick = gives("pick", Event(route="skip"))
    thread = graph(("START", pick, {"skip": END, "go": b}), ("START", slow), ((b, slow), join))
    assert thread.run().output == {"slow": "slow"}


def test_a_join_in_a_cycle_runs_once_per_round_and_survives_pauses(graph):
    rounds = []

    def check(node_input):
        rounds.append(node_input)
        return Event(route="again" if len(rounds) < 3 else "done")

    thread = graph(("START", a, (gives("ask", RequestInput("?")), b), join, check, {"again": a, "done": END}))
    thread.run()
    assert [thread.answer(n).status for n in range(3)] == ["paused", "paused", "completed"]
    assert rounds == [{"ask": n, "b": "b"} for n in range(3)]


def test_a_join_waits_for_a_branch_that_loops(graph):
    def count(node_input):
        return Event(output=node_input + 1, route="more" if node_input < 4 else "done")

    assert graph(("START", count, {"more": count, "done": join}), ("START", a, join)).run(0).output == {
        "count": 5,
        "a": "a",
    }


def test_a_join_waits_for_a_detour_by_goto(graph):
    thread = graph(("START", (a, gives("jump", NodeOutput(goto="slow"))), join), (slow, join), nodes=[slow])
    assert thread.run().output == {"a": "a", "slow": "slow"}


@pytest.mark.parametrize("delay", [0, 0.03])
def test_a_join_that_a_goto_leads_to_runs_once_however_late_the_goto_comes(graph, delay):
    jump = gives("jump", NodeOutput(goto=b))
    thread = graph(("START", a, join), ("START", says("wait", delay), jump), (b, join), nodes=[b])
    assert thread.run().output == {"a": "a", "b": "b"}


def test_such_a_join_does_not_wait_for_a_branch_that_leads_to_end(graph):
    jump, ask = gives("jump", NodeOutput(goto=b)), gives("ask", RequestInput("?"))
    thread = graph(("START", jump), ("START", ask, END), (b, join, c), nodes=[b])
    assert "c@1" in started(thread.events())


def test_a_join_gathers_the_targets_of_one_goto(graph):
    thread = graph(("START", gives("jump", NodeOutput().with_goto(slow, a))), ((a, slow), join), nodes=[a, slow])
    assert list(thread.run().output) == ["slow", "a"]


def test_a_join_waits_for_a_branch_that_goes_back_by_goto(graph):
    def review(ctx):
        ctx.state["tries"] = ctx.state.get("tries", 0) + 1
        return NodeOutput(goto=slow) if ctx.state["tries"] < 2 else "good"

    assert graph(("START", slow, review, join), ("START", a, join)).run().output == {"review": "good", "a": "a"}


@pytest.mark.parametrize(("goto", "ran"), [("b", ["b@1"]), ([b, c], ["b@1", "c@1"]), (END, [])])
def test_goto_replaces_the_declared_edges(chain, goto, ran):
    events = chain(gives("jump", NodeOutput().with_goto(goto)), a, nodes=[b, c]).events()
    assert started(events) == ["jump@1", *ran]


def test_an_unknown_goto_lists_the_near_miss(chain):
    with pytest.raises(UnknownRouteTarget, match=r"'slwo'.*'slow'"):
        chain(gives("jump", NodeOutput(goto="slwo")), slow).run()


def test_the_output_is_that_of_the_branches_that_ended_with_one(chain):
    assert chain((a, gives("quiet", None))).run().output == "a"
    assert list(chain((slow, a)).run().output.items()) == [("slow", "slow"), ("a", "a")]
