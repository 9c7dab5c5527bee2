"""Joins that go on without all of their branches, at a quorum or a timeout.

Who makes it depends on timing, so a replay does not decide again. The join's record lists the arrivals that it
took, and the steps that it cancelled are recorded as left, so that they do not start a second time.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any, TypeAlias

from ratoon.engine.call import Call
from ratoon.engine.children import stop
from ratoon.engine.replay import children_of, record_left
from ratoon.engine.waits import Sleep, call_built_in
from ratoon.graph.walk import Step, Walk
from ratoon.ledger.matching import identity
from ratoon.nodes.joins import JoinNode
from ratoon.values.codec import pack

Task: TypeAlias = "asyncio.Task[Any] | None"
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
        self._tasks: dict[Step, Task] = {}
        self._timers: dict[str, Task] = {}
        self._rounds: Counter[str] = Counter()
        self._decided: dict[tuple[str, int], tuple[int, ...]] = {}
        """By join and round, the arrivals that are on record as taken."""
        rounds: Counter[str] = Counter()
        for record in call.past.children if call.past else ():
            if record.name in joins and isinstance(record.via, tuple) and not record.left:
                self._decided[record.name, rounds[record.name]] = record.via
                rounds[record.name] += 1

    def begin(self, step: Step) -> list[Step] | None:
        """None if the step is to run. Otherwise what follows from leaving it out."""
        if step not in self._walk.running:
            return []
        if step.reach and self._was_left_out(step):
            return self.review(step, self._walk.drop(step))
        self._tasks[step] = asyncio.current_task()
        return None

    def review(self, finished: Step, steps: list[Step]) -> list[Step]:
        """The steps that follow a result, with those of any join that has waited long enough."""
        self._tasks.pop(finished, None)
        return self._with_due_joins(steps)

    def _was_left_out(self, step: Step) -> bool:
        """It was cancelled, or it had yet to begin when the only join that needs it went on."""
        if (replay := self._children.replay) is None:
            return False
        if past := replay.matcher.expects(identity(step.node, 0, None, step.via, None)):
            return past.left
        return any(
            (name, self._rounds[name]) in self._decided and self._walk.is_spare(step, name) for name in self._joins
        )

    def _with_due_joins(self, steps: list[Step]) -> list[Step]:
        self._note_started(steps)
        for name, join in self._joins.items():
            if self._walk.leaving or not (arrived := self._walk.arrived(name)):
                continue
            if decided := self._decided.get((name, self._rounds[name])):
                steps += self._go_on(name, decided) if set(decided) <= set(arrived) else []
            elif join.quorum and len(arrived) >= join.quorum:
                steps += self._go_on(name, arrived)
            elif join.patience and name not in self._timers:
                self._timers[name] = None
                self._spawn(self._time_out(name, join.patience, self._rounds[name]))
        return steps

    def _note_started(self, steps: list[Step]) -> None:
        for step in steps:
            if step.node in self._joins:
                self._rounds[step.node] += 1
                for timer in self._calls_of([self._timers.pop(step.node, None)]):
                    stop(timer, "cancelled")

    async def _time_out(self, name: str, patience: float, round_: int) -> list[Step]:
        if self._rounds[name] != round_:
            return []
        self._timers[name] = asyncio.current_task()
        try:
            await call_built_in(self._call, Sleep(patience, f"$timeout {name}", _IN_PLACE), pack(round_))
        except asyncio.CancelledError:
            if self._call.stopped:
                raise
        if self._rounds[name] != round_ or self._walk.leaving or not (arrived := self._walk.arrived(name)):
            return []
        return self._go_on(name, arrived) + self._with_due_joins([])

    def _go_on(self, name: str, arrivals: Collection[int]) -> list[Step]:
        steps, useless = self._walk.go_on_at(name, arrivals)
        calls = self._calls_of([self._tasks.pop(step, None) for step in useless])
        if begun := tuple(call.id for call in calls if call.id):
            record_left(self._call, begun)
        for call in calls:
            stop(call, "cancelled")
        self._note_started(steps)
        return steps

    def _calls_of(self, tasks: list[Task]) -> list[Call]:
        return [call for call in self._children.open if call.lane in tasks]
