"""A workflow's body. It calls what the walk says is next, as any parent calls its children."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ratoon.core.errors import UnknownRouteTarget
from ratoon.core.records import Steering
from ratoon.core.state import Cells, Write, applied
from ratoon.core.values import NONE
from ratoon.graph.walk import Step, Walk
from ratoon.runtime.call import Call
from ratoon.runtime.children import stop
from ratoon.runtime.execution import open_writes
from ratoon.runtime.lifecycle import refuse_result, run_call
from ratoon.runtime.replay import children_of, end_run

if TYPE_CHECKING:
    from ratoon.nodes.workflow import Workflow


class Walker:
    def __init__(self, workflow: "Workflow", call: Call) -> None:
        self._workflow, self._call = workflow, call
        self._cells, self._schema = workflow.boundary.enter(call.cells, call.schema)
        self._walk = Walk(workflow.graph, self._schema, workflow.max_steps, call.execution.encoder, call)
        self._children = children_of(call)
        self._children.check = self._targets
        if workflow.max_concurrency:
            self._children.slots = asyncio.Semaphore(workflow.max_concurrency)
        self._branches: set[asyncio.Task[None]] = set()
        call.progress = self._progress

    async def run(self) -> None:
        call, walk = self._call, self._walk
        self._check_recorded_nodes_exist()
        steps = walk.start(call.input, self._cells, call.branch)
        while len(steps) == 1:
            steps = await self._take(steps[0])
        if steps:
            self._ended: asyncio.Future[BaseException | None] = call.execution.loop.create_future()
            self._spawn(steps)
            if error := await self._ended:
                raise error
        call.output, call.steering = walk.result()
        version = walk.version(strict=True)
        call.writes = self._hand_back(version.writes(), version.cells)

    async def _take(self, step: Step) -> list[Step]:
        parent, walk, lane = self._call, self._walk, step.lane
        if walk.leaving:
            walk.withdraw(step)
            return []
        node = self._workflow.nodes[step.node]
        call = Call(parent.execution, parent, node, step.input, step.version.cells, self._schema, lane.label)
        call.via = step.via
        if lane.label is None and lane.parent:
            call.branch, call.sub_branch = lane.within(), True
        try:
            call = await run_call(call, self._children)
        except asyncio.CancelledError:
            if parent.stopped or not walk.leaving:
                raise
            walk.withdraw(step)
            return []
        lane.label, output = call.branch, call.output or NONE
        try:
            targets = self._targets(step.node, output, call.steering)
        except UnknownRouteTarget as error:
            refuse_result(call, error)
            raise
        steps = walk.advance(step, call.id, output, call.writes, call.steering, targets)
        if walk.leaving and self._children.on_waiting is None:
            self._children.on_waiting = _withdraw
            for other in [each for each in self._children.open if each.waiting or each.queued]:
                _withdraw(other)
        return steps

    def _spawn(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._branches.add(asyncio.create_task(self._branch(step)))

    async def _branch(self, step: Step) -> None:
        failure = None
        try:
            while len(steps := await self._take(step)) == 1:
                step = steps[0]
            self._spawn(steps)
        except BaseException as error:
            failure = error
        self._branches.discard(asyncio.current_task())
        if (failure or not self._branches) and not self._ended.done():
            self._ended.set_result(failure)

    def _targets(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        """Where a result leads. If that is out of this graph, the parent is asked now, while the node is to blame."""
        targets = self._walk.successors(node, output, steering)
        if not targets and steering and (outer := self._call.parent) and outer.children and outer.children.check:
            if steering.goto_parent is not None:
                outer.children.check(self._workflow.name, NONE, Steering(goto=steering.goto_parent))
            elif steering.routes and steering.goto is None and self._workflow.graph.is_last(node):
                outer.children.check(self._workflow.name, NONE, Steering(steering.routes))
        return targets

    def _progress(self) -> Sequence[Write]:
        version, unfinished = self._walk.version(strict=False), open_writes(self._call)
        return self._hand_back([*version.writes(), *unfinished], applied(version.cells, unfinished, self._schema))

    def _hand_back(self, writes: Sequence[Write], inside: Cells) -> Sequence[Write]:
        call = self._call
        encode = call.execution.encoder.encode
        return self._workflow.boundary.leave(writes, inside, self._schema, call.cells, call.schema, encode)

    def _check_recorded_nodes_exist(self) -> None:
        if (replay := self._children.replay) is None:
            return
        gone = [
            record
            for record in replay.matcher.unclaimed.values()
            if record.name not in self._workflow.nodes
            and not (record.left or record.cancelled or record.refused)
            and (record.has_work or (record.children and not record.failure))
        ]
        if gone and self._call.execution.on_divergence == "fail":
            end_run(
                self._call,
                f"{gone[0].path} {'has finished' if gone[0].output else 'is under way'}, but the workflow has no "
                f"node {gone[0].name!r} now. Resume with the old code, or keep the name: "
                f'`node(..., name="{gone[0].name}")`.',
            )
        if gone:
            replay.leave(gone)


def _withdraw(call: Call) -> None:
    stop(call, "cancelled")
