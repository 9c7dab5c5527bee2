"""One pass through a graph: given each result, what starts next. It runs nothing itself.

Nothing here depends on the order in which results arrive. Each step carries its own state, and its place
in declared order, by which branches are sorted wherever they meet.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ratoon.errors import LimitExceeded, UnknownRouteTarget
from ratoon.graph.edges import START
from ratoon.graph.graph import Graph
from ratoon.graph.versions import Version, merged
from ratoon.ledger.past import Bookmark, Shortcut
from ratoon.ledger.records import Steering, Via
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells, without_arguments
from ratoon.state.schema import Schema
from ratoon.values.codec import NONE, Encoder, decode
from ratoon.values.packing import pack

_LONGEST_LABEL = 100


class Branch:
    """One branch of a fan-out."""

    __slots__ = ("depth", "label", "others", "parent")

    def __init__(self, parent: "Branch | None", others: int = 0) -> None:
        self.parent, self.others = parent, others
        """`others` has the bits of the joins that several of the fan-out's branches lead to."""
        self.depth: int = parent.depth + 1 if parent else 0
        self.label: str | None = None
        """What events call it, once its first call has a run id."""

    def name(self, label: str | None) -> None:
        self.label = label

    def within(self) -> str | None:
        """The branch that its label extends. A cycle that fans out every time would extend it for ever."""
        assert self.parent is not None
        label = self.parent.label
        return label.rpartition(".")[0] if label and self.depth > _LONGEST_LABEL else label


class Step:
    """A node that is due to run."""

    __slots__ = ("branch", "input", "late", "node", "order", "place", "reach", "upstream", "version", "via")

    def __init__(
        self, node: str, blob: bytes, via: Via, version: Version, branch: Branch, order: str, reach: int
    ) -> None:
        self.node, self.input, self.via, self.version = node, blob, via, version
        self.branch, self.order, self.reach = branch, order, reach
        self.place = 0
        """A checksum of the way that led here. It is the same whenever the same results are walked again."""
        self.upstream = blob
        """Its input or, if that is None, the nearest value on the way here."""
        self.late = 0
        """The bits of the joins that have gone on without this branch."""


class Arrival(NamedTuple):
    """A result that waits at a join or at the end."""

    order: str
    call: int
    node: str
    output: bytes
    version: Version
    branch: Branch
    steering: Steering | None
    place: int = 0


