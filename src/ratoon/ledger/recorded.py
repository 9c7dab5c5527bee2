"""What the ledger says about one call, and about one turn. `History` builds these from the records."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias

from ratoon.ledger import records as r
from ratoon.ledger.past import Bookmark, Shortcut
from ratoon.ledger.records import (
    Bound,
    Failure,
    OnDivergence,
    Origin,
    Request,
    Status,
    Steering,
)
from ratoon.ledger.results import NO_USAGE, Question, Usage, moment, read_usage
from ratoon.ledger.writes import Progress, Write
from ratoon.values.codec import decode
from ratoon.values.json.outward import readable

ASK, REQUEST = "$ask", "$request"
"""The names of the built-in calls for `ctx.ask` and for a RequestInput."""
MODEL_REQUEST, BEFORE_TOOL, SHORTEN = "model_request", "before_tool", "shorten_history"
"""Those of an agent's children that are no tools."""
UNDO = "undo"
"""The run id of an undo call, which stands under the call that it undoes."""


class StandingRequest(NamedTuple):
    """What a body left when it ended with a RequestInput."""

    seq: int
    requests: list[Request]
    writes: list[Write]
    steering: Steering | None
    read: Sequence[str]


class Parking(NamedTuple):
    """See `Parked`."""

    seq: int
    question: int
    writes: Sequence[Write]


class LeftToUndo(NamedTuple):
    """What a call left to be undone."""

    seq: int
    undo: str
    output: bytes


Milestone: TypeAlias = tuple[int, float, r.Restarted | r.Retried | r.Failed | r.StatusChanged | r.Forked | None]
"""A seq, its time and its record. None stands for a finish or a cancel, after which the call ran again."""


@dataclass(slots=True)
class Stretch:
    """The time from a `run` or `resume` to the next pause, end or crash."""

    began_at: float
    has_paused: bool = False


