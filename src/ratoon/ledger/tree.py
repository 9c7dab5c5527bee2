"""A turn's calls as plain data, for tools that show a thread without the app's code."""

from dataclasses import dataclass, field, replace
from time import time
from typing import Any, Literal, Protocol, TypeAlias

from typing_extensions import TypedDict

from ratoon.ledger.attempts import Span, TimedAttempt, Timing, seconds_in
from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import Failure, Forked, Route, Status, Steering
from ratoon.ledger.resets import every_child, with_all_below
from ratoon.ledger.results import Question, Usage
from ratoon.ledger.stoppage import Wait, failed_call, waits_in
from ratoon.ledger.veils import awaits_review, is_veiled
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
class Attempt:
    started_at: float
    seconds: float
    """How long it has run, without the time in which its thread stood still."""
    error: CallError | None
    is_on_error: bool
    """Whether the node's `on_error` ran, and not its body."""


@dataclass(frozen=True, slots=True)
class KnownState:
    """The state with which a call began, as far as the records give it."""

    values: dict[str, Any]
    unknown: dict[str, str]
    """The keys whose values they do not give, each with the reason."""
    summed: list[str]
    """The keys that have a reducer, to which a write adds."""
    caveat: str | None
    """Why the call may have seen other values."""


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
    seconds: float | None = None
    """Once it has ended, those of all its attempts."""
    attempt_log: list[Attempt] = field(default_factory=list)
    arguments: dict[str, Any] | None = None
    """What its parameters took from state. None if that is not known, as for a node that the app does not declare."""
    state: KnownState | None = None
    """Only where a single call is asked for."""
    routes: list[Route] = field(default_factory=list)
    goto: list[str] | None = None
    goto_parent: list[str] | None = None
    is_undo: bool = False
    """Whether it takes back its parent."""
    is_veiled: bool = False
    """Whether it is a step of a tool whose result `after_tool` has changed, or may yet. Its values are then None."""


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
    spans: list[Span]
    """When it ran. The last has no end while it does."""
    attempts: int
    fell_back: bool
    """Whether the last of them is its `on_error`."""
    is_undo: bool
    tokens: int
    via: list[int] | None
    """For a declared node, the calls that led to it: none if it was first. None for a child that code called."""
    routes: list[Route]
    goto: bool
    """Whether it went on by goto, rather than along an edge."""
    leaves: bool
    """Whether it left its graph by goto_parent."""


class ForkOrigin(TypedDict):
    thread_id: str
    turn: int
    path: str


class Outline(TypedDict):
    workflow: str
    turn: int
    turns: int
    status: Status
    seq: int
    """That of the thread's last record, from which to follow its events."""
    calls: list[CallOutline]
    """In the order in which they started, so a parent comes before its children."""
    failed_call: int | None
    """The one that raised the turn's error."""
    waits: list[Wait]
    forked_from: ForkOrigin | None
    """For the turn in which a fork parts from its original."""


class States(Protocol):
    """See `client.call_state`."""

    def arguments(self, call: Recorded) -> dict[str, Any] | None: ...
    def state(self, call: Recorded) -> KnownState | None: ...


def turn_of(history: History, call: Recorded) -> Turn:
    return next(turn for turn in reversed(history.turns) if turn.id < call.id)


def call_tree(history: History, turn: Turn, *, plain: bool = True, states: States | None = None) -> CallTree | None:
    """The root call of a turn. None if that has not started."""
    statuses, timing = call_statuses(turn), Timing(turn)

    def tree(call: Recorded) -> CallTree:
        children = [tree(each) for each in every_child(call)]
        return _call(history, call, statuses[call], timing.attempts(call), children, plain, False, states)

    return tree(turn.root) if turn.root else None


def one_call(history: History, call: Recorded, *, is_foreign: bool, states: States | None = None) -> CallTree:
    """`is_foreign` says that the reader has some classes but not this workflow, and so not its state_schema."""
    turn = turn_of(history, call)
    tree = _call(history, call, call_statuses(turn)[call], Timing(turn).attempts(call), [], False, is_foreign, states)
    return replace(tree, state=state_at(call, states))


