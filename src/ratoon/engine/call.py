"""A call: one run of one node, with one input. Nodes, questions and timers are all calls, and they form a tree.

A `Call` is one attempt at what a `CallSpec` asks for. It is in one state at a time, and only `Call.move` changes it::

    matching ──> queued ──> running <──> waiting
                               │
         finished, failed, cancelled, halted, rewound, or timed_out and then failed

A call is *waiting* when nothing in it can go on until something comes from outside. The states in the last row are
*stopped*: whatever its code catches, the call can neither finish nor start a child.
"""

from bisect import bisect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from typing import Literal, NamedTuple, TypeAlias

from ratoon.asyncio_internals import Task, running_task
from ratoon.engine.caller_reads import CallerReads
from ratoon.engine.children import Children, Stop, ThreadJob
from ratoon.engine.deduplication import EventDeduplicator
from ratoon.engine.doubts import Consultations
from ratoon.engine.execution import Execution
from ratoon.engine.held_calls import GateMode
from ratoon.engine.outcome import Draft
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.errors import RatoonError
from ratoon.ledger.failures import error_of
from ratoon.ledger.matching import Matcher, identity
from ratoon.ledger.recorded import REQUEST, Recorded
from ratoon.ledger.records import Abandoned, CallStarted, Consulted, Emitted, Restarted
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells
from ratoon.state.schema import applied
from ratoon.state.scope import Scope
from ratoon.values.packing import pack

State: TypeAlias = Literal["matching", "queued", "running", "waiting", "timed_out", "rewound", "finished"] | Stop
_STOPS: set[State] = {"failed", "cancelled", "halted"}
TRANSITIONS: dict[State, set[State]] = {
    "matching": {"queued", "running", "waiting", "finished", *_STOPS},  # It finishes here if its record has a result.
    "queued": {"running", *_STOPS},  # Its parent limits how many children run at once.
    "running": {"queued", "waiting", "timed_out", "rewound", "finished", *_STOPS},
    "waiting": {"running", "timed_out", "finished", *_STOPS},
    "timed_out": _STOPS,
    "rewound": _STOPS,  # Its replay has to start over. See `GateMode`.
    "finished": set(),
    "failed": set(),  # It raised, or a call above it did.
    "cancelled": set(),  # Its parent stopped waiting for it.
    "halted": set(),  # The whole run paused or ended.
}
_LIVE = frozenset({"matching", "queued", "running", "waiting"})
_WAITING_AT_ONCE = 16
"""Through this many levels a wait may rise in one go. Each takes some of Python's stack."""

OUTSIDE, THREAD_ID, BY_NAME = "$outside", "$thread", "$node "
"""Among the state keys that a cached call has read: something that no cache can hold, its thread's id, and a node."""
USER, LABELS, DEPS = "$user", "$labels", "$deps"
"""The same for those attributes of `ctx`."""


class Attempt(NamedTuple):
    number: int = 1
    not_before: float | None = None
    """When its backoff ends."""
    error: RatoonError | None = None
    """If it runs the node's `on_error`, the error."""
    is_repeat: bool = False
    """Whether it follows another in this same execution."""
    replays: bool = False
    """Whether that one left records, which are read back from the ledger as at a resume."""
    gates: GateMode = "kept"


class Enclosure(NamedTuple):
    """What a call takes over from the policies of the calls around it."""

    reads: set[str] | None = None
    """Under a cached node, the state keys that have been read."""
    permits: tuple[Callable[[], Awaitable[None]], ...] = ()
    """Each takes back a concurrency slot that a call above gave up while it waited. Outermost first."""


FIRST_ATTEMPT, _UNENCLOSED = Attempt(), Enclosure()


