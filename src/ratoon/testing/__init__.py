"""What you need to test your own workflows."""

from typing import TYPE_CHECKING, Any

from ratoon.testing.clock import Clock
from ratoon.testing.crashes import CrashUnsafe, check_crash_safety
from ratoon.testing.harness import Harness
from ratoon.testing.script import ToolCall

if TYPE_CHECKING:
    from ratoon.testing.model import ScriptedModel

__all__ = ["Clock", "CrashUnsafe", "Harness", "ScriptedModel", "ToolCall", "check_crash_safety"]


def __getattr__(name: str) -> Any:
    if name != "ScriptedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ratoon.testing.model import ScriptedModel  # It needs pydantic-ai, which is slow to import.

    return ScriptedModel
