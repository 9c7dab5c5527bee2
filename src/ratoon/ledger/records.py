"""The ledger's records. This file is the stored format, which docs/format.md describes as a whole.

A thread's ledger is a list of records. A record's place in it, counted from 1, is its `seq`, and a call's id is the
seq of the record that started it. Values are bytes (see `values.codec`). A store holds each record as a row,
`(kind, time, *fields)`. The kinds and the order of fields never change; a later format may add to the end of either.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

Row: TypeAlias = tuple[Any, ...]
Status: TypeAlias = Literal["running", "paused", "completed", "failed", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
ENDED: tuple[Status, ...] = ("completed", "cancelled")
"""The statuses of a turn that is over. One that has failed can still be resumed."""
OnDivergence: TypeAlias = Literal["fail", "reuse", "rerun"]
Bound: TypeAlias = tuple[tuple[str, bytes], ...]
"""The state keys that a child binds and its caller wrote, with their values."""
Via: TypeAlias = int | tuple[int, ...]
"""For a step of a graph, the call or calls whose output it takes. 0 is its workflow's input."""
Held: TypeAlias = tuple[tuple[str, int, bool], ...]
"""What a callable holds: for each value a label, a checksum, and whether it tells this call from others."""
HELD_AS_BEFORE: Any = True
Route: TypeAlias = str | int | bool
CodePlace: TypeAlias = tuple[tuple[str, bool, int, int], ...]
"""Where in a node's code a write was made, or empty if that is not known. See `state.code_places`."""
Change: TypeAlias = tuple[str, bytes, bytes, CodePlace]
"""A key without a reducer, what a node added to it, the amount or the length that this led to, and where."""
StoredWrites: TypeAlias = tuple[Any, ...]
"""See `writes.stored`."""

# A named tuple inside a record comes back from a store as a plain one, so these are the types of such fields.
StoredSteering: TypeAlias = tuple[tuple[Route, ...] | None, tuple[str, ...] | None, tuple[str, ...] | None]
StoredFailure: TypeAlias = tuple[str, str, str, Sequence[str], str]


class Steering(NamedTuple):
    """Where a result sends its graph."""

    routes: tuple[Route, ...] | None = None
    goto: tuple[str, ...] | None = None
    goto_parent: tuple[str, ...] | None = None

    @property
    def jumps(self) -> bool:
        return self.goto is not None or self.goto_parent is not None


class Failure(NamedTuple):
    """An exception as the ledger keeps it. `lineage` names its classes, and is empty for ratoon's own errors."""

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
    upstream: bytes | None = None
    """For a graph that is given no input, the nearest value upstream, which its agents take."""
    invocation_id: str | None = None


class Request(NamedTuple):
    """A question before it is asked, in encoded parts."""

    shown: bytes
    """A list of its message, its payload and, for a RequestInput, its interrupt id."""
    schema: bytes
    type: bytes
    to: str | None = None
    """The role that may answer it."""


class Tags(NamedTuple):
    """Whose a thread is, and what else it is found and ordered by."""

    user: str | None = None
    labels: Mapping[str, str] = {}
    priority: int = 0


NO_TAGS = Tags()


class TurnStarted(NamedTuple):
    """The thread got an input. The turn is the parent of the root call, and has none itself."""

    parent: int
    number: int
    salt: str
    workflow: str
    input: bytes
    writes: StoredWrites
    request_id: str | None
    origin: tuple[Any, ...] | None
    given: Sequence[str] | None = None
    """With a request id or keys of memory, the keys among `writes` that the request gave. None in format 1."""
    labels: Sequence[bytes] = ()
    """Those of classes, as in `Labelled`, for the whole thread so far. The thread's own labels are in `tags`."""
    spent_before: Sequence[Any] | None = None
    """The usage of the turns before it or, for a remote call, of its caller's thread. None in format 1."""
    tags: Sequence[Any] | None = None
    """The thread's `Tags` from here on, unless it has none."""
    own_keys: Sequence[str] | None = None
    """State keys that are named like memory, but that format 1 stored as the thread's own. None in format 1."""


