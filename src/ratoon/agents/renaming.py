"""A pydantic-ai agent's request under names that providers accept, and its reply under the agent's own.

Only the provider sees the other names. The agent's loop, its hooks and the record keep those that it was given.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    ToolAvailabilityDeltaPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model
from pydantic_ai.settings import ToolOrOutput

from ratoon.agents.model_hooks import Outgoing
from ratoon.agents.models import setting_of
from ratoon.agents.tool_names import is_accepted, plain_name, sent_names

_Message = TypeVar("_Message", bound=ModelMessage)
_NAMING = (ToolCallPart, ToolReturnPart, RetryPromptPart)


def as_sent(given: Outgoing, model: Model) -> tuple[Outgoing, dict[str, str]]:
    """The request to send, and for each tool's name in it that is not the agent's own, the one that is."""
    parameters = given.parameters
    if (output := parameters.output_object) and output.name and (name := plain_name(output.name)) != output.name:
        parameters = replace(parameters, output_object=replace(output, name=name))
        given = replace(given, parameters=parameters)
    # The result of a search for tools names them too, in a form that differs by provider.
    searched = {tool.name for tool in parameters.function_tools if tool.defer_loading}
    if all(map(is_accepted, own := set(_names_in(given)) - searched)):
        return given, {}
    names = {name: sent for name, sent in sent_names(own, searched.__contains__).items() if sent != name}

    def of(name: str) -> str:
        return names.get(name, name)

    parameters = replace(
        parameters,
        function_tools=[replace(tool, name=of(tool.name)) for tool in parameters.function_tools],
        output_tools=[replace(tool, name=of(tool.name)) for tool in parameters.output_tools],
        revealed_tool_names=set(map(of, parameters.revealed_tool_names)),
        introduced_tool_names=set(map(of, parameters.introduced_tool_names)),
    )
    settings = dict(given.settings)
    match setting_of(model, settings, "tool_choice"):
        case list(chosen):
            settings["tool_choice"] = list(map(of, chosen))
        case ToolOrOutput(function_tools=chosen):
            settings["tool_choice"] = ToolOrOutput(list(map(of, chosen)))
    messages = [renamed(message, names) for message in given.messages]
    outgoing = replace(given, messages=messages, settings=settings, parameters=parameters)
    return outgoing, {sent: name for name, sent in names.items()}


def renamed(message: _Message, names: Mapping[str, str]) -> _Message:
    parts: Any = [_renamed_part(part, names) for part in message.parts]
    return replace(message, parts=parts)


def _renamed_part(part: Any, names: Mapping[str, str]) -> Any:
    if isinstance(part, _NAMING) and part.tool_name is not None and part.tool_name in names:
        return replace(part, tool_name=names[part.tool_name])
    if isinstance(part, ToolAvailabilityDeltaPart):
        added, removed = ([names.get(name, name) for name in each] for each in (part.tools_added, part.tools_removed))
        return replace(part, tools_added=added, tools_removed=removed)
    return part


def _names_in(outgoing: Outgoing) -> Iterator[str]:
    """Providers also check the earlier calls of tools that are not on offer any more."""
    yield from (tool.name for tool in (*outgoing.parameters.function_tools, *outgoing.parameters.output_tools))
    for message in outgoing.messages:
        if isinstance(message, ModelResponse):
            yield from (part.tool_name for part in message.parts if isinstance(part, ToolCallPart))
