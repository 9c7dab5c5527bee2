"""Workflows on which the two differ. Each names its row in docs/migrating.md, and what each library gives."""

import asyncio
from contextlib import suppress

from google.adk.planners import PlanReActPlanner
from google.genai import types
from pydantic import BaseModel

from benchmarks.adk_parity.cases import Order, calling, differs, double, echo, gives, line, marks, quickly


def kind(node_input):
    return type(node_input).__name__


@differs("The first node's input", {"output": "Content"}, {"output": "str"})
def an_untyped_first_node(lib):
    return line(lib, kind)


@differs("A model as an output", {"output": "dict"}, {"output": "Order"})
def a_model_for_an_untyped_node(lib):
    return line(lib, gives(lib, "order", {"count": 1}), line(lib, kind, name="inner", input_schema=Order))


@differs("Replayed children", {"output": 2}, {"error": "ReplayDivergence"}, answers=["yes"])
def a_child_whose_input_drifts(lib):
    numbers = iter(range(1, 9))

    def ask():
        yield lib.RequestInput(message="Go?")

    async def parent(ctx):
        doubled = await ctx.run_node(double, next(numbers))
        await ctx.run_node(ask)
        return doubled

    return calling(lib, parent)


@differs("State in parallel branches", {"output": None, "state": {"k": 2}}, {"error": "StateConflict"})
def two_branches_write_one_key(lib):
    return line(lib, (gives(lib, "a", state={"k": 1}), gives(lib, "b", state={"k": 2})))


@differs("State in parallel branches", {"output": True, "state": {"a": True}}, {"output": False, "state": {"a": True}})
def a_branch_reads_its_sibling(lib):
    async def later(ctx):
        await asyncio.sleep(0.1)
        return "a" in ctx.state

    return line(lib, (marks(lib, "a"), later))


@differs("The writes of a node that fails", {"output": None, "state": {"half": True}}, {"output": None})
def a_failed_child_that_has_written(lib):
    def child():
        yield lib.Event(state={"half": True})
        raise ValueError

    async def parent(ctx):
        with suppress(Exception):
            await ctx.run_node(child)

    return calling(lib, parent)


@differs("`state_schema`", {"error": "StateSchemaError"}, {"output": 1})
def a_parameter_that_the_schema_lacks(lib):
    def read(other: int = 1):
        return other

    return line(lib, read, state_schema=Order)


@differs("A key that only a nested workflow's schema has", {"output": None, "state": {"count": 1}}, {"output": None})
def a_nested_schema(lib):
    class Outer(BaseModel):
        title: str = ""

    return line(
        lib, line(lib, gives(lib, "w", state={"count": 1}), name="inner", state_schema=Order), state_schema=Outer
    )


@differs("A route that matches no edge", {"output": None}, {"error": "UnknownRouteTarget"})
def a_mistyped_route(lib):
    return line(lib, gives(lib, "pick", route="yse"), {"yes": marks(lib, "yes")})


@differs("The output of a loop", {"output": None}, {"output": "draft"})
def a_loop_whose_last_round_has_an_output(lib):
    last = gives(lib, "last", "draft", route="done")
    return line(lib, last, {"again": last})


@differs("A cycle with no route", {"error": "ValidationError"}, {"error": "NodeFailed"})
def a_plain_cycle(lib):
    def first():
        raise ValueError

    return line(lib, first, echo, first)


@differs("A node that no edge reaches", {"error": "ValidationError"}, {"output": None, "state": {"a": True}})
def a_listed_node(lib):
    return lib.Workflow(name="w", edges=[("START", marks(lib, "a")), (lost := marks(lib, "b"), echo)], nodes=[lost])


@differs("Several last nodes with an output", {"error": "WorkflowConfigurationError"}, {"output": {"a": 1, "b": 2}})
def two_ends(lib):
    return line(lib, (gives(lib, "a", 1), gives(lib, "b", 2)))


@differs("A last node that runs twice", {"output": 1}, {"output": {"echo": [1, 2]}})
def one_end_that_is_reached_twice(lib):
    async def slow():
        await asyncio.sleep(0.1)
        return 1

    return line(lib, (slow, gives(lib, "quick", 2)), echo)


@differs("`JoinNode`", {"output": None}, {"output": {"a": "a"}})
def a_join_after_a_skipped_branch(lib):
    return line(lib, gives(lib, "pick", route="a"), {n: gives(lib, n, n) for n in "ab"}, lib.JoinNode(name="j"))


@differs("`JoinNode`", {"output": {"slow": None, "echo": 2}}, {"output": {"slow": None, "echo": [1, 2]}})
def a_predecessor_that_arrives_twice(lib):
    async def slow():
        await asyncio.sleep(0.2)

    join = lib.JoinNode(name="j")
    edges = [("START", (gives(lib, "a", 1), gives(lib, "b", 2)), echo, join), ("START", slow, join)]
    return lib.Workflow(name="w", edges=edges)


