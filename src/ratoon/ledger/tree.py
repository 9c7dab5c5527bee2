"""A turn's calls as plain data, for tools that show a thread without the app's code."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict

from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import Status
from ratoon.ledger.resets import every_child
from ratoon.ledger.results import Question, Usage
from ratoon.ledger.veils import is_veiled
from ratoon.ledger.writes import MESSAGES
from ratoon.values.json.outward import readable

CallStatus: TypeAlias = Status | Literal["interrupted", "undone"]
"""A call is `paused` while all that is left of it is an open question, and `interrupted` if its turn stopped first.
One that is `undone` has its undo call as its last child."""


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
    pruned: int = 0
    """For the root, how many calls of past rounds were pruned from the tree."""
    answered_by: str | None = None
    """For a question, the `by` that came with its answer."""
    answered_at: float | None = None


class CallOutline(TypedDict):
    """One call without its values. Its id is the seq of its start, and the root's parent is None."""

    id: int
    parent: int | None
    name: str
    run_id: int | str
    branch: str | None
    status: CallStatus
    started_at: float
    ended_at: float | None
    attempts: int
    tokens: int
    via: list[int] | None
    """For a declared node, the calls that led to it: none if it was first. None for a child that code called."""
    goto: bool
    """Whether it went on by goto, rather than along an edge."""


class Outline(TypedDict):
    workflow: str
    turn: int
    turns: int
    status: Status
    seq: int
    """That of the thread's last record, from which to follow its events."""
    calls: list[CallOutline]
    """In the order in which they started, so a parent comes before its children."""


def call_tree(history: History, turn: Turn, *, plain: bool = True) -> CallTree | None:
    """The root call of a turn. None if that has not started."""
    statuses = call_statuses(turn)

    def tree(call: Recorded) -> CallTree:
        return _call(history, call, statuses[call], [tree(each) for each in every_child(call)], plain, False)

    return tree(turn.root) if turn.root else None


def one_call(history: History, call: Recorded, *, is_foreign: bool) -> CallTree:
    """`is_foreign` says that the reader has some classes but not this workflow, and so not its state_schema."""
    turn = next(turn for turn in reversed(history.turns) if turn.id < call.id)
    return _call(history, call, call_statuses(turn)[call], [], False, is_foreign)


def outline(history: History, turn: Turn) -> Outline:
    calls: list[CallOutline] = [
        {
            "id": call.id,
            "parent": call.parent.id if call.parent and call.parent is not turn else None,
            "name": call.name,
            "run_id": call.start.run_id,
            "branch": call.start.branch,
            "status": status,
            "started_at": call.started_at,
            "ended_at": call.ended_at,
            "attempts": call.retried + 1,
            "tokens": call.usage.total_tokens if call.usage else 0,
            "via": _led_to(history, call),
            "goto": bool(call.steering and call.steering.goto is not None),
        }
        for call, status in sorted(call_statuses(turn).items(), key=lambda entry: entry[0].id)
    ]
    return {
        "workflow": turn.name,
        "turn": turn.number,
        "turns": history.turns[-1].number,
        "status": turn.status,
        "seq": history.seq,
        "calls": calls,
    }


def _led_to(history: History, call: Recorded) -> list[int] | None:
    if isinstance(call.start.via, int):
        return [call.start.via] if call.start.via in history.calls else []
    return None if call.start.via is None else list(call.start.via)


def _call(
    history: History, call: Recorded, status: CallStatus, children: list[CallTree], plain: bool, is_foreign: bool
) -> CallTree:
    failure = call.failure or (call.retries[-1][1] if call.retries and call.output is None else None)
    output = call.undo_call.start.input if call.undo_call else call.output
    own = [write for write in call.writes if write.by == call.path and write.key != MESSAGES]
    veiled = is_veiled(call)
    return CallTree(
        path=call.path,
        name=call.name,
        run_id=call.start.run_id,
        branch=call.start.branch,
        status=status,
        started_at=call.started_at,
        ended_at=call.ended_at,
        input=None if veiled else readable(history.input_of(call), plain=plain),
        output=None if output is None or veiled else readable(output, plain=plain),
        writes=[
            StateWrite(key, value, write.adds)
            for write in own
            for key, value in write.shown(plain=plain or is_foreign).items()
        ],
        error=failure and CallError(failure.path, failure.error_type, failure.message, failure.traceback),
        attempts=call.retried + 1,
        question=call.question(plain=plain) if call.asked else None,
        until=call.wait.until if call.wait else None,
        usage=call.usage,
        children=children,
        pruned=call.parent.pruned if isinstance(call.parent, Turn) else 0,
        answered_by=call.answered.by if call.answered else None,
        answered_at=call.answered.at if call.answered else None,
    )


def call_statuses(turn: Turn) -> dict[Recorded, CallStatus]:
    calls = list(turn.children)
    for call in calls:
        calls += every_child(call)
    statuses: dict[Recorded, CallStatus] = {}
    for call in reversed(calls):
        if call.is_undone:
            statuses[call] = "undone"
        else:
            statuses[call] = "completed" if call.output is not None else _unfinished(turn, call, statuses)
    return statuses


def _unfinished(turn: Turn, call: Recorded, statuses: dict[Recorded, CallStatus]) -> CallStatus:
    if call.failure:
        return "failed"
    if call.id in turn.open:
        return "paused"
    if call.cancelled or call.asked or turn.status == "cancelled":
        return "cancelled"
    if call.wait and turn.status == "paused" and not call.abandoned:
        return "paused"
    below = {statuses[child] for child in call.children}
    if "paused" in below and "running" not in below:
        return "paused"
    return "running" if turn.status == "running" and not call.abandoned else "interrupted"
