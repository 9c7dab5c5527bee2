"""Joins that go on without all of their branches, at a quorum or a timeout.

Who makes it depends on timing, so a replay does not decide again. The join's record lists the arrivals that it
took, and the steps that it cancelled are recorded as left, so that they do not start a second time.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from ratoon.core.matching import identity
from ratoon.core.values import pack
from ratoon.graph.walk import Step, Walk
from ratoon.nodes.joins import JoinNode
from ratoon.runtime.built_ins import Sleep, call_built_in
from ratoon.runtime.call import Call
from ratoon.runtime.children import stop
from ratoon.runtime.replay import children_of, record_left

_IN_PLACE = 2.0
"""For a longer timeout a run that has nothing else to do pauses, as it does for a question's."""


class Stragglers:
    def __init__(
        self,
        joins: Mapping[str, JoinNode],
        walk: Walk,
        call: Call,
        spawn: Callable[[Coroutine[Any, Any, list[Step]]], None],
    ) -> None:
        self._joins, self._walk, self._call, self._spawn = joins, walk, call, spawn
        self._children = children_of(call)
        self._tasks: dict[Step, asyncio.Task[Any] | None] = {}
        self._timers: dict[str, list[asyncio.Task[Any] | None]] = {}
        self._rounds: Counter[str] = Counter()
        self._decided: dict[str, list[tuple[int, ...]]] = {name: [] for name in joins}
        for record in call.past.children if call.past else ():
            if record.name in joins and isinstance(record.via, tuple):
                self._decided[record.name].append(record.via)

    def begin(self, step: Step) -> list[Step] | None:
        """None if the step is to run. Otherwise what follows from leaving it out."""
        if step not in self._walk.running:
            return []
        replay = self._children.replay
        past = replay and replay.matcher.expects(identity(step.node, 0, None, step.via, None))
        if past and past.left and step.reach:
            return self.review(step, self._walk.drop(step))
        self._tasks[step] = asyncio.current_task()
        return None

    def review(self, finished: Step | None, steps: list[Step]) -> list[Step]:
        """The steps that follow a result, with those of any join that has waited long enough."""
        self._tasks.pop(finished, None)  # type: ignore[arg-type]
        for name, join in self._joins.items():
            arrived, decided = self._walk.arrived(name), self._decided[name][self._rounds[name] :]
            if not arrived or self._walk.leaving:
                continue
            if decided:
                steps += self._go_on(name, decided[0]) if set(decided[0]) <= set(arrived) else []
            elif join.quorum and len(arrived) >= join.quorum:
                steps += self._go_on(name, arrived)
            elif join.patience and name not in self._timers:
                self._timers[name] = []
                self._spawn(self._time_out(name, join.patience, self._timers[name]))
        self._note_started(steps)
        return steps

    def _note_started(self, steps: list[Step]) -> None:
        for step in steps:
            if step.node in self._joins:
                self._rounds[step.node] += 1
                self._cancel(self._timers.pop(step.node, []), remember=False)

    async def _time_out(self, name: str, patience: float, own: list["asyncio.Task[Any] | None"]) -> list[Step]:
        if self._timers.get(name) is not own:
            return []
        own.append(asyncio.current_task())
        try:
            await call_built_in(self._call, Sleep(patience, f"$timeout {name}", _IN_PLACE), pack(self._rounds[name]))
        except asyncio.CancelledError:
            if self._call.stopped:
                raise
        if self._timers.get(name) is not own or self._walk.leaving or not self._walk.arrived(name):
            return []
        del self._timers[name]
        return self.review(None, self._go_on(name, self._walk.arrived(name)))

    def _go_on(self, name: str, calls: list[int] | tuple[int, ...]) -> list[Step]:
        steps, useless = self._walk.go_on_at(name, calls)
        self._cancel([self._tasks.pop(step, None) for step in useless], remember=True)
        return steps

    def _cancel(self, tasks: list["asyncio.Task[Any] | None"], *, remember: bool) -> None:
        calls = [call for call in self._children.open if call.lane in tasks]
        if remember and (begun := tuple(call.id for call in calls if call.id)):
            record_left(self._call, begun)
        for call in calls:
            stop(call, "cancelled")
