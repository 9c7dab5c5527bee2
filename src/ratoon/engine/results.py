"""What a node can return or yield, besides a plain value."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ratoon.engine.lanes import lane_owner
from ratoon.graph.targets import Routes, Target, target_names
from ratoon.ledger.events import StreamEvent
from ratoon.state.places import Stack, stack_at


@dataclass(slots=True, kw_only=True)
class Event:
    """Any of: the node's output, writes to state, the route to take, and a message for whoever listens."""

    output: Any = None
    state: Mapping[str, Any] | None = None
    route: Routes | None = None
    message: Any = None
    _made_at: Stack = field(default=(), init=False, repr=False, compare=False)
    """In a node that may run again, this tells an increment that it repeats from an equal one."""

    def __post_init__(self) -> None:
        if self.state and lane_owner.get():
            self._made_at = stack_at(sys._getframe(2))


@dataclass(slots=True)
class RequestInput:
    """Pauses the node with a question.

    The answer becomes the node's output or, with `rerun_on_resume=True`, is in
    `ctx.resume_inputs[interrupt_id]` when the node runs again. `response_schema` is a type or a JSON Schema.
    """

    message: str | None = None
    payload: Any = field(default=None, kw_only=True)
    response_schema: Any = field(default=None, kw_only=True)
    interrupt_id: str | None = field(default=None, kw_only=True)
    to: str | None = field(default=None, kw_only=True)
    """The role that may answer."""


@dataclass(slots=True)
class NodeOutput:
    """A node's whole result, built step by step. Each `with_` method changes it and returns it::

    return NodeOutput().with_update("reason", "unsure").with_goto("escalate")
    """

    output: Any = None
    updates: dict[str, Any] = field(default_factory=dict)
    interrupt: RequestInput | None = None
    events: list[StreamEvent] = field(default_factory=list)
    goto: Target | Iterable[Target] | None = None
    goto_parent: Target | Iterable[Target] | None = None
    _outputs_none: bool = field(default=False, init=False, repr=False)
    """Tells `with_output(None)` from no output."""
    _made_at: dict[str, Stack] = field(default_factory=dict, init=False, repr=False, compare=False)
    """As in `Event`, for each update."""

    def __post_init__(self) -> None:
        self.updates, self.events = dict(self.updates), list(self.events)
        self.goto, self.goto_parent = target_names(self.goto), target_names(self.goto_parent)
        if self.updates and lane_owner.get():
            self._made_at = dict.fromkeys(self.updates, stack_at(sys._getframe(2)))

    @classmethod
    def interrupted(cls, message: str, data: Any = None) -> Self:
        """A result that pauses with a question, whose payload is `data`."""
        return cls(interrupt=RequestInput(message, payload=data))

    def with_output(self, output: Any) -> Self:
        self.output, self._outputs_none = output, output is None
        return self

    def with_update(self, key: str, value: Any) -> Self:
        self.updates[key] = value
        if lane_owner.get():
            self._made_at[key] = stack_at(sys._getframe(1))
        return self

    def with_updates(self, updates: Mapping[str, Any]) -> Self:
        self.updates.update(updates := dict(updates))
        if lane_owner.get():
            self._made_at |= dict.fromkeys(updates, stack_at(sys._getframe(1)))
        return self

    def with_interrupt(self, request: RequestInput) -> Self:
        self.interrupt = request
        return self

    def with_event(self, event: StreamEvent) -> Self:
        self.events.append(event)
        return self

    def with_goto(self, *targets: Target | Iterable[Target]) -> Self:
        """Goes on at these nodes instead of along the declared edges. `END` stops the branch."""
        self.goto = target_names(targets)
        return self

    def with_goto_parent(self, *targets: Target | Iterable[Target]) -> Self:
        """Ends this node's graph. Its parent goes on at these nodes."""
        self.goto_parent = target_names(targets)
        return self
