"""Where a graph's walk can be taken up again without the steps before: at a step that was the only thing left of it."""

import operator
from collections.abc import Iterable, Sequence

from ratoon.engine.call import Call
from ratoon.graph.sums import sums_of, totals_of
from ratoon.graph.versions import Version
from ratoon.graph.walk import Step
from ratoon.ledger.past import Bookmark
from ratoon.ledger.records import Summed
from ratoon.ledger.writes import MESSAGES, Write, stored_at
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema


class Bookmarker:
    """Owns the latest such step of one call of a workflow."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._last = 0
        """The highest id of a child that has finished."""
        self._at: tuple[Step, Version, int, int] | None = None

    def go_on_from(self, bookmark: Bookmark) -> None:
        self._last = bookmark.passed

    def note_alone(self, step: Step, counted: int) -> None:
        self._at = step, step.version, counted, self._last

    def note_finished(self, child: int) -> None:
        if child > self._last:
            self._last = child
        elif self._at and child <= self._at[3]:  # An old record was reused, so age does not tell what is past.
            self._at = None

    def bookmark(self, keys_read: Iterable[str], schemas: Sequence[Schema] | None) -> Bookmark | None:
        """`schemas` are those that its writes will pass through, unless keys are renamed on the way."""
        if self._at is None:
            return None
        (step, version, counted, passed), children = self._at, self._call.open_children()
        writes = version.writes()
        if any(0 < each.id <= passed for each in children.open) or not all(write.ref for write in writes):
            return None
        unclaimed = [
            record.id
            for record in (children.replay.matcher.unclaimed.values() if children.replay else ())
            if record.id <= passed
            and (not record.abandoned or record.start.via == step.via or record.matched_by is not record.start)
        ]
        if schemas is not None:
            writes = self._added_up(writes, version.cells, schemas)
        places = [(write.ref[0], write.ref[1], write.is_update) for write in writes if write.ref]
        assert isinstance(step.via, int)
        return Bookmark(
            passed, unclaimed, step.node, step.input, step.via, step.place, step.reach, counted, places,
            sorted(version.reads), list(keys_read), children.numbers,
        )  # fmt: skip

    def _added_up(self, writes: list[Write], cells: Cells, schemas: Sequence[Schema]) -> list[Write]:
        def is_added(key: str) -> bool:
            reducers = {schema.fields[key].reducer for schema in schemas if key in schema.fields}
            return key == MESSAGES or reducers - {None} == {operator.add}

        call, sums = self._call, list(sums_of(writes, is_added))
        if call.depth == 1 and schemas[0] is schemas[-1] and not call.given and call.enclosure.reads is None:
            sums += totals_of(writes, cells, {MESSAGES, *(made.key for _, made in sums)})
        if not sums:
            return writes
        journal = call.execution.journal
        journal.append(Summed(call.id, stored_at([total for _, total in sums], journal.seq + 1)))
        instead: dict[Write, Write | None] = {part: None for parts, _ in sums for part in parts}
        instead |= {parts[-1]: total for parts, total in sums}
        return [kept for write in writes if (kept := instead.get(write, write))]
