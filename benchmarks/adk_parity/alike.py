"""Workflows that give the same output, state and messages on both: each option, edge and argument of `run_node`."""

import asyncio
from typing import Any

from google.genai import types
from pydantic import BaseModel

from benchmarks.adk_parity.cases import Order, alike, calling, double, echo, gives, line, marks, quickly
from ratoon.testing import ToolCall

# Edges.


@alike()
def a_chain(lib):
    return line(lib, gives(lib, "two", 2), double, lib.node(double, name="again"))


@alike()
def edge_objects_with_a_list_of_routes(lib):
    pick, taken = gives(lib, "pick", route=2), marks(lib, "taken")
    edges = [lib.Edge(from_node=lib.START, to_node=pick), lib.Edge(from_node=pick, to_node=taken, route=[1, 2])]
    return lib.Workflow(name="edges", edges=edges)


@alike()
def several_routes_at_once(lib):
    routes = {"a": (marks(lib, "a1"), marks(lib, "a2")), True: marks(lib, "b"), "c": marks(lib, "c")}
    return line(lib, gives(lib, "pick", route=["a", True]), routes)


@alike()
def the_default_when_one_route_matched(lib):
    return line(lib, gives(lib, "pick", route=["a", "z"]), {"a": marks(lib, "a"), lib.DEFAULT_ROUTE: marks(lib, "d")})


@alike()
def the_default_when_there_is_no_route(lib):
    return line(lib, gives(lib, "pick"), {"a": marks(lib, "a"), lib.DEFAULT_ROUTE: marks(lib, "d")})


@alike()
def a_plain_edge_beside_routes(lib):
    def pick(ctx):
        ctx.route = "a"

    return lib.Workflow(name="both", edges=[("START", pick, {"a": marks(lib, "a")}), (pick, marks(lib, "log"))])


@alike()
def a_route_without_routed_edges(lib):
    return line(lib, gives(lib, "pick", 4, route="label"), double)


@alike(state={"n": 0})
def a_loop_left_by_another_route(lib):
    def count(n: int):
        return lib.Event(state={"n": n + 1}, route="again" if n < 2 else "done")

    return line(lib, count, {"again": count})


@alike()
def a_route_in_a_nested_workflow(lib):
    inner = line(lib, gives(lib, "pick", route="a"), name="inner")
    return line(lib, inner, {"a": marks(lib, "a"), lib.DEFAULT_ROUTE: marks(lib, "d")})


@alike()
def a_join_of_unequal_branches(lib):
    join = lib.JoinNode(name="join")
    edges = [("START", gives(lib, "a", 1), double, join), ("START", marks(lib, "b"), join)]
    return lib.Workflow(name="joined", edges=edges, max_concurrency=1)


@alike()
def a_node_that_two_edges_reach(lib):
    return line(lib, (gives(lib, "a", "x"), gives(lib, "b", "x")), lib.node(lambda: lib.Event(message="hi"), name="hi"))


@alike(state={"n": 0})
def a_join_in_a_loop(lib):
    def count(node_input: dict, n: int):
        return lib.Event(state={"n": n + len(node_input)}, route="again" if n < 4 else "done")

    fork = gives(lib, "fork")
    return line(lib, fork, (gives(lib, "a", 1), gives(lib, "b", 2)), lib.JoinNode(name="j"), count, {"again": fork})


@alike()
def a_join_of_the_input(lib):
    join = lib.JoinNode(name="j")
    keys = lib.node(lambda node_input: sorted(node_input), name="keys")
    return lib.Workflow(name="w", edges=[("START", join, keys), ("START", gives(lib, "a", 1), join)])


# Options.


@alike()
def retries(lib):
    def flaky(ctx):
        yield lib.Event(message=f"attempt {ctx.attempt_count}")
        if ctx.attempt_count < 3:
            raise ConnectionError
        yield "done"

    return line(lib, lib.node(flaky, retry_config=quickly(lib, exceptions=["OSError"])))


@alike()
def a_timeout_that_is_retried(lib):
    async def slow(ctx):
        await asyncio.sleep(60 if ctx.attempt_count == 1 else 0)
        return "in time"

    return line(lib, lib.FunctionNode(func=slow, timeout=0.2, retry_config=quickly(lib)))


@alike()
def a_parallel_worker(lib):
    return line(lib, gives(lib, "items", [1, 2, 3]), lib.node(double, parallel_worker=True, max_parallel_workers=2))


@alike()
def a_parallel_worker_given_one_item(lib):
    return line(lib, gives(lib, "item", 3), lib.node(double, parallel_worker=True))


@alike()
def a_workflow_as_a_worker_given_no_items(lib):
    return line(lib, gives(lib, "items", []), lib.node(line(lib, double, name="inner"), parallel_worker=True))


@alike()
def parameters_from_the_input(lib):
    def add(count: int, more: int = 5):
        return count + more

    return line(lib, gives(lib, "order", Order(count=1)), lib.node(add, parameter_binding="node_input"))


@alike(text='{"count": "2"}')
def json_text_and_the_schemas_of_a_workflow(lib):
    def more(node_input: Order):
        return {"count": str(node_input.count + 1)}

    return line(lib, more, input_schema=Order, output_schema=Order)