class Recorded:
    """All that the ledger says about one call. Only `History` changes it."""

    output: bytes | None = None
    """Set once it is finished."""
    steering: Steering | None = None
    writes: Sequence[Write] = ()
    read: Sequence[str] = ()
    failure: Failure | None = None
    end = 0
    """The seq of its `Finished`, `Failed` or `Cancelled`."""
    cancelled_at = 0
    ended_at: float | None = None
    children: Sequence["Recorded"] = ()
    events: Sequence[tuple[int, r.Emitted]] = ()
    retries: Sequence[tuple[float | None, Failure]] = ()
    """The failed attempts since it last began afresh, each with the time of the next."""
    retried = 0
    """How many attempts failed and were followed by another, in all."""
    milestones: Sequence[Milestone] = ()
    """Each time that it failed or ran again or, for a turn, stopped or went on. See `ledger.attempts`."""
    asked: r.Asked | None = None
    answered: r.Answered | None = None
    wait: r.Waiting | None = None
    given: Sequence[Write] = ()
    request: StandingRequest | None = None
    parked: Parking | None = None
    carried: Sequence[Write] = ()
    """What it wrote before the RequestInputs that have been answered, and what came with the answers."""
    uncarried: Sequence[Write] | None = ()
    """What it has written since, before a RequestInput that is still open.

    None in format 1. That does not say what a write added, so the node runs again without those writes.
    """
    places: Mapping[int, r.CodePlace] = {}
    """By their marks, where it made the increments among those."""
    read_before: Sequence[str] = ()
    """The keys that it read before its RequestInputs."""
    changes: Sequence[r.Change] = ()
    """What it added before those to keys without a reducer."""
    uncarried_changes: Sequence[r.Change] = ()
    """The same up to a RequestInput that is still open."""
    state_read: Bound = ()
    patches: Mapping[str, bool] = {}
    replaces: "Recorded | None" = None
    started_over = 0
    """Its children before this seq are those of an attempt that failed, or that ended with a RequestInput."""
    last_failed: "Recorded | None" = None
    last_cancelled: Sequence["Recorded"] = ()
    """The children that it has cancelled since it last went on."""
    caught: Sequence[int] = ()
    """See `Blamed`."""
    totals: r.Totals | None = None
    """For a turn or a subgraph, those of its last pause. A subgraph's were noted at the seq `totalled_at`."""
    totalled_at = 0
    usage: Usage | None = None
    job: bytes | None = None
    has_work = False
    """Whether it, or a call below it, did work that must not be done again."""
    may_have_acted = False
    """Whether an earlier run of it was cut off in its own code. That a later one failed does not undo that."""
    has_waited = False
    """Whether a call below it is a question, a sleep or a wait for a message."""
    bookmark: Bookmark | None = None
    """For a graph whose past steps were not loaded, where it stood. `bookmarked` has what they wrote."""
    bookmarked: Sequence[Write] = ()
    shortcuts: Mapping[int, tuple[Shortcut, Sequence[Write]]] = {}
    """Those of the bookmark, by the call that each comes after, and with what the skipped steps wrote."""
    prompt: bytes | None = None
    """For an agent that chats, the message that it answers."""
    streamed: tuple[int, str] = (0, "")
    """What it had streamed of a reply when it was last stopped, after the seq of that."""
    marks: frozenset[str] = frozenset()
    """What a guard has not let through: "unsent" for that message, and "held" for the latest tool results."""
    is_apart = False
    """Whether it is an isolated call with such an agent in it."""
    undoable: LeftToUndo | None = None
    """Set from its finish until it counts as not done."""
    undo_if_sent: str | None = None
    """For a call on another queue, the undo that it needs if it finishes there."""
    undo_call: "Recorded | None" = None
    holds_undo = False
    """Whether it, or a call below it, has been undoable."""
    set_aside: Sequence["Recorded"] = ()
    """The children that are undone, void or in doubt, and so are not among `children`. See `ledger.resets`."""
    reopened_at: Sequence[int] = ()
    called_again_at = 0
    """The seq at which it last ran again, or came back on its parent's path."""
    took: bytes | None = None
    """For a step that was set aside, its input. The call that led to it may have another output by now."""
    consulted: Mapping[str, bytes | None] | None = None
    has_undo_mark = was_undone = is_doubted = False
    _path = ""
    withdrawn = False
    """Whether its parent cancelled it and went on, so that it must not start again."""
    handled = is_caught = abandoned = refused = cancelled = False

    def __init__(
        self, seq: int, parent: "Recorded | None", start: r.CallStarted, time: float, stretch: Stretch
    ) -> None:
        self.stretch = stretch
        """The last in which it ran."""
        self.id, self.parent, self.name, self.start, self.started_at = seq, parent, start.name, start, time
        self.matched_by = start
        """Its start, unless somebody chose to reuse it for a call with another input."""

    @property
    def path(self) -> str:
        if not self._path and (above := self.parent):
            path = f"{self.name}@{self.start.run_id}"
            while above.parent and not above._path:
                path, above = f"{above.name}@{above.start.run_id}/{path}", above.parent
            self._path = f"{above._path}/{path}" if above._path else path
        return self._path

    @property
    def past_writes(self) -> list[Write]:
        """Those of all of a graph's steps that were not loaded."""
        return [*self.bookmarked, *(write for _, writes in self.shortcuts.values() for write in writes)]

    @property
    def settled(self) -> bool:
        """Whether a replay gets its outcome instead of running it."""
        return not self.withdrawn and (self.output is not None or self.handled)

    @property
    def fell_back(self) -> bool:
        """Whether its latest attempt is its `on_error`."""
        return bool(self.retries) and self.retries[-1][0] is None

    @property
    def is_undone(self) -> bool:
        return self.was_undone or bool(self.undo_call and self.undo_call.output is not None)

    @property
    def was_cut_off(self) -> bool:
        """Whether it was stopped in its own code, before it had made any call."""
        return not (self.settled or self.withdrawn or self.failure or self.children or self.built_in)

    @property
    def time_to_reach(self) -> float:
        """The seconds that its parent had been running when this call ended or, if it did not, began."""
        since = max(self.parent.started_at if self.parent else 0.0, self.stretch.began_at)
        return max(0.0, (self.ended_at or self.started_at) - since)

    @property
    def built_in(self) -> bool:
        return self.name[0] == "$"

    @property
    def asker(self) -> str:
        """The path that a question is about."""
        assert self.asked and self.parent
        return self.asked.path or self.parent.path

    def as_it_stood(self, retries: Sequence[tuple[float | None, Failure]], requests: int) -> "Recorded":
        """A copy, as it was after those failed attempts and with only its first so many RequestInputs."""
        stage, unasked = copy(self), set([each for each in self.children if each.name == REQUEST][requests:])
        stage.children = [each for each in self.children if each not in unasked]
        stage.retries, stage.request, stage.parked = retries, None, None
        stage.carried = self.carried if requests else ()
        return stage

    def question(self, *, plain: bool = False) -> Question:
        assert self.asked and self.start.input
        return question_of(
            self.asked, self.asker, readable(self.start.input, plain=plain), self.wait and self.wait.until
        )