class CallStarted(NamedTuple):
    parent: int
    name: str
    run_id: int | str
    """A number if automatic."""
    branch: str | None
    input: bytes | None
    """A step of a graph has `via` instead."""
    via: Via | None
    bound: Bound | None
    occurrence: int
    """How many identical calls came before it. For a step, a checksum of the way that led to it."""
    after: int
    """The call that its task made before. This and `seen` (see `Scope.shown_to`) tell identical calls apart."""
    seen: int
    held: Held | None = None
    """None in format 1. The ledger has `HELD_AS_BEFORE` where it is that of the parent's child before."""


class Restarted(NamedTuple):
    """An unfinished call runs again."""

    call: int


class Wrote(NamedTuple):
    """What the call hands to its parent. Its `Finished` follows in the same commit."""

    call: int
    writes: StoredWrites
    read: Sequence[str] = ()


class Finished(NamedTuple):
    """A question's output is its answer. One that closed with its default has the route "timeout"."""

    call: int
    output: bytes
    steering: StoredSteering | None


class Failed(NamedTuple):
    call: int
    path: str
    error_type: str
    message: str
    lineage: Sequence[str]
    traceback: str


class Retried(NamedTuple):
    """An attempt failed, and another follows at `wake_at`. Without a time, that is the node's `on_error`."""

    call: int
    wake_at: float | None
    path: str
    error_type: str
    message: str
    lineage: Sequence[str]
    traceback: str


class Cancelled(NamedTuple):
    """The caller stopped waiting. A question is withdrawn. After `Finished`, the result came too late."""

    call: int
    by_caller: bool = True
    """False if the caller was itself brought down."""


class Emitted(NamedTuple):
    call: int
    kind: Literal["message", "custom", "void"]
    name: str | None
    data: bytes


class Asked(NamedTuple):
    """The call is an open question. It is about its parent, or about `path`."""

    call: int
    id: str
    changed: str | None
    schema: bytes
    type: bytes
    path: str | None
    to: str | None = None


class Requested(NamedTuple):
    """The node's body ended by giving a RequestInput. Each request is a `Request`."""

    call: int
    requests: Sequence[Sequence[Any]]
    writes: StoredWrites
    steering: StoredSteering | None
    changes: Sequence[Change] = ()
    read: Sequence[str] = ()
    places: Sequence[CodePlace] | None = None
    """One for each write. None in format 1, whose `writes` also have the increments that the body only repeated."""


class Handled(NamedTuple):
    """The parent went on after this call's failure, so the failure replays."""

    call: int
    is_caught: bool = False
    """Otherwise only another of the parent's tasks went on, and the failure may yet go straight up."""


class Blamed(NamedTuple):
    """The call failed. Its children `failures` run again, and those that began after the seq `since` are abandoned.

    The failures in `caught` led to it too, but the call had acted on them. They run again only on request.
    """

    call: int
    since: int
    failures: Sequence[int]
    caught: Sequence[int] = ()


class Abandoned(NamedTuple):
    """The call left the path that these children are on. They can still be matched, but nobody misses them."""

    call: int
    children: Sequence[int]
    replaced_by: int = 0
    """The call that stands in for the one child, and must ask its questions anew."""


class Claimed(NamedTuple):
    """The call is on its parent's path again. It may now be matched by another `(input, via, bound, held)`."""

    call: int
    matched_by: tuple[bytes | None, Via | None, Bound | None, Held | None] | None


class Refused(NamedTuple):
    """The call's route or goto leads nowhere. It runs again if that is still so at replay."""

    call: int


class Spent(NamedTuple):
    call: int
    requests: int
    input_tokens: int
    output_tokens: int
    model: str | None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None


