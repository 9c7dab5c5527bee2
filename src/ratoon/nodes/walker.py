"""A workflow's body. It calls what the walk says is next, as any parent calls its children."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from ratoon.engine.call import Call, Runnable
from ratoon.engine.children import stop
from ratoon.engine.execution import open_writes
from ratoon.engine.lifecycle import refuse_result, run_call
from ratoon.engine.questions import Ask
from ratoon.engine.replay import children_of
from ratoon.engine.tasks import start_task
from ratoon.errors import UnknownRouteTarget
from ratoon.graph.walk import Step, Walk
from ratoon.ledger.matching import identity
from ratoon.ledger.records import Request, Steering
from ratoon.nodes.removals import check_nodes_exist
from ratoon.nodes.stragglers import Stragglers
from ratoon.state.cells import EVERY_KEY, Cells, Write, applied
from ratoon.values.codec import NONE, decode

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
        self._stragglers = Stragglers(workflow.impatient, self._walk, call, self._spawn) if workflow.impatient else None
        call.progress = self._progress
        if call.reads is not None and not workflow.shares_state:
            call.reads.add(EVERY_KEY)  # What is read inside has other names, which a cache outside cannot follow.

    async def run(self) -> None:
        call, walk = self._call, self._walk
        if call.past:
            check_nodes_exist(self._workflow, call)
        steps = walk.start(call.input, self._cells, call.branch)
        while len(steps) == 1 and not self._stragglers:
            steps = await self._take(steps[0])
        if steps:
            self._ended: asyncio.Future[BaseException | None] = call.execution.loop.create_future()
            for step in steps:
                self._spawn(self._take(step))
            if error := await self._ended:
                raise error
        call.output, call.steering = walk.result()
        call.is_derived = call.via is not None and not walk.leaving and not self._stragglers
        version = walk.version(strict=True)
        call.writes = self._hand_back(version.writes(), version.cells)

    async def _take(self, step: Step) -> list[Step]:
        """Runs a step, and returns those that follow."""
        parent, walk, lane, workflow = self._call, self._walk, step.lane, self._workflow
        if self._stragglers and (instead := self._stragglers.begin(step)) is not None:
            return instead
        try:
            if step.node in workflow.interrupt_before and not walk.leaving:
                step.version = step.version.after(await self._interrupt_before(step), self._schema)
            if walk.leaving:
                raise asyncio.CancelledError
            node: Runnable = workflow.nodes[step.node]
            if parent.execution.substitute:
                node = parent.execution.substitute(node)
            call = Call(parent.execution, parent, node, step.input, step.version.cells, self._schema, lane.label)
            call.via, call.occurrence = step.via, step.place
            if lane.label is None and lane.parent:
                call.branch, call.sub_branch = lane.within(), True
            call = await run_call(call, self._children)
            lane.label, output, writes = call.branch, call.output or NONE, call.writes
            try:
                targets = self._targets(step.node, output, call.steering)
            except UnknownRouteTarget as error:
                refuse_result(call, error)
                raise
            if step.node in workflow.interrupt_after and not walk.leaving:
                step.version, writes = step.version.after(writes, self._schema), ()
                writes = await self._interrupt(step, "after", call.path, output, call.id)
        except asyncio.CancelledError:
            if parent.stopped or (step in walk.running and not walk.leaving):
                raise
            if step in walk.running:
                walk.withdraw(step)
            return []
        if self._stragglers and step not in walk.running:
            return []
        steps = walk.advance(step, call.id, output, writes, call.steering, targets)
        if walk.leaving and self._children.on_waiting is None:
            self._children.on_waiting = _withdraw
            for other in [
                each for each in self._children.open if each.waiting or each.queued or each.node.name[0] == "$"
            ]:
                _withdraw(other)
        return self._stragglers.review(step, steps) if self._stragglers else steps

    async def _interrupt_before(self, step: Step) -> Sequence[Write]:
        replay = self._children.replay
        has_begun = bool(replay and replay.matcher.expects(identity(step.node, 0, None, step.via, None)))
        return await self._interrupt(step, "before", f"{self._call.path}/{step.node}", step.input, step.via, has_begun)

    async def _interrupt(
        self, step: Step, when: str, path: str, value: bytes, place: object, has_begun: bool = False
    ) -> Sequence[Write]:
        """Asks whether to go on, and returns the state that came with the answer."""
        parent, message = self._call, f"Paused {when} {step.node}. Any answer goes on."
        shown = parent.execution.encoder.encode([message, decode(value), place], "The question", parent)
        node = Ask(f"${when} {step.node}", Request(shown, NONE, NONE), path=path)
        call = Call(parent.execution, parent, node, shown, step.version.cells, self._schema, step.lane.label)
        if has_begun and self._children.replay and not self._children.replay.expects(call):
            return ()  # The interrupt was added to the code after the node had begun.
        return (await run_call(call, self._children)).writes

    def _spawn(self, first: Coroutine[Any, Any, list[Step]]) -> None:
        self._branches.add(start_task(self._branch(first)))

    async def _branch(self, first: Coroutine[Any, Any, list[Step]]) -> None:
        failure = None
        try:
            steps = await first
            while len(steps) == 1:
                steps = await self._take(steps[0])
            for step in steps:
                self._spawn(self._take(step))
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


def _withdraw(call: Call) -> None:
    stop(call, "cancelled")
