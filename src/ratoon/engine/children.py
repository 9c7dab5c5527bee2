"""The calls that a parent has open: none outlives it, and when all of them wait, so does it.

Waiting rises through the tree in this way, and the run pauses when it reaches the top. Until then a waiting call
stays where it is, so a pause is not an exception that a node could catch.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from ratoon.asyncio_internals import Task, ready_callbacks
from ratoon.engine.caught import ChildFailures
from ratoon.engine.execution import Execution
from ratoon.engine.held_calls import GateMode, Replaying
from ratoon.engine.holdings import Holdings
from ratoon.engine.lanes import Lanes
from ratoon.engine.replay import Replay
from ratoon.ledger.matching import Group, Identity, Matcher, identity
from ratoon.ledger.past import Bookmark
from ratoon.ledger.records import HELD_AS_BEFORE, CallStarted, Held, Patched, Steering
from ratoon.ledger.writes import Write
from ratoon.state.schema import Schema

Stop: TypeAlias = Literal["failed", "cancelled", "halted"]
_CLEAN_UP = 5.0
_WIDE = 16
_last_in_lane: ContextVar[tuple[int, int]] = ContextVar("last_in_lane", default=(0, 0))


@dataclass
class ThreadJob:
    """A sync body on the thread pool. Its times are those of `time.monotonic`."""

    wanted_at: float
    future: "Future[Any]" = field(default_factory=Future)
    began_at: float | None = None

    @property
    def time_queued(self) -> float:
        return (self.began_at or monotonic()) - self.wanted_at


class Member(Replaying, Protocol):
    """What this module needs of a `Call`."""

    thread_job: "ThreadJob | None"

    @property
    def state(self) -> str: ...
    def run_in(self, task: Task) -> None: ...
    def stop(self, why: Stop) -> None: ...


C = TypeVar("C", bound=Member)


class GraphBody(Protocol):
    """A parent whose children are the steps of a graph. Unlike a user's code, it never catches a failure."""

    def targets(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        """Where a step's result leads. Raises `UnknownRouteTarget`."""

    def in_order(self, steps: list[Any]) -> list[Any]:
        """Its open calls as their branches are declared, whichever of them began first."""

    def writes_so_far(self, unfinished: list[Write]) -> Sequence[Write]: ...
    def step_waits(self, step: Any) -> None: ...
    def note_wait_in(self, step: int) -> None:
        """A question, a sleep or a wait for a message has begun somewhere in the step with that id."""

    def note_totals(self, root: Schema) -> None:
        """At a pause, records what it has added up with reducers that the root's schema lacks."""

    def bookmarks(self) -> dict[int, Bookmark]:
        """Where it and the graphs in it stand, by their calls. It may append records."""


class Children(Generic[C]):
    """Owns one attempt's open calls, their numbering, the limit on how many run at once, and their replay."""

    def __init__(
        self,
        parent: C,
        execution: Execution,
        prefix: str,
        matcher: Matcher | None,
        gates: GateMode,
        watches_lanes: bool,
    ) -> None:
        self._parent, self._execution, self.prefix, record = parent, execution, prefix, parent.record
        self.open: dict[C, Task] = {}
        """Each with its lane."""
        self.failures = ChildFailures(execution.journal)
        self.lanes = Lanes(parent, self.open.values, watches_lanes, execution.halt)
        self.replay = Replay(execution, parent, matcher, self.lanes, self._running, gates) if matcher else None
        self.holdings: Holdings | None = None
        self.patches = dict(record.patches) if record else {}
        self.graph: GraphBody | None = None
        self.has_lanes = False
        """Whether any call came from a task other than the body's."""
        self._named: dict[Group, tuple[asyncio.Lock, list[int]]] = {}
        self.numbers: dict[str, int] = {}
        for each in record.children if record else ():
            if type(number := each.start.run_id) is int:
                self.numbers[each.name] = number
        for each in record.set_aside if record else ():
            if type(number := each.start.run_id) is int:
                self.numbers[each.name] = max(number, self.numbers.get(each.name, 0))
        for name, number in record.bookmark.numbers.items() if record and record.bookmark else ():
            self.numbers[name] = max(number, self.numbers.get(name, 0))
        self._occurrences: dict[Identity, int] = {}
        self.slots: asyncio.Semaphore | None = None
        self._in_slots: set[C] = set()
        self._waiting = self._last = 0
        self._last_held: Held = ()
        self._watch: asyncio.Task[None] | None = None
        self._emptied: asyncio.Future[None] | None = None

    def run_as_graph(self, graph: GraphBody) -> None:
        self.graph = graph

    def limit(self, most: int | None) -> None:
        self.slots = asyncio.Semaphore(most) if most else None

    def enter(self, call: C) -> int:
        """Returns the id of the call that its lane made before."""
        self.open[call] = lane = call.task
        self.lanes.note_activity()
        if self._parent.state == "waiting":
            self._parent.set_waiting(False)
        if lane is self._parent.task:
            return self._last
        self.has_lanes = True
        parent, last = _last_in_lane.get()
        return last if parent == self._parent.id else self._last

    async def take_slot(self, call: C) -> None:
        assert self.slots is not None
        await self.slots.acquire()
        self._in_slots.add(call)

    def is_cancelling(self, new: C) -> bool:
        """Whether another lane has been cancelled, as the loser of a race is. Lanes of a wide fan-out do not look."""
        if len(self.open) > _WIDE and (new.task is not self._parent.task or len(self.open) > _WIDE**2):
            return False
        return any(lane.cancelling() for lane in self.open.values() if lane is not new.task)

    def held_to_store(self, held: Held) -> Held:
        before, self._last_held = self._last_held, held
        return HELD_AS_BEFORE if held and held is before else held

    def next_number(self, name: str) -> int:
        number = self.numbers[name] = self.numbers.get(name, 0) + 1
        return number

    def next_occurrence(self, start: CallStarted) -> int:
        key = identity(start)
        count = self._occurrences.get(key) or (self.replay.matcher.count(key) if self.replay else 0)
        self._occurrences[key] = count + 1
        return count

    @asynccontextmanager
    async def naming(self, name: Group) -> AsyncIterator[list[int]]:
        """One at a time for each explicit run id. It gives the calls that have finished under it, to add to."""
        lock, finished = self._named.setdefault(name, (asyncio.Lock(), []))
        async with lock:
            yield finished

    def replace(self, old: C, new: C) -> None:
        """With the next attempt."""
        new.run_in(lane := self.open.pop(old))
        self.open[new] = lane
        if old in self._in_slots:
            self._in_slots ^= {old, new}

    def leave(self, call: C) -> None:
        if self.open.pop(call) is self._parent.task:
            self._last = call.id
        elif self.graph is None and not self._parent.stopped:
            _last_in_lane.set((self._parent.id, call.id))
        if self._in_slots:
            self._free_slot(call)
        if self._waiting and not self._review():
            self._parent.set_waiting(False)
        if self._emptied and not self.open and not self._emptied.done():
            self._emptied.set_result(None)

    def note_waiting(self, call: C, waiting: bool) -> bool:
        """Says whether the parent has something to do."""
        if call not in self.open:
            return False
        self._waiting += 1 if waiting else -1
        if waiting:
            self._free_slot(call)
            if self.graph:
                self.graph.step_waits(call)
        return not self._review()

    def open_holdings(self, parent: object) -> Holdings:
        follows_undo = bool(self._parent.record and self._parent.record.set_aside)
        matcher = self.replay.matcher if self.replay else None
        self.holdings = Holdings(parent, matcher, follows_undo, self._execution.settings.deps)
        return self.holdings

    async def patched(self, name: str) -> bool:
        if name not in self.patches:
            has_passed = bool(self.replay and await self.replay.held.has_passed(name))
            if name not in self.patches:  # Another lane may have asked too.
                self.patches[name] = not has_passed
                if not has_passed:
                    self._execution.journal.append(Patched(self._parent.id, name, True))
        return self.patches[name]

    async def join(self) -> None:
        """Waits for the children that the body left running, and raises a failure that nobody awaited."""
        while self.open:
            await self._empty()
            await asyncio.sleep(0)
        self.failures.raise_unread()

    async def stop(self, why: Stop) -> None:
        """Cancels the children and waits for them. After a failure, one on a thread finishes and is recorded."""
        spared = [
            call for call in self.open if why == "failed" and call.thread_job and not call.thread_job.future.cancel()
        ]
        for call in self.open.keys() - spared:
            if not call.stopped:
                call.stop(why)
        while self.open:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLEAN_UP):
                    await self._empty()
            if not any(call in self.open and not call.stopped for call in spared):
                break  # One that ignores being cancelled is left behind. Nothing that it does is recorded.
        self.failures.silence()

    def _free_slot(self, call: C) -> None:
        if self.slots and call in self._in_slots:
            self._in_slots.remove(call)
            self.slots.release()

    async def _empty(self) -> None:
        self._emptied = self._execution.loop.create_future()
        await self._emptied

    def _running(self) -> int:
        return len(self.open) - self._waiting

    def _review(self) -> bool:
        """Says whether all of the open calls wait."""
        if (all_wait := self._all_wait()) and self._watch is None and self._parent.state != "waiting":
            self._watch = self.lanes.watch(self._wait_too())
        return all_wait

    def _all_wait(self) -> bool:
        return 0 < self._waiting == len(self.open) and not self._parent.stopped

    async def _wait_too(self) -> None:
        replay = self.replay if self.graph is None else None
        until = replay.held.expected_until() if replay and self.has_lanes else 0.0
        loop = self._execution.loop
        if ready_callbacks(loop):
            await asyncio.sleep(0)  # It may be only the end of the watcher below this one.
        if self.has_lanes or ready_callbacks(loop) or (replay and replay.is_deciding):
            waits = await self.lanes.at_rest(self._all_wait, until, lambda: bool(replay and replay.is_deciding))
        else:  # The body itself waits in its call, and no task is about to run.
            waits = self._all_wait()
        self._watch = None
        if waits:
            if self.graph is None:
                self.failures.record_handled(self._parent.task)
            self._parent.set_waiting(True)
