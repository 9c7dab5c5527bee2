"""Notices a changed reducer of a key that only a subgraph has, when that subgraph goes on after a pause.

What is compared is the sum of its finished steps' increments in the order of the ledger, which needs no replay.
"""

from collections.abc import Iterable
from functools import partial

from ratoon.engine.call import Call
from ratoon.engine.divergence import end_run
from ratoon.errors import ReplayDivergence
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Totalled
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cells
from ratoon.state.reducer_changes import changed_totals, check_paused_totals, increments_among, noted_totals
from ratoon.state.schema import ANYTHING, Schema, applied


def note_own_totals(call: Call, writes: Iterable[Write], cells: Cells, schema: Schema, root: Schema) -> None:
    """`cells` are those that it began with."""
    own = {key for key, field in schema.fields.items() if field.reducer is not root.fields.get(key, ANYTHING).reducer}
    increments = _in_order(write for write in writes if write.key in own)
    totals = noted_totals(applied(cells, increments, schema), schema, increments, is_end=False)
    if totals and totals != list((call.record and call.record.totals) or ()):
        call.execution.journal.append(Totalled(call.id, totals))


def check_own_totals(call: Call, record: Recorded, cells: Cells, schema: Schema) -> None:
    if call.execution.on_divergence != "fail" or not (changed := changed_totals(record.totals, schema)):
        return
    steps = (each for each in record.children if each.end < record.totalled_at and not each.abandoned)
    added = increments_among(_in_order([*record.past_writes, *(w for step in steps for w in step.writes)]), schema)
    for total in changed:
        increments = added.get(total.key, [])
        # If a join went on without a branch, the records have more than was noted.
        if increments and (len(increments) == total.increments or not (total.whole or total.sample)):
            try:
                check_paused_totals([total], schema, partial(applied, cells, increments))
            except ReplayDivergence as error:
                end_run(call.execution, f"In {call}: {error}")


def _in_order(writes: Iterable[Write]) -> list[Write]:
    return sorted((write for write in writes if write.adds and write.ref), key=lambda write: write.ref or ())