@alike()
def the_input_schema_of_a_join(lib):
    return line(lib, (gives(lib, "a", {"count": "1"}), gives(lib, "b")), lib.JoinNode(name="j", input_schema=Order))


@alike()
def a_return_annotation_and_a_dict_parameter(lib):
    def order() -> Order:
        return {"count": "1", "more": 2}

    def read(node_input: dict):
        return node_input

    return line(lib, order, read)


@alike()
def a_state_schema(lib):
    def read(count: int):
        return count

    return line(lib, gives(lib, "write", state={"count": 1}), read, state_schema=Order)


@alike()
def state_of_a_nested_workflow_with_a_schema(lib):
    return line(lib, line(lib, gives(lib, "write", state={"count": 1}), name="inner", state_schema=Order))


@alike()
def outputs_that_are_false(lib):
    parts = tuple(gives(lib, f"n{index}", value) for index, value in enumerate([0, "", False, []]))
    return line(lib, parts, lib.JoinNode(name="j"))


@alike()
def a_message_in_pieces(lib):
    def talk():
        yield from (lib.Event(message=piece, partial=True) for piece in "ab")
        yield lib.Event(message="ab")

    return line(lib, talk)


@alike()
def a_returned_content(lib):
    def say():
        return types.Content(role="model", parts=[types.Part(text="hi")])

    return line(lib, say)


# Questions.


@alike(answers=[{"count": 3}])
def an_answer_as_the_output(lib):
    def ask():
        yield lib.Event(state={"asked": True})
        yield lib.RequestInput(message="How many?", response_schema=Order)

    return line(lib, ask, echo)


@alike(answers=["one", "two"])
def a_node_that_is_rerun_for_each_answer(lib):
    def ask(ctx):
        missing = [name for name in "ab" if name not in ctx.resume_inputs]
        yield lib.RequestInput(interrupt_id=missing[0]) if missing else dict(ctx.resume_inputs)

    return calling(lib, ask)


@alike(answers=["yes"])
def a_child_that_asks(lib):
    ran = []

    def work():
        ran.append(1)
        return len(ran)

    def ask():
        yield lib.RequestInput(message="Go?")

    async def parent(ctx):
        return [await ctx.run_node(work), await ctx.run_node(ask), len(ran)]

    return calling(lib, parent)


# Children.


@alike()
def run_ids_and_branches(lib):
    def where(ctx):
        return [ctx.node_path, ctx.run_id, ctx.branch]

    async def parent(ctx):
        options = [{}, {"run_id": "own"}, {"use_sub_branch": True}, {"override_branch": "side"}]
        options.append({"use_sub_branch": True, "override_branch": "side"})
        return [await ctx.run_node(where, **each) for each in options]

    return calling(lib, parent)


@alike()
def one_run_id_twice(lib):
    ran = []

    def work():
        ran.append(1)
        return len(ran)

    async def parent(ctx):
        return [await ctx.run_node(work, run_id="once") for _ in range(2)]

    return calling(lib, parent)


@alike()
def a_child_as_the_output(lib):
    async def parent(ctx):
        await ctx.run_node(double, 4, use_as_output=True)

    return line(lib, lib.node(parent, rerun_on_resume=True), double)


@alike()
def gathered_children_and_a_workflow_as_a_child(lib):
    inner = line(lib, double, name="inner")

    async def parent(ctx):
        return await asyncio.gather(*(ctx.run_node(inner, node_input=n, use_sub_branch=True) for n in range(3)))

    return calling(lib, parent)


@alike()
def state_between_parent_and_child(lib):
    def child(ctx, down: int):
        ctx.state["up"] = down + 1

    async def parent(ctx):
        ctx.state["down"] = 1
        await ctx.run_node(child)
        return ctx.state["up"]

    return calling(lib, parent)


# Agents.


@alike()
def agents_in_a_row(lib):
    return line(lib, lib.Agent(name="first", instruction="Say.", output_key="said"), lib.Agent(name="second"))


@alike(reply=lambda instruction, prompt: f'{{"count": {len(prompt)}}}')
def an_agent_for_each_item(lib):
    return line(
        lib, gives(lib, "items", ["a", "bb"]), lib.Agent(name="each", parallel_worker=True, output_schema=Order)
    )


class Lookup(BaseModel):
    city: str


@alike(reply=lambda instruction, prompt: ToolCall("find", {"city": "Pune"}) if prompt == "go" else "found")
def a_workflow_as_a_tool(lib):
    def note(ctx, node_input: Lookup) -> Any:
        ctx.state["city"] = node_input.city
        return "noted"

    tool = line(lib, note, name="find", description="Finds a city.", input_schema=Lookup)
    return line(lib, lib.Agent(name="guide", tools=[tool]))


@alike(reply=lambda instruction, prompt: ToolCall("keep", {"word": "cane"}) if prompt == "go" else "kept")
def a_tool_with_its_context(lib):
    def keep(word: str, tool_context) -> str:
        tool_context.state["word"] = word
        return "kept"

    return line(lib, lib.Agent(name="clerk", tools=[keep]))
