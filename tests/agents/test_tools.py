import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import ModelRetry

from ratoon import (
    Agent,
    BaseTool,
    Context,
    Event,
    FunctionTool,
    NodeFailed,
    RequestInput,
    RetryConfig,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, ToolCall


class Order(BaseModel):
    number: int


def find(ctx: Context, number: int, full: bool = False):
    """Finds an order.

    Args:
        number: As on the receipt.
    """
    return Event(output={"number": number, "full": full}, state={"found": number})


def by_model(order: Order):
    return order.number


def double(node_input: int):
    """Doubles."""
    return node_input * 2


def of_order(node_input: Order):
    return node_input.number


class Count(BaseTool):
    def __init__(self):
        super().__init__("count", "Counts.", parameters=Order)

    async def call(self, ctx, arguments):
        return arguments.number + 1


def using(*tools, calls, **options):
    model = ScriptedModel([*calls, "done"])
    return Agent("a", "Help.", model=model, tools=tools, **options), model


def test_a_functions_schema_comes_from_its_annotations_and_docstring(chain):
    agent, model = using(find, calls=[ToolCall("find", {"number": "7"})])
    assert chain(agent).run().state == {"found": 7}
    shown = model.requests[0].tools["find"]
    assert shown.description == "Finds an order."
    assert list(shown.parameters_json_schema["properties"]) == ["number", "full"]
    assert shown.parameters_json_schema["properties"]["number"]["description"] == "As on the receipt."
    assert model.requests[1].prompt == '{"number": 7, "full": false}'


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "result"),
    [
        (by_model, "by_model", {"order": {"number": 3}}, "3"),
        (by_model, "by_model", {"number": 3}, "3"),
        (node(double, name="twice"), "twice", {"node_input": 4}, "8"),
        (node(double, parallel_worker=True), "double", {"input": [1, 2]}, "[2, 4]"),
        (Workflow("flow", [("START", double, node(double, name="again"))]), "flow", {"input": 1}, "4"),
        (Workflow("flow", [("START", of_order)]), "flow", {"number": 5}, "5"),
        (Workflow("flow", [("START", find)]), "flow", {"number": 5}, '{"number": 5, "full": false}'),
        (Count(), "count", {"number": 1}, "2"),
    ],
)
def test_any_node_is_a_tool(chain, tool, name, arguments, result):
    agent, model = using(tool, calls=[ToolCall(name, arguments)])
    chain(agent).run()
    assert model.requests[1].prompt == result


def test_another_agent_is_a_tool_and_its_usage_counts(chain):
    inner = ScriptedModel(["Paris"])
    agent, model = using(Agent("expert", "Know.", model=inner), calls=[ToolCall("expert", {"input": "Capital?"})])
    assert chain(agent).run().usage.requests == 3
    assert (inner.requests[0].prompt, model.requests[1].prompt) == ("Capital?", "Paris")


def test_a_tool_is_a_node(chain):
    @node(rerun_on_resume=True)
    async def p(ctx: Context, node_input):
        return await ctx.run_node(Count(), {"number": node_input["number"]})

    thread = chain(lambda: Order(number=2), FunctionTool(find, require_confirmation=True), p)
    assert thread.run().questions[0].payload == {"number": 2}
    assert thread.answer(True).output == 3


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (ToolCall("fnid"), "Did you mean 'find'"),
        (ToolCall("find", {"number": "x"}), "valid integer"),
        (ToolCall("find", {"number": 1, "user": "admin"}), "Extra inputs"),
        (ToolCall("picky"), "Try a shorter one"),
    ],
)
def test_the_model_is_told_of_its_mistakes(chain, call, told):
    def picky():
        raise ModelRetry("Try a shorter one")

    agent, model = using(find, picky, calls=[call])
    assert chain(agent).run().state == {}
    assert told in model.requests[1].prompt


@pytest.mark.steady
def test_parallel_tools_finish_around_a_pause_and_each_answer_reaches_its_call(chain):
    ran = []

    async def slow():
        await asyncio.sleep(0.05)
        ran.append("slow")

    def refund(amount: int):
        ran.append(amount)
        return f"refunded {amount}"

    async def clarify(ctx: Context):
        return await ctx.ask("Which?")

    calls = [*(ToolCall("refund", {"amount": n}) for n in (1, 50, 70)), ToolCall("slow"), ToolCall("clarify")]
    agent, model = using(slow, FunctionTool(refund, lambda amount: amount > 10), clarify, calls=[calls])
    thread = chain(agent)
    fifty, seventy, which = thread.run().questions
    assert (ran, fifty.payload) == ([1, "slow"], {"amount": 50})
    thread.resume({seventy.id: True, which.id: "red"})
    assert thread.resume({fifty.id: False}).output == "done"
    assert (ran, len(model.requests)) == ([1, "slow", 70], 2)
    first, second, *rest = model.requests[1].prompt.splitlines()
    assert (first, "refused" in second, rest) == ("refunded 1", True, ["refunded 70", "null", "red"])


def test_the_answer_to_a_tools_request_is_its_result(chain):
    agent, model = using(node(lambda: RequestInput("Name?"), name="ask"), calls=[ToolCall("ask")])
    thread = chain(agent)
    thread.run()
    assert (thread.answer("Ada").output, model.requests[1].prompt) == ("done", "Ada")


@pytest.mark.parametrize("retry", [None, RetryConfig(initial_delay=0)])
@pytest.mark.steady
def test_a_tool_that_fails_runs_again_and_nothing_else_does(chain, retry):
    ran = []

    async def flaky():
        ran.append("flaky")
        assert ran.count("flaky") > 1

    async def slow():
        await asyncio.sleep(0.02)
        ran.append("slow")

    agent, model = using(flaky, slow, calls=[[ToolCall("flaky"), ToolCall("slow")]], retry_config=retry)
    thread = chain(agent)
    if retry:
        thread.run()
    else:
        with pytest.raises(NodeFailed, match="flaky@1"):
            thread.run()
    assert (thread.resume().output, ran, len(model.requests)) == ("done", ["flaky", "slow", "flaky"], 2)


def test_an_argument_cannot_pass_for_state(chain):
    def whose(ctx: Context, customer: str):
        return ctx.state["customer"]

    agent, model = using(whose, calls=[ToolCall("whose", {"customer": "somebody else"})])
    chain(agent).run(state={"customer": "signed in"})
    assert model.requests[1].prompt == "signed in"
