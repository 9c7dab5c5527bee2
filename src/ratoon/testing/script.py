"""What a `ScriptedModel` shares with code that must not import pydantic-ai, which is slow to import."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

given_replies: ContextVar[dict[object, Any] | None] = ContextVar("given_replies", default=None)
"""What scripted models have said during a crash check, which makes each request many times over."""


@dataclass(frozen=True)
class ToolCall:
    """A reply of a `ScriptedModel` that calls a tool."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