class Total(NamedTuple):
    """A key's reducer, and what that made of so many increments. See `reducer_changes`."""

    key: str
    mark: str
    increments: int
    sample: bytes | None = None
    whole: bytes | None = None


Totals: TypeAlias = Sequence[tuple[str, str, int, bytes | None, bytes | None]]


class StatusChanged(NamedTuple):
    """The turn stopped, or goes on. Without `questions` or `progress`, those of the last pause stand."""

    turn: int
    status: Status
    questions: Sequence[int] | None = None
    progress: tuple[int, Sequence[str], StoredWrites] | None = None
    """How the writes so far differ from those at the last pause. See `writes.Progress`."""
    failure: StoredFailure | None = None
    wake_at: float | None = None
    on_divergence: OnDivergence | None = None
    """For a turn that is handed to a worker. Other rows end before it, unless they have `totals`."""
    totals: Totals | None = None
    """At a pause, those that go with `progress`. At any other stop, those of the writes that the thread keeps."""


class Waiting(NamedTuple):
    """The deadline of a sleep, question or receive, and what a receive waits for."""

    call: int
    until: float | None
    topic: str | None


class StateGiven(NamedTuple):
    """What a fork gave to the call, as its first writes."""

    call: int
    writes: StoredWrites


class StateRead(NamedTuple):
    """The call, or one below it, read these state keys, which its caller had written."""

    call: int
    values: Bound


class Patched(NamedTuple):
    """What `ctx.patched(name)` gives in this call."""

    call: int
    name: str
    applies: bool


class Summed(NamedTuple):
    """Writes that each stand for many of a graph's increments. Later records may point here instead."""

    call: int
    writes: StoredWrites


class Bookmarked(NamedTuple):
    """Where the graphs stand at the pause that follows. It is kept now and then, as a place to prune up to."""

    turn: int
    shape: bytes
    bookmarks: Mapping[int, Sequence[Any]]


class Pruned(NamedTuple):
    """The steps that were past at the pause at the seq `until` are dropped. The rest is as in a checkpoint."""

    turn: int
    until: int
    calls: int
    bookmarks: Mapping[int, Sequence[Any]]
    writes: Sequence[tuple[int, int, str, Sequence[Any]]]
    standing: Sequence[Any]


class Dropped(NamedTuple):
    """It keeps the seq of a record that was pruned."""


class Parked(NamedTuple):
    """Until it is restarted or cancelled, the call waits for nothing but that question, and has written this."""

    call: int
    question: int
    writes: StoredWrites


class Totalled(NamedTuple):
    """At a pause, what the finished steps of a subgraph have added to keys whose reducers the root does not have."""

    call: int
    totals: Totals


ValuePlace: TypeAlias = tuple[int, int | str]
"""A record's seq and the index of its write, a call's id and "output", a turn's and "input", or 0 and a state key."""
Fill: TypeAlias = tuple[ValuePlace, bytes, Sequence[tuple[str, str]]]
"""Where a value is stored, that value with its defaults filled in, and which those are. See `old_objects`."""


class Labelled(NamedTuple):
    """The thread's large values hold objects of these classes too. A resume need not read them to learn that."""

    turn: int
    labels: Sequence[bytes]


class Filled(NamedTuple):
    """Stored objects were given the defaults of new fields, which would be others at each reading."""

    turn: int
    fills: Sequence[Fill]


class JobChanged(NamedTuple):
    """The call has started a job at a provider, which it polls and does not start again. None once that has ended.

    For a tool with `after_tool`, see `veils` and `agents.finished_work`.
    """

    call: int
    job: bytes | None


class Chatted(NamedTuple):
    """What the conversation needs to know of a call, should that be stopped. See `ledger.conversation`."""

    call: int
    what: Literal["began", "streamed", "unsent", "held", "sent", "apart"]
    value: bytes


