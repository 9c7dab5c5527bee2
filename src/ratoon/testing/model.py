"""A model that says what it is told to."""

import os
import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

from ratoon.agents.prompts import as_text
from ratoon.agents.requests import current_request
from ratoon.errors import UsageError
from ratoon.testing.script import ToolCall, given_replies
from ratoon.values.json.outward import revealed


@dataclass(frozen=True)
class ScriptedRequest:
    """One request, as the model got it."""

    instruction: str | None
    prompt: str
    """What was new in it: the user's message, or the results of tools."""
    messages: list[ModelMessage]
    """The whole conversation, as pydantic-ai's messages."""
    tools: dict[str, ToolDefinition] = field(repr=False)


class ScriptedModel(FunctionModel):
    """Gives its replies in order, and keeps the `requests` that it got::

        model = ScriptedModel([ToolCall("lookup", {"order": 7}), "It ships today."])

    A str is text, and a dict or other value is structured output. A `ToolCall`, or a list of them, calls tools.
    An exception is raised, and a function gets the request and returns any of these.
    With the `model_name` of a real model, its requests have that model's price.
    """

    def __init__(self, replies: Iterable[Any], *, model_name: str = "scripted") -> None:
        if isinstance(replies, str | dict):
            raise UsageError(f"ScriptedModel takes a list of replies: `ScriptedModel([{replies!r}])`.")
        super().__init__(self._whole, stream_function=self._in_pieces, model_name=model_name)
        self._replies = iter(replies)
        self.requests: list[ScriptedRequest] = []

    async def _whole(self, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        new = [part for part in messages[-1].parts if isinstance(part, UserPromptPart | ToolReturnPart)]
        prompt = "\n".join(as_text(part.content) for part in new)
        tools = {tool.name: tool for tool in info.function_tools}
        self.requests.append(request := ScriptedRequest(info.instructions, prompt, list(messages), tools))
        given, key = given_replies.get(), current_request.get()
        if given is None or key is None:
            reply = next(self._replies, None)
        elif (reply := given.get(key)) is None:
            reply = given[key] = next(self._replies, None)
        if reply is None:
            raise UsageError(f"The ScriptedModel has no reply left for request {len(self.requests)}: {prompt!r:.200}")
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, BaseException):
            raise reply
        usage = RequestUsage(input_tokens=len(f"{info.instructions or ''} {prompt}".split()), output_tokens=1)
        return ModelResponse(parts=_parts(reply, info), usage=usage)

    async def _in_pieces(self, messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
        for index, part in enumerate((await self._whole(messages, info)).parts):
            if isinstance(part, ToolCallPart):
                yield {index: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}
            elif isinstance(part, TextPart):
                for word in re.findall(r"\s*\S+|\s+", part.content) or [""]:
                    yield word


def _parts(reply: Any, info: AgentInfo) -> list[TextPart | ToolCallPart]:
    calls = reply if isinstance(reply, list) else [reply]
    if calls and all(isinstance(call, ToolCall) for call in calls):
        return [ToolCallPart(call.name, _written(call.args), f"call_{os.urandom(6).hex()}") for call in calls]
    if info.output_tools and isinstance(revealed(reply, by_alias=True), dict):
        return [ToolCallPart(info.output_tools[0].name, _written(reply))]
    return [TextPart(_written(reply))]


def _written(value: Any) -> str:
    """A model writes what a class reads, so an object in a script arrives whole."""
    return as_text(revealed(value, by_alias=True))
