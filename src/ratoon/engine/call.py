"""One attempt at one call: who it is, what it was given, and what it has produced so far."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import RatoonError
from ratoon.ledger.history import Recorded
from ratoon.ledger.matching import Identity, identity
from ratoon.ledger.records import Bound, Request, Steering, Via
from ratoon.state.cells import Cells, Write
from ratoon.state.schema import Schema
from ratoon.state.scope import Scope
from ratoon.values.codec import pack

if TYPE_CHECKING:
    from ratoon.engine.children import Children
    from ratoon.engine.execution import Execution
    from ratoon.engine.outputs import Echoes
    from ratoon.engine.policies.cache import Cache
    from ratoon.engine.policies.throttle import Seat, Throttle

OUTSIDE, THREAD_ID, BY_NAME = "$outside", "$thread", "$node "
"""Among the state keys that a cached call has read: something that no cache can hold, its thread's id, and a node."""
Body: TypeAlias = Awaitable[Any] | AsyncIterator[Any]
Stop: TypeAlias = Literal["halted", "failed", "cancelled", "finished"]
"""Why a call may do no more: the whole run stopped, it or a parent failed, it was withdrawn, or it is done."""
_KEPT = (
    "id", "run_id", "via", "bound", "occurrence", "began", "lane", "has_slot", "given", "is_derived", "recovering"
)  # fmt: skip

Substitute: TypeAlias = Callable[["Runnable"], "Runnable"] | None


class RunAgain(Exception):
    """A node that is rerun on resume has an answer to find in `resume_inputs`."""


class Runnable:
    """What the runtime needs of a node."""

    name: str
    rerun_on_resume = False
    retry_config: RetryConfig | None = None
    timeout: float | None = None
    on_error: "Runnable | None" = None
    throttle: "Throttle | None" = None
    results: "Cache | None" = None
    is_plain = True
    """Whether it has no timeout, throttle or cache, so that its body can run with nothing around it."""
    binds: tuple[str, ...] = ()
    """The state keys that it takes. What its caller wrote to them is part of a call's identity."""
    has_context = True
    """Whether it can see its idempotency key, and more of the state than it binds."""
    takes_input = True
    lays_input_over_state = True
    waits_for_lanes = True
    """Whether a pause waits for what its body does between calls. A library's task groups would look busy for ever."""
    shares_state = True
    """Whether its children use the same state keys as its parent."""

    captured: Callable[["Runnable"], int] | None = None
    """Given its caller, a checksum of values that it holds besides its input. It tells identical calls apart."""

    def start(self, call: "Call") -> Body:
        """The body. What it returns or yields is the call's result."""
        raise NotImplementedError

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: "Substitute") -> None:
        """Raises what its body would for an input or a state that it cannot take, and runs nothing."""

    def traced_as(self) -> tuple[str, dict[str, Any]]:
        """The name of its spans, and their attributes under OpenTelemetry's conventions."""
        return self.name, {}

    def find(self, name: str) -> "Runnable | None":
        """The node of that name in its graph. None if it is no graph."""
        return None


