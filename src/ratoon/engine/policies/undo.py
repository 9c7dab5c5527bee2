"""A node's `undo`. When it runs is up to `engine.undoing`."""

from dataclasses import replace
from types import FunctionType
from typing import Any

from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.execution import Settings
from ratoon.engine.runnable import Runnable
from ratoon.engine.undo_search import BY_LABEL
from ratoon.engine.undoing import Undoer
from ratoon.errors import UsageError


class Undo:
    """The function, or the node, that undoes a finished call of one node."""

    def __init__(self, given: Any) -> None:
        self._given, function = given, getattr(given, "func", None) if hasattr(given, "name") else given
        named: Any = function if hasattr(function, "__qualname__") else type(given)
        self.label = f"{named.__module__}:{named.__qualname__}"
        if type(function) is FunctionType and "<" not in self.label and not function.__closure__:
            BY_LABEL[self.label] = self

    def admit(self, call: Call) -> None:
        """Before each call of the node."""
        execution = call.execution
        if execution.is_aside:  # What an undo calls is not undone in turn.
            return
        is_below_queued = execution.turn.origin and call.depth > 1
        if is_below_queued or any(each.node.queue for each in call.ancestors()):
            raise UsageError(
                f"{call} has an undo, but a node above it runs on a queue, in a thread of its own, which ends before "
                "its caller can fail. Give the undo to the node that has the queue, or the queue to this node."
            )
        if not execution.turn.origin:  # Its caller has a stand-in for it, and undoes that.
            call.depends_on(OUTSIDE)  # A cached parent would hand out a result that has been undone.
            Undoer.of(execution)

    def runnable(self, settings: Settings) -> Runnable:
        node: Runnable = settings.resolve(self._given)
        node = replace(node, rerun_on_resume=node.rerun_on_resume or node.has_context)
        return settings.substitute(node) if settings.substitute else node
