"""What is to be run: a `Runnable` says what a node is, and a `CallSpec` what its caller asks for.

A body and a policy get the `Call`, which is `Any` here because its module imports this one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ratoon.engine.execution import Settings
from ratoon.engine.outcome import Outcome
from ratoon.errors import RatoonError
from ratoon.ledger.matching import NOTHING_WRITTEN, Written
from ratoon.ledger.records import Bound, CallStarted, Held, Via, quickly
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema

Body: TypeAlias = Awaitable[Any] | AsyncIterator[Any]
Policy: TypeAlias = Callable[[Any, Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]]
"""Code around an attempt, such as a timeout. It gets the call, and a function that goes on with it."""


class UndoFunction(Protocol):
    """A node's `undo`. See `policies.undo`."""

    label: str

    def admit(self, call: Any) -> None: ...
    def runnable(self, settings: Settings) -> "Runnable": ...


@dataclass(slots=True, eq=False)
class Runnable:
    """All that the engine knows of a node. Nothing changes it once it is made."""

    name: str
    start: Callable[[Any], Body]
    """The body. It returns an `Outcome`, or else returns or yields what a user's function may."""
    source: Any = None
    """The user's node that it was made from."""
    rerun_on_resume: bool = False
    has_context: bool = False
    """Whether it can see its idempotency key, and more of the state than it binds."""
    binds: tuple[str, ...] = ()
    """The state keys that it takes. What its caller wrote to them is part of a call's identity."""
    takes_input: bool = True
    takes_upstream: bool = False
    """Whether, as a step that is given no input, it takes the nearest value upstream instead."""
    hands_down_upstream: bool = False
    """Whether it is a graph with such a step."""
    lays_input_over_state: bool = False
    """Whether a mapping input hides state from it, since it has no other way to take one."""
    fills: tuple[str, ...] = ()
    """Otherwise, the parameters and placeholders that a mapping input fills where state lacks them."""
    waits_for_lanes: bool = True
    """Whether a pause waits for what its body does between calls. A library's task groups would look busy for ever."""
    paces_requests: bool = False
    """Whether its `rate_limit` counts the requests that it sends to a model, in place of its own starts."""
    retry: Callable[[int, RatoonError], float | None] | None = None
    """Given a failed attempt's number and error, the seconds until the next one, or None."""
    on_error: "Runnable | None" = None
    undo: UndoFunction | None = None
    outer_policies: tuple[Policy, ...] = ()
    """Those that decide whether and when the body starts, outermost first."""
    inner_policies: tuple[Policy, ...] = ()
    """Those that hold while it runs."""
    holder: object = None
    """Its function or its object, if that may hold values besides its input. See `holdings`."""
    find: Callable[[str], "Runnable"] | None = None
    """For a graph, its node of that name."""
    check_input: Callable[["CallSpec", str, Settings], None] | None = None
    """Raises what its body would, at that path, for an input or a state that it cannot take. It runs nothing."""
    queue: str | None = None
    span: Callable[[], tuple[str, dict[str, Any]]] | None = None
    """The name of its spans, and their attributes under OpenTelemetry's conventions."""
    has_had_queue: bool = False
    """Whether it, or the node that it is a copy of, has a queue."""

    def __post_init__(self) -> None:
        if self.queue:
            self.has_had_queue = True

    @property
    def is_sent_off(self) -> bool:
        """Whether it is the stand-in of a node with a queue. That is a copy of the node without one."""
        return self.has_had_queue and not self.queue


@dataclass(slots=True, eq=False)
class CallSpec:
    """What a caller asks for. Nothing changes it once it is made."""

    node: Runnable
    input: bytes
    cells: Cells
    schema: Schema
    branch: str | None
    has_sub_branch: bool = False
    run_id: int | str = 0
    """0 takes the next automatic one."""
    via: Via | None = None
    bound: Bound | None = None
    seen: int = 0
    place: int = 0
    """For a step of a graph, see `Step.place`."""
    held: Held = ()
    written: Written = NOTHING_WRITTEN
    """For a child that can read state, what its caller has itself written."""
    ends_turn: bool = False
    """Whether it is the turn's last node, unless its result has a route or a goto."""
    upstream: bytes | None = None
    """For a step that hands it down, the nearest value upstream."""

    def start(self, parent: int, after: int) -> CallStarted:
        """The record that it would have, to look for among those that there are."""
        blob = self.input if self.via is None else None
        fields = (
            parent,
            self.node.name,
            self.run_id,
            self.branch,
            blob,
            self.via,
            self.bound,
            self.place,
            after,
            self.seen,
            self.held,
        )
        return quickly(CallStarted, fields)


def check_first(node: Runnable, spec: CallSpec, path: str, settings: Settings) -> None:
    """Checks the input of a node that would be the first to run, or of what stands in for it."""
    if check := (settings.substitute(node) if settings.substitute else node).check_input:
        check(spec, path, settings)
