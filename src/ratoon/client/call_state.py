"""The state with which a past call began, worked out from the recorded writes. No node runs for it.

A step of a graph had the writes of the steps that led to it. A child that code called also had its caller's own
writes, which are recorded only when the caller ends, or where the child reads them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ratoon.engine.driver import Driver
from ratoon.engine.loading import LoadedThread
from ratoon.engine.program import Program
from ratoon.errors import Damaged, RatoonError, StoreError
from ratoon.graph.versions import Version, merged
from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.resets import every_child
from ratoon.ledger.tree import KnownState
from ratoon.ledger.writes import MESSAGES, TEMPORARY, Write
from ratoon.nodes.base import BaseNode, policies_of, runnable_of
from ratoon.nodes.walker import Plan, plan_of
from ratoon.state.cells import EMPTY, Cell, Cells, Given, public_keys, root_of
from ratoon.state.schema import OPEN, Schema, applied
from ratoon.stores.committer import Committer
from ratoon.values.codec import NONE, decode
from ratoon.values.json.outward import readable
from ratoon.values.sameness import recorded_mark

_DIGEST = re.compile(r"<value [0-9a-f]{32}>")


@dataclass(frozen=True)
class _Unknown:
    """It stands in a cell for a value that the records do not give."""

    why: str


@dataclass(frozen=True)
class _Place:
    """What a call began with."""

    cells: Cells
    schema: Schema
    node: BaseNode[Any] | None
    """If the app declares it."""
    knows_schema: bool
    caveat: str | None = None
    is_item: bool = False
    """Whether it is the call for one item of a `parallel_worker`."""


class CallStates:
    """Owns what has been worked out for the calls of one turn. `cells` is the state with which the turn began."""

    def __init__(
        self, history: History, turn: Turn, cells: "Cells | None", schema: Schema, root: BaseNode[Any] | None
    ) -> None:
        self._history, self._has_app = history, root is not None
        self._top = None if turn.origin or cells is None else _Place(cells, schema, root, self._has_app)
        self._places: dict[Recorded, _Place | None] = {}
        self._graphs: dict[Recorded, dict[Recorded, _Place]] = {}

    @classmethod
    async def load(
        cls, program: Program, root: BaseNode[Any], committer: Committer, loaded: LoadedThread, turn: Turn
    ) -> "CallStates":
        try:
            began = await Driver(program, committer, loaded.thread.thread_id, None).result_of(loaded.thread, turn.id)
            return cls(loaded.history, turn, began.cells, program.schema, root)
        except RatoonError as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise
            # Today's code cannot read its state, and its calls are still worth showing.
            return cls(loaded.history, turn, None, program.schema, root)

    @classmethod
    def without_app(cls, history: History, turn: Turn) -> "CallStates":
        """`history` has the thread from its beginning."""
        cells = EMPTY
        for each in history.turns[: history.turns.index(turn) + 1]:
            first = list(each.writes)
            if each.own_keys is None:  # In format 1, a write does not say whether its key may be shown.
                first = [_unknown(w.key, "It came with a turn's start, which only the app may show.") for w in first]
            kept = [] if each is turn else [*first, *each.written()]
            writes = first if each is turn else [w for w in kept if not each.is_scoped(w.key, TEMPORARY)]
            cells = applied(cells, _usable(writes, OPEN), OPEN)
        return cls(history, turn, cells, OPEN, None)

    def arguments(self, call: Recorded) -> dict[str, Any] | None:
        """None if it is not known which keys it takes, or what one of them held."""
        if not self._is_declared(call) or (place := self._place(call)) is None or place.node is None:
            return None
        runnable = runnable_of(place.node)
        keys = [key for key in (runnable.binds if place.is_item else runnable.fills) if key in place.cells]
        if plan_of(place.node) or not keys:
            return {}
        item = readable(call.start.input or NONE, plain=True) if place.is_item else None
        if isinstance(item, Mapping) and any(key in item for key in keys):
            return None  # Whether the item or state filled it depends on the function's other parameters.
        known = self._known(place, keys)
        return None if known.unknown else known.values

    def state(self, call: Recorded) -> KnownState | None:
        return None if (place := self._place(call)) is None else self._known(place, public_keys(place.cells))

    def _is_declared(self, call: Recorded) -> bool:
        """It spares working out the state of thousands of children whose nodes are not known anyway."""
        if (parent := call.parent) is None or parent.parent is None:
            return self._has_app
        if call.built_in or not self._is_declared(parent) or (above := self._place(parent)) is None:
            return False
        return call.start.via is not None or _runs_items(above)

    def _known(self, place: _Place, keys: Iterable[str]) -> KnownState:
        values: dict[str, Any] = {}
        unknown: dict[str, str] = {}
        for key in keys:
            try:
                values |= self._shown(key, place.cells[key], place.schema)
            except (LookupError, RatoonError) as error:
                unknown[key] = error.args[0] if type(error) is LookupError else "Today's code cannot add it up."
        summed = [key for key, field in place.schema.fields.items() if field.reducer]
        return KnownState(values, unknown, summed, place.caveat)

    def _shown(self, key: str, cell: Cell, schema: Schema) -> dict[str, Any]:
        first = root_of(cell)
        if (isinstance(first, Given) or first.blob == NONE) and isinstance(first.value, _Unknown):
            raise LookupError(first.value.why)
        if not isinstance(cell, Write):
            return {key: cell.value}
        return cell.shown(plain=not self._has_app or (cell.rule is not None and key not in schema.fields))

    def _place(self, call: Recorded) -> _Place | None:
        if call not in self._places:
            assert call.parent
            if call.parent.parent is None:
                found = self._top
            elif call.matched_by is not call.start or (above := self._place(call.parent)) is None:
                found = None
            elif call.start.via is None:
                found = self._of_child(call, call.parent, above)
            else:
                if call.parent not in self._graphs:
                    self._graphs[call.parent] = self._of_steps(call.parent, above)
                found = self._graphs[call.parent].get(call)
            self._places[call] = found and replace(found, cells=_after(found.cells, call.given, found.schema))
        return self._places[call]

    def _of_steps(self, graph: Recorded, outer: _Place) -> dict[Recorded, _Place]:
        """A step is missing if one that led to it was pruned, or has run again since."""
        plan, inside = plan_of(outer.node), _inside(graph, outer)
        if inside is None:
            return {}
        schema, answers = inside.schema, _state_in_answers(graph)
        after: dict[int, Version] = {0: Version(inside.cells)}
        if graph.bookmark and graph.bookmark.via not in self._history.calls:
            after[graph.bookmark.via] = after[0].after(_usable(graph.bookmarked, schema), schema)
        places = {}
        for step in every_child(graph):
            if (via := step.matched_by.via) is None:
                continue
            led = [via] if isinstance(via, int) else list(via)
            earlier = (self._history.calls.get(each) for each in led)
            if any(each not in after for each in led) or any(
                each and each.end > max(step.id, step.called_again_at) for each in earlier
            ):
                continue
            version = merged([after[each] for each in led], schema, strict=False)
            version = version.after(_usable(answers.get((f"$before {step.name}", *led), ()), schema), schema)
            places[step] = replace(inside, cells=version.cells, node=plan.nodes.get(step.name) if plan else None)
            if step.output is not None:
                writes = [*step.writes, *answers.get((f"$after {step.name}", step.id), ())]
                after[step.id] = version.after(_usable(writes, schema), schema)
                if skipped := graph.shortcuts.get(step.id):
                    after[skipped[0].via] = after[step.id].after(_usable(skipped[1], schema), schema)
        return places

    def _of_child(self, call: Recorded, parent: Recorded, above: _Place) -> _Place:
        if _runs_items(above):
            return replace(above, is_item=True)
        done = [each for each in parent.children if each.output is not None and each.end < call.id and each.writes]
        done = sorted((each for each in done if not (each.abandoned or each.withdrawn)), key=lambda each: each.end)
        before, writes = self._history.calls.get(call.start.after), list[Write]()
        for each in done:
            if before and each.id < before.end < each.end:  # Its caller may not have had that result yet.
                writes += [_unknown(w.key, f"{each.path} wrote it just as this call began.") for w in each.writes]
            else:
                writes += each.writes
        by_others, own = {write.key for write in writes}, [w for w in parent.writes if w.by == parent.path]
        marks = dict((*(call.start.bound or ()), *call.state_read))
        for key in {*marks, *(write.key for write in own)}:
            found = None if key in by_others else _as_read(key, marks.get(key), own, above)
            writes.append(found or _unknown(key, f"{parent.path} wrote it, and its value by then is not recorded."))
        caveat = above.caveat or f"What {parent.path} had written itself is recorded only where this call read it."
        return _Place(_after(above.cells, writes, above.schema), above.schema, None, above.knows_schema, caveat)


def _runs_items(place: _Place) -> bool:
    return bool(place.node and policies_of(place.node).parallel_worker and not place.is_item)


def _inside(graph: Recorded, outer: _Place) -> _Place | None:
    """What a graph's first steps begin with."""
    if (plan := plan_of(outer.node)) is None:
        is_root = graph.parent is not None and graph.parent.parent is None
        caveat = None if is_root else f"The records do not say which keys {graph.path} hides, renames or adds."
        return _Place(outer.cells, outer.schema, None, False, outer.caveat or caveat)
    with suppress(RatoonError):
        cells, schema = plan.boundary.enter(_without_renamed_secrets(plan, outer), outer.schema)
        return replace(outer, cells=cells, schema=schema)
    return None


