"""Text that no request can carry, such as a file name that is not UTF-8, is mended on its way to the model.

Otherwise one such tool result in a chat would fail every later turn.
"""

import json
import re
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar
from uuid import uuid4

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, UserPromptPart

T = TypeVar("T")
_HAS_SURROGATE = re.compile("[\ud800-\udfff]").search
_FOR_BLANK = {TextPart: "", UserPromptPart: "(no text)"}
"""Anthropic refuses text that is only white space. pydantic-ai leaves an empty part out."""


def sendable(messages: list[ModelMessage], sound: int = 0) -> list[ModelMessage]:
    """The first `sound` of them have been through here before."""
    result = messages
    for index, message in enumerate(messages[sound:], sound):
        for part in message.parts:
            said = getattr(part, "content", None)
            if type(said) is str and said.isascii() and "\0" not in said and not said.isspace():
                continue
            if _is_blank(part) or not _is_sound(getattr(part, "args", None) if said is None else said):
                result = messages.copy() if result is messages else result
                parts: Any = [_filled(each) if _is_blank(each) else each for each in message.parts]
                result[index] = mended(replace(message, parts=parts))
                break
    return result


def with_sound_calls(reply: ModelResponse) -> ModelResponse:
    """Each tool call gets an id of its own, and arguments that can be read back from the record.

    The SDKs pass on whatever a server sent, and a provider refuses a history in which two calls share an id.
    """
    parts: list[Any] = [*reply.parts]
    taken: set[str] = set()
    for at, part in enumerate(parts):
        if not isinstance(part, ToolCallPart):
            continue
        if not part.tool_call_id or part.tool_call_id in taken or not _is_sound(part.tool_call_id):
            parts[at] = replace(part, tool_call_id=f"call_{uuid4().hex}")
        taken.add(part.tool_call_id)
        if not isinstance(part.args, str | dict | None):
            parts[at] = replace(parts[at], args=json.dumps(part.args))
    return reply if parts == reply.parts else replace(reply, parts=parts)


def _is_blank(part: Any) -> bool:
    return type(part) in _FOR_BLANK and isinstance(part.content, str) and part.content.isspace()


def _filled(part: Any) -> Any:
    return replace(part, content=_FOR_BLANK[type(part)])


def _is_sound(value: Any) -> bool:
    found = [value]
    for each in found:
        if each is None:
            continue
        if isinstance(each, str):
            if "\0" in each or (not each.isascii() and _HAS_SURROGATE(each)):
                return False
        elif isinstance(each, list | tuple):
            found += each
        elif isinstance(each, dict):
            found += each
            found += each.values()
        elif _has_fields(each):
            found += vars(each).values()
    return True


def _has_fields(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")


def mended(value: T, nul: str = "\ufffd") -> T:
    """The value itself if nothing in it needs mending, and else a copy."""
    if _is_sound(value):
        return value
    new: Any
    if isinstance(value, str):  # Two halves of one character that arrived apart are joined.
        new = value.replace("\0", nul).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    elif isinstance(value, list | tuple):
        new = [mended(each, nul) for each in value]
    elif isinstance(value, dict):
        new = {mended(key, nul): mended(each, nul) for key, each in value.items()}
    else:
        vars(new := copy(value)).update(mended(vars(value), nul))
    return new  # type: ignore[no-any-return]
