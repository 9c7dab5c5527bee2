"""The workflow's state that a thread's records add up to, and when to save it so that they need not be read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from time import time
from typing import Any

from ratoon.engine.inputs import Input
from ratoon.engine.loading import LoadedThread
from ratoon.engine.old_objects import fill_old_objects
from ratoon.ledger.checkpoint import Abridged, AbridgedHistory, Checkpoint
from ratoon.ledger.conversation import with_conversation
from ratoon.ledger.failures import error_of
from ratoon.ledger.history import History
from ratoon.ledger.past import Bookmark
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import ENDED, NO_TAGS, Fill, Total, Totals, TurnStarted
from ratoon.ledger.results import RunResult, stored_usage
from ratoon.ledger.writes import MEMORY, PREFIXES, TEMPORARY, Write, stored
from ratoon.state.cells import EMPTY, Cell, Cells, laid_over, values_of
from ratoon.state.memory import check_has_user
from ratoon.state.reducer_changes import (
    changed_totals,
    check_earlier_total,
    increments_among,
    noted_totals,
    with_old_reducers,
)
from ratoon.state.schema import Schema, applied
from ratoon.stores.protocol import Snapshot
from ratoon.values.classes.label_search import labels_in_large
from ratoon.values.codec import NONE, Encoder, decode, encode, encode_apart, put_together

_GIVEN, _EARLIER = "The run's state=", "An earlier turn"
_RECORDS_PER_SNAPSHOT, _BYTES_PER_RECORD = 32, 4096
_RECORDS_PER_CHECKPOINT = 16


class ThreadState:
    """Owns the state with which a thread's latest turn began: the sum of the writes before it."""

    def __init__(
        self,
        loaded: LoadedThread,
        schema: Schema,
        shares_state: bool,
        cells: Cells = EMPTY,
        fills: list[Fill] | None = None,
    ) -> None:
        """`shares_state` says that the root's children write the thread's own keys. `cells` precede the history."""
        self.loaded, self.schema, self._shares_state, self._recorded = loaded, schema, shares_state, cells
        turns = loaded.history.turns
        blobs: dict[str, bytes] = {}
        if turns and loaded.turn.origin:  # A remote call brings all of its state along.
            turns = turns[-1:]
        elif loaded.snapshot:
            blobs = {key: put_together(each) for key, each in loaded.snapshot.content().items()}
        self.fills: list[Fill] = fill_old_objects(loaded.history, blobs) if turns and fills is None else fills or []
        """What whoever runs the turn has to record first."""
        if blobs:
            self._recorded = EMPTY.update({key: Write(key, blob, by=_EARLIER) for key, blob in blobs.items()})
        self._in_doubt: dict[str, tuple[Total, Cell]] = {}  # Totals that only today's reducer can work out.
        marks: dict[str, str] = {}
        for turn in turns:
            self._before = self._recorded
            self._changed = changed_totals(turn.last_totals, schema, marks) if turn.status in ENDED else []
            self._adding = with_old_reducers(self._changed, schema) if self._changed else schema
            self._recorded = applied(self._recorded, turn.writes, self._adding)
            if turn is not turns[-1]:
                self._recorded = self._recorded_after(turn)
            elif self._changed or self._in_doubt:
                self._recorded_after(turn)  # For what it says of those in doubt.
        for total, cell in self._in_doubt.values():
            check_earlier_total(total, cell)

    @property
    def cells(self) -> Cells:
        """With the defaults of keys that the schema has gained since."""
        return self._with_defaults(self.schema.fields)

    def before_given(self) -> Cells:
        """The state with which the latest turn would have begun, had none come with its input."""
        turn = self.loaded.turn
        return applied(self._before, [*turn.writes_not_given(), *(turn.recalled or ())], self._adding)

    def recall(self, writes: Sequence[Write]) -> None:
        (turn := self.loaded.turn).recall(writes)
        self._recorded = applied(self._before, turn.writes, self._adding)

    def result(self) -> RunResult[Any]:
        loaded, turn = self.loaded, self.loaded.turn
        output = decode(turn.root.output or NONE) if turn.root and turn.status == "completed" else None
        error = str(error_of(turn.failure)) if turn.failure else None
        state, questions = values_of(self._after(turn, self.cells)), loaded.questions()
        return RunResult(
            loaded.thread.thread_id,
            turn.status,
            output,
            state,
            questions,
            turn.total,
            error,
            turn.wake_at,
            turn.thread_usage,
            loaded.thread.queued,
        )

    def next_turn(
        self, workflow: str, given: Input, encoder: Encoder
    ) -> tuple[TurnStarted, "ThreadState", Snapshot | None]:
        """Its record, its state and, if the ledger has grown enough to be worth it, a snapshot."""
        loaded, history, schema = self.loaded, self.loaded.history, self.schema
        cells = self._recorded_after(loaded.turn) if history.turns else EMPTY
        blob, request_id, tags = given.blob, given.request_id, given.tags_after(loaded.thread.tags)
        state = {schema.aliases.get(key, key): value for key, value in given.state.items()}
        defaults = schema.defaults(cells).items()
        writes = [
            Write(k, encoder.encode(v, f"The default of {k!r}"), rule=schema.fields[k].rule)
            for k, v in defaults
            if k not in state
        ]
        writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in state.items()]
        if schema.whole and writes:
            changed = schema.validated(applied(cells, writes, schema), _GIVEN)
            writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in changed.items()]
        own_keys = loaded.turn.own_keys if history.turns else ()
        if own_keys is None:
            own_keys = [key for key in cells if key.startswith(PREFIXES)]
        remembered = [key for key in state if key.startswith(MEMORY) and key not in own_keys]
        for key in remembered:
            check_has_user(key, tags.user, _GIVEN)
        number = loaded.turn.number + 1 if history.turns else 1
        spent = stored_usage(loaded.turn.thread_usage) if history.turns else ()
        labels = history.class_labels | labels_in_large([blob, *(write.blob for write in writes)])
        record = TurnStarted(
            0,
            number,
            new_salt(),
            workflow,
            blob,
            stored(writes),
            request_id,
            None,
            None,
            [*labels],
            spent,
            None if tags == NO_TAGS else tags,
            own_keys,
        )
        record = record._replace(given=list(state)) if request_id is not None or remembered else record
        seq, size = (loaded.snapshot.seq, len(loaded.snapshot.state)) if loaded.snapshot else (0, 0)
        snapshot = None
        if history.seq - seq >= max(_RECORDS_PER_SNAPSHOT, size // _BYTES_PER_RECORD):
            snapshot = Snapshot.of(history.seq, _encoded(cells))
        (history := History(history.seq)).apply(record, time())
        begun = LoadedThread(loaded.thread, history, loaded.mail, unread=loaded.unread)
        fills = [] if snapshot else self.fills  # A snapshot has the filled values themselves.
        return record, ThreadState(begun, schema, self._shares_state, cells, fills), snapshot

    def totals(self, cells: Cells, writes: Sequence[Write], *, is_end: bool) -> Totals | None:
        """For a stop of the latest turn. `cells` have these writes of its nodes in."""
        if (turn := self.loaded.turn).origin or not self.schema.has_reducers:
            return None
        return noted_totals(cells, self.schema, [*turn.writes, *writes], is_end=is_end)

    def totals_if_cut_short(self) -> Totals | None:
        writes = self.kept_writes(self.loaded.turn)
        return self.totals(applied(self.cells, writes, self.schema), writes, is_end=True)

    def is_checkpoint_due(self, seq: int) -> bool:
        """Whether the ledger, which ends there, has grown enough to be worth another."""
        if (last := self.loaded.checkpoint) and (before := self.loaded.snapshot):
            # It holds the rounds since the one before, so to wait longer for its size alone would make it larger still.
            for_size = min(len(last.state) // _BYTES_PER_RECORD, 3 * _RECORDS_PER_CHECKPOINT)
            return seq - last.seq >= max(_RECORDS_PER_CHECKPOINT, for_size, len(before.state) // _BYTES_PER_RECORD)
        return seq - self.loaded.turn.id >= _RECORDS_PER_SNAPSHOT

    def checkpoint(self, shape: bytes, bookmarks: Mapping[int, Bookmark]) -> Checkpoint:
        loaded, turn, history = self.loaded, self.loaded.turn.id, self.loaded.history
        if isinstance(history, AbridgedHistory) and loaded.snapshot and len(history.turns) == 1:
            # A graph that was not replayed this time, or has finished, still lacks the steps before its bookmark.
            return Checkpoint(
                turn, loaded.snapshot.content(), shape, {**history.bookmarks, **bookmarks}, history.abridged()
            )
        return Checkpoint(turn, _encoded(self._before), shape, bookmarks, Abridged(turn - 1))

    def _with_defaults(self, keys: Iterable[str]) -> Cells:
        fields, cells = self.schema.fields, self._recorded
        makers = {key: fields[key].default for key in keys if key in fields and key not in cells}
        defaults = {key: decode(encode(make())) for key, make in makers.items() if make}
        return laid_over(cells, defaults) if defaults else cells

    def _recorded_after(self, turn: Turn) -> Cells:
        """Without new keys, whose defaults the next turn records, unless this one has added to them."""
        return self._after(turn, self._with_defaults(write.key for write in self.kept_writes(turn) if write.adds))

    def _after(self, turn: Turn, before: Cells) -> Cells:
        """If the turn has ended, each total is what its own reducers made it."""
        cells = applied(before, writes := with_conversation(turn, self.kept_writes(turn)), self._adding)
        for key, *_ in (turn.last_totals or ()) if self._in_doubt else ():
            if all(total.key != key for total in self._changed):
                self._in_doubt.pop(key, None)  # Today's reducer has been found to agree before that turn began.
        added = increments_among([*turn.writes, *writes], self._adding) if self._changed else {}
        for total in self._changed:
            if (key := total.key) not in added or not (total.whole or total.sample):
                continue
            if total.increments != len(added[key]):  # It was cancelled at a pause, which drops unfinished writes.
                at_pause = turn.progress.writes()
                if total.increments == sum(each.adds and each.key == key for each in (*turn.writes, *at_pause)):
                    self._in_doubt[key] = total, applied(before, at_pause, self._adding)[key]
            elif total.whole:
                cells = cells.insert(key, Write(key, total.whole, by=_EARLIER))
                self._in_doubt.pop(key, None)
            else:
                self._in_doubt[key] = total, cells[key]
        return without_temporary(cells, turn, writes) if turn.status in ENDED else cells

    def kept_writes(self, turn: Turn) -> Sequence[Write]:
        return turn.written() if self._shares_state or turn.status in ("completed", "paused") else ()


def without_temporary(cells: Cells, turn: Turn, writes: Sequence[Write]) -> Cells:
    for key in {write.key for each in (turn.writes, writes) for write in each if ":" in write.key}:
        if turn.is_scoped(key, TEMPORARY):
            cells = cells.discard(key)
    return cells


def _encoded(cells: Cells) -> dict[str, Any]:
    """A reducer's total is not in the ledger, but the long texts in it are."""
    return {key: cell.blob if isinstance(cell, Write) else encode_apart(cell.value) for key, cell in cells.items()}


def new_salt() -> str:
    return os.urandom(16).hex()