def _without_renamed_secrets(plan: Plan, outer: _Place) -> Cells:
    """Under another name, a key would escape the rule by which its own schema hides it."""
    cells = outer.cells
    for key in plan.boundary.mapped_inputs():
        if key in cells and (field := outer.schema.fields.get(key)) and field.rule is not None:
            cells = cells.insert(key, Given(_Unknown("The state_schema hides it.")))
    return cells


def _state_in_answers(graph: Recorded) -> dict[tuple[Any, ...], Sequence[Write]]:
    """By the name of an interrupt, and the calls that led to it."""
    found: dict[tuple[Any, ...], Sequence[Write]] = {}
    for each in graph.children:
        if each.asked and each.writes and each.start.input:
            led = decode(each.start.input, plain=True)[2]
            found[each.name, *([led] if isinstance(led, int) else led)] = each.writes
    return found


def _as_read(key: str, mark: bytes | None, own: Sequence[Write], caller: _Place) -> Write | None:
    """The caller's write that a mark stands for. A long value or an increment has only left a digest there."""
    if mark is None:
        return None
    if same := [each for each in own if each.key == key and not each.adds and recorded_mark(each.blob) == mark]:
        return same[0]
    is_digest = isinstance(value := decode(mark, plain=True), str) and _DIGEST.fullmatch(value)
    has_reducer = key in caller.schema.fields and caller.schema.fields[key].reducer
    return Write(key, mark) if caller.knows_schema and not (is_digest or has_reducer) else None


def _unknown(key: str, why: str) -> Write:
    return Write(key, NONE, value=_Unknown(why))


def _usable(writes: Iterable[Write], schema: Schema) -> list[Write]:
    def has_reducer(key: str) -> bool:
        return key in schema.fields and schema.fields[key].reducer is not None

    return [
        _unknown(w.key, "Its reducer is in the app's code.") if w.adds and not has_reducer(w.key) else w
        for w in writes
        if w.key != MESSAGES
    ]


def _after(cells: Cells, writes: Iterable[Write], schema: Schema) -> Cells:
    return applied(cells, _usable(writes, schema), schema)
