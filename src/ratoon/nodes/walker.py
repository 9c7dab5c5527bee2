"""A workflow's body. It calls what the walk says is next, as any parent calls its children."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from ratoon.asyncio_internals import start_task
from ratoon.engine.call import Call
from ratoon.engine.divergence import CHOICES, end_run
from ratoon.engine.lifecycle import run_call
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import handed_back, reads_to_keep
from ratoon.engine.policies.code_digest import code_digest
from ratoon.engine.questions import Ask
from ratoon.engine.read_ahead import values_in_state, values_that_meet
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.engine.turn import follow
from ratoon.graph.boundary import Boundary
from ratoon.graph.edges import START
from ratoon.graph.graph import Graph
from ratoon.graph.walk import Step, Walk
from ratoon.ledger.mail import Cancel
from ratoon.ledger.matching import NOTHING_WRITTEN
from ratoon.ledger.past import Bookmark
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Request, Steering, Via
from ratoon.ledger.writes import Write
from ratoon.nodes.base import BaseNode, policies_of, runnable_of
from ratoon.nodes.bookmarks import Bookmarker
from ratoon.nodes.joins import JoinNode, Stragglers
from ratoon.nodes.own_totals import check_own_totals, note_own_totals
from ratoon.state.cells import EVERY_KEY, Cells
from ratoon.state.schema import Schema, applied
from ratoon.values.codec import NONE, decode
from ratoon.values.packing import pack

_log = logging.getLogger("ratoon")
_ROUTE_STAYS = (
    "%r chose the route %r, but a route does not leave %s. To choose what follows that workflow, "
    "write `NodeOutput().with_goto_parent(...)`."
)
_FALSE = pack(False)
_FORMAT_1 = "Any answer goes on."
"""How an interrupt's question ends in format 1."""


@dataclass(frozen=True)
class Plan:
    """All that a workflow declares."""

    graph: Graph
    nodes: dict[str, BaseNode[Any]]
    boundary: Boundary
    interrupt_before: frozenset[str]
    interrupt_after: frozenset[str]
    max_concurrency: int | None
    max_steps: int
    is_renamed: bool = False
    """Whether its nodes may know the state's keys by other names than its parent does."""

    @property
    def first_nodes(self) -> list[BaseNode[Any]]:
        return [self.nodes[name] for name in self.graph.successors(START, None)]

    @cached_property
    def last_nodes(self) -> frozenset[str]:
        """Those that nothing follows, unless by a route or a goto."""
        return frozenset(name for name in self.nodes if not (self.graph.usual[name, None] or self.graph.routes(name)))

    @property
    def needs_upstream(self) -> bool:
        return any(each.takes_upstream or each.hands_down_upstream for each in map(runnable_of, self.nodes.values()))

    @cached_property
    def early_joins(self) -> dict[str, JoinNode]:
        """Those that may go on without some of their branches."""
        joins = (each for each in self.nodes.values() if isinstance(each, JoinNode))
        return {join.name: join for join in joins if join.quorum or join.timeout}

    def values_to_walk(self, call: Call) -> Iterator[bytes | None]:
        """The large values that a walk may look into between its steps."""
        record, own, outer = call.record, self.boundary.schema, call.spec.schema
        steps = record.children if record else ()
        if record:
            yield from values_that_meet(record)
        if self.interrupt_before or self.interrupt_after:
            yield from (step.start.input for step in steps if step.built_in)
            yield from (call.spec.input, *(step.output for step in steps))
            yield record.bookmark.input if record and record.bookmark else None
            yield from (shortcut.input for shortcut, _ in (record.shortcuts.values() if record else ()))
        if self.is_renamed or outer.whole or own not in (None, outer):  # Values are converted or checked together.
            yield from values_in_state(call)
            yield from (write.blob for write in (record.past_writes if record else ()))
            yield from (write.blob for step in steps for write in step.writes)

    @cached_property
    def shape(self) -> bytes:
        """A digest of all that decides where recorded results lead, and what state they add up to."""
        fields = self.boundary.schema.fields if self.boundary.schema else {}
        reducers = {key: field.reducer and code_digest(field.reducer, strict=False) for key, field in fields.items()}
        nodes = [
            (name, runnable_of(node).binds, runnable_of(node).queue, (inner := plan_of(node)) and inner.shape)
            for name, node in self.nodes.items()
        ]
        joins, links = (list(self.graph.joins), list(self.early_joins)), self.graph.links
        pauses = sorted(self.interrupt_before), sorted(self.interrupt_after), self.needs_upstream
        return sha256(
            repr((links, nodes, joins, pauses, self.max_steps, reducers, self.boundary.described())).encode()
        ).digest()


