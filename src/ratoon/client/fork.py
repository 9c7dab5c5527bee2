"""The records of a fork: the original's, up to the start of one call."""

from collections.abc import Callable, Mapping
from time import time
from typing import Any

from ratoon.engine.loading import new_salt
from ratoon.errors import UsageError, near_misses
from ratoon.ledger import records as r
from ratoon.ledger.history import History, Recorded
from ratoon.ledger.records import Record, literal
from ratoon.state.schema import Schema
from ratoon.values.codec import Encoder


def forked(
    records: list[Record], at: str, state: Mapping[str, Any], encoder: Encoder, schema_at: Callable[[Recorded], Schema]
) -> list[Record]:
    """The call keeps its start, and so its path, and has no result. A resume runs it as after a crash."""
    calls = {call.path: call for call in History(0, records).calls.values() if call.parent}
    if not isinstance(at, str):
        raise UsageError(f"at is the path of a call, such as {next(reversed(calls), 'flow@1/step@1')!r}, not {at!r}.")
    if (call := calls.get(at)) is None:
        raise UsageError(f"The thread has no call at {at!r}. {near_misses(at, list(calls)[-2000:])}")
    kept = records[: call.id]
    turn = History(0, kept).turns[-1]
    # A new salt gives new idempotency keys: what the fork runs is new work, not another attempt at the original's.
    kept[turn.id - 1] = (*kept[turn.id - 1][:4], new_salt(), *kept[turn.id - 1][5:8], None, None)
    schema = schema_at(call)
    given = [
        schema.write(key, value, "The fork's state=", encoder.encode, lambda _: None) for key, value in state.items()
    ]
    if given:
        kept.append((r.GIVE, time(), call.id, literal(given)))
    turn.status = "running"
    shown = [*turn.written(), *(given if call.parent and schema is schema_at(turn.root or call) else ())]
    return [*kept, r.status(turn.id, "paused", progress=turn.progress.changes(shown))]
