"""What a node can return or yield, besides a plain value."""

import functools
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, Self, overload

from ratoon.graph.targets import Routes, Target, target_names
from ratoon.ledger.events import StreamEvent
from ratoon.state.code_places import Stack, stack_at


@dataclass(slots=True, kw_only=True)
class Event:
    """Any of: the node's output, writes to state, the route to take, and a message for whoever listens."""

    output: Any = None
    state: Mapping[str, Any] | None = None
    route: Routes | None = None
    message: Any = None
    partial: bool | None = False
    """Whether the message is a piece of a text. That goes to listeners as a `token` event, and is not stored."""
    _made_at: Stack = field(default=(), init=False, repr=False, compare=False)
    """If the node runs again, this tells an increment that it repeats from an equal one."""

    def __post_init__(self) -> None:
        if self.state:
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


class Interrupt(RequestInput):
    """The question of a node that has not done its work yet, and so runs again after the answer."""

    __slots__ = ()


class _MakesInterrupt(Protocol):
    def __call__(self, message: str) -> "NodeOutput": ...


class _InterruptField:
    """`NodeOutput.interrupt(message)` on the class, and the field on an instance."""

    def __init__(self, slot: Any) -> None:
        self._slot = slot

    @overload
    def __get__(self, result: None, cls: "type[NodeOutput]") -> _MakesInterrupt: ...
    @overload
    def __get__(self, result: "NodeOutput", cls: "type[NodeOutput]") -> RequestInput | None: ...
    def __get__(self, result: Any, cls: Any = None) -> Any:
        return functools.partial(cls.interrupt_with_data, data=None) if result is None else self._slot.__get__(result)

    def __set__(self, result: "NodeOutput", request: RequestInput | None) -> None:
        self._slot.__set__(result, request)


@dataclass(slots=True)
class NodeOutput:
    """A node's whole result, built step by step. Each `with_` method changes it and returns it::

    return NodeOutput().with_update("reason", "unsure").with_goto("escalate")
    """

    output: Any = None
    updates: dict[str, Any] = field(default_factory=dict)
    if TYPE_CHECKING:
        interrupt: _InterruptField = _InterruptField(None)
    else:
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
        if self.updates:
            self._made_at = dict.fromkeys(self.updates, stack_at(sys._getframe(2)))

    @classmethod
    def interrupt_with_data(cls, message: str, data: Any) -> Self:
        """Pauses with a question whose payload is `data`. `NodeOutput.interrupt(message)` has none.

        The node runs again after the answer, which is then in `ctx.resume_inputs`.
        """
        return cls(interrupt=Interrupt(message, payload=data))

    def with_output(self, output: Any) -> Self:
        self.output, self._outputs_none = output, output is None
        return self

    def with_update(self, key: str, value: Any) -> Self:
        self.updates[key] = value
        self._made_at[key] = stack_at(sys._getframe(1))
        return self

    def with_updates(self, updates: Mapping[str, Any]) -> Self:
        self.updates.update(updates := dict(updates))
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


if not TYPE_CHECKING:
    NodeOutput.interrupt = _InterruptField(NodeOutput.interrupt)