def plan_of(node: BaseNode[Any] | None) -> Plan | None:
    """For a workflow, unless it is run once for each item of a list."""
    plan = getattr(node, "_workflow_plan", None)
    return plan if node and plan and not policies_of(node).parallel_worker else None


class Walker:
    """Owns one call of a workflow: its walk, and a task for each branch."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self._plan, self._call, self._substitute = plan, call, call.execution.settings.substitute
        self._outer = call.cells
        self._cells, self._schema = plan.boundary.enter(self._outer, call.spec.schema)
        call.execution.memory.note_reads(plan.boundary.mapped_inputs(), call.path)
        root = call.execution.turn.root
        self._is_format_1 = root is not None and root.start.held is None
        self._walk = Walk(plan.graph, self._schema, plan.max_steps, call.execution.encoder, call, self._is_format_1)
        self._children = call.open_children()
        self._children.run_as_graph(self)
        self._children.limit(plan.max_concurrency)
        self._branches: set[asyncio.Task[None]] = set()
        self._stragglers = Stragglers(plan.early_joins, self._walk, call, self._spawn) if plan.early_joins else None
        self._has_withdrawn = False
        self._bookmarker = Bookmarker(call)
        self._have_waited: set[int] = set()
        self._counted = call.record.bookmark.skipped_until if call.record and call.record.bookmark else 0
        """The steps up to this id were within `max_steps`. Some of the waits between them are not loaded."""
        self._before, self._after = plan.interrupt_before, plan.interrupt_after
        if call.record:  # An answer stands even if its interrupt has been taken out of the code.
            asked = [each.name.partition(" ") for each in call.record.children if each.asked]
            self._before |= {name for kind, _, name in asked if kind == "$before"}
            self._after |= {name for kind, _, name in asked if kind == "$after"}
        may_fail_later = call.node.outer_policies or call.node.inner_policies or call.draft.output_schemas
        is_bare_root = call.depth == 1 and not may_fail_later
        self._last_nodes = plan.last_nodes - self._after if is_bare_root and not self._stragglers else frozenset()
        if plan.is_renamed:
            call.depends_on(EVERY_KEY)  # What is read inside has other names, which a cache outside cannot follow.

    async def run(self) -> Outcome:
        call, walk = self._call, self._walk
        if call.record:
            _check_nodes_exist(self._plan, call, call.record)
            if call.record.totals:
                check_own_totals(call, call.record, self._cells, self._schema)
        if call.record and (bookmark := call.record.bookmark) and bookmark.via and not call.attempt.error:
            self._check_has_node(bookmark.node)
            self._bookmarker.go_on_from(bookmark)
            steps = walk.start_at(bookmark, call.record.bookmarked, self._cells, call.start.branch)
        else:
            steps = walk.start(call.draft.input or call.spec.input, self._cells, call.start.branch, call.spec.upstream)
        while len(steps) == 1 and not self._stragglers:
            steps = await self._take(steps[0])
        if steps:
            self._ended: asyncio.Future[BaseException | None] = call.execution.loop.create_future()
            for step in steps:
                self._spawn(self._take(step))
            if error := await self._ended:
                raise error
        (output, steering), version = walk.result(), walk.version(strict=True)
        is_derived = call.spec.via is not None and not walk.leaving and not self._stragglers
        read = reads_to_keep(call, self._plan.boundary.outer_keys(walk.keys_read))
        writes = handed_back(call, self._hand_back(version.writes(), version.cells))
        return Outcome(output, steering, writes, is_derived, read)

    def targets(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        """If a result leads out of this graph, the parent is asked now, while the node is to blame."""
        targets = self._walk.successors(node, output, steering)
        if not targets and steering and (outer := self._call.parent) and outer.children and outer.children.graph:
            name = self._call.node.name
            if steering.goto_parent is not None:
                outer.children.graph.targets(name, NONE, Steering(goto=steering.goto_parent))
            elif steering.routes and isinstance(parent := outer.children.graph, Walker) and self._drops_route(node):
                for route in set(steering.routes).intersection(parent._plan.graph.routes(name)):
                    _log.warning(_ROUTE_STAYS, node, route, self._call)
        return targets

    def _drops_route(self, node: str) -> bool:
        return self._plan.graph.is_last(node) and not self._is_format_1

    def in_order(self, steps: list[Call]) -> list[Call]:
        orders = {step.place: step.order for step in self._walk.running}
        return sorted(steps, key=lambda call: orders.get(call.spec.place, ""))

    def writes_so_far(self, unfinished: list[Write]) -> Sequence[Write]:
        version = self._walk.version(strict=False)
        return self._hand_back([*version.writes(), *unfinished], applied(version.cells, unfinished, self._schema))

    def step_waits(self, step: Call) -> None:
        if self._has_withdrawn:
            step.stop("cancelled")
        elif not self._children.has_lanes:
            self._call.wait_with(step)

    def note_wait_in(self, step: int) -> None:
        self._have_waited.add(step)

    def note_totals(self, root: Schema) -> None:
        if self._schema is not root and self._schema.has_reducers:
            note_own_totals(self._call, self._walk.version(strict=False).writes(), self._cells, self._schema, root)

    def bookmarks(self) -> dict[int, Bookmark]:
        return dict(self._bookmarks([self._call.spec.schema]))

    def _bookmarks(self, outer: list[Schema] | None) -> Iterator[tuple[int, Bookmark]]:
        """Only of declared subgraphs, since `Plan.shape` must vouch for them before anything runs."""
        call, plan = self._call, self._plan
        if call.attempt.error or call.node.queue:
            return
        schemas = None if outer is None or plan.is_renamed else [*outer, self._schema]
        if not self._stragglers and (bookmark := self._bookmarker.bookmark(self._walk.keys_read, schemas)):
            yield call.id, bookmark
        for step in self._children.open:
            inner = step.children and step.children.graph
            if isinstance(inner, Walker) and inner._plan is plan_of(plan.nodes.get(step.node.name)):
                yield from inner._bookmarks(schemas)

    async def _take(self, step: Step) -> list[Step]:
        """Runs a step, and returns those that follow."""
        parent, walk, branch, plan = self._call, self._walk, step.branch, self._plan
        if self._stragglers and (instead := self._stragglers.begin(step)) is not None:
            return instead
        if is_alone := walk.is_alone(step):
            self._bookmarker.note_alone(step, walk.counted)
        try:
            if step.node in self._before and not walk.leaving:
                path = f"{parent.path}/{step.node}"
                walk.write_into(step, await self._interrupt(step, "before", path, step.input, step.via))
            if walk.leaving:
                raise asyncio.CancelledError
            node = runnable_of(plan.nodes[step.node])
            is_new_branch = branch.label is None and branch.parent is not None
            spec = CallSpec(
                self._substitute(node) if self._substitute else node,
                step.upstream if node.takes_upstream else step.input, step.version.cells, self._schema,
                branch.within() if is_new_branch else branch.label, is_new_branch, 0, step.via, None, 0, step.place,
                (), NOTHING_WRITTEN, step.node in self._last_nodes and walk.has_one_step_left(),
                step.upstream if node.hands_down_upstream else None,
            )  # fmt: skip
            outcome = await run_call(call := Call(parent.execution, parent, spec))
            self._bookmarker.note_finished(step, call.id)
            if call.id in self._have_waited or (call.record and (call.record.has_waited or call.id <= self._counted)):
                self._have_waited.discard(call.id)
                walk.count_anew()
            if is_new_branch or call.record:
                branch.name(call.start.branch)
            targets = plan.graph.usual.get((step.node, outcome.steering)) or follow(call, outcome)
            writes = outcome.writes
            if step.node in self._after and not walk.leaving:
                walk.write_into(step, writes)
                writes = await self._interrupt(step, "after", call.path, outcome.output, call.id)
        except asyncio.CancelledError:
            if parent.stopped or (step in walk.running and not walk.leaving):
                raise
            if step in walk.running:
                walk.withdraw(step)
            return []
        if self._stragglers and step not in walk.running:
            return []
        steps = walk.advance(step, call.id, outcome.output, writes, outcome.steering, targets, outcome.read)
        if parent.record and call.id in parent.record.shortcuts and not walk.leaving:
            self._bookmarker.note_next(step, call.id, None)
            steps[:1] = [self._skip(parent.record, call, _only_step(call, targets, steps))]
        elif not is_alone and step.via and not self._stragglers:
            self._bookmarker.note_next(step, call.id, _only_step(call, targets, steps))
        if walk.leaving and not self._has_withdrawn:
            self._has_withdrawn = True
            for other in list(self._children.open):
                if other.state in ("waiting", "queued") or other.node.name[0] == "$":
                    other.stop("cancelled")
        return self._stragglers.review(step, steps) if self._stragglers else steps

    def _skip(self, graph: Recorded, after: Call, first: Step | None) -> Step:
        shortcut, writes = graph.shortcuts[after.id]
        self._check_has_node(shortcut.node)
        if first is None:
            end_run(
                self._call.execution,
                f"The rounds between {after} and the node {shortcut.node!r} were pruned, so {after.node.name!r} must "
                "go on leading to one node, which is no join. Put its edge back.",
            )
        assert graph.bookmark is not None
        later = self._walk.skip(first, shortcut, writes, graph.bookmark.keys_read)
        self._bookmarker.note_skipped(after.id, first, later)
        return later

    def _check_has_node(self, name: str) -> None:
        if name not in self._plan.nodes:
            end_run(
                self._call.execution,
                f"The rounds of {self._call} before its node {name!r} were pruned, so it can only go on from there, "
                f'but its workflow has no such node now. Keep the name: `node(..., name="{name}")`.',
            )

    async def _interrupt(self, step: Step, when: str, path: str, value: bytes, place: Via) -> Sequence[Write]:
        """Asks whether to go on, and returns the state that came with the answer. False cancels the turn."""
        parent, execution, replay = self._call, self._call.execution, self._children.replay

        def asking(rule: str) -> CallSpec:
            message = f"Paused {when} {step.node}. {rule}"
            shown = execution.encoder.encode([message, decode(value), place], "The question", parent)
            node = Runnable(f"${when} {step.node}", Ask(Request(shown, NONE, NONE), path=path))
            return CallSpec(node, shown, step.version.cells, self._schema, step.branch.label)

        spec, may_cancel = asking("False cancels the run, and any other answer goes on."), True
        record = replay.matcher.expects(spec.start(parent.id, 0)) if replay else None
        if replay and not record and (record := replay.matcher.expects((old := asking(_FORMAT_1)).start(parent.id, 0))):
            spec, may_cancel = old, record.output is None
        if step.node not in (self._plan.interrupt_before if when == "before" else self._plan.interrupt_after):
            if not (record and (record.output or record.id in execution.mailbox.answers)):
                return ()
        elif replay and not record and any(_follows(each, step, when, place) for each in replay.matcher.ahead()):
            return ()  # The interrupt was added to the code after the thread had passed it.
        answer = await run_call(question := Call(execution, parent, spec))
        self._bookmarker.note_finished(step, question.id)
        self._walk.count_anew()
        if may_cancel and answer.output == _FALSE:
            execution.halt(Cancel(execution.turn.id))
            raise asyncio.CancelledError
        return answer.writes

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

    def _hand_back(self, writes: Sequence[Write], inside: Cells) -> Sequence[Write]:
        encode, outer_schema = self._call.execution.encoder.encode, self._call.spec.schema
        return self._plan.boundary.leave(writes, inside, self._schema, self._outer, outer_schema, encode)


def _only_step(call: Call, targets: Sequence[str], steps: list[Step]) -> Step | None:
    """What the call has led to, if that is one node and no join."""
    return steps[0] if len(targets) == 1 and steps and steps[0].via == call.id else None


def _follows(record: Recorded, step: Step, when: str, place: Via) -> bool:
    via = record.start.via
    if when == "before":
        return record.name == step.node and via == place
    return via == place or (isinstance(via, tuple) and place in via)


def _check_nodes_exist(plan: Plan, call: Call, record: Recorded) -> None:
    """Looks through all subgraphs at once, so that nothing runs before a removed node is found."""
    execution = call.execution
    for gone in _removed(plan, record, execution.settings.worker is not None):
        if execution.on_divergence == "fail":
            name = _node_of(gone)
            end_run(
                execution,
                f"{gone.path} {'has finished' if gone.output else 'is under way'}, but its workflow has no "
                f'node {name!r} now. Resume with the old code, or keep the name: `node(..., name="{name}")`. {CHOICES}',
            )
        if gone.parent is record and call.children and call.children.replay:
            call.children.replay.held.abandon([gone])


def _removed(plan: Plan, parent: Recorded, counts_in_flight: bool) -> Iterator[Recorded]:
    for record in parent.children:
        if record.abandoned or record.refused or not (name := _node_of(record)):
            continue
        if name not in plan.nodes:
            has_begun = counts_in_flight or record.children or record.asked
            if record.has_work or (has_begun and not record.failure and not record.cancelled):
                yield record
        elif inner := plan_of(plan.nodes[name]):
            yield from _removed(inner, record, counts_in_flight)


def _node_of(record: Recorded) -> str:
    """The declared node that it is about, if any. An interrupt or a join's timer is named after its node."""
    if record.built_in:
        return record.name.partition(" ")[2]
    return "" if record.start.via is None else record.name
