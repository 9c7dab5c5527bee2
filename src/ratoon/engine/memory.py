"""A turn reads memory once, as it first runs, and hands its changes back each time that it stops.

The record of that and the changes are one transaction, so after a crash no change is missing or made twice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from ratoon.engine.execution import Execution
from ratoon.engine.thread_state import ThreadState
from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import Recalled, Remembered
from ratoon.ledger.writes import MEMORY, Write, stored
from ratoon.state.cells import Cell, Cells, encoded
from ratoon.state.memory import MemoryChange, MemoryUse
from ratoon.state.schema import ANYTHING, Schema, applied
from ratoon.values.filling import with_lasting_defaults
from ratoon.values.large import shared


def has_to_recall(execution: Execution) -> bool:
    turn = execution.turn
    if turn.tags.user is None and not execution.store.has_app_memory:
        return False
    return not (turn.children or turn.origin or turn.recalled is not None or execution.settings.dry_run)


async def recall(execution: Execution, state: ThreadState) -> None:
    turn, known = execution.turn, state.before_given()
    found = await execution.committer.read(execution.store.memory, turn.tags.user)
    writes = [
        Write(key, with_lasting_defaults(shared(blob)), by="Memory", rule=state.schema.fields.get(key, ANYTHING).rule)
        for key, blob in found.items()
        if turn.is_scoped(key, MEMORY) and not _holds(known.get(key), blob)
    ]
    if writes:
        execution.writer.note_classes(write.blob for write in writes)
        execution.journal.append(Recalled(turn.id, stored(writes)))
        state.recall(writes)


def _holds(cell: Cell | None, blob: bytes) -> bool:
    """A large value is not read for this. The thread stores it only once anyway."""
    return type(cell) is Write and type(cell.blob) is bytes and cell.blob == blob


def changes_to_memory(state: ThreadState, cells: Cells, writes: Sequence[Write], use: MemoryUse) -> list[MemoryChange]:
    """`cells` have these writes of the turn's nodes in."""
    turn, changes = state.loaded.turn, []
    if turn.origin or not (keys := _keys_written(turn, writes)):
        return []
    known = state.before_given()
    for key in keys:
        before, earlier, *_ = turn.remembered.get(key) or (encoded(known[key]) if key in known else None, 0)
        by = cell.by if type(cell := cells[key]) is Write else ""
        if (after := encoded(cell)) != before or use.is_new_setting(key, by):
            increments = [each for each in (*turn.writes, *writes) if each.adds and each.key == key]
            field = state.schema.fields.get(key, ANYTHING)
            changes.append(MemoryChange(key, before, after, field, increments, earlier, (by, use.times_set(key, by))))
    return changes


def changes_taken_back(state: ThreadState, writes: Sequence[Write], use: MemoryUse) -> list[MemoryChange]:
    """For the keys that a pause saved for a node which has since failed or lost a race, and that no other has written.

    A fork's record of what was saved is partly the original's, which is not the fork's to take back.
    """
    turn = state.loaded.turn
    if not turn.remembered or turn.forked_at:
        return []
    known, changes = state.before_given(), []
    for key in sorted(turn.remembered.keys() - _keys_written(turn, writes)):
        before, field = turn.remembered[key][0], state.schema.fields.get(key, ANYTHING)
        after = encoded(known[key]) if key in known else use.in_place_of_unset(key, before, field)
        if after != before:
            changes.append(MemoryChange(key, before, after, field, (), 0, ("", 0), takes_back=True))
    return changes


def _keys_written(turn: Turn, writes: Sequence[Write]) -> list[str]:
    keys = {write.key for write in writes if ":" in write.key}.union(turn.given_keys)
    return sorted(key for key in keys if turn.is_scoped(key, MEMORY))


def record_of(turn: Turn, changes: Sequence[MemoryChange]) -> Remembered:
    return Remembered(turn.id, [(each.key, each.after, len(each.increments), *each.set_by) for each in changes])


async def remember(execution: Execution, changes: Sequence[MemoryChange]) -> None:
    """All or none. Raises `StateConflict` if one cannot be merged with another thread's."""
    turn, overwrites = execution.turn, execution.on_divergence == "reuse"

    def merge(found: Mapping[str, bytes]) -> dict[str, bytes]:
        return {
            each.key: bytes(each.merged(found.get(each.key), execution.memory, overwrites=overwrites))
            for each in changes
        }

    if not execution.settings.dry_run:
        job = partial(execution.store.remember, turn.tags.user, [change.key for change in changes], merge)
        await execution.journal.append_with(record_of(turn, changes), job)


def inherited_by_fork(state: ThreadState, schema_at: Callable[[Recorded], Schema]) -> list[MemoryChange]:
    """What the calls that a fork takes over have written. Memory has that from the original."""
    turn, cells, writes = state.loaded.turn, state.cells, list[Write]()
    for _, call, made in sorted(_finished_below(turn), key=lambda each: each[0]):
        fields = (schema := schema_at(call)).fields
        made = [each for each in made if not each.adds or fields.get(each.key, ANYTHING).reducer]
        cells = applied(cells, made, schema)
        writes += made
    return changes_to_memory(state, cells, writes, MemoryUse(turn, lambda _: None))


def _finished_below(turn: Turn) -> Iterator[tuple[int, Recorded, Sequence[Write]]]:
    """The writes that stand, each after its place in the ledger and a call whose schema it has to fit."""
    parents: list[Recorded] = [turn]
    for parent in parents:
        if parent.children:
            yield parent.id, parent.children[0], parent.bookmarked
        for call in parent.children:
            if call.output is not None and not call.withdrawn:
                yield call.end, call, call.writes
                if call.id in parent.shortcuts:
                    yield call.end, call, parent.shortcuts[call.id][1]
            elif not (call.handled or call.withdrawn):
                parents.append(call)
