"""A value as a model is sent it: text, and files as the images and documents that they are."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    MULTI_MODAL_CONTENT_TYPES,
    BinaryContent,
    CachePoint,
    DocumentUrl,
    TextContent,
    UserContent,
)

from ratoon.agents.prompts import as_text
from ratoon.values.json.outward import jsonable, objects_in

_PARTS: Any = (*MULTI_MODAL_CONTENT_TYPES, TextContent, CachePoint)
TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/toml")


def as_content(value: Any) -> str | list[UserContent]:
    """Text, unless the value holds files. A file inside a dict or an object is named there, and follows the text."""
    if type(value) is str:
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, _PARTS) for item in items):
        return parts if len(parts := _text_and_files(value)) > 1 else as_text(parts[0])
    # Some providers refuse an empty text.
    return [
        part
        for item in items
        for part in ([_readable(item)] if isinstance(item, _PARTS) else _text_and_files(item))
        if part
    ]


def label_of(name: str) -> str:
    return f"This is file {name}:"


def _readable(part: Any) -> Any:
    """Anthropic takes CSV, Markdown or JSON only as plain text, which every provider reads."""
    if isinstance(part, BinaryContent) and part.media_type.startswith(TEXT_TYPES):
        return replace(part, media_type="text/plain")
    with suppress(ValueError):  # A URL may not tell its type.
        if isinstance(part, DocumentUrl) and part.media_type.startswith(TEXT_TYPES):
            return replace(part, _media_type="text/plain")
    return part


def as_text_apart(files: list[UserContent], value: Any) -> str:
    """For where only text can stand. The value's files are named in it, and added to `files`."""
    if type(value) is str:
        return value
    text, *found = _text_and_files(value)
    files += found
    return str(text)


def _text_and_files(value: Any) -> list[UserContent]:
    """The files are looked for in the value's JSON, so that one in a field that its class hides is not sent."""
    files: list[Any] = [each for each in objects_in(value) if isinstance(each, MULTI_MODAL_CONTENT_TYPES)]
    if not files:
        return [as_text(value)]
    held: dict[tuple[str, str], list[Any]] = {}
    for file in files:
        held.setdefault((file.kind, file.identifier), []).append(file)
    shown: dict[str, Any] = {}

    def named(plain: Any) -> Any:
        if isinstance(plain, list):
            return list(map(named, plain))
        if not isinstance(plain, dict):
            return plain
        if not (namesakes := held.get((str(plain.get("kind")), str(plain.get("identifier"))))):
            return {name: named(item) for name, item in plain.items()}
        at = next((at for at, file in enumerate(namesakes) if jsonable(file) == plain), 0) if namesakes[1:] else 0
        shown[name := namesakes[at].identifier + (f" ({at + 1})" if at else "")] = namesakes[at]
        return f"See file {name}."

    text = as_text(named(jsonable(value)))
    return [text, *(part for name, file in shown.items() for part in (label_of(name), _readable(file)))]
