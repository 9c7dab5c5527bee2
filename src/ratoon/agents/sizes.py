"""About how many tokens messages take, and how to make them take fewer. No tokenizer serves all models offline."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
    is_multi_modal_content,
)

_BYTES_PER_TOKEN, _TOKENS_PER_PART, _TOKENS_PER_FILE = 4, 4, 1_500
SHORTEST_CLIP = 50
"""In tokens."""


def tokens_in(messages: Iterable[ModelMessage]) -> int:
    parts = (part for message in messages for part in message.parts)
    return sum(
        _TOKENS_PER_PART + tokens_of(part.args if isinstance(part, ToolCallPart) else getattr(part, "content", ""))
        for part in parts
    )


def tokens_of(content: Any) -> int:
    if isinstance(content, str):
        return len(content if content.isascii() else content.encode(errors="replace")) // _BYTES_PER_TOKEN
    if isinstance(content, list | tuple):
        return sum(map(tokens_of, content))
    if isinstance(content, BinaryContent) and content.media_type.startswith("text/"):
        return len(content.data) // _BYTES_PER_TOKEN
    return _TOKENS_PER_FILE if is_multi_modal_content(content) else tokens_of(str(content))


def has_files(content: Any) -> bool:
    return any(map(is_multi_modal_content, content if isinstance(content, list | tuple) else [content]))


def as_words(content: Any) -> str:
    """With a note in place of each file."""
    parts = content if isinstance(content, list | tuple) else [content]
    return "\n".join("[A file is left out here.]" if is_multi_modal_content(each) else str(each) for each in parts)


def clipped(content: Any, tokens: int) -> Any:
    """Its beginning and its end, if it is longer than that."""
    if tokens_of(content) <= tokens:
        return content
    if (size := tokens_of(text := as_words(content))) <= tokens:
        return text
    half = max(len(text) * tokens // size // 2, 1)
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out here.]\n{text[-half:]}"


def without_files(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    return _changed(
        messages, (UserPromptPart, ToolReturnPart), lambda each: as_words(each) if has_files(each) else each
    )


def with_results_clipped(messages: Sequence[ModelMessage], tokens: int) -> list[ModelMessage]:
    """Cuts the longest results of tools to one length, at which all the messages take about that many tokens."""
    results = (part for message in messages for part in message.parts if isinstance(part, ToolReturnPart))
    sizes = sorted(tokens_of(part.content) for part in results)
    room = tokens - tokens_in(messages) + sum(sizes)
    for done, size in enumerate(sizes):
        if size > (share := max(room // (len(sizes) - done), SHORTEST_CLIP)):
            return _changed(messages, (ToolReturnPart,), lambda content: clipped(content, share))
        room -= size
    return list(messages)


def _changed(messages: Sequence[ModelMessage], kinds: Any, change: Any) -> list[ModelMessage]:
    def changed(part: Any) -> Any:
        is_same = not isinstance(part, kinds) or (content := change(part.content)) is part.content
        return part if is_same else replace(part, content=content)

    return [
        replace(each, parts=list(map(changed, each.parts))) if isinstance(each, ModelRequest) else each
        for each in messages
    ]
