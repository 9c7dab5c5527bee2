"""The calls that a parent has open: none outlives it, and when all of them wait, so does it.

Waiting rises through the tree in this way, and the run pauses when it reaches the top. Until then a waiting call
stays where it is, so a pause is not an exception that a node could catch.

A *lane* is a task that makes a parent's calls: its body, or one that the body started, as with `gather`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from ratoon.asyncio_internals import Task, is_busy, start_task
from ratoon.engine.caught import ChildFailures
from ratoon.engine.execution import Execution
from ratoon.engine.replay import Replay
from ratoon.ledger.history import Recorded
from ratoon.ledger.matching import Group, Identity, identity
from ratoon.ledger.records import CallStarted, Steering
from ratoon.ledger.writes import Write

Stop: TypeAlias = Literal["failed", "cancelled", "halted"]
_GRACE = 2.0
"""The most that a parent's lanes are waited for, in all, while they do something other than a call."""
_QUIET_TURNS = 10
_CLEAN_UP = 5.0
_last_in_lane: ContextVar[tuple[int, int]] = ContextVar("last_in_lane", default=(0, 0))


class Member(Protocol):
    """What this module needs of a `Call`."""

    id: int
    task: Task
    stopped: bool
    thread_job: "Future[Any] | None"

    @property
    def state(self) -> str: ...
    def run_in(self, task: Task) -> None: ...
    def set_waiting(self, waiting: bool) -> None: ...
    def stop(self, why: Stop) -> None: ...


C = TypeVar("C", bound=Member)


class GraphBody(Protocol):
    """A parent whose children are the steps of a graph. Unlike a user's code, it never catches a failure."""

    def targets(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        """Where a step's result leads. Raises `UnknownRouteTarget`."""

    def writes_so_far(self, unfinished: list[Write]) -> Sequence[Write]: ...
    def step_waits(self, step: Any) -> None: ...


class Children(Generic[C]):
    """Owns one attempt's open calls, their numbering, the limit on how many run at once, and their replay."""

    def __init__(
        self,
        parent: C,
        execution: Execution,
        prefix: str,
        record: Recorded | None,
        to_replay: Sequence[Recorded],
        watches_lanes: bool,
    ) -> None:
        self._parent, self._execution, self.prefix, self._watches_lanes = parent, execution, prefix, watches_lanes
        self.open: dict[C, Task] = {}
        """Each with its lane."""
        self.failures = ChildFailures(execution.journal)
        self.replay = Replay(execution, parent, to_replay, self) if to_replay else None
        self.graph: GraphBody | None = None
        self.has_lanes = False
        """Whether any call came from a task other than the body's."""
        self._named: dict[Group, tuple[asyncio.Lock, list[int]]] = {}
        earlier = (each.start for each in record.children) if record else ()
        self._numbers = {start.name: start.run_id for start in earlier if type(start.run_id) is int}
        self._occurrences: dict[Identity, int] = {}
        self.slots: asyncio.Semaphore | None = None
        self._in_slots: set[C] = set()
        self._activity = self._waiting = self._last = 0
        self._grace = _GRACE
        self._watch: asyncio.Task[None] | None = None
        self._emptied: asyncio.Future[None] | None = None

    def run_as_graph(self, graph: GraphBody) -> None:
        self.graph = graph

    def limit(self, most: int | None) -> None:
        self.slots = asyncio.Semaphore(most) if most else None

    def enter(self, call: C) -> int:
        """Returns the id of the call that its lane made before."""
        lane: Any = asyncio.current_task(self._execution.loop)
        call.run_in(lane)
        self.open[call] = lane
        self._activity += 1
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

    def next_number(self, name: str) -> int:
        number = self._numbers[name] = self._numbers.get(name, 0) + 1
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
        elif self.graph is None:
            _last_in_lane.set((self._parent.id, call.id))
        if self._in_slots:
            self._free_slot(call)
        if self._waiting:
            self._review()
        if self._emptied and not self.open and not self._emptied.done():
            self._emptied.set_result(None)

    def note_waiting(self, call: C, waiting: bool) -> None:
        if call in self.open:
            self._waiting += 1 if waiting else -1
            if waiting:
                self._free_slot(call)
                if self.graph:
                    self.graph.step_waits(call)
            self._review()

    def note_activity(self) -> None:
        self._activity += 1

    async def at_rest(self, matters: Callable[[], bool], expecting: Callable[[], bool] = bool) -> bool:
        """Waits until the lanes have made all the calls that they are about to. False if that ceases to matter."""
        loop, quiet, activity = self._execution.loop, 0, self._activity
        while matters():
            if activity != self._activity:
                activity, quiet = self._activity, 0
            if quiet < _QUIET_TURNS:
                quiet += 1
                await asyncio.sleep(0)
            elif self._grace > 0 and (expecting() or self._has_busy_lane()):
                began, quiet = loop.time(), 0
                await asyncio.sleep(0.002)
                self._grace -= loop.time() - began
            else:
                return True
        return False

    async def join(self) -> None:
        """Waits for the children that the body left running, and raises a failure that nobody awaited."""
        while self.open:
            await self._empty()
            await asyncio.sleep(0)
        self.failures.raise_unread()

    async def stop(self, why: Stop) -> None:
        """Cancels the children and waits for them. After a failure, one on a thread finishes and is recorded."""
        spared = [call for call in self.open if why == "failed" and call.thread_job and not call.thread_job.cancel()]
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

    def _review(self) -> None:
        if not self._all_wait():
            self._parent.set_waiting(False)
        elif self._watch is None and self._parent.state != "waiting":
            self._watch = start_task(self._wait_too())

    def _all_wait(self) -> bool:
        return 0 < self._waiting == len(self.open) and not self._parent.stopped

    def _has_busy_lane(self) -> bool:
        return self._watches_lanes and is_busy(self._parent.task, set(self.open.values()))

    def _expects_calls(self) -> bool:
        return self.graph is None and self.has_lanes and self.replay is not None and self.replay.misses_any()

    async def _wait_too(self) -> None:
        waits = await self.at_rest(self._all_wait, self._expects_calls)
        self._watch = None
        if waits:
            self._parent.set_waiting(True)
