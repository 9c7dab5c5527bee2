"""What a node can return or yield, besides a plain value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, Self, TypeAlias

from ratoon.errors import UsageError
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.records import Route


class Named(Protocol):
    name: str


Target: TypeAlias = str | Named | Callable[..., Any]
Routes: TypeAlias = Route | Enum | Sequence[Route | Enum]


@dataclass(slots=True, kw_only=True)
class Event:
    """Any of: the node's output, writes to state, the route to take, and a message for whoever listens."""

    output: Any = None
    state: Mapping[str, Any] | None = None
    route: Routes | None = None
    message: Any = None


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
    outputs_none: bool = field(default=False, init=False, repr=False)
    """Tells `with_output(None)` from no output."""

    def __post_init__(self) -> None:
        self.updates, self.events = dict(self.updates), list(self.events)
        self.goto, self.goto_parent = target_names(self.goto), target_names(self.goto_parent)

    @classmethod
    def interrupted(cls, message: str, data: Any = None) -> Self:
        """A result that pauses with a question, whose payload is `data`."""
        return cls(interrupt=RequestInput(message, payload=data))

    def with_output(self, output: Any) -> Self:
        self.output, self.outputs_none = output, output is None
        return self

    def with_update(self, key: str, value: Any) -> Self:
        self.updates[key] = value
        return self

    def with_updates(self, updates: Mapping[str, Any]) -> Self:
        self.updates.update(updates)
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


def name_of(function: Any) -> str:
    """The name that a function has as a node."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def target_names(targets: Any) -> list[str] | None:
    if targets is None:
        return None
    if isinstance(targets, Enum) and isinstance(targets.value, str):
        return [targets.value]
    if isinstance(name := getattr(targets, "name", targets), str):
        return [name]
    if callable(targets):
        return [name_of(targets)]
    if not isinstance(targets, Iterable):
        raise UsageError(f"A goto takes nodes or their names, not {targets!r}.")
    names = [name for target in targets for name in target_names(target) or ()]
    return sorted(names) if isinstance(targets, set | frozenset) else names


def routes_of(route: Any) -> tuple[Route, ...] | None:
    """Routes as the ledger keeps them, an Enum's by its value. None if one is not fit to be a route."""
    if type(route) is str:
        return (route,)
    given = route if isinstance(route, list | tuple) else (route,)
    routes = tuple(each.value if isinstance(each, Enum) else each for each in given)
    return routes if all(type(each) in (str, int, bool) for each in routes) else None
