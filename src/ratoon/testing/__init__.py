"""What you need to test your own workflows."""

from typing import TYPE_CHECKING, Any

from ratoon.testing.calls import ToolCall

if TYPE_CHECKING:
    from ratoon.testing.model import ScriptedModel

__all__ = ["ScriptedModel", "ToolCall"]


def __getattr__(name: str) -> Any:
    if name != "ScriptedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ratoon.testing.model import ScriptedModel  # It needs pydantic-ai, which is slow to import.

    return ScriptedModel
