"""A listener that obeys `void` events ends up with the text that counts."""

import asyncio

import pydantic_ai
import pytest
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent, FunctionTool, RetryConfig
from ratoon.testing import ScriptedModel, ToolCall


def shown(events):
    text = ""
    for event in events:
        if event.kind == "token":
            text += event.data
        elif event.kind == "void":
            assert event.name == "desk" and text.endswith(event.data)
            text = text.removesuffix(event.data)
    return text


def test_a_reply_that_the_schema_sends_back_is_voided_once(thread_of):
    model = ScriptedModel(["It is seven", ToolCall("check"), "7"])
    thread = thread_of(
        Agent("desk", model=model, output_schema=int, tools=[FunctionTool(lambda: 1, True, name="check")])
    )
    events = thread.events("How many?")
    events += thread.events(answers={events[-1].data.questions[0].id: True})
    assert shown(events) == "7"


def test_a_reply_that_a_validator_sends_back_is_voided(thread_of):
    theirs = pydantic_ai.Agent(ScriptedModel(["Go away", "Welcome in"]), name="desk")

    @theirs.output_validator
    def polite(text: str) -> str:
        if "away" in text:
            raise pydantic_ai.ModelRetry("Be polite.")
        return text

    assert shown(thread_of(theirs).events("Hi")) == "Welcome in"


@pytest.mark.parametrize("mode", ["chat", "single_turn"])
def test_the_pieces_of_a_request_that_is_retried_are_voided(thread_of, desk, mode):
    outages = [ModelConnectionError("m", "Lost.")]

    async def pieces(messages, info):
        yield "It is"
        if outages:
            raise outages.pop()
        yield " in Leeds."

    agent = desk(mode=mode, retry_config=RetryConfig(initial_delay=0))
    assert shown(thread_of(agent, model=FunctionModel(stream_function=pieces)).events("Where?")) == "It is in Leeds."


def test_text_that_came_with_a_tool_call_stands(thread_of, desk):
    async def pieces(messages, info):
        yield "Done." if messages[1:] else "Looking. "
        if not messages[1:]:
            yield {1: pydantic_ai.models.function.DeltaToolCall("look", "{}")}

    def look():
        return "found"

    events = thread_of(desk(tools=[look]), model=FunctionModel(stream_function=pieces)).events("Where?")
    assert shown(events) == "Looking. Done."


@pytest.mark.parametrize("mode", ["chat", "single_turn"])
@pytest.mark.steady
def test_the_pieces_before_an_agents_timeout_are_voided(thread_of, desk, mode):
    stalls = [True]

    async def pieces(messages, info):
        yield "It is"
        if stalls and stalls.pop():
            await asyncio.Event().wait()
        yield " in Leeds."

    agent = desk(mode=mode, timeout=0.3, retry_config=RetryConfig(max_attempts=100, initial_delay=0))
    events = thread_of(agent, model=FunctionModel(stream_function=pieces)).events("Where?")
    assert shown(events) == "It is in Leeds."


def test_the_pieces_of_a_model_that_another_stands_in_for_are_voided(thread_of, desk):
    starts = ["No idea"]

    async def first(messages, info):
        if starts:
            yield starts.pop()
        raise ModelConnectionError("m", "Lost.")

    model = FallbackModel(FunctionModel(stream_function=first), ScriptedModel(["In Leeds."]))
    assert (
        shown(thread_of(desk(retry_config=RetryConfig(initial_delay=0)), model=model).events("Where?")) == "In Leeds."
    )


def test_a_reply_that_a_fallback_passes_over_counts_no_more_for_being_listened_to(thread_of, desk):
    def is_useless(reply: pydantic_ai.ModelResponse) -> bool:
        return reply.text == "No idea"

    model = FallbackModel(ScriptedModel(["No idea"]), ScriptedModel(["In Leeds."]), fallback_on=is_useless)
    events = thread_of(desk(), model=model).events("Where?")
    assert shown(events) == events[-1].data.output == "In Leeds."