class Call:
    __slots__ = (
        "_key", "after", "attempt", "began", "bound", "branch", "cells", "children", "delegate", "depth", "echoes",
        "end", "error", "execution", "given", "handled", "has_slot", "id", "input", "is_derived", "lane",
        "let_finish", "needs_past", "node", "not_before", "occurrence", "on_waiting", "output", "parent", "past",
        "progress", "queued", "reads", "recovering", "requests", "run_id", "schema", "scope", "seats", "seen",
        "steering", "stopped", "sub_branch", "task", "updates", "via", "waiting", "writes",
    )  # fmt: skip
    lane: "asyncio.Task[Any]"
    """The task that made the call."""
    task: "asyncio.Task[Any]"
    """The task that runs its body, which is nearly always the same."""
    error: RatoonError
    """Once it has failed: the error, the seq of its record, and whether that is recorded as caught."""
    end: int
    handled: bool

    def __init__(
        self,
        execution: "Execution",
        parent: "Call | None",
        node: Runnable,
        blob: bytes,
        cells: Cells,
        schema: Schema,
        branch: str | None,
    ) -> None:
        self.execution = execution
        self.parent = parent
        self.node = node
        self.input = blob
        self.cells = cells
        self.schema = schema
        self.branch = branch
        self.depth: int = parent.depth + 1 if parent else 0

        # Who it is. `id`, an automatic `run_id` and a sub-branch are filled in when it is matched or recorded.
        self.id = self.occurrence = self.after = self.seen = self.began = 0
        self.run_id: int | str = 0
        self.via: Via | None = None
        self.bound: Bound | None = None
        self.past: Recorded | None = None
        self.sub_branch = self.needs_past = False
        self.attempt = 1
        self.not_before = 0.0
        """When its backoff ends."""
        self._key = ""

        # While it runs.
        self.children: Children | None = None
        self.scope: Scope | None = None
        self.echoes: Echoes | None = None
        self.stopped: Stop | None = None
        self.waiting = False
        """Whether nothing in it can go on until something comes from outside."""
        self.queued = self.has_slot = False
        self.on_waiting: Sequence[Callable[[bool], None]] = ()
        self.given: Sequence[Write] = ()
        self.recovering: RatoonError | None = None
        """For an attempt that runs the node's `on_error`, the error."""
        self.reads: set[str] | None = parent.reads if parent else None
        """Under a cached node, the state keys that were read."""
        self.seats: tuple[Seat, ...] = parent.seats if parent else ()
        """The slots of the calls with a `max_concurrency` that it is in, outermost first."""
        self.let_finish: Callable[[], bool] | None = None
        """Says whether its body runs on a thread by now, where it cannot be cancelled."""
        self.progress: Callable[[], Sequence[Write]] | None = None
        """For a node that keeps state outside `scope`: its writes so far."""

        # What it produced.
        self.output: bytes | None = None
        self.updates: dict[str, Any] | None = None
        self.steering: Steering | None = None
        self.delegate: Call | None = None
        self.requests: Sequence[Request] = ()
        self.writes: Sequence[Write] = ()
        self.is_derived = False
        """Whether its result follows from what is committed already, as a subgraph's does from its nodes'."""

    def __str__(self) -> str:
        return self.path

    @property
    def path(self) -> str:
        if (parent := self.parent) is None:
            return ""
        above = parent.children.prefix if parent.children else ""
        return f"{above}{self.node.name}@{self.run_id}" if self.run_id else f"{above}{self.node.name}"

    @property
    def key(self) -> str:
        """The idempotency key. It follows the call's identity, because a path is not known until it is stored."""
        if self.parent is None:
            return self.execution.turn.salt
        if not self._key:
            origin = self.past or self
            # A step's `via` is a seq, which a failover can change. Format 1 has no other mark of its place.
            via = 0 if origin.via is not None and origin.occurrence else origin.via
            what = identity(self.node.name, self.run_id, origin.input, via, origin.bound)
            self._key = sha256(pack((self.parent.key, what, origin.occurrence))).hexdigest()[:32]
        return self._key

    def identity(self) -> Identity:
        return identity(self.node.name, self.run_id, self.input, self.via, self.bound)

    def is_within(self, branch: str | None) -> bool:
        if branch is None or branch == self.branch:
            return True
        if self.branch is None or not self.branch.startswith(branch + "."):
            return False
        # The dot may be part of a run id: `fetch@example` is no ancestor of `fetch@example.com`.
        call: Call | None = self
        while call is not None:
            own, run_id = call.branch or "", str(call.run_id)
            if own.endswith(f"@{run_id}") and self.branch.startswith(own) and 0 < len(own) - len(branch) <= len(run_id):
                return False
            call = call.parent
        return True

    def state(self) -> Scope:
        if self.scope is None:
            self.scope = Scope(self.cells, self.schema, self.execution.encoder, self.path, self.depth, self.reads)
        return self.scope

    def current_cells(self) -> Cells:
        return self.cells if self.scope is None else self.scope.cells()

    @property
    def thread_id(self) -> str:
        return (self.execution.turn.origin or self.execution.journal.lease.thread).thread_id

    def depends_on_outside(self, what: str = OUTSIDE) -> None:
        """No cache may keep a result that rests on this call or, if `what` says more, reuse it where that differs."""
        if self.reads is not None:
            self.reads.add(what)

    def again(self, attempt: int, not_before: float) -> "Call":
        """The same call, with nothing done. What is left of this attempt cannot reach the new one."""
        call = Call(self.execution, self.parent, self.node, self.input, self.cells, self.schema, self.branch)
        for field in _KEPT:
            setattr(call, field, getattr(self, field))
        call.task, call.attempt, call.not_before = self.lane, attempt, not_before
        # Finished children are not kept in memory. An attempt replays them from the ledger, as a resume does.
        call.needs_past = bool(self.children or self.past)
        return call
