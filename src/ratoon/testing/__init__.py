"""What you need to test your own workflows."""

from typing import TYPE_CHECKING, Any

from ratoon.testing.clock import Clock
from ratoon.testing.crashes import CrashUnsafe, check_crash_safety
from ratoon.testing.harness import Harness
from ratoon.testing.rerun_results import Difference, Rerun, Unrecorded
from ratoon.testing.reruns import ExportDiffers, check_export, rerun
from ratoon.testing.script import ToolCall

if TYPE_CHECKING:
    from ratoon.testing.model import ScriptedModel

__all__ = [
    "Clock",
    "CrashUnsafe",
    "Difference",
    "ExportDiffers",
    "Harness",
    "Rerun",
    "ScriptedModel",
    "ToolCall",
    "Unrecorded",
    "check_crash_safety",
    "check_export",
    "rerun",
]


def __getattr__(name: str) -> Any:
    if name != "ScriptedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ratoon.testing.model import ScriptedModel  # It needs pydantic-ai, which is slow to import.

    return ScriptedModel
