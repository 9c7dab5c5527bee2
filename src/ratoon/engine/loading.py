"""A thread as a store has it at one moment, and the workflow's state that its records add up to."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import time
from typing import Any, Self

from ratoon.errors import Damaged
from ratoon.ledger.failures import error_of
from ratoon.ledger.history import History, Turn
from ratoon.ledger.mail import Item, Mail, answers_in, read_mail
from ratoon.ledger.records import TurnStarted
from ratoon.ledger.results import Question, RunResult
from ratoon.ledger.writes import Write, stored
from ratoon.state.cells import EMPTY, Cells, encoded, laid_over, values_of
from ratoon.state.schema import Schema, applied
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Snapshot, ThreadInfo
from ratoon.values.codec import NONE, Encoder, decode, encode, pack, unpack

_GIVEN = "The run's state="
_RECORDS_PER_SNAPSHOT, _BYTES_PER_RECORD = 32, 4096


@dataclass(frozen=True)
class LoadedThread:
    """Its records from some turn on, and the mail that it has not used yet."""

    thread: ThreadInfo
    history: History
    mail: Mail
    snapshot: Snapshot | None = None
    """The state at the point where `history` begins. It saves adding up the earlier turns."""

    @classmethod
    async def of(cls, committer: Committer, thread: ThreadInfo, after: int, snapshot: Snapshot | None = None) -> Self:
        """From the turn that begins after that seq."""
        # The mail first. An item that is used in between is then seen twice, and never missed.
        mail = await committer.read(committer.store.mail, thread.key, 0) if thread.posted else []
        history = History(after, await committer.read(committer.store.read, thread.key, after))
        if not history.turns:
            raise Damaged(f"{committer.store} has no records of the thread {thread.thread_id!r}.")
        return cls(thread, history, read_mail(mail), snapshot)

    @classmethod
    async def latest(cls, committer: Committer, thread: ThreadInfo) -> Self:
        """Only its latest turn."""
        return await cls.of(committer, thread, thread.head.turn - 1)

    @classmethod
    async def with_state(cls, committer: Committer, thread: ThreadInfo) -> Self:
        """As much of it as `ThreadState` needs."""
        if not thread.head.turn:
            return cls(thread, History(), [])
        snapshot = await committer.read(committer.store.snapshot, thread.key) if thread.head.turn > 1 else None
        return await cls.of(committer, thread, snapshot.seq if snapshot else 0, snapshot)

    @property
    def turn(self) -> Turn:
        return self.history.turns[-1]

    @property
    def posted(self) -> int:
        return max(self.thread.posted, self.mail[-1][0]) if self.mail else self.thread.posted

    def note_posted(self, first: int, items: Sequence[Item]) -> None:
        self.mail.extend(enumerate(items, first))

    def questions(self, *, plain: bool = False) -> list[Question]:
        """Those that are open and have no answer in the mail."""
        answered = answers_in(self.mail)
        return [call.question(plain=plain) for key, call in sorted(self.turn.open.items()) if key not in answered]


class ThreadState:
    """Owns the state with which a thread's latest turn began: the sum of the writes before it."""

    def __init__(self, loaded: LoadedThread, schema: Schema, shares_state: bool, cells: Cells = EMPTY) -> None:
        """`shares_state` says that the root's children write the thread's own keys. `cells` precede the history."""
        self.loaded, self.schema, self._shares_state, self._recorded = loaded, schema, shares_state, cells
        turns = loaded.history.turns
        if turns and loaded.turn.origin:  # A remote call brings all of its state along.
            turns = turns[-1:]
        elif loaded.snapshot:
            blobs = unpack(loaded.snapshot.state)
            self._recorded = EMPTY.update({key: Write(key, blob, by="An earlier turn") for key, blob in blobs.items()})
        for turn in turns:
            self._recorded = applied(self._recorded, turn.writes, schema)
            if turn is not turns[-1]:
                self._recorded = self._recorded_after(turn)

    @property
    def cells(self) -> Cells:
        """With the defaults of keys that the schema has gained since."""
        return self._with_defaults(self.schema.fields)

    def result(self) -> RunResult[Any]:
        loaded, turn = self.loaded, self.loaded.turn
        output = decode(turn.root.output or NONE) if turn.root and turn.status == "completed" else None
        error = str(error_of(turn.failure)) if turn.failure else None
        state, questions = values_of(applied(self.cells, self._kept_writes(turn), self.schema)), loaded.questions()
        return RunResult(
            loaded.thread.thread_id, turn.status, output, state, questions, turn.total, error, turn.wake_at
        )

    def next_turn(
        self, workflow: str, blob: bytes, state: Mapping[str, Any], request_id: str | None, encoder: Encoder
    ) -> tuple[TurnStarted, "ThreadState", Snapshot | None]:
        """Its record, its state and, if the ledger has grown enough to be worth it, a snapshot."""
        loaded, history, schema = self.loaded, self.loaded.history, self.schema
        cells = self._recorded_after(loaded.turn) if history.turns else EMPTY
        state = {schema.aliases.get(key, key): value for key, value in state.items()}
        defaults = schema.defaults(cells).items()
        writes = [Write(k, encoder.encode(v, f"The default of {k!r}")) for k, v in defaults if k not in state]
        writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in state.items()]
        if schema.whole and writes:
            changed = schema.validated(applied(cells, writes, schema), _GIVEN)
            writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in changed.items()]
        number = loaded.turn.number + 1 if history.turns else 1
        record = TurnStarted(0, number, new_salt(), workflow, blob, stored(writes), request_id, None)
        record = record if request_id is None else record._replace(given=list(state))
        seq, size = (loaded.snapshot.seq, len(loaded.snapshot.state)) if loaded.snapshot else (0, 0)
        snapshot = None
        if history.seq - seq >= max(_RECORDS_PER_SNAPSHOT, size // _BYTES_PER_RECORD):
            snapshot = Snapshot(history.seq, pack({key: encoded(cell) for key, cell in cells.items()}))
        (history := History(history.seq)).apply(record, time())
        begun = ThreadState(LoadedThread(loaded.thread, history, loaded.mail), schema, self._shares_state, cells)
        return record, begun, snapshot

    def _with_defaults(self, keys: Iterable[str]) -> Cells:
        fields, cells = self.schema.fields, self._recorded
        makers = {key: fields[key].default for key in keys if key in fields and key not in cells}
        defaults = {key: decode(encode(make())) for key, make in makers.items() if make}
        return laid_over(cells, defaults) if defaults else cells

    def _recorded_after(self, turn: Turn) -> Cells:
        """Without new keys, whose defaults the next turn records, unless this one has added to them."""
        writes = self._kept_writes(turn)
        return applied(self._with_defaults(write.key for write in writes if write.adds), writes, self.schema)

    def _kept_writes(self, turn: Turn) -> Sequence[Write]:
        return turn.written() if self._shares_state or turn.status in ("completed", "paused") else ()


def new_salt() -> str:
    return os.urandom(16).hex()
