"""The calls that a parent has open: none outlives it, and when all of them wait, so does it.

Waiting rises through the tree in this way, and the run pauses when it reaches the top. Until then a waiting
call stays where it is, so a pause is not an exception that a node could catch.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ratoon.asyncio_internals import ended_with, has_busy_lane, nobody_read
from ratoon.engine.call import Call, Stop
from ratoon.engine.collector import MANY
from ratoon.engine.tasks import start_task
from ratoon.ledger.matching import Group, Identity
from ratoon.ledger.records import Steering

if TYPE_CHECKING:
    from ratoon.engine.replay import Replay

GRACE = 2.0
"""The most that a parent's lanes are waited for, in all, while they do something other than a call."""
_QUIET_TURNS = 10
_CLEAN_UP = 5.0
_last_in_lane: ContextVar[tuple[int, int]] = ContextVar("last_in_lane", default=(0, 0))


class Children:
    def __init__(self, parent: Call) -> None:
        self.parent = parent
        self.prefix = parent.path + "/" if parent.parent else ""
        self.open: dict[Call, None] = {}
        self.failed: list[Call] = []
        """The first `handled` of them are recorded as caught."""
        self.numbers: dict[str, int] = {}
        self.occurrences: dict[Identity, int] = {}
        self.paths: dict[Group, int | asyncio.Lock] = {}
        self.replay: Replay | None = None
        self.slots: asyncio.Semaphore | None = None
        self.check: Callable[[str, bytes, Steering | None], object] | None = None
        """A graph's test that a result leads somewhere. A graph never catches a failure."""
        self.on_waiting: Callable[[Call], None] | None = None
        self.has_lanes = False
        self.activity = self.waiting = self.handled = self._last = 0
        self._grace = GRACE
        self._watch: asyncio.Task[None] | None = None
        self._emptied: asyncio.Future[None] | None = None

    def enter(self, call: Call) -> None:
        call.lane = call.task = asyncio.current_task(call.execution.loop)  # type: ignore[assignment]
        call.after = self._last
        if call.lane is not self.parent.task:
            self.has_lanes = True
            parent, last = _last_in_lane.get()
            call.after = last if parent == self.parent.id else self._last
        self.open[call] = None
        self.activity += 1
        if len(self.open) == MANY:
            call.execution.burst.begin()
        if self.parent.waiting:
            set_waiting(self.parent, False)

    def replace(self, old: Call, new: Call) -> None:
        set_waiting(old, False)
        del self.open[old]
        self.open[new] = None

    def leave(self, call: Call) -> None:
        del self.open[call]
        call.stopped = call.stopped or "finished"
        if call.lane is self.parent.task:
            self._last = call.id
        elif call.via is None:
            _last_in_lane.set((self.parent.id, call.id))
        if self.slots:
            self.free_slot(call)
        if self.waiting:
            self.waiting -= call.waiting
            self.review()
        if self._emptied and not self.open and not self._emptied.done():
            self._emptied.set_result(None)

    def free_slot(self, call: Call) -> None:
        if call.has_slot and self.slots:
            call.has_slot = False
            self.slots.release()

    def review(self) -> None:
        if not self._all_wait():
            set_waiting(self.parent, False)
        elif self._watch is None and not self.parent.waiting:
            self._watch = start_task(self._wait_too())

    async def at_rest(self, matters: Callable[[], bool], expecting: Callable[[], bool] = bool) -> bool:
        """Waits until the lanes have made all the calls that they are about to. False if that ceases to matter."""
        loop, quiet, activity = self.parent.execution.loop, 0, self.activity
        while matters():
            if activity != self.activity:
                activity, quiet = self.activity, 0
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
        for call in self.failed:
            if nobody_read(call.lane) and ended_with(call.lane, call.error):
                raise call.error

    async def stop(self, why: Stop) -> None:
        """Cancels the children and waits for them. After a failure, one on a thread finishes and is recorded."""
        spared = [call for call in self.open if why == "failed" and call.let_finish and call.let_finish()]
        for call in self.open.keys() - spared:
            if not call.stopped:
                stop(call, why)
        while self.open:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLEAN_UP):
                    await self._empty()
            if not any(call in self.open and not call.stopped for call in spared):
                break  # One that ignores being cancelled is left behind. Nothing that it does is recorded.
        for call in self.failed:
            if nobody_read(call.lane):
                call.lane.exception()

    async def _empty(self) -> None:
        self._emptied = self.parent.execution.loop.create_future()
        await self._emptied

    def _all_wait(self) -> bool:
        return 0 < self.waiting == len(self.open) and not self.parent.stopped

    def _has_busy_lane(self) -> bool:
        parent = self.parent
        is_watched = parent.parent is not None and parent.node.waits_for_lanes
        return is_watched and has_busy_lane(parent.task, {call.lane for call in self.open})

    def _expects_calls(self) -> bool:
        is_code = self.check is None and not self.parent.requests
        return is_code and self.has_lanes and self.replay is not None and self.replay.misses_any()

    async def _wait_too(self) -> None:
        waits = await self.at_rest(self._all_wait, self._expects_calls)
        self._watch = None
        if waits:
            set_waiting(self.parent, True)


def set_waiting(call: Call, waiting: bool) -> None:
    if call.waiting == waiting or (waiting and call.stopped):
        return
    call.waiting = waiting
    for watcher in call.on_waiting:
        watcher(waiting)
    if call.parent and (siblings := call.parent.children) and call in siblings.open:
        siblings.waiting += 1 if waiting else -1
        if waiting:
            siblings.free_slot(call)
            if siblings.on_waiting:
                siblings.on_waiting(call)
        siblings.review()


def stop(call: Call, why: Stop) -> None:
    """Cancels a call and all below it. Whatever they catch, they can neither finish nor start a child."""
    tasks: dict[asyncio.Task[Any], None] = {}
    for each in descendants(call):
        each.stopped = each.stopped or why
        tasks[each.task] = None
    for task in tasks:
        task.cancel()


def descendants(call: Call) -> Iterator[Call]:
    """The call and the open calls below it, level by level."""
    queue = [call]
    for each in queue:
        yield each
        if each.children:
            queue += each.children.open