@differs("A child's exception", {"output": "DynamicNodeFailError"}, {"output": "NodeFailed"})
def a_caught_exception(lib):
    async def parent(ctx):
        try:
            await ctx.run_node(lib.node(lambda: 1 / 0, name="divide"))
        except Exception as error:
            return type(error).__name__

    return calling(lib, parent)


@differs("A child's route", {"output": None, "state": {"d": True}}, {"output": None, "state": {"a": True}})
def the_route_of_a_delegate(lib):
    async def parent(ctx):
        await ctx.run_node(gives(lib, "child", 1, route="a"), use_as_output=True)

    return line(lib, lib.node(parent, rerun_on_resume=True), {"a": marks(lib, "a"), lib.DEFAULT_ROUTE: marks(lib, "d")})


@differs("A retry after a node's own error", {"output": 2}, {"output": 1})
def a_retried_parent(lib):
    ran = []

    def child():
        ran.append(1)
        return 1

    async def parent(ctx):
        await ctx.run_node(child)
        if ctx.attempt_count == 1:
            raise ValueError
        return len(ran)

    return calling(lib, parent, retry_config=quickly(lib))


@differs("`Workflow(retry_config=)`", {"output": "done"}, {"error": "NodeFailed"})
def two_nodes_that_each_fail_once(lib):
    def flaky(failures):
        return lambda: 1 / 0 if failures and failures.pop() else "done"

    return line(lib, *(lib.node(flaky([1]), name=n) for n in "ab"), retry_config=quickly(lib, max_attempts=2))


@differs("`parallel_worker`", {"output": [(1, 2)]}, {"output": [1, 2]})
def a_worker_given_a_tuple(lib):
    return line(lib, gives(lib, "pair", (1, 2)), lib.node(echo, parallel_worker=True))


@differs("`parallel_worker`", {"output": [None]}, {"error": "UsageError"})
def a_worker_given_nothing(lib):
    return line(lib, gives(lib, "nothing"), lib.node(echo, parallel_worker=True))


@differs("A JSON Schema as `input_schema` or `output_schema`", {"output": 1}, {"error": "UsageError"})
def a_json_schema(lib):
    return line(lib, gives(lib, "a", 1), output_schema={"type": "string"})


@differs("An unknown option of a node class", {"output": 1}, {"error": "UsageError"})
def a_mistyped_option(lib):
    return line(lib, gives(lib, "a", 1), tiemout=1)


@differs("A custom node", {"output": 1}, {"error": "UsageError"})
def a_subclass(lib):
    class Own(lib.BaseNode):
        async def _run_impl(self, *, ctx, node_input):
            yield 1

    return line(lib, Own(name="own"))


@differs("`node(require_confirmation=)`", {"output": 1}, {"error": "UsageError"})
def a_confirmation_that_is_not_needed(lib):
    return line(lib, lib.node(lambda: 1, name="pay", rerun_on_resume=True, require_confirmation=lambda: False))


@differs("`generate_content_config`", {"output": "<go>"}, {"error": "UsageError"})
def settings_of_the_model(lib):
    return line(lib, lib.Agent(name="a", generate_content_config=types.GenerateContentConfig(temperature=0)))


@differs("Model and tool callbacks", {"output": "<go>"}, {"error": "UsageError"})
def a_callback(lib):
    return line(lib, lib.Agent(name="a", before_model_callback=lambda callback_context, llm_request: None))


@differs("Task mode, planners, code executors, `labs`", {"output": "<go>"}, {"error": "UsageError"})
def a_planner(lib):
    return line(lib, lib.Agent(name="a", planner=PlanReActPlanner()))


@differs(
    "`auth_config`, `wait_for_output`, `raise_on_wait`, `override_isolation_scope`",
    {"output": 2},
    {"error": "NodeFailed"},
)
def options_of_adk_alone(lib):
    async def parent(ctx):
        return await ctx.run_node(double, 1, raise_on_wait=True, override_isolation_scope="own")

    return calling(lib, parent)


@differs("`ctx.output`, `ctx.session`, `ctx.actions`, artifacts", {"output": 1}, {"error": "NodeFailed"})
def an_assigned_output(lib):
    def assign(ctx):
        ctx.output = 1

    return line(lib, assign)


@differs("`app:`, `user:` and `temp:` keys", {"output": None, "state": {"user:name": "Asha"}}, {"error": "UsageError"})
def a_users_key_without_a_user(lib):
    return line(lib, gives(lib, "a", state={"user:name": "Asha"}))
