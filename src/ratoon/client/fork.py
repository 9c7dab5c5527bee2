"""The records of a fork: the original's, up to the start of one call."""

from collections.abc import Callable, Mapping
from time import time
from typing import Any, cast

from ratoon.engine.thread_state import new_salt
from ratoon.errors import UsageError, near_misses
from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Forked, Row, StateGiven, StatusChanged, TurnStarted, from_row, to_row
from ratoon.ledger.resets import resets_after, undoable_in
from ratoon.ledger.writes import stored
from ratoon.state.schema import Schema
from ratoon.values.codec import Encoder


def forked(
    original: str,
    records: list[Row],
    at: str,
    state: Mapping[str, Any],
    encoder: Encoder,
    schema_at: Callable[[Recorded], Schema],
) -> list[Row]:
    """The call keeps its start, and so its path, and has no result. A resume runs it as after a crash."""
    whole = History(0, records)
    calls = {call.path: call for call in whole.calls.values() if call.parent}
    if not isinstance(at, str):
        raise UsageError(f"at is the path of a call, such as {next(reversed(calls), 'flow@1/step@1')!r}, not {at!r}.")
    if (call := calls.get(at)) is None:
        pruned = " Its early rounds were pruned." if any(turn.pruned for turn in whole.turns) else ""
        raise UsageError(f"The thread has no call at {at!r}.{pruned} {near_misses(at, list(calls)[-2000:])}")
    if any(call.id in turn.pruned_seqs for turn in whole.turns):
        raise UsageError(f"How the thread stood when {at!r} began was pruned. Fork at a call that began later.")
    kept = records[: call.id]
    history = History(0, kept)
    turn, schema, now = history.turns[-1], schema_at(call), time()
    began = cast(TurnStarted, from_row(kept[turn.id - 1]))
    # A new salt gives new idempotency keys: what the fork runs is new work, not another attempt at the original's.
    kept[turn.id - 1] = to_row(began._replace(salt=new_salt(), request_id=None, origin=None), turn.started_at)
    given = [schema.write(k, v, "The fork's state=", encoder.encode, lambda _: None) for k, v in state.items()]
    if given:
        kept.append(to_row(StateGiven(call.id, stored(given)), now))
    undone = [each for each in undoable_in([turn], turn) if whole.calls[each.id].is_undone]
    if undone and given:
        raise UsageError(
            f"{undone[-1].path} has been undone, so the fork has to run it afresh, and {at!r} may never get its "
            f"state. Fork without state, or at {undone[-1].path!r}."
        )
    added = [to_row(each, now) for each in (*resets_after(undone, [turn], turn), Forked(turn.id, original, at))]
    history.extend(added)
    kept += added
    history.apply(StatusChanged(turn.id, "running"), now)  # So that it shows what has finished, not its last pause.
    shown = [*turn.written(), *(given if call.parent and schema is schema_at(turn.root or call) else ())]
    return [*kept, to_row(StatusChanged(turn.id, "paused", progress=turn.progress.changes(shown)), now)]
