"""What agents share with other nodes: deps, memory, an input schema and `parallel_worker`."""

import json
import operator
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import FunctionToolset, RunContext

from ratoon import Agent, Context, PydanticAgent, Runner, UsageError, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall


@dataclass
class Shop:
    stock: int = 3
    seen: list[str] = field(default_factory=list)


class Order(BaseModel):
    number: int


def echo(request):
    return request.prompt


def told(agent, arguments=None, **options):
    """What the model is told by the tool `count`."""
    model = ScriptedModel([ToolCall("count", arguments or {}), echo])
    return Runner(agent, store="memory", model=model, **options).run_sync("Go.").output


def test_deps_reach_the_instruction_the_hooks_and_the_tools():
    def count(own: Context[Shop], tool_context):
        return own.deps.stock + tool_context.deps.stock

    hooks = ["before_model", "before_tool", "after_tool", "after_model"]
    noting = {name: lambda ctx, *_, name=name: ctx.deps.seen.append(name) for name in hooks}
    agent = Agent("desk", lambda ctx: ctx.deps.seen.append("instruction"), tools=[count], **noting)
    assert told(agent, deps=(shop := Shop())) == "6"
    assert set(shop.seen) == {"instruction", *hooks}


def with_deps(ctx: RunContext[Shop]):
    return ctx.deps.stock


def with_text_annotation(ctx: "RunContext[Shop]"):
    return ctx.deps.stock


def with_context(ctx: RunContext[Context[Shop]]):
    return ctx.deps.deps.stock


def unannotated(ctx):
    return ctx.deps.stock


def tool(function):
    return pydantic_ai.Tool(function, name="count", takes_ctx=True)


@pytest.mark.parametrize(
    "agent",
    [
        pydantic_ai.Agent(deps_type=Shop, tools=[tool(with_deps)]),
        pydantic_ai.Agent(deps_type=Context[Shop], tools=[tool(with_context)]),
        Agent("desk", tools=[tool(with_deps)]),
        Agent("desk", tools=[tool(with_text_annotation)]),
        Agent("desk", tools=[tool(with_context)]),
        Agent("desk", tools=[FunctionToolset([tool(with_context), with_deps])]),
        Agent("desk", tools=[FunctionToolset[Shop]([tool(unannotated)]).filtered(lambda ctx, _: ctx.deps.stock)]),
    ],
)
def test_pydantic_ai_gets_the_deps_that_it_names(agent):
    assert told(agent, deps=Shop()) == "3"


def test_an_agents_own_deps_come_before_the_runners():
    theirs = pydantic_ai.Agent(deps_type=Shop, tools=[tool(with_deps)])
    assert told(PydanticAgent(theirs, deps=Shop(5)), deps=Shop()) == "5"


def test_memory_fills_placeholders_and_takes_an_output_key():
    model = ScriptedModel(["Ann", "Hello."])
    first = Runner(Agent("ask", output_key="user:name"), store="memory", model=model)
    first.run_sync("I am Ann", user="u", state={"app:shop": "Kettles"})
    second = Runner(Agent("greet", "{user:name} at {app:shop}, {temp:mood}{user:age?}"), store=first.store, model=model)
    second.run_sync("Hi", user="u", state={"temp:mood": "calm"})
    assert model.requests[1].instruction == "Ann at Kettles, calm"
    with pytest.raises(UsageError, match="user:name"):
        second.run_sync("Hi", user="another", state={"temp:mood": "calm"})


def test_a_parallel_worker_answers_each_item():
    runner = Runner(Agent("each", "Repeat.", parallel_worker=True), store="memory", model=ScriptedModel([echo] * 3))
    assert [runner.run_sync(given).output for given in (["a", "b"], "c")] == [["a", "b"], ["c"]]


def test_an_input_schema_checks_and_converts_the_input():
    runner = Runner(Agent("desk", input_schema=Order), store="memory", model=ScriptedModel([echo]))
    assert runner.run_sync({"number": "7"}).output == '{"number": 7}'
    with pytest.raises(UsageError, match="number"):
        runner.run_sync({"number": "seven"})


@pytest.mark.parametrize(
    "count",
    [
        Agent("count", input_schema=Order, model=ScriptedModel([echo])),
        node(lambda node_input: {"number": node_input.number}, name="count", input_schema=Order),
    ],
)
def test_an_input_schema_is_the_schema_of_a_tool(count):
    model = ScriptedModel([ToolCall("count", {"number": "7"}), echo])
    assert Runner(Agent("desk", model=model, tools=[count]), store="memory").run_sync("Go.").output == '{"number": 7}'
    assert list(model.requests[0].tools["count"].parameters_json_schema["properties"]) == ["number"]


def test_a_bare_gemini_name_is_googles(sdks, provider):
    provider.replies.append("Hello.")
    assert Runner(Agent("desk", model="gemini-2.5-flash"), store="memory").run_sync("Hi").output == "Hello."
    assert "gemini-2.5-flash:generateContent" in provider.requests[0].path


class Notes(TypedDict):
    notes: Annotated[list[str], operator.add]


@pytest.mark.parametrize(("schema", "kept"), [(None, ["c"]), (Notes, ["a", "b", "c"])])
def test_a_parallel_workers_output_key_gets_its_last_output_or_with_a_reducer_each(chain, schema, kept):
    model = ScriptedModel([lambda request: json.dumps([request.prompt])] * 3)
    noter = Agent("noter", model=model, output_schema=list[str], output_key="notes", parallel_worker=True)
    done = chain(noter, state_schema=schema).run(["a", "b", "c"])
    assert (done.output, done.state) == ([["a"], ["b"], ["c"]], {"notes": kept})


@dataclass
class Query:
    city: str
    days: int


def greet(ctx: Context):
    return "Hello"


def name_it(city: str):
    return city


@pytest.mark.parametrize(("first", "result"), [(greet, "Hello"), (name_it, "Leeds")])
def test_a_workflow_as_a_tool_takes_its_input_schema(thread_of, first, result):
    model = ScriptedModel([ToolCall("plan", {"city": "Leeds", "days": 2}), lambda request: request.prompt])
    tool = Workflow("plan", [("START", first)], input_schema=Query)
    assert thread_of(Agent("desk", model=model, tools=[tool])).run("Go.").output == result
    assert [*model.requests[0].tools["plan"].parameters_json_schema["properties"]] == ["city", "days"]
