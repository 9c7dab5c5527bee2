import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest

from ratoon import (
    DEFAULT_ROUTE,
    Event,
    GraphError,
    JoinNode,
    NodeOutput,
    RequestInput,
    SubgraphNode,
    UnknownRouteTarget,
    UsageError,
    Workflow,
    node,
)


class Log(TypedDict, total=False):
    log: Annotated[list[str], operator.add]


class Notes(TypedDict, total=False):
    notes: Annotated[list[str], operator.add]


def writes(name, **state):
    return node(lambda: Event(state=state), name=name)


def inner(*nodes, name="inner", **options):
    return Workflow(name, [("START", *nodes)], **options)


def never():
    raise AssertionError


def rescue(node_input):
    return ["rescued", node_input]


def ask():
    return RequestInput("Go?")


@pytest.mark.steady
def test_goto_parent_lets_running_siblings_finish_and_withdraws_questions(chain):
    async def leave():
        await asyncio.sleep(0.03)
        return NodeOutput("why").with_update("left", True).with_goto_parent(rescue)

    async def busy(ctx):
        await asyncio.sleep(0.1)
        ctx.state["busy"] = True

    sub = Workflow("inner", [("START", leave), ("START", (busy, ask), never)])
    result = chain(sub, never, nodes=[rescue]).run()
    assert (result.status, result.output, result.questions) == ("completed", ["rescued", "why"], [])
    assert result.state == {"left": True, "busy": True}


def test_goto_parent_after_a_pause_withdraws_the_other_question_for_good(chain):
    sub = Workflow(
        "inner",
        [("START", ask, lambda: NodeOutput(goto_parent="later")), ("START", node(ask, name="other"), never)],
    )
    thread = chain(sub, never, nodes=[node(ask, name="later")])
    first = next(q for q in thread.run().questions if "/ask@" in q.path)
    assert ["/later@1" in q.path for q in thread.resume({first.id: 1}).questions] == [True]
    assert thread.answer(2).output == 2


def test_goto_parent_skips_a_waiting_join_and_queued_nodes(chain):
    leave = node(lambda: NodeOutput(goto_parent="rescue"), name="leave")
    sub = inner((writes("first", x=1), leave, node(ask)), JoinNode("join"), never, max_concurrency=1)
    result = chain(sub, nodes=[rescue]).run()
    assert (result.output, result.state) == (["rescued", None], {"x": 1})


def test_goto_parent_needs_a_parent_with_that_node(chain):
    def leave():
        return NodeOutput(goto_parent="rescu")

    with pytest.raises(UnknownRouteTarget, match="'rescue'"):
        chain(inner(leave), rescue).run()
    with pytest.raises(UnknownRouteTarget, match="parent"):
        chain(leave).run()


def test_parallel_subgraphs_hand_back_only_their_own_writes(chain):
    subs = tuple(inner(writes("add", log=[name]), name=name) for name in "ab")
    assert chain(writes("first", log=["0"]), subs, state_schema=Log).run().state == {"log": ["0", "a", "b"]}


def test_a_pause_three_levels_down_repeats_no_write(chain):
    deep = inner(writes("add", log=["a"]), inner(writes("add", log=["b"]), inner(ask)))
    thread = chain(deep, state_schema=Log)
    thread.run()
    result = thread.answer(5)
    assert (result.output, result.state) == (5, {"log": ["a", "b"]})


@pytest.mark.parametrize("schema", [None, Notes])
@pytest.mark.parametrize("isolated", [False, True])
def test_a_renamed_key_keeps_its_reducer(chain, schema, isolated):
    body = inner(writes("a", notes=["a"]), ask, writes("b", notes=["b"]), lambda notes: notes, state_schema=schema)
    sub = SubgraphNode(body, inputs={"log": "notes"}, outputs={"notes": "log"}, isolated=isolated)
    thread = chain(sub, state_schema=Log)
    thread.run(state={"log": ["0"]})
    result = thread.answer(1)
    assert result.output == result.state["log"] == ["0", "a", "b"]


def test_a_parent_without_the_reducer_gets_the_sum(chain):
    sub = inner((writes("a", log=["a"]), writes("b", log=["b"])), state_schema=Log)
    assert chain(sub).run(state={"log": ["0"]}).state == {"log": ["0", "a", "b"]}