def question_of(asked: r.Asked, path: str, shown: Sequence[Any], until: float | None) -> Question:
    return Question(
        asked.id, asked.path or path, shown[0], shown[1], decode(asked.schema), asked.changed, moment(until), asked.to
    )


class Turn(Recorded):
    """One input to a thread, as the parent of the root call. Its `writes` are the state that came with it."""

    status: Status = "running"
    wake_at: datetime | None = None
    progress = Progress([], {})
    """The writes up to the last pause."""
    last_totals: r.Totals | None = None
    """Those of the last stop that noted any, which need not be a pause."""
    on_divergence: OnDivergence = "fail"
    """What whoever resubmitted it chose, until it next stops."""
    restarts = 0
    """How often in a row it was taken up while it still stood as running, with nothing finished in between."""
    total = NO_USAGE
    chats: Sequence[Recorded] = ()
    """The calls of agents that chat."""
    pruned = 0
    """How many of its calls were pruned."""
    pruned_seqs = range(0)
    """The part of the ledger that lacks them."""
    recalled: Sequence[Write] | None = None
    touched: Mapping[tuple[str, str], bytes | None] = {}
    """By a key of memory and how it was used. See `Touched`."""
    remembered: Mapping[str, tuple[bytes, int, str, int]] = {}
    has_undo = False
    """Whether it has begun a call that can be undone."""
    undoing: Sequence[Recorded] = ()
    """The calls under which undoing has begun and is not over. It is among them itself once it is cancelled."""
    failing: Mapping[Recorded, tuple[int, Failure]] = {}
    """By call, a failure for good that has been held back while its work is undone, after the seq that says so."""
    forked_at = 0

    def __init__(self, seq: int, record: r.TurnStarted, time: float) -> None:
        start = r.CallStarted(0, record.workflow, record.number, None, record.input, None, None, 0, 0, 0, ())
        super().__init__(seq, None, start, time, Stretch(time))
        self.number, self.salt = record.number, record.salt
        self.origin = Origin(*record.origin) if record.origin else None
        self.tags, self.own_keys = r.Tags(*record.tags) if record.tags else r.NO_TAGS, record.own_keys
        self.given_keys = record.given or ()
        self.spent_before: Usage | None = None
        """None if format 1 stored it, until the earlier turns have been added up."""
        if record.spent_before is not None or record.number == 1:
            self.spent_before = read_usage(record.spent_before or ())
        self.open: dict[int, Recorded] = {}
        """The questions that wait for an answer."""

    @property
    def invocation_id(self) -> str:
        """A queued call has that of the turn that made it."""
        return (self.origin and self.origin.invocation_id) or sha256(f"turn {self.salt}".encode()).hexdigest()[:32]

    @property
    def thread_usage(self) -> Usage:
        return self.spent_before + self.total if self.spent_before else self.total

    @property
    def root(self) -> Recorded | None:
        return self.children[-1] if self.children else None

    def note_spent_before(self, usage: Usage | None) -> None:
        """For a turn of format 1 that was read without the turns before it."""
        self.spent_before = usage

    def recall(self, writes: Sequence[Write]) -> None:
        """Memory stands after the schema's defaults, and before the state that came with the input."""
        if self.recalled is None:
            self.recalled = writes
            self.writes = [*self.writes_not_given(), *writes, *(w for w in self.writes if w.key in self.given_keys)]

    def writes_not_given(self) -> list[Write]:
        return [write for write in self.writes if write.key not in self.given_keys]

    def is_scoped(self, key: str, prefixes: str | tuple[str, ...]) -> bool:
        """Whether the key's prefix has its meaning. To format 1 it was a name like any other."""
        return key.startswith(prefixes) and self.own_keys is not None and key not in self.own_keys

    def written(self) -> Sequence[Write]:
        """What the turn's nodes have written. Before it pauses or ends, that is in the order of finishing."""
        if (root := self.root) is None or root.was_undone:
            return ()
        if root.output is not None:
            return root.writes
        if self.status == "paused":
            return self.progress.writes()
        finished = sorted((call for call in root.children if call.output is not None), key=lambda c: c.end)
        skipped = {after: writes for after, (_, writes) in root.shortcuts.items()}
        return [*root.bookmarked, *(write for call in finished for write in (*call.writes, *skipped.get(call.id, ())))]