class Answered(NamedTuple):
    """Who gave the answer that the question's `Finished` holds, and when."""

    call: int
    by: str
    at: float


class Recalled(NamedTuple):
    """What the turn found in memory, where the thread's state was otherwise."""

    turn: int
    writes: StoredWrites


class Touched(NamedTuple):
    """How the turn's nodes have used a key of memory.

    If the key was unset, `start` is what an amount was added to, or a reader's default if that was empty.
    """

    turn: int
    key: str
    how: Literal["read", "set", "added"]
    start: bytes | None


class Remembered(NamedTuple):
    """The turn's changes to these keys are in memory, up to its own value and so many of its increments.

    Each ends with the path of the call that set the key last, and how often that had done so.
    """

    turn: int
    keys: Sequence[tuple[str, bytes, int, str, int]]


class Undoable(NamedTuple):
    """The call that has just finished has an undo, which is the function of that `module:qualname`.

    A call that goes to another queue also has one as it starts, since it may finish there after its caller has stopped.
    """

    call: int
    undo: str | None
    """None if it did not do its node's work, as when `on_error` stood in."""
    late_output: bytes | None = None
    """What it gave after its caller had stopped. That is only for its undo: to a replay the call is unfinished."""


class Undoing(NamedTuple):
    """All that has finished under the call, or the turn, is to be undone before anything else runs. Or it has been."""

    call: int
    is_over: bool
    failure: StoredFailure | None = None
    """What the call fails with once that is over."""


class Reset(NamedTuple):
    """What an undo has made of the call. See `ledger.resets`. One that is `void` runs afresh, as one that is undone."""

    call: int
    how: Literal["undone", "void", "reopened", "doubted"]


class Consulted(NamedTuple):
    """The call, or one below it, read these state keys. Each has a digest of its value when the call began."""

    call: int
    digests: Sequence[tuple[str, bytes | None]]


class Forked(NamedTuple):
    """The records so far are copies of another thread's, whose work this one must not undo."""

    turn: int
    thread_id: str | None = None
    path: str | None = None
    """The original, and the call at which this one parts from it."""


Record: TypeAlias = (
    TurnStarted | CallStarted | Restarted | Wrote | Finished | Failed | Retried | Cancelled | Emitted | Asked
    | Requested | Handled | Blamed | Abandoned | Claimed | Refused | Spent | StatusChanged | Waiting | StateGiven
    | StateRead | Patched | Summed | Bookmarked | Pruned | Dropped | Parked | Totalled | Filled | Labelled
    | JobChanged | Chatted | Answered | Recalled | Touched | Remembered
    | Undoable | Undoing | Reset | Consulted | Forked
)  # fmt: skip
"""In the order of their kinds, from 0."""
_TYPES: tuple[Any, ...] = get_args(Record)
_KINDS = {cls: kind for kind, cls in enumerate(_TYPES)}
_SIZES = [len(cls._fields) + 2 for cls in _TYPES]
DROPPED: Row = (_KINDS[Dropped], 0)


quickly = tuple.__new__
"""`quickly(Finished, (call, output, None))` is `Finished(call, output, None)` in half the time."""


def kind_of(cls: type) -> int:
    return _KINDS[cls]


def to_row(record: Record, time: float) -> Row:
    if type(record) is StatusChanged and record.totals is None:
        return (_KINDS[StatusChanged], time, *record[: -1 if record.on_divergence else -2])
    return (_KINDS[type(record)], time) + record  # noqa: RUF005 (it is twice as quick)


def from_row(row: Row) -> Record:
    cls = _TYPES[kind := row[0]]
    # Calling the class is slower, but fills in the fields that an earlier format lacks.
    return quickly(cls, row[2:]) if len(row) == _SIZES[kind] else cls(*row[2:])  # type: ignore[no-any-return]


def failure_in(record: Failed | Retried) -> Failure:
    return Failure(record.path, record.error_type, record.message, record.lineage, record.traceback)