def test_an_isolated_subgraph_exchanges_only_the_named_keys(chain):
    def work(ctx):
        ctx.state.update(seen=sorted(ctx.state), scratch=1)

    sub = SubgraphNode(inner(work), inputs={"a": "x"}, outputs={"seen": "keys"}, isolated=True)
    assert chain(sub).run(state={"a": 1, "b": 2}).state == {"a": 1, "b": 2, "keys": ["x"]}


def append(items):
    items.append(1)


def test_changing_a_renamed_key_in_place_is_a_write(chain):
    sub = SubgraphNode(inner(append), inputs={"all": "items"}, outputs={"items": "all"})
    assert chain(sub).run(state={"all": [0]}).state == {"all": [0, 1]}


def test_changing_a_default_in_place_is_a_write(chain):
    @dataclass
    class Items:
        items: list[int] = field(default_factory=list)

    assert chain(inner(append, state_schema=Items)).run().state == {"items": [1]}


def test_the_mapping_input_of_a_workflow_is_state_to_its_nodes(chain):
    @node(rerun_on_resume=True)
    async def call(ctx):
        return await ctx.run_node(inner(append, lambda items: items), {"items": [0]})

    assert chain(call).run().output == [0, 1]


def test_the_parents_schema_checks_what_is_handed_back(chain):
    with pytest.raises(UsageError, match=r"add@1.*'notes'"):
        chain(SubgraphNode(inner(writes("add", notes=["a"])), inputs={"log": "old"}), state_schema=Log).run()


class Both(Log, Notes):
    pass


@pytest.mark.parametrize("between", [lambda sub: sub, inner, lambda sub: SubgraphNode(inner(sub), inputs={"log": "x"})])
def test_a_key_that_only_the_subgraph_declares_stays_inside_across_a_pause(chain, between):
    add = writes("add", notes=["a"], log=["a"], **{"temp:n": 1})
    sub = inner(add, ask, lambda notes: notes, name="own", state_schema=Both)
    thread = chain(between(sub), lambda ctx, node_input: [node_input, sorted(ctx.state)], state_schema=Log)
    assert "notes" not in thread.run().state
    result = thread.answer(1, state={"notes": ["b"]})
    assert result.output[0] == ["a", "b"] and "notes" not in result.output[1]
    assert result.state["log"] == ["a"] and "notes" not in thread.get().state


def test_a_subgraphs_own_key_begins_afresh_in_each_call(chain):
    sub = inner(writes("add", notes=["a"]), lambda notes: notes, state_schema=Notes)

    @node(rerun_on_resume=True)
    async def twice(ctx):
        return [await ctx.run_node(sub), await ctx.run_node(sub)]

    result = chain(twice, state_schema=Log).run()
    assert (result.output, result.state) == ([["a"], ["a"]], {})


@pytest.mark.parametrize("mapping", [{"inputs": {"lgo": "notes"}}, {"outputs": {"notes": "lgo"}}])
def test_a_mapping_must_name_keys_that_the_parent_declares(chain, mapping):
    sub = SubgraphNode(inner(ask, state_schema=Notes), **mapping)
    for declared in sub, inner(sub, name="between"), node(sub, parallel_worker=True):
        with pytest.raises(GraphError, match=r"'lgo'.*Log.*'log'"):
            inner(declared, state_schema=Log)

    @node(rerun_on_resume=True)
    async def call(ctx):
        await ctx.run_node(sub)

    with pytest.raises(GraphError, match="'lgo'"):
        chain(call, state_schema=Log).run()


def test_a_mapping_may_name_a_key_that_needs_no_declaring(chain):
    sub = SubgraphNode(inner(writes("add", notes=["a"]), state_schema=Notes), outputs={"notes": "temp:notes"})
    assert chain(sub, lambda ctx: ctx.state["temp:notes"], state_schema=Log).run().output == ["a"]


def test_a_route_does_not_leave_its_workflow(chain, caplog):
    sub = inner(lambda: Event(output="why", route="out"))
    assert chain(sub, {"out": never, DEFAULT_ROUTE: rescue}).run().output == ["rescued", "why"]
    assert "with_goto_parent" in caplog.text


@pytest.mark.parametrize("options", [{"inputs": ["a"]}, {"inputs": {"a": "lgo"}}, {"isolated": "yes"}])
def test_a_bad_mapping_is_refused(options):
    with pytest.raises(GraphError):
        SubgraphNode(inner(ask, state_schema=Log), **options)
