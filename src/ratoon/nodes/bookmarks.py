"""Where a graph's walk can be taken up again without the steps before: at a step that was the only thing left of it.

From there on, a branch that has others beside it can still skip the steps that it took in a row.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ratoon.engine.call import Call
from ratoon.graph.edges import START
from ratoon.graph.shortcuts import writes_between
from ratoon.graph.sums import sums_of, totals_of
from ratoon.graph.versions import Version
from ratoon.graph.walk import Step
from ratoon.ledger.past import Bookmark, Shortcut, WritePlaces
from ratoon.ledger.records import Summed
from ratoon.ledger.writes import MESSAGES, Write, stored_at
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema
from ratoon.values.codec import NONE

_WORTH_SKIPPING = 4


@dataclass(slots=True)
class _Row:
    """Steps of one branch, of which each led to the next and to nothing else."""

    after: int
    start: Version
    end: Step
    """The step that follows them. It is not skipped."""
    version: Version
    """That step's, before an interrupt could write into it."""
    calls: list[int] = field(default_factory=list)
    calls_of_end: list[int] = field(default_factory=list)
    is_skipped: bool = False
    """Whether the first of them were not even loaded."""

    @property
    def is_worth_skipping(self) -> bool:
        return self.is_skipped or len(self.calls) >= _WORTH_SKIPPING


class Bookmarker:
    """Owns the latest such step of one call of a workflow, and the rows of steps that its branches have taken since."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._last = 0
        """The highest id of a child that has finished."""
        self._at: tuple[Step, Version, int, int] | None = None
        self._is_unsure = False
        self._finished: list[int] = []
        """The children since that step."""
        self._growing: dict[Step, _Row] = {}
        self._rows: list[_Row] = []

    def go_on_from(self, bookmark: Bookmark) -> None:
        self._last = bookmark.passed

    def note_alone(self, step: Step, counted: int) -> None:
        self._at, self._is_unsure = (step, step.version, counted, self._last), False
        self._finished.clear()
        if self._growing or self._rows:
            self._growing, self._rows = {}, []

    def note_finished(self, step: Step, child: int) -> None:
        """The step's own call, or the question of an interrupt at it."""
        self._finished.append(child)
        if self._growing and (row := self._growing.get(step)):
            row.calls_of_end.append(child)
        if child > self._last:
            self._last = child
        elif self._at and child <= self._at[3]:  # An old record was reused, so age does not tell what is past.
            self._is_unsure = True

    def note_next(self, step: Step, call: int, only: Step | None) -> None:
        """For a step with others beside it. `only` is what it has led to, if that is one step and no join."""
        row = self._growing.pop(step, None)
        if row and only and only.reach == step.reach:  # Otherwise a join may have gone on at this point.
            row.calls += row.calls_of_end
            row.end, row.version, row.calls_of_end = only, only.version, []
            self._growing[only] = row
            return
        if row and row.is_worth_skipping:
            self._rows.append(row)
        if only:
            self._growing[only] = _Row(call, only.version, only, only.version)

    def note_skipped(self, after: int, first: Step, later: Step) -> None:
        self._growing[later] = _Row(after, first.version, later, later.version, is_skipped=True)

    def bookmark(self, keys_read: Iterable[str], schemas: Sequence[Schema] | None) -> Bookmark | None:
        """`schemas` are those that its writes will pass through, unless keys are renamed on the way."""
        rows = [*self._rows, *(row for row in self._growing.values() if row.is_worth_skipping)]
        found = [(row, writes_between(row.start, row.version)) for row in rows]
        ways = [(row, writes) for row, writes in found if writes is not None and all(write.ref for write in writes)]
        if self._is_unsure or self._would_lose_a_shortcut({row.after for row, _ in ways}):
            return None
        if self._at:
            start = self._start(*self._at, list(keys_read), schemas)
        elif ways:
            start = Bookmark(
                0, (), START, NONE, 0, 0, 0, 0, (), (), list(keys_read), self._call.open_children().numbers
            )
        else:
            return None
        return self._with_shortcuts(start, ways, schemas) if start and ways else start

    def _would_lose_a_shortcut(self, afters: set[int]) -> bool:
        """Whether steps that were not loaded would be neither past nor skipped."""
        record, passed = self._call.record, self._at[3] if self._at else 0
        if not (record and record.shortcuts):
            return False
        needed = (each.id for each in record.children if each.id in record.shortcuts and not each.abandoned)
        return any(after > passed and after not in afters for after in needed)

    def _start(
        self, step: Step, version: Version, counted: int, passed: int, read: list[str], schemas: Sequence[Schema] | None
    ) -> Bookmark | None:
        children, writes = self._call.open_children(), version.writes()
        if any(0 < each.id <= passed for each in children.open) or not all(write.ref for write in writes):
            return None
        unclaimed = [
            record.id
            for record in (children.replay.matcher.unclaimed.values() if children.replay else ())
            if record.id <= passed
            and (not record.abandoned or record.start.via == step.via or record.matched_by is not record.start)
        ]
        assert isinstance(step.via, int)
        return Bookmark(
            passed, unclaimed, step.node, step.input, step.via, step.place, step.reach, counted,
            _places(self._added_up(writes, version.cells, schemas)), sorted(version.reads), read, children.numbers,
            upstream=self._upstream_of(step),
        )  # fmt: skip

    def _upstream_of(self, step: Step) -> bytes | None:
        return step.upstream if step.input == NONE and self._call.node.hands_down_upstream else None

    def _with_shortcuts(
        self, start: Bookmark, ways: list[tuple[_Row, list[Write]]], schemas: Sequence[Schema] | None
    ) -> Bookmark:
        call, shortcuts = self._call, []
        for row, writes in ways:
            end, places = row.end, _places(self._added_up(writes, None, schemas))
            assert isinstance(end.via, int)
            read = sorted(row.version.read_alone)
            shortcuts.append(
                Shortcut(row.after, end.node, end.input, end.via, end.place, places, read, self._upstream_of(end))
            )
        known = {each.id for each in call.open_children().open}
        known.update(each.id for each in (call.record.children if call.record else ()))
        others = known.union(self._finished).difference(*(row.calls for row, _ in ways))
        until = max(self._last, *(each.via for each in shortcuts))
        kept = sorted(each for each in others if start.passed < each <= until)
        return start._replace(shortcuts=shortcuts, skipped_until=until, kept=kept)

    def _added_up(self, writes: list[Write], cells: "Cells | None", schemas: Sequence[Schema] | None) -> list[Write]:
        """Without `cells`, other branches add to the same totals."""
        if schemas is None:
            return writes

        def is_added(key: str) -> bool:
            reducers = {schema.fields[key].reducer for schema in schemas if key in schema.fields}
            return key == MESSAGES or reducers - {None} == {operator.add}

        call, sums = self._call, list(sums_of(writes, is_added))
        is_root = call.depth == 1 and schemas[0] is schemas[-1] and not call.given and call.enclosure.reads is None
        if is_root and cells is not None:
            sums += totals_of(writes, cells, {MESSAGES, *(made.key for _, made in sums)})
        if not sums:
            return writes
        journal = call.execution.journal
        journal.append(Summed(call.id, stored_at([total for _, total in sums], journal.seq + 1)))
        instead: dict[Write, Write | None] = {part: None for parts, _ in sums for part in parts}
        instead |= {parts[-1]: total for parts, total in sums}
        return [kept for write in writes if (kept := instead.get(write, write))]


def _places(writes: list[Write]) -> WritePlaces:
    return [(write.ref[0], write.ref[1], write.is_update) for write in writes if write.ref]