class Call:
    """Owns one attempt: its state, its place in the ledger, its view of the workflow's state, and its children."""

    __slots__ = (
        "_events", "_key", "_watchers", "attempt", "begun_at", "children", "depth", "draft", "enclosure", "execution",
        "id", "node", "parent", "record", "replaces", "scope", "spec", "start", "state", "stopped", "task",
        "thread_job",
    )  # fmt: skip
    start: CallStarted
    """Its first record, with its run id and branch."""
    begun_at: int
    """The seq of the record by which it started, or started again."""

    def __init__(self, execution: Execution, parent: "Call | None", spec: CallSpec) -> None:
        self.execution, self.parent, self.spec, self.node = execution, parent, spec, spec.node
        self.depth: int = parent.depth + 1 if parent else 0
        self.enclosure: Enclosure = parent.enclosure if parent else _UNENCLOSED
        self.task: Task = running_task(execution.loop)
        """The one that runs its body. That is nearly always its caller's."""
        self.state: State = "matching"
        self.stopped = False
        self.id, self._key, self.attempt, self.draft = 0, "", FIRST_ATTEMPT, Draft()
        self.record: Recorded | None = None
        """What the ledger says of it from earlier attempts and executions."""
        self.replaces: Recorded | None = None
        """A question, or a call that got no further than one, in whose place it stands."""
        self.children: Children[Call] | None = None
        self.scope: Scope | None = None
        self.thread_job: ThreadJob | None = None
        """A sync body, while it is on the thread pool."""
        self._watchers: tuple[Callable[[bool], None], ...] = ()
        self._events: EventDeduplicator | None = None

    @classmethod
    def of_turn(cls, execution: Execution, spec: CallSpec) -> "Call":
        """The turn stands in as the root's parent, so that the root is a call like any other."""
        top = cls(execution, None, spec)
        top.match(execution.turn)
        top.move("running")
        return top

    def __str__(self) -> str:
        return self.path

    # Its state.

    def move(self, to: State) -> None:
        """Ignores a move that the table lacks: a timer or an answer may come after the call has stopped."""
        if to in TRANSITIONS[before := self.state]:
            self.state, self.stopped = to, to not in _LIVE
            if before == "waiting" or to == "waiting":
                woken = self._tell_waiting(to == "waiting")
                while woken:  # A loop, since the tree may be deeper than Python's stack.
                    woken.state = "running"
                    woken = woken._tell_waiting(False)

    def _tell_waiting(self, waiting: bool) -> "Call | None":
        """Returns its parent, if that was waiting and no longer is."""
        for watcher in self._watchers:
            watcher(waiting)
        parent = self.parent
        if parent and parent.children and parent.children.note_waiting(self, waiting) and parent.state == "waiting":
            return parent
        return None

    def set_waiting(self, waiting: bool) -> None:
        if waiting or self.state == "waiting":
            self.move("waiting" if waiting else "running")

    def wait_with(self, step: "Call") -> None:
        """For a graph with no other step. A step with children waits only once all below it has come to rest."""
        if step.children and step.children.open and step.state == "waiting" and step.depth < _WAITING_AT_ONCE:
            self.move("waiting")

    def watch(self, watcher: Callable[[bool], None]) -> None:
        """It is told when the call begins to wait, and when it ceases to."""
        self._watchers += (watcher,)

    def stop(self, why: Stop | Literal["timed_out", "rewound"]) -> None:
        """Cancels the call and all below it."""
        calls: list[Call] = [self]
        for each in calls:
            each.move("failed" if why in ("timed_out", "rewound") and each is not self else why)
            calls += each.children.open if each.children else ()
        for task in dict.fromkeys(each.task for each in calls):
            task.cancel()

    def rewind(self, gates: GateMode) -> None:
        if self.state == "running":
            self.attempt = self.attempt._replace(gates=gates)
            self.stop("rewound")

    def run_in(self, task: Task) -> None:
        self.task = task

    def set_thread_job(self, job: ThreadJob | None) -> None:
        if self.node.undo and self.thread_job and self.execution.undoer:
            self.execution.undoer.note_thread_left(self, self.thread_job.future)
        self.thread_job = job

    # Its place in the ledger.

    def match(self, record: Recorded) -> None:
        self.record, self.id, self.start, self.replaces = record, record.id, record.start, record.replaces

    def stand_in_for(self, record: Recorded) -> None:
        self.replaces = record

    def begin(self, start: CallStarted) -> None:
        self.id = self.begun_at = self.execution.journal.append(start)
        self.start = start
        if self.replaces:
            self.execution.journal.append(Abandoned(start.parent, (self.replaces.id,), self.id))
        self.move("running")

    def restart(self, record: Recorded) -> None:
        """Goes on with the attempt that the record had got to."""
        if record.retries:
            wake_at, failure = record.retries[-1]
            error = error_of(failure) if wake_at is None and self.node.on_error else None
            self._set_attempt(Attempt(len(record.retries) + 1, wake_at, error))
        self.begun_at = self.id if record.built_in else self.execution.journal.append(Restarted(self.id))
        self.move("running")

    def again(self, number: int, not_before: float | None = None, error: RatoonError | None = None) -> "Call":
        """The next attempt, with nothing done. What is left of this one, such as a thread, cannot reach it."""
        call = type(self)(self.execution, self.parent, self.spec)
        call.id, call.start, call.replaces, call.enclosure = self.id, self.start, self.replaces, self.enclosure
        call.begun_at = self.begun_at
        replays = bool(self.children or self.record)
        gates = self.attempt.gates if self.state == "rewound" else "kept"
        call._set_attempt(Attempt(number, not_before, error or self.attempt.error, True, replays, gates))
        call.move("running")
        return call

    async def reload(self) -> None:
        self.record = await self.execution.recorded(self.id)

    def _set_attempt(self, attempt: Attempt) -> None:
        self.attempt = attempt
        if attempt.error and self.node.on_error:
            self.node = self.node.on_error

    def emit(self, record: Emitted) -> None:
        """Records an event, unless the body is only repeating one as it replays."""
        if self.record and self._events is None:
            self._events = EventDeduplicator(self.record)
        replay = self.children.replay if self.children else None
        if not (self.stopped or (self._events and self._events.is_repeat(record, replay))):
            self.execution.journal.append(record)

    # Who it is.

    @property
    def path(self) -> str:
        if (parent := self.parent) is None:
            return ""
        above = parent.children.prefix if parent.children else ""
        run_id = self.start.run_id if self.id else self.spec.run_id
        return f"{above}{self.node.name}@{run_id}" if run_id else f"{above}{self.node.name}"

    @property
    def key(self) -> str:
        """The idempotency key. It follows the call's identity, because a path is not known until it is stored."""
        if self.parent is None:
            return self.execution.turn.salt
        unknown = [each for each in (self, *self.ancestors()) if not each._key] if not self._key else ()
        for each in reversed(unknown):
            start = each.start
            # A step's `via` is a seq, which a failover can change. Format 1 has no other mark of its place.
            what = identity(start._replace(via=0) if start.via is not None and start.occurrence else start)
            parts: tuple[object, ...] = each.parent and each.parent.key, what, start.occurrence
            if each.parent and each.parent.record and (undos := bisect(each.parent.record.reopened_at, each.id)):
                parts += (undos,)  # What a parent begins after an undo is new work.
            each._key = sha256(pack(parts)).hexdigest()[:32]
        return self._key

    def key_to_act_on(self) -> str:
        """It is on record first, or a crash could bring it back under another key."""
        if self.execution.journal.committed < self.begun_at:
            self.execution.settings.key_readers.add(self.node.name)
            self.execution.commit_now()
        for each in (self, *self.ancestors()) if self.enclosure.reads is not None else ():
            if isinstance(each.enclosure.reads, CallerReads):
                each.enclosure.reads.commit_each()
        return sha256(f"{self.key} on_error".encode()).hexdigest()[:32] if self.attempt.error else self.key

    @property
    def activity(self) -> int:
        return self.children.lanes.activity if self.children else 0

    @property
    def varies(self) -> bool:
        return self.draft.knows_it_repeats

    def note_unawaited(self, method: str, made_at: int | None) -> None:
        """Once a child has failed or been cancelled, calls that were made ready beforehand may rightly be dropped."""
        if made_at in (None, self.activity) or not (self.children and self.children.failures.has_any):
            self.draft.note_unawaited(method)

    def ancestors(self) -> Iterator["Call"]:
        """From its parent up to the root."""
        above = self.parent
        while above is not None and above.parent is not None:
            yield above
            above = above.parent

    # Its view of the state, and its children.

    @property
    def given(self) -> list[Write]:
        """Its first writes: state from a fork, and what it wrote and was answered before its RequestInputs."""
        if self.record is None or not (self.record.given or self.record.carried):
            return []
        return [*self.record.given, *(self.record.carried if self.node.rerun_on_resume else ())]

    @property
    def cells(self) -> Cells:
        """The state that it began with."""
        return applied(self.spec.cells, self.given, self.spec.schema) if self.record else self.spec.cells

    def new_scope(self) -> Scope:
        cells = self.cells if self.record else self.spec.cells
        encoder, memory = self.execution.encoder, self.execution.memory
        return Scope(cells, self.spec.schema, encoder, self.path, self.depth, self.enclosure.reads, memory)

    def open_scope(self) -> Scope:
        if self.scope is None:
            self.scope = self.new_scope()
            if self.node.rerun_on_resume:
                self.scope.note_changes(self.record.changes if self.record else ())
                if self.record and self.record.started_over:
                    self.scope.expect_again(self.record.carried, self.record.places)
                    self.scope.read_by_child(self.record.read_before, self.scope.cells())
        return self.scope

    def restart_scope(self, writes: Sequence[Write]) -> Scope:
        """For a body that has ended with these writes. Its own scope may still hold copies that it lent."""
        self.scope = self.new_scope()
        self.scope.add(writes)
        return self.scope

    def open_children(self) -> "Children[Call]":
        if self.children is None:
            origin = self.execution.turn.origin
            prefix = f"{self.path}/" if self.parent else origin.prefix if origin else ""
            watches_lanes = self.parent is not None and self.node.waits_for_lanes
            matcher = self._matcher() if self.record or self.replaces else None
            self.children = Children(self, self.execution, prefix, matcher, self.attempt.gates, watches_lanes)
        return self.children

    def _matcher(self) -> Matcher | None:
        records = self.record.children if self.record else ()
        owed = [each for each in self.replaces.children if not each.abandoned] if self.replaces else []
        if self.record and self.record.started_over and self.node.rerun_on_resume:
            # A RequestInput is not asked again once its answer is in `resume_inputs`. The body has to look there,
            # unless it can tell from state that it has been answered.
            if self.node.has_context and not self.given:
                owed += [each for each in records if each.name == REQUEST and each.output is not None]
            records = [each for each in records if each.name != REQUEST or each.output is None]
        if self.attempt.error:  # The steps of a graph that failed are nothing to its handler.
            records, owed = [each for each in records if each.start.via is None], []
        return Matcher(records, owed) if records or owed or (self.record and self.record.set_aside) else None

    def record_reads(self) -> None:
        """From now on, what it or a call below it reads of its caller's own writes goes on record."""
        known = self.record.state_read if self.record else ()
        reads = CallerReads(self.execution, self.id, self.spec.written, known, self.enclosure.reads)
        self.enclosure = self.enclosure._replace(reads=reads)

    def record_consulting(self) -> None:
        """From now on, all that it or a call below it reads of state goes on record."""
        if (known := self.record.consulted if self.record else None) is None:
            self.execution.journal.append(Consulted(self.id, ()))
        reads = Consultations(self.execution, self.id, self.spec, known or (), self.enclosure.reads)
        self.enclosure = self.enclosure._replace(reads=reads)
        reads.update(self.node.binds)

    def run_as(self, node: Runnable) -> None:
        """This attempt runs that in its node's place."""
        self.node = node

    def forgo_undo(self) -> None:
        """It is about to finish without having done its node's work, as a tool does that a person has declined."""
        self.node = replace(self.node, undo=None)

    def is_untouched(self) -> bool:
        """Whether it is running, and its body has had no way to read state, call children or draft an outcome."""
        return self.scope is None and not (self.node.has_context or self.stopped or self.replaces or self.draft.has_any)

    def depends_on(self, *what: str) -> None:
        """Tells the caches around it what its result rests on."""
        if (reads := self.enclosure.reads) is not None:
            reads.update(what)

    @contextmanager
    def enclosed(self, enclosure: Enclosure) -> Iterator[None]:
        outer, self.enclosure = self.enclosure, enclosure
        try:
            yield
        finally:
            self.enclosure = outer

    def writes_so_far(self) -> Sequence[Write]:
        """What a waiting call would hand back if it and all below it finished now."""
        calls: list[Call] = [self]
        for call in calls:
            calls += call.children.open if call.children else ()
        writes: dict[Call, Sequence[Write]] = {}
        for call in reversed(calls):
            children = list(call.children.open) if call.children else []
            if len(children) > 1 and call.children and call.children.graph:
                children = call.children.graph.in_order(children)
            writes[call] = call._writes_with([write for child in children for write in writes.pop(child)])
        return writes[self]

    def _writes_with(self, below: list[Write]) -> Sequence[Write]:
        if self.children is None and self.record and self.record.parked:
            return self.record.parked.writes
        if self.children and self.children.graph:
            return [*self.given, *self.children.graph.writes_so_far(below)]
        return [*self.given, *(self.scope.so_far() if self.scope is not None else ()), *below]
