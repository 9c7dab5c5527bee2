"""Tools that have an undo, with hooks and in a conversation."""

import pydantic_ai
import pytest

from ratoon import Agent, Context, FunctionTool, PydanticAgent, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall

CARD = "4111-1111"


def pay():
    return "paid"


def booking(kind, log, *replies, **options):
    """An agent whose tool `book` has an undo, or a step with one. Its tool `pay` waits for a person."""

    def book(ctx: Context):
        ctx.state["seat"] = seat = len(log)
        log.append(f"book {seat}")
        return {"seat": seat, "card": CARD}

    def release(node_input, seat):
        log.append(f"release {node_input['seat']} {seat}")

    async def theirs(ctx: pydantic_ai.RunContext[Context]):
        return await ctx.deps.run_node(step)

    step, model = node(book, undo=release), ScriptedModel(replies)
    if kind == "theirs":
        tools = [pydantic_ai.Tool(theirs, name="book"), pydantic_ai.Tool(pay, requires_approval=True)]
        return PydanticAgent(pydantic_ai.Agent(model, name="desk", tools=tools, deps_type=Context), **options)
    tool = step if kind == "function" else Workflow("book", [("START", step)])
    return Agent("desk", model=model, tools=[tool, FunctionTool(pay, True)], **options)


def hide(ctx, name, arguments, result):
    return f"seat {result['seat']}"


@pytest.mark.parametrize("kind", ["workflow", "theirs"])
def test_a_cancel_undoes_a_tool_whose_result_a_hook_has_replaced(thread_of, kind):
    log = []
    thread = thread_of(booking(kind, log, ToolCall("book"), ToolCall("pay"), after_tool=hide))
    thread.run("Go.")
    assert thread.with_runner(lambda runner: runner.cancel(thread.id)).status == "cancelled"
    assert log == ["book 0", "release 0 0"]
