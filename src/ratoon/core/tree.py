"""A turn's calls as plain data, for tools that show a thread without the app's code."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ratoon.core.history import History, Recorded, Turn
from ratoon.core.records import Status
from ratoon.core.results import Question, Usage
from ratoon.core.state import MESSAGES
from ratoon.core.values import decode

CallStatus: TypeAlias = Status | Literal["interrupted"]
"""A call is `paused` while all that is left of it is an open question, and `interrupted` if its turn stopped first."""


@dataclass(frozen=True, slots=True)
class StateWrite:
    key: str
    value: Any
    adds: bool
    """Whether the value is an increment for the key's reducer."""


@dataclass(frozen=True, slots=True)
class CallError:
    path: str
    """Where it was raised: at this call, or below it."""
    error_type: str
    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class CallTree:
    """One call. Times are seconds since the epoch, and without the app's code objects are dicts of their fields."""

    path: str
    name: str
    """One that starts with `$` is built in, such as a question."""
    run_id: int | str
    branch: str | None
    status: CallStatus
    started_at: float
    ended_at: float | None
    input: Any
    output: Any
    """For a question, its answer."""
    writes: list[StateWrite]
    """Its own, without those that it hands on from its children."""
    error: CallError | None
    """Why it failed or, while it is being retried, why the last attempt did."""
    attempts: int
    question: Question | None
    until: float | None
    """The deadline of a sleep, a question or a wait for a message."""
    usage: Usage | None
    children: list["CallTree"]


def call_tree(history: History, turn: Turn | None = None, *, plain: bool = True) -> CallTree | None:
    """The root call of a turn, by default the latest. None if that has not started."""
    turn = turn or history.turns[-1]
    return _tree(history, turn, turn.root, "", plain) if turn.root else None


def _tree(history: History, turn: Turn, call: Recorded, prefix: str, plain: bool) -> CallTree:
    path = f"{prefix}{call.name}@{call.run_id}"
    children = [_tree(history, turn, child, path + "/", plain) for child in call.children]
    failure = call.failure or (call.retries[-1][1] if call.retries and call.output is None else None)
    own = [write for write in call.writes if write.by == path and write.key != MESSAGES]
    return CallTree(
        path=path,
        name=call.name,
        run_id=call.run_id,
        branch=call.branch,
        status=_status(turn, call, children),
        started_at=call.started_at,
        ended_at=call.ended_at,
        input=decode(history.input_of(call), plain=plain),
        output=None if call.output is None else decode(call.output, plain=plain),
        writes=[StateWrite(write.key, decode(write.blob, plain=plain), write.adds) for write in own],
        error=failure and CallError(failure.path, failure.error_type, failure.message, failure.traceback),
        attempts=call.retried + 1,
        question=call.question(plain=plain) if call.asked else None,
        until=call.wait[0] if call.wait else None,
        usage=call.usage,
        children=children,
    )


def _status(turn: Turn, call: Recorded, children: list[CallTree]) -> CallStatus:
    if call.output is not None:
        return "completed"
    if call.failure:
        return "failed"
    if call.id in turn.open:
        return "paused"
    if call.cancelled or call.asked or turn.status == "cancelled":
        return "cancelled"
    if call.wait and turn.status == "paused" and not call.left:
        return "paused"
    below = {child.status for child in children}
    if "paused" in below and "running" not in below:
        return "paused"
    return "running" if turn.status == "running" and not call.left else "interrupted"
