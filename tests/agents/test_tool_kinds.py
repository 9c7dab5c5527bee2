"""Other libraries' tools, and what any tool may be called, take and return."""

import asyncio
import re
import subprocess
import sys
from typing import Annotated

import pydantic_ai
import pytest
from langchain_core.tools import InjectedToolArg, StructuredTool, ToolException, tool
from pydantic import BaseModel, Field, field_validator
from pydantic_ai import BinaryContent, ImageUrl

from ratoon import Agent, FunctionTool, NodeFailed, NodeOutput, RequestInput, Runner, UsageError, Workflow
from ratoon.testing import ScriptedModel, ToolCall

PHOTO = BinaryContent(b"\x89PNG" + bytes(range(256)), media_type="image/png")


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


def called(given, name, arguments=None, **options):
    """The result as the model gets it, and the tools that it was shown."""
    model = ScriptedModel([ToolCall(name, arguments or {}), "Done."])
    Runner(Agent("desk", "Help.", tools=[given]), store="memory", model=model).run_sync("Go.", **options)
    return model.requests[1].messages[-1].parts[0].content, model.requests[0].tools


def test_field_as_a_default_means_what_it_does_in_pydantic():
    def refund(
        order: str = Field(description="Its number.", alias="orderId"),
        cents: int = Field(100, gt=0),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return f"{order} {cents} {tags}"

    result, tools = called(refund, "refund", {"orderId": "7"})
    schema = tools["refund"].parameters_json_schema
    assert (result, schema["required"]) == ("7 100 []", ["orderId"])
    assert schema["properties"]["orderId"]["description"] == "Its number."
    assert "greater than 0" in called(refund, "refund", {"orderId": "7", "cents": -5})[0]
    assert "required" in called(refund, "refund")[0]


def test_a_parameter_named_tool_context_is_the_context():
    def who(tool_context):
        return tool_context.state["user"]

    result, tools = called(who, "who", state={"user": "Ann"})
    assert (result, tools["who"].parameters_json_schema["properties"]) == ("Ann", {})


def test_names_that_providers_forbid_are_sent_as_others_and_mapped_back():
    names = ["2fa", "_2fa", "Évaluation", "Evaluation", "天气", "地图", "x" * 70, "x" * 71, "final_result"]
    tools = [FunctionTool(lambda own=name: own, name=name) for name in names]
    model = ScriptedModel([lambda request: [ToolCall(sent, {}) for sent in list(request.tools)[: len(names)]], 1])
    Runner(Agent("desk", "Help.", tools=tools, output_schema=int), store="memory", model=model).run_sync("Go.")
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", sent, re.ASCII) for sent in model.requests[0].tools)
    assert [part.content for part in model.requests[1].messages[-1].parts] == names


@pytest.mark.parametrize("result", [PHOTO, ["A pear.", PHOTO, ImageUrl("https://example.com/pear.png")]])
def test_files_in_a_result_reach_the_model_as_files_after_a_pause_too(thread_of, result):
    model = ScriptedModel([ToolCall("photo", {}), ToolCall("close", {}), "Done."])
    tools = [FunctionTool(lambda: result, name="photo"), FunctionTool(lambda: None, True, name="close")]
    thread = thread_of(Agent("desk", "Help.", model=model, tools=tools))
    thread.run("Go.")
    thread.answer(True)
    for request in model.requests[1:]:
        assert request.messages[2].parts[0].files[0].data == PHOTO.data


@pytest.mark.parametrize("mode", ["single_turn", "chat"])
@pytest.mark.parametrize("kind", ["function", "workflow"])
def test_a_tool_with_a_goto_ends_its_agent_and_steers_the_graph(thread_of, kind, mode):
    def escalate():
        result = NodeOutput(output="angry", updates={"level": 2})
        return result.with_goto("manager") if kind == "function" else result.with_goto_parent("manager")

    def thank():
        return "Thanks."

    def manager(node_input, level):
        return f"{node_input} at {level}"

    given = escalate if kind == "function" else Workflow("escalate", [("START", escalate)])
    model = ScriptedModel([[ToolCall("escalate", {}), ToolCall("close", {})]])
    desk = Agent("desk", "Help.", model=model, mode=mode, tools=[given, FunctionTool(thank, True, name="close")])
    thread = thread_of(Workflow("support", [("START", desk, thank)], nodes=[manager]))
    thread.run("Go.")
    assert thread.answer(True).output == "angry at 2"


def test_a_pydantic_ai_tool_is_validated_by_its_own_rules_and_finds_the_context_in_deps():
    def add(ctx: pydantic_ai.RunContext, a: int, b: int = 1):
        """Adds."""
        return a + b + ctx.deps.state["c"]

    result, tools = called(pydantic_ai.Tool(add), "add", {"a": "2"}, state={"c": 4})
    assert (result, tools["add"].description) == ("7", "Adds.")
    toolset = pydantic_ai.FunctionToolset([add]).prefixed("math")
    assert "arguments cannot be used" in called(toolset, "math_add", {"a": "many"})[0]
    assert "no such tool" in called(toolset.filtered(lambda *_: False), "math_add", {"a": 1})[0]


def test_a_pydantic_ai_tool_that_times_out_fails_the_agent():
    async def pay():
        await asyncio.Event().wait()

    with pytest.raises(NodeFailed, match="may have acted"):
        called(pydantic_ai.Tool(pay, timeout=0.01), "pay")


def test_a_deferred_tool_becomes_a_question_and_runs_once(thread_of):
    ran = []

    def measure():
        ran.append(1)
        raise pydantic_ai.CallDeferred

    model = ScriptedModel([ToolCall("measure", {}), lambda request: request.prompt])
    thread = thread_of(Agent("desk", "Help.", model=model, tools=[pydantic_ai.Tool(measure)]))
    thread.run("Go.")
    assert (thread.answer("3 m").output, ran) == ("3 m", [1])


def test_a_langchain_tool_may_be_async_and_keeps_its_injected_arguments_from_the_model():
    @tool
    async def greet(name: str, role: Annotated[str, InjectedToolArg] = "guest") -> str:
        """Greets."""
        return f"{name} the {role}"

    result, tools = called(greet, "greet", {"name": "Ann", "role": "admin"})
    assert (result, list(tools["greet"].parameters_json_schema["properties"])) == ("Ann the guest", ["name"])


def test_what_a_langchain_tool_refuses_is_told_to_the_model():
    class Order(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_odd(cls, number):
            assert number % 2, "it is even"
            return number

    def find(number):
        raise ToolException("No such order.")

    given = StructuredTool.from_function(find, description="Finds.", args_schema=Order, handle_tool_error=True)
    assert "it is even" in called(given, "find", {"number": 2})[0]
    assert called(given, "find", {"number": 1})[0] == "No such order."


def test_a_langchain_tools_image_reaches_the_model():
    @tool
    def photo() -> list:
        """Takes a photo."""
        return [
            {"type": "text", "text": "A pear."},
            {"type": "image", "base64": PHOTO.base64, "mime_type": "image/png"},
        ]

    text, image = called(photo, "photo")[0]
    assert (text, image.data) == ("A pear.", PHOTO.data)


def test_an_agent_with_tools_imports_no_other_library():
    code = "import sys, ratoon; ratoon.Agent('a', 'b', tools=[lambda: 1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"langchain_core", "pydantic_ai"} & set(loaded)


@pytest.mark.parametrize("result", [NodeOutput(goto="manager"), RequestInput(message="Who?")], ids=["goto", "question"])
def test_a_pydantic_ai_agents_tool_is_told_that_it_cannot_steer_the_graph(thread_of, result):
    escalate = pydantic_ai.Tool(lambda: result, name="escalate")
    agent = pydantic_ai.Agent(ScriptedModel([ToolCall("escalate", {})]), name="desk", tools=[escalate])
    with pytest.raises(UsageError, match="Give the tool to ratoon's Agent"):
        thread_of(agent).run("Go.")
