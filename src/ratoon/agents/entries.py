"""Between the conversation's entries and pydantic-ai's messages. Whatever was stored, the messages can be sent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import PydanticSerializationError

from ratoon.agents.content import as_content
from ratoon.agents.sendable import mended
from ratoon.agents.sizes import has_files
from ratoon.agents.stopped import HELD, messages_until_stop
from ratoon.agents.tool_names import plain_name
from ratoon.ledger.conversation import Entry
from ratoon.values.attachments import content_in, stored_content

_CUT_OFF = "[This reply was cut off before it was finished.]"


def messages_in(entry: Entry, shows_tools: bool, working: Sequence[ModelMessage] | None = None) -> list[ModelMessage]:
    """`working` is what came between the entry's prompt and its reply, if that is at hand."""
    messages: list[ModelMessage] = []
    if entry.prompt is not None:
        messages.append(ModelRequest(parts=[UserPromptPart(content_in(entry.prompt) or "(no message)")]))
    if shows_tools and "stopped" in entry.notes:
        messages += map(with_fit_names, messages_until_stop(entry.notes["stopped"]))
    elif shows_tools and entry.working:
        messages += map(with_fit_names, working or _working_in(entry.working))
    if "held" in entry.notes and messages and isinstance(last := messages[-1], ModelRequest):
        messages[-1] = replace(last, parts=list(map(_without_result, last.parts)))
    if entry.reply is not None:
        reply = f"{entry.reply}\n{_CUT_OFF}".lstrip() if "stopped" in entry.notes else entry.reply
        messages.append(ModelResponse(parts=[TextPart(reply if reply.strip() else "(no reply)")]))
    return messages


def stored_working(messages: Sequence[Any]) -> Any:
    """pydantic-ai's JSON. Contents with files stand beside it, each with the places of its message and its part."""
    apart, plain = [], list(messages)
    for at, message in enumerate(messages):
        for place, part in enumerate(message.parts):
            if isinstance(part, ToolReturnPart | UserPromptPart) and has_files(part.content):
                apart.append([at, place, stored_content(as_content(part.content))])
                parts: list[Any] = [*plain[at].parts]
                parts[place] = replace(parts[place], content="")
                plain[at] = replace(message, parts=parts)
    try:
        written = ModelMessagesTypeAdapter.dump_json(plain, exclude_none=True)
    except PydanticSerializationError:  # A lone surrogate.
        written = ModelMessagesTypeAdapter.dump_json(mended(plain), exclude_none=True)
    return [written, apart] if apart else written


def _working_in(stored: Any) -> list[ModelMessage]:
    written, apart = stored if isinstance(stored, list) else (stored, ())
    messages: list[Any] = ModelMessagesTypeAdapter.validate_json(written)
    for at, place, content in apart:
        messages[at].parts[place].content = content_in(content)
    return messages


def _without_result(part: Any) -> Any:
    is_result = isinstance(part, ToolReturnPart)
    return ToolReturnPart(part.tool_name, HELD, part.tool_call_id, outcome=part.outcome) if is_result else part


def with_fit_names(message: Any) -> Any:
    """A model may call a tool by a name that its provider refuses to be sent, such as one with a dot in it."""
    parts = [with_fit_name(part) if part.part_kind in ("tool-call", "tool-return") else part for part in message.parts]
    return message if parts == message.parts else replace(message, parts=parts)


def with_fit_name(part: Any) -> Any:
    name = plain_name(part.tool_name) or "_"
    return part if name == part.tool_name else replace(part, tool_name=name)
