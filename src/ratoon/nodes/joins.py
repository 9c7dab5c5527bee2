"""Joins, and what happens to the branches that one goes on without, at a quorum or a timeout.

Which branches make it depends on timing, so a replay does not decide again. The join's record lists the arrivals
that it took, and the steps that it cancelled are recorded as abandoned, so that they do not start a second time.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping
from types import GenericAlias
from typing import Any, Optional, Unpack

from ratoon.asyncio_internals import Task
from ratoon.engine.call import Call
from ratoon.engine.child_calls import run_built_in
from ratoon.engine.clock import seconds
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import with_output_fitted
from ratoon.engine.policies.retry import check_count
from ratoon.engine.runnable import Runnable
from ratoon.engine.waits import sleep
from ratoon.graph.walk import Step, Walk
from ratoon.ledger.matching import step_identity
from ratoon.ledger.records import Abandoned
from ratoon.nodes.base import BaseNode, timeout_of
from ratoon.nodes.options import NodeOptions
from ratoon.values.packing import pack

_LONGEST_WAIT = 2.0
"""For a longer timeout a run that has nothing else to do pauses, as it does for a question's."""


class JoinNode(BaseNode[dict[str, Any]]):
    """Waits for every branch that can still reach it, merges their state, and outputs `{predecessor: output}`.

    It goes on sooner once `quorum` branches have arrived, or `timeout` after the first. Branches that lead
    nowhere else are then cancelled. Its `input_schema` is for the output of each branch.
    """

    def __init__(
        self,
        name: str,
        *,
        quorum: int | None = None,
        description: str | None = None,
        output_schema: Any = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        if (each := options.get("input_schema")) is not None:
            options["input_schema"] = GenericAlias(dict, (str, Optional[each]))  # noqa: UP045
        super().__init__(name, description=description, output_schema=output_schema, **options)
        check_count("quorum", quorum, optional=True)
        if self.timeout is not None:
            seconds(self.timeout, f"The timeout of {name!r}")  # Its deadline is recorded, so it cannot be infinite.
        self.quorum = quorum

    def _as_runnable(self) -> Runnable:
        return Runnable(self.name, _pass_on)


async def _pass_on(call: Call) -> Outcome:
    return with_output_fitted(call, Outcome(call.draft.input or call.spec.input))


class Stragglers:
    """Owns, for one call of a workflow, the timers and rounds of the joins that may go on early."""

    def __init__(
        self,
        joins: Mapping[str, JoinNode],
        walk: Walk,
        call: Call,
        spawn: Callable[[Coroutine[Any, Any, list[Step]]], None],
    ) -> None:
        self._joins, self._walk, self._call, self._spawn = joins, walk, call, spawn
        self._children = call.open_children()
        self._tasks: dict[Step, Task | None] = {}
        self._timers: dict[str, Task | None] = {}
        self._rounds: Counter[str] = Counter()
        self._decided: dict[tuple[str, int], tuple[int, ...]] = {}
        """By join and round, the arrivals that are on record as taken."""
        rounds: Counter[str] = Counter()
        for record in call.record.children if call.record else ():
            if record.name in joins and isinstance(record.start.via, tuple) and not record.abandoned:
                self._decided[record.name, rounds[record.name]] = record.start.via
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
        if record := replay.matcher.first_unclaimed(step_identity(step.node, step.via)):
            return record.abandoned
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
            elif (timeout := timeout_of(join)) and name not in self._timers:
                self._timers[name] = None
                self._spawn(self._time_out(name, timeout, self._rounds[name]))
        return steps

    def _note_started(self, steps: list[Step]) -> None:
        for step in steps:
            if step.node in self._joins:
                self._rounds[step.node] += 1
                for timer in self._calls_of([self._timers.pop(step.node, None)]):
                    timer.stop("cancelled")

    async def _time_out(self, name: str, timeout: float, round_: int) -> list[Step]:
        if self._rounds[name] != round_:
            return []
        self._timers[name] = asyncio.current_task()
        try:
            await run_built_in(self._call, sleep(timeout, f"$timeout {name}", _LONGEST_WAIT), pack(round_))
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
            self._call.execution.journal.append(Abandoned(self._call.id, begun))
        for call in calls:
            call.stop("cancelled")
        self._note_started(steps)
        return steps

    def _calls_of(self, tasks: list[Task | None]) -> list[Call]:
        return [call for call, lane in self._children.open.items() if lane in tasks]
