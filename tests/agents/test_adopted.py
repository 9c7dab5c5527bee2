"""pydantic-ai's own agents as nodes."""

import asyncio
import datetime
import uuid

import pydantic_ai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import ModelRetry, RunContext

from ratoon import Context, NodeFailed, PydanticAgent, RetryConfig, node
from ratoon.testing import ScriptedModel, ToolCall


class Ticket(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    title: str


@pytest.mark.steady
def test_pauses_and_failures_repeat_no_request_and_no_tool(chain):
    ran = []
    calls = [ToolCall("file", {"title": "x"}), ToolCall("ask"), ToolCall("pay", {"amount": 5}), ToolCall("picky")]
    model = ScriptedModel([calls, ToolCall("flaky"), {"title": "done"}])
    agent = pydantic_ai.Agent(model, name="desk", output_type=Ticket, deps_type=Context)
    agent.instructions(lambda: f"It is {datetime.datetime.now()}.")

    @agent.tool_plain
    async def file(ticket: Ticket):
        await asyncio.sleep(0.03)
        ran.append("file")
        return ticket

    @agent.tool
    async def ask(ctx: RunContext[Context]):
        return await ctx.deps.ask("Which?")

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int):
        ran.append("pay")

    @agent.tool_plain
    def picky():
        ran.append("picky")
        raise ModelRetry("No.")

    @agent.tool_plain
    def flaky():
        ran.append("flaky")
        assert ran.count("flaky") > 1

    thread = chain(agent)
    assert thread.run("Help").questions[0].path == "w@1/desk@1/ask@1"
    assert thread.answer("red").questions[0].payload == {"amount": 5}
    with pytest.raises(NodeFailed, match="flaky@1"):
        thread.answer(True)
    done = thread.resume()
    assert (done.output.title, done.usage.requests, len(model.requests)) == ("done", 3, 3)
    assert ran == ["picky", "file", "pay", "flaky", "flaky"]


def test_a_refused_tool_does_not_run(chain):
    model = ScriptedModel([ToolCall("pay"), "fine"])
    agent = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(lambda: 1 / 0, name="pay", requires_approval=True)])
    thread = chain(node(agent, name="desk"))
    thread.run("Pay")
    assert thread.answer(False).output == "fine"
    assert "denied" in model.requests[1].prompt


def test_it_streams_takes_the_runners_model_and_is_retried_at_the_request(thread_of):
    model = ScriptedModel([ConnectionError(), ToolCall("mine"), "two words"])
    agent = pydantic_ai.Agent(deps_type=str)

    @agent.tool
    def mine(ctx: RunContext[str]):
        return ctx.deps

    adopted = PydanticAgent(agent, deps="secret", retry_config=RetryConfig(initial_delay=0))
    events = thread_of(adopted, model=model).events("Hi")
    assert [(e.path, e.data) for e in events if e.kind == "token"] == [("agent@1", "two"), ("agent@1", " words")]
    assert model.requests[2].prompt == "secret"