class Walk:
    """Owns the steps that are running, and the results that wait at joins and at the end."""

    def __init__(
        self, graph: Graph, schema: Schema, max_steps: int, encoder: Encoder, owner: object, is_format_1: bool = False
    ) -> None:
        self._is_format_1 = is_format_1
        """A turn that format 1 began goes on by the routes and names of that time."""
        self._graph, self._schema, self._encoder, self._owner = graph, schema, encoder, owner
        self._max_steps, self.counted = max_steps, 0
        """How many steps have begun since one that waited."""
        self.running: dict[Step, None] = {}
        self._reaching: Counter[int] = Counter()  # How many running steps can reach each set of joins.
        self._joining: dict[str, list[Arrival]] = {}
        self._ended: list[Arrival] = []
        self._stopped: list[Step] = []
        self.keys_read: dict[str, None] = {}
        """What any of its steps has read."""
        self.leaving = False
        """Whether a goto_parent has ended the graph."""

    def start(self, blob: bytes, cells: Cells, label: str | None, upstream: bytes | None = None) -> list[Step]:
        (branch := Branch(None)).name(label)
        start = Step(START, upstream or blob, 0, Version(cells), branch, "", 0)
        self.running[start] = None
        return self.advance(start, 0, blob, (), None, self._graph.successors(START, None))

    def start_at(self, bookmark: Bookmark, writes: Sequence[Write], cells: Cells, label: str | None) -> list[Step]:
        """As if the steps that made these writes had been walked."""
        (branch := Branch(None)).name(label)
        past = Version(without_arguments(cells)).after(writes, self._schema)
        version = past.having_read(bookmark.read)
        reach = self._graph.reach[bookmark.node] | (0 if bookmark.node in self._graph.declared else bookmark.reach)
        step = Step(bookmark.node, bookmark.input, bookmark.via, version, branch, "", reach)
        step.place, self.counted = bookmark.place, bookmark.counted
        step.upstream = bookmark.upstream or bookmark.input
        self.keys_read = dict.fromkeys(bookmark.keys_read)
        return [self._enter(step)]

    def skip(self, step: Step, shortcut: Shortcut, writes: Sequence[Write], keys_read: Iterable[str]) -> Step:
        """As if the steps from this one on, which made these writes, had been walked. They all had its reach."""
        self._remove(step)
        version = step.version.after(writes, self._schema).having_read(shortcut.read)
        later = Step(shortcut.node, shortcut.input, shortcut.via, version, step.branch, step.order, step.reach)
        later.place, later.upstream = shortcut.place, shortcut.upstream or shortcut.input
        self.keys_read.update(dict.fromkeys(keys_read))
        return self._enter(later)

    def is_alone(self, step: Step) -> bool:
        """Whether all that follows depends on this step only. A first step and a join have more to their input."""
        is_plain = type(step.via) is int and step.via > 0 and step.branch.parent is None
        return is_plain and len(self.running) == 1 and not (self._joining or self._ended)

    def has_one_step_left(self) -> bool:
        """Unless that one leads to more."""
        return len(self.running) == 1 and not self._joining

    def count_anew(self) -> None:
        self.counted = 0

    def successors(self, node: str, output: bytes, steering: Steering | None) -> Sequence[str]:
        """Raises `UnknownRouteTarget` for a result that leads nowhere."""
        if steering and steering.goto_parent is not None:
            return ()
        targets = self._graph.successors(node, steering, self._is_format_1)
        if not targets and steering is None and output in map(pack, self._graph.routes(node)):
            raise UnknownRouteTarget(
                f"{node!r} returned {decode(output)!r} as its output and chose no route. "
                f"Write `return Event(route={decode(output)!r})`."
            )
        return targets

    def advance(
        self,
        step: Step,
        call: int,
        output: bytes,
        writes: Sequence[Write],
        steering: Steering | None,
        targets: Sequence[str],
        keys_read: Sequence[str] = (),
    ) -> list[Step]:
        """The steps that can start now that this one has finished."""
        graph = self._graph
        self._remove(step)
        version = step.version.after(writes, self._schema) if writes else step.version
        if step.node != START:
            if not version.read_alone.issuperset(binds := graph.binds.get(step.node, ())) or (
                keys_read and not version.read_alone.issuperset(keys_read)
            ):
                version = version.having_read(keys := (*binds, *keys_read))
                self.keys_read.update(dict.fromkeys(keys))
            cells = without_arguments(version.cells)  # Only first nodes take them.
            if cells is not version.cells or len(targets) > 1:
                version = Version(
                    cells, version.last, version.reads, frozenset() if targets[1:] else version.read_alone
                )
        if not targets or self.leaving:
            self.leaving = self.leaving or bool(steering and steering.goto_parent is not None)
            self._ended.append(Arrival(step.order, call, step.node, output, version, step.branch, steering))
            return self._ready_joins() if self._joining and not self.leaving else []
        if len(targets) == 1 and not graph.joins:  # As below, for the step of a plain chain or cycle.
            after = Step(targets[0], output, call, version, step.branch, step.order, 0)
            after.place = hash((step.place, 0))
            if output == NONE:
                after.upstream = step.upstream
            return [self._add(after)]
        steps, branch, order = [], step.branch, step.order
        others = self._met_again(targets) if len(targets) > 1 else None
        for index, target in enumerate(targets):
            if others is not None:
                branch, order = Branch(step.branch, others), step.order + chr(index)
            if target in graph.joins:
                if step.late & graph.joins[target]:
                    self._ended.append(Arrival(order, call, step.node, NONE, version, branch, None))
                    continue
                arrival = Arrival(order, call, step.node, output, version, branch, None, hash((step.place, index)))
                self._joining.setdefault(target, []).append(arrival)
                continue
            # A detour by goto may come back, so joins go on waiting for it.
            reach = graph.reach[target] | (0 if target in graph.declared else step.reach)
            after = Step(target, output, call, version, branch, order, reach & ~step.late)
            after.late, after.place = step.late, hash((step.place, index))
            if output == NONE:
                after.upstream = step.upstream
            steps.append(self._add(after))
        return steps + self._ready_joins() if self._joining else steps

    def write_into(self, step: Step, writes: Sequence[Write]) -> None:
        """State that the step has before it finishes, such as what came with an answer to an interrupt."""
        step.version = step.version.after(writes, self._schema)

    def withdraw(self, step: Step) -> None:
        """The step will not finish, because the graph has ended."""
        self._remove(step)
        self._stopped.append(step)

    def arrived(self, join: str) -> list[int]:
        """The calls whose results wait at the join."""
        return [arrival.call for arrival in self._joining.get(join, ())]

    def is_spare(self, step: Step, join: str) -> bool:
        """Whether only that join needs the step, and has another branch to go on with."""
        bit = self._graph.joins[join]
        if not (step.reach & bit and self._graph.leads_only_to(step.node, join)):
            return False
        return join in self._joining or any(other.reach & bit for other in self.running if other is not step)

    def go_on_at(self, join: str, calls: Collection[int]) -> tuple[list[Step], list[Step]]:
        """Runs a join with these arrivals alone. Returns what starts, and the steps that are of no use now."""
        graph, bit = self._graph, self._graph.joins[join]
        made_it = [arrival for arrival in self._joining.pop(join) if arrival.call in calls]
        useless = []
        for step in [each for each in self.running if each.reach & bit]:
            self._remove(step)
            if graph.leads_only_to(step.node, join):
                useless.append(step)
            else:
                step.reach, step.late = step.reach & ~bit, step.late | bit
                self._enter(step)
        for other in [each for each in self._joining if graph.rank[each] < graph.rank[join]]:
            if graph.reach[other] & bit and graph.leads_only_to(other, join):
                del self._joining[other]
        return [self._join(join, sorted(made_it, key=lambda arrival: arrival.order)), *self._ready_joins()], useless

    def drop(self, step: Step) -> list[Step]:
        """The step and its branch's writes are left out, as they were when a join went on without them."""
        self._remove(step)
        return self._ready_joins()

    def version(self, *, strict: bool) -> Version:
        """The state of all branches together."""
        waiting = [arrival for arrivals in self._joining.values() for arrival in arrivals]
        tips: list[Step | Arrival] = [*self._ended, *waiting, *self._stopped, *self.running]
        tips.sort(key=lambda tip: tip.order)
        return merged([tip.version for tip in tips], self._schema, strict=strict)

    def result(self) -> tuple[bytes, Steering | None]:
        """The workflow's output, and where it sends its parent."""
        ended = sorted(self._ended, key=lambda arrival: arrival.order)
        steering = None
        if self.leaving:
            ended = [each for each in ended if each.steering and each.steering.goto_parent is not None]
            goto = [name for each in ended if each.steering for name in each.steering.goto_parent or ()]
            steering = Steering(goto=tuple(goto))
        elif self._is_format_1 and (routes := [route for each in ended for route in self._passed_on(each)]):
            steering = Steering(routes=tuple(dict.fromkeys(routes)))
        ended = [arrival for arrival in ended if arrival.output != NONE]
        if len(ended) > 1:
            return self._by_node(ended, "The output"), steering
        return ended[0].output if ended else NONE, steering

    def _passed_on(self, end: Arrival) -> Iterable[Any]:
        stays = end.steering is None or end.steering.goto is not None or not self._graph.is_last(end.node)
        return () if stays or end.steering is None else end.steering.routes or ()

    def _add(self, step: Step) -> Step:
        self.counted += 1
        if self.counted > self._max_steps:
            raise LimitExceeded(
                f"{self._owner} would run more than max_steps={self._max_steps:,} nodes without a wait; the "
                f"next is {step.node!r}. If that is no endless cycle, raise Workflow(max_steps=) and resume."
            )
        return self._enter(step)

    def _enter(self, step: Step) -> Step:
        self.running[step] = None
        if step.reach:
            self._reaching[step.reach] += 1
        return step

    def _remove(self, step: Step) -> None:
        del self.running[step]
        if step.reach:
            self._reaching[step.reach] -= 1
            if not self._reaching[step.reach]:
                del self._reaching[step.reach]

    def _met_again(self, targets: Sequence[str]) -> int:
        once = twice = 0
        for target in targets:
            bits = self._graph.reach[target] | self._graph.joins.get(target, 0)
            once, twice = once | bits, twice | (once & bits)
        return twice

    def _ready_joins(self) -> list[Step]:
        graph, steps = self._graph, []
        for join in sorted(self._joining, key=graph.rank.__getitem__):
            bit = graph.joins[join]
            if any(reach & bit for reach in self._reaching):
                continue
            # Joins on a cycle can reach each other. Of those, the earlier goes first.
            if any(graph.reach[other] & bit and graph.rank[other] < graph.rank[join] for other in self._joining):
                continue
            steps.append(self._join(join, sorted(self._joining.pop(join), key=lambda arrival: arrival.order)))
        return steps

    def _join(self, join: str, arrivals: list[Arrival]) -> Step:
        branch = arrivals[0].branch
        for arrival in arrivals[1:]:
            other = arrival.branch
            while branch is not other and branch.parent:
                branch, other = (
                    (branch.parent, other) if branch.depth >= other.depth else (branch, other.parent or other)
                )
        while branch.parent and (branch.label is None or branch.others & self._graph.joins[join]):
            branch = branch.parent
        version = merged([arrival.version for arrival in arrivals], self._schema)
        via = tuple(arrival.call for arrival in arrivals)
        blob = self._by_node(arrivals, f"The input for {join!r}")
        step = Step(join, blob, via, version, branch, arrivals[0].order, self._graph.reach[join])
        step.place = arrivals[0].place
        return self._add(step)

    def _by_node(self, arrivals: list[Arrival], part: str) -> bytes:
        outputs: dict[str, list[Any]] = {}
        for arrival in arrivals:
            name = "__START__" if arrival.node == START and not self._is_format_1 else arrival.node  # As in ADK.
            outputs.setdefault(name, []).append(decode(arrival.output))
        by_node = {node: values[0] if len(values) == 1 else values for node, values in outputs.items()}
        return self._encoder.encode(by_node, part, self._owner)