def state_at(call: Recorded, states: States | None) -> KnownState | None:
    return None if states is None or call.built_in or is_veiled(call) else states.state(call)


def outline(history: History, turn: Turn) -> Outline:
    timing, failed = Timing(turn), failed_call(turn)
    return {
        "workflow": turn.name,
        "turn": turn.number,
        "turns": history.turns[-1].number,
        "status": turn.status,
        "seq": history.seq,
        "calls": [
            _outlined(call, status, timing.attempts(call))
            for call, status in sorted(call_statuses(turn).items(), key=lambda entry: entry[0].id)
        ],
        "failed_call": failed.id if failed else None,
        "waits": waits_in(turn, time()),
        "forked_from": fork_origin(turn),
    }


def fork_origin(turn: Turn) -> ForkOrigin | None:
    for _, _, record in reversed(turn.milestones):  # A fork of a fork has copied the earlier record.
        if isinstance(record, Forked) and record.thread_id is not None and record.path is not None:
            return {"thread_id": record.thread_id, "turn": turn.number, "path": record.path}
    return None


def _outlined(call: Recorded, status: CallStatus, attempts: list[TimedAttempt]) -> CallOutline:
    via, steering = call.start.via, call.steering or Steering()
    return {
        "id": call.id,
        "parent": call.parent.id if call.parent and call.parent.parent else None,
        "name": call.name,
        "run_id": call.start.run_id,
        "branch": call.start.branch,
        "status": status,
        "started_at": call.started_at,
        "ended_at": call.ended_at,
        "spans": [span for each in attempts for span in each.spans],
        "attempts": call.retried + 1,
        "fell_back": attempts[-1].is_on_error,
        "is_undo": _is_undo(call),
        "tokens": call.usage.total_tokens if call.usage else 0,
        "via": None if via is None else list(via) if not isinstance(via, int) else [via] if via else [],
        "routes": [] if is_veiled(call) else list(steering.routes or ()),
        "goto": steering.goto is not None,
        "leaves": steering.goto_parent is not None,
    }


def _is_undo(call: Recorded) -> bool:
    return call.parent is not None and call.parent.undo_call is call


def _error(failure: Failure | None, veiled: bool = False) -> CallError | None:
    if failure and veiled:
        return CallError(failure.path, failure.error_type, "", "")
    return failure and CallError(failure.path, failure.error_type, failure.message, failure.traceback)


def _call(
    history: History,
    call: Recorded,
    status: CallStatus,
    attempts: list[TimedAttempt],
    children: list[CallTree],
    plain: bool,
    is_foreign: bool,
    states: States | None,
) -> CallTree:
    failure = call.failure or (call.retries[-1][1] if call.retries and call.output is None else None)
    output = call.undo_call.start.input if call.undo_call and not awaits_review(call) else call.output
    own = [write for write in call.writes if write.by == call.path and write.key != MESSAGES]
    veiled = is_veiled(call)
    routes, goto, goto_parent = Steering() if veiled else call.steering or Steering()
    log = [
        Attempt(each.spans[0][0], seconds_in(each.spans), _error(each.failure, veiled), each.is_on_error)
        for each in attempts
        if each.spans
    ]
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
        error=_error(failure, veiled),
        attempts=call.retried + 1,
        question=call.question(plain=plain) if call.asked else None,
        until=call.wait.until if call.wait else None,
        usage=call.usage,
        children=children,
        pruned=call.parent.pruned if isinstance(call.parent, Turn) else 0,
        answered_by=call.answered.by if call.answered else None,
        answered_at=call.answered.at if call.answered else None,
        seconds=None if call.ended_at is None else sum(each.seconds for each in log),
        attempt_log=log,
        arguments=None if states is None or veiled else states.arguments(call),
        routes=list(routes or ()),
        goto=None if goto is None else list(goto),
        goto_parent=None if goto_parent is None else list(goto_parent),
        is_undo=_is_undo(call),
        is_veiled=veiled,
    )


def call_statuses(turn: Turn) -> dict[Recorded, CallStatus]:
    calls = with_all_below(turn.children)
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
