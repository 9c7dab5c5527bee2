"""A tool call in a model's script."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A reply of a `ScriptedModel` that calls a tool."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
