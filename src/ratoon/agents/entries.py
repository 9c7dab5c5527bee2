"""Between the conversation's entries and pydantic-ai's messages. Whatever was stored, the messages can be sent."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_core import PydanticSerializationError

from ratoon.agents.content import as_content
from ratoon.agents.prompts import sendable
from ratoon.agents.sizes import has_files
from ratoon.agents.stopped import messages_until_stop
from ratoon.ledger.conversation import Entry
from ratoon.values.attachments import content_in, stored_content
from ratoon.values.json.outward import jsonable

_CUT_OFF = "[This reply was cut off before it was finished.]"
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def messages_in(entry: Entry, shows_tools: bool, working: Sequence[ModelMessage] | None = None) -> list[ModelMessage]:
    """`working` is what came between the entry's prompt and its reply, if that is at hand."""
    messages: list[ModelMessage] = []
    if entry.prompt is not None:
        prompt = sendable(entry.prompt) if isinstance(entry.prompt, str) else content_in(entry.prompt)
        messages.append(ModelRequest(parts=[UserPromptPart(_or_else(prompt, "(no message)"))]))
    if shows_tools and "stopped" in entry.notes:
        messages += map(_mended, messages_until_stop(entry.notes["stopped"]))
    elif shows_tools and entry.working:
        messages += map(_mended, working or _working_in(entry.working))
    if entry.reply is not None:
        reply = f"{entry.reply}\n{_CUT_OFF}".lstrip() if "stopped" in entry.notes else entry.reply
        messages.append(ModelResponse(parts=[TextPart(_or_else(sendable(reply), "(no reply)"))]))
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
        data = ModelMessagesTypeAdapter.dump_python(plain, exclude_none=True)
        written = sendable(json.dumps(jsonable(data), ensure_ascii=False)).encode()
    return [written, apart] if apart else written


def _working_in(stored: Any) -> list[ModelMessage]:
    written, apart = stored if isinstance(stored, list) else (stored, ())
    messages: list[Any] = ModelMessagesTypeAdapter.validate_json(written)
    for at, place, content in apart:
        messages[at].parts[place].content = content_in(content)
    return messages


def _or_else(content: Any, instead: str) -> Any:
    """Some providers refuse a text that is blank."""
    return instead if not content or (isinstance(content, str) and content.isspace()) else content


def _mended(message: Any) -> Any:
    """A model may write what its provider refuses to be sent: a blank text, or a tool's name with a dot in it."""
    parts: list[Any] = []
    for part in message.parts:
        if part.part_kind in ("tool-call", "tool-return"):
            if (name := _NOT_IN_A_NAME.sub("_", part.tool_name)[:64] or "_") != part.tool_name:
                part = replace(part, tool_name=name)
            if isinstance(part, ToolCallPart) and isinstance(part.args, str) and not part.args.isascii():
                part = replace(part, args=sendable(part.args))
        elif isinstance(part, TextPart) and not (part.content.isascii() and part.content.strip()):
            part = replace(part, content=_or_else(sendable(part.content), "..."))
        parts.append(part)
    if not parts and isinstance(message, ModelResponse):
        parts = [TextPart("(no reply)")]
    return message if parts == message.parts else replace(message, parts=parts)
