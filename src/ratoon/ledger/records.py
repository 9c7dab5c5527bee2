"""The ledger's records. This file is the stored format, which docs/format.md describes as a whole.

A record is a tuple `(kind, time, call, *fields)`. Its place in the thread, counted from 1, is its `seq`,
and a call's id is the seq of the record that started it. Values are bytes (see `values`). The numbers
and the order of fields never change; a later format may add kinds, and fields at the end.
"""

from collections.abc import Sequence
from time import time
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ratoon.state.cells import Write

Record: TypeAlias = tuple[Any, ...]
Status: TypeAlias = Literal["running", "paused", "completed", "failed", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
Bound: TypeAlias = tuple[tuple[str, bytes], ...]
"""The state keys that a child binds and its caller wrote, with their values."""
Via: TypeAlias = int | tuple[int, ...]
"""For a declared node, the call or calls whose output it takes. 0 is its workflow's input."""
Route: TypeAlias = str | int | bool

TURN = 0
"""`number, salt, workflow, input, writes, request_id, Origin`: a turn begins. It is the parent of the root call."""
START = 1
"""`name, run_id, branch, input, via, bound, occurrence, after, seen`: a call begins; `call` is its parent.

`run_id` is a number if automatic. A declared node has `via` and no input. `occurrence` counts earlier
identical calls; `after` (the lane's previous call) and `seen` (see `Scope.shown_to`) tell such calls apart.
"""
RESTART = 2
"""An unfinished call runs again."""
WROTE = 3
"""`writes`: what the call hands to its parent. The call's FINISH follows in the same commit."""
FINISH = 4
"""`output, steering`. A question's output is its answer; one that closed with its default has the route "timeout"."""
FAIL = 5
"""`*Failure`"""
RETRY = 6
"""`wake_at, *Failure`: an attempt failed, and another follows. Without a time, that is the node's `on_error`."""
CANCEL = 7
"""The caller stopped waiting. For a question, it is withdrawn."""
EVENT = 8
"""`kind, name, data`: a message or a custom event."""
ASK = 9
"""`id, changed, schema, type, path`: the call is an open question. It is about its parent, or the given path."""
HOLD = 10
"""`requests, writes, steering`: the node's body ended by asking. Each request is a `Request`."""
HANDLED = 11
"""The parent caught this call's failure and went on, so the failure replays."""
BLAME = 12
"""`since, failures`: the child's failure at that seq brought this call down.

The children that began later are left, and the listed ones run again although they were taken for handled.
"""
LEAVE = 13
"""`children`: the call left the path that these are on. They can still be matched, but nobody misses them."""
CLAIM = 14
"""`matched_by`: the call is on its parent's path again. If given, it is matched by this `(input, via, bound)`."""
REFUSE = 15
"""The call's route or goto leads nowhere. It runs again if that is still so at replay."""
USAGE = 16
"""`requests, input_tokens, output_tokens, model`: what the call cost."""
STATUS = 17
"""`status, questions, progress, failure, wake_at`: the turn stopped, or goes on.

A pause lists the calls that are open questions, and how the writes so far differ from those at the last pause.
A turn that is handed to a worker has one more field, its `on_divergence`.
"""
WAIT = 18
"""`until, topic`: the deadline of a sleep, question or receive, and what a receive waits for."""
GIVE = 19
"""`writes`: state that a fork gave to the call, as its first writes."""


class Steering(NamedTuple):
    """Where a result sends its graph."""

    routes: tuple[Route, ...] | None = None
    goto: tuple[str, ...] | None = None
    goto_parent: tuple[str, ...] | None = None


class Failure(NamedTuple):
    """An exception as the ledger keeps it. `lineage` is empty for ratoon's own errors."""

    path: str
    error_type: str
    message: str
    lineage: Sequence[str] = ()
    traceback: str = ""


class Origin(NamedTuple):
    """For a turn that runs one call of another thread, on another queue: where that call stands."""

    key: int
    """The thread that gets the result, and the call there."""
    call: int
    thread_id: str
    prefix: str
    run_id: int | str
    branch: str | None
    is_step: bool
    names: Sequence[str]
    """Those of the nodes above it, by which its state schema is found."""
    reducers: Sequence[str]


class Request(NamedTuple):
    """A question before it is asked."""

    shown: bytes
    """The encoded list of its message, its payload and, for a RequestInput, its interrupt id."""
    schema: bytes
    """Its encoded JSON Schema."""
    type: bytes
    """Its encoded Python type (see `answers`)."""


def literal(writes: Sequence[Write]) -> tuple[Any, ...]:
    """Writes as a record holds them: `Write.stored`, or `(seq, index)` for one that is stored already."""
    return tuple([write.ref or write.stored() for write in writes])


def placed(writes: Sequence[Write], seq: int) -> tuple[Any, ...]:
    """The same, for a WROTE record at `seq`, to which later records can point."""
    stored: list[Any] = []
    for write in writes:
        stored.append(write.ref or write.stored())
        write.ref = write.ref or (seq, len(stored) - 1)
    return tuple(stored)


def status(
    turn: int,
    new: Status,
    *,
    questions: Sequence[int] | None = None,
    progress: Any = None,
    failure: Failure | None = None,
    wake_at: float | None = None,
) -> Record:
    """A STATUS record. Without `questions` or `progress`, those of the last pause stand."""
    return (STATUS, time(), turn, new, questions, progress, failure, wake_at)
