"""What a call comes to. A body, a cache and a replay each return an outcome, and `run_call` records it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ratoon.ledger.records import Request, Route, Steering
from ratoon.ledger.writes import Write
from ratoon.values.codec import NONE
from ratoon.values.conversion import Converter


@dataclass(slots=True)
class Outcome:
    """Nothing changes it once it is made."""

    output: bytes = NONE
    steering: Steering | None = None
    writes: Sequence[Write] = ()
    is_derived: bool = False
    """Whether it follows from what is committed already, as a subgraph's does from its nodes'."""
    read: Sequence[str] = ()
    """The state keys that it read. A later change to one, by its caller or its branch, is an update."""


@lru_cache(1024, typed=True)
def _taking(*routes: Route) -> Steering:
    return Steering(routes)


class Draft:
    """Owns the parts of an outcome that a running body has given so far, by yielding them or through `ctx`."""

    input: bytes | None = None
    """What an `input_schema` has made of the call's input."""
    output_schemas: tuple[Converter, ...] = ()
    output: bytes | None = None
    updates: dict[str, Any] | None = None
    """Those of a NodeOutput without an output, which a calling parent gets instead."""
    steering: Steering | None = None
    requests: Sequence[Request] = ()
    delegate: object = None
    """The child whose outcome stands for this call's: see `use_as_output`."""
    _delegated: Outcome | None = None
    unawaited: str | None = None
    """A method of `ctx` that the body called without `await`."""
    knows_it_repeats = False
    """Whether the body has read `attempt_count` or `resume_inputs`, and so may mean to do something else this time."""
    has_any = False
    """Whether it has an output, updates, a route or a request. All else needs `ctx`."""

    def note_unawaited(self, method: str) -> None:
        self.unawaited = self.unawaited or method

    def note_repeat_known(self) -> None:
        self.knows_it_repeats = True

    def set_input(self, blob: bytes) -> None:
        self.input = blob

    def expect_output(self, convert: Converter) -> None:
        """The one that is given last is nearest to the body, so it converts first."""
        self.output_schemas, self.has_any = (convert, *self.output_schemas), True

    def set_output(self, blob: bytes) -> None:
        self.output, self.has_any = blob, True

    def add_updates(self, updates: dict[str, Any]) -> None:
        self.updates, self.has_any = (self.updates or {}) | updates, True

    def set_routes(self, routes: tuple[Route, ...] | None) -> None:
        self.has_any = True
        self.steering = (
            _taking(*routes) if routes and not self.steering else (self.steering or Steering())._replace(routes=routes)
        )

    def set_gotos(self, goto: tuple[str, ...] | None, goto_parent: tuple[str, ...] | None) -> None:
        self.steering, self.has_any = Steering(self.steering and self.steering.routes, goto, goto_parent), True

    def add_request(self, request: Request) -> None:
        self.requests, self.has_any = [*self.requests, request], True

    def delegate_to(self, child: object, outcome: Outcome | None = None) -> None:
        self.delegate, self._delegated = child, outcome

    def outcome(self, writes: Sequence[Write], read: Sequence[str] = ()) -> Outcome:
        if (delegated := self._delegated) is None:
            return Outcome(self.output or NONE, self.steering, writes, False, read)
        mine, theirs = self.steering, delegated.steering
        if mine and not (theirs and theirs.jumps):
            theirs = mine._replace(routes=(theirs and theirs.routes) or mine.routes)
        return Outcome(delegated.output, theirs, writes, False, read)
