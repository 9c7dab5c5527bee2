"""A message with files as plain data, in which a file's bytes stay bytes and so are stored once for the thread."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.messages import CachePoint, MultiModalContent, TextContent, is_multi_modal_content

_FILE: TypeAdapter[MultiModalContent] = TypeAdapter(MultiModalContent)


def stored_content(content: str | Sequence[Any]) -> str | list[Any]:
    """Without cache points, of which a provider takes only a few in one request."""
    if isinstance(content, str):
        return content
    return [_stored_part(part) for part in content if not isinstance(part, CachePoint)]


def _stored_part(part: Any) -> Any:
    if is_multi_modal_content(part):
        return {name.lstrip("_"): value for name, value in vars(part).items() if value is not None}
    return part.content if isinstance(part, TextContent) else part


def content_in(stored: str | Sequence[Any]) -> str | list[Any]:
    if isinstance(stored, str):
        return stored
    return [_FILE.validate_python(part) if isinstance(part, dict) else part for part in stored]
