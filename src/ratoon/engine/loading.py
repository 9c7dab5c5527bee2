"""A thread's state, which is the sum of its turns' writes. A snapshot now and then saves adding them all up."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from time import time
from typing import Any

from ratoon.engine.collector import Burst
from ratoon.engine.program import Program
from ratoon.engine.reading import Reading
from ratoon.ledger import records as r
from ratoon.ledger.failures import error_of
from ratoon.ledger.history import History, Turn
from ratoon.ledger.records import Record, literal
from ratoon.ledger.results import RunResult
from ratoon.state.cells import EMPTY, Cells, Write, applied, laid_over, values_of
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Snapshot, ThreadInfo
from ratoon.values.codec import NONE, decode, encode, pack, unpack

_GIVEN = "The run's state="
_RECORDS_PER_SNAPSHOT, _BYTES_PER_RECORD = 32, 4096


class Ledger:
    def __init__(self, program: Program, reading: Reading, snapshot: Snapshot | None = None) -> None:
        self._program, self.reading, self._snapshot = program, reading, snapshot
        self._recorded = EMPTY
        """The state with which the latest turn began, as the records have it."""
        self.schema, turns = program.schema, reading.history.turns
        if turns and (origin := turns[-1].origin):  # It brought all of its state along.
            self.schema, turns = program.schema_for(origin), turns[-1:]
        elif snapshot:
            stored = unpack(snapshot.state)
            self._recorded = EMPTY.update({key: Write(key, blob, by="An earlier turn") for key, blob in stored.items()})
        for turn in turns:
            self._recorded = applied(self._recorded, turn.writes, self.schema)
            if turn is not turns[-1]:
                self._recorded = self._recorded_after(turn)

    @cached_property
    def cells(self) -> Cells:
        """The state with which the latest turn began, and the defaults of keys that the schema has gained since."""
        return self._with_defaults(self._recorded, self.schema.fields)

    def _with_defaults(self, cells: Cells, keys: Iterable[str]) -> Cells:
        fields = self.schema.fields
        makers = {key: fields[key].default for key in keys if key in fields and key not in cells}
        return laid_over(cells, {key: decode(encode(make())) for key, make in makers.items() if make})

    @classmethod
    async def load(
        cls, program: Program, committer: Committer, thread: ThreadInfo, burst: Burst | None = None
    ) -> "Ledger":
        if not thread.head.turn:
            return cls(program, Reading(thread, History(), []))
        snapshot = await committer.read(committer.store.snapshot, thread.key) if thread.head.turn > 1 else None
        return cls(program, await Reading.of(committer, thread, snapshot.seq if snapshot else 0, burst), snapshot)

    @classmethod
    async def owned(cls, program: Program, journal: Journal, burst: Burst) -> "Ledger":
        """Also sets the journal to go on where the records end."""
        ledger = await cls.load(program, journal.committer, journal.lease.thread, burst)
        journal.seq = journal.committed = ledger.reading.history.seq
        return ledger

    def result(self) -> RunResult:
        thread, turn = self.reading.thread, self.reading.history.turns[-1]
        output = decode(turn.root.output or NONE) if turn.root and turn.status == "completed" else None
        error = str(error_of(turn.failure)) if turn.failure else None
        state, questions = values_of(self.after(turn)), self.reading.questions()
        return RunResult(thread.thread_id, turn.status, output, state, questions, turn.total, error, turn.wake_at)

    def begin_turn(
        self, blob: bytes, state: Mapping[str, Any], request_id: str | None
    ) -> tuple[Record, Snapshot | None]:
        """The record of the next turn and, if the ledger has grown enough to be worth it, a snapshot."""
        history, schema, encoder = self.reading.history, self._program.schema, self._program.encoder
        cells = self._recorded_after(history.turns[-1]) if history.turns else EMPTY
        defaults = schema.defaults(cells).items()
        writes = [Write(k, encoder.encode(v, f"The default of {k!r}")) for k, v in defaults if k not in state]
        writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in state.items()]
        number, name = history.turns[-1].number + 1 if history.turns else 1, self._program.root.name
        record = (r.TURN, time(), 0, number, new_salt(), name, blob, literal(writes), request_id, None)
        seq, size = (self._snapshot.seq, len(self._snapshot.state)) if self._snapshot else (0, 0)
        snapshot = None
        if history.seq - seq >= max(_RECORDS_PER_SNAPSHOT, size // _BYTES_PER_RECORD):
            blobs = {key: c.blob if isinstance(c, Write) else encode(c.value) for key, c in cells.items()}
            snapshot = Snapshot(history.seq, pack(blobs))
        self.reading.history = History(history.seq, [record])
        self.cells = self._recorded = applied(cells, self.reading.history.turns[-1].writes, schema)
        return record, snapshot

    def after(self, turn: Turn) -> Cells:
        return applied(self.cells, self._kept_writes(turn), self.schema)

    def _recorded_after(self, turn: Turn) -> Cells:
        """Without new keys, whose defaults the next turn records, unless this one has added to them."""
        writes = self._kept_writes(turn)
        cells = self._with_defaults(self._recorded, (write.key for write in writes if write.adds))
        return applied(cells, writes, self.schema)

    def _kept_writes(self, turn: Turn) -> Sequence[Write]:
        return turn.written() if self._program.root.shares_state or turn.status in ("completed", "paused") else ()


def new_salt() -> str:
    return os.urandom(16).hex()
