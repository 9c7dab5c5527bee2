"""A thread as it is read from a store: its latest turns, and the state that they start from."""

import os
from collections.abc import Mapping, Sequence
from time import time
from typing import Any

from ratoon.core import records as r
from ratoon.core.answers import checked
from ratoon.core.conversion import Unfit
from ratoon.core.errors import InvalidAnswer, StoreError, UnsupportedValue, UsageError
from ratoon.core.failures import error_of
from ratoon.core.fingerprint import brief, fingerprint
from ratoon.core.history import History, Recorded, Turn
from ratoon.core.records import Record, literal
from ratoon.core.results import RunResult
from ratoon.core.state import EMPTY, Cells, Write, applied, values_of
from ratoon.core.values import NONE, decode, encode, pack, unpack
from ratoon.runtime.collector import MANY, Burst
from ratoon.runtime.execution import Program
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Snapshot, ThreadInfo

_GIVEN = "The run's state="
_RECORDS_PER_SNAPSHOT, _BYTES_PER_RECORD = 32, 4096


class Ledger:
    def __init__(self, program: Program, thread: ThreadInfo, snapshot: Snapshot | None, history: History) -> None:
        self._program, self.thread, self._snapshot, self.history = program, thread, snapshot, history
        self.cells = EMPTY
        """The state with which the latest turn began."""
        if snapshot:
            stored = unpack(snapshot.state)
            self.cells = EMPTY.update({key: Write(key, blob, by="An earlier turn") for key, blob in stored.items()})
        for turn in history.turns:
            self.cells = applied(self.cells, turn.writes, program.schema)
            if turn is not history.turns[-1]:
                self.cells = self._after(turn)

    @classmethod
    async def load(
        cls, program: Program, committer: Committer, thread: ThreadInfo, burst: Burst | None = None
    ) -> "Ledger":
        if not thread.head.turn:
            return cls(program, thread, None, History())
        snapshot = await committer.read(committer.store.snapshot, thread.key) if thread.head.turn > 1 else None
        history = await read_history(committer, thread, snapshot.seq if snapshot else 0, burst)
        return cls(program, thread, snapshot, history)

    def result(self) -> RunResult:
        turn = self.history.turns[-1]
        output = decode(turn.root.output or NONE) if turn.root and turn.status == "completed" else None
        questions = [call.question() for _, call in sorted(turn.open.items())]
        error = str(error_of(turn.failure)) if turn.failure else None
        state = values_of(self._after(turn))
        return RunResult(self.thread.thread_id, turn.status, output, state, questions, turn.total, error)

    def begin_turn(self, blob: bytes, state: Mapping[str, Any]) -> tuple[Record, Snapshot | None]:
        """The record of the next turn and, if the ledger has grown enough to be worth it, a snapshot."""
        history, schema, encoder = self.history, self._program.schema, self._program.encoder
        cells = self._after(history.turns[-1]) if history.turns else EMPTY
        defaults = schema.defaults(cells).items()
        writes = [Write(k, encoder.encode(v, f"The default of {k!r}")) for k, v in defaults if k not in state]
        writes += [schema.write(key, value, _GIVEN, encoder.encode, cells.get) for key, value in state.items()]
        number = history.turns[-1].number + 1 if history.turns else 1
        record = (r.TURN, time(), 0, number, os.urandom(16).hex(), self._program.root.name, blob, literal(writes))
        seq, size = (self._snapshot.seq, len(self._snapshot.state)) if self._snapshot else (0, 0)
        snapshot = None
        if history.seq - seq >= max(_RECORDS_PER_SNAPSHOT, size // _BYTES_PER_RECORD):
            blobs = {key: c.blob if isinstance(c, Write) else encode(c.value) for key, c in cells.items()}
            snapshot = Snapshot(history.seq, pack(blobs))
        self.history = History(history.seq, [record])
        self.cells = applied(cells, self.history.turns[-1].writes, schema)
        return record, snapshot

    async def answer_records(self, committer: Committer, answers: Mapping[str, Any]) -> list[Record]:
        """Checks all of the answers, and returns a record for each that is new."""
        history, turn = self.history, self.history.turns[-1]
        asked = _questions(history) if answers else {}
        if self._snapshot and not asked.keys() >= answers.keys():
            asked = _questions(await read_history(committer, self.thread, 0))
        records: list[Record] = []
        for question_id, value in answers.items():
            call = asked.get(question_id)
            if call is None or (call.output is None and call.id not in turn.open):
                known = ", ".join(each.asked.id for each in list(turn.open.values())[:20] if each.asked) or "none"
                what = "has no question" if call is None else "has withdrawn the question"
                raise InvalidAnswer(f"The thread {self.thread.thread_id!r} {what} {question_id!r}. Open: {known}.")
            blob = self._encoded(call, value)
            if call.output is None:
                records.append((r.FINISH, time(), call.id, blob, None))
            elif fingerprint(call.output) != fingerprint(blob):
                first = brief(decode(call.output, plain=True))
                raise InvalidAnswer(f"The question {question_id} was answered with {first}, and an answer is final.")
        return records

    def _encoded(self, call: Recorded, value: Any) -> bytes:
        assert call.asked and call.parent
        encoder, whose = self._program.encoder, f"The answer to {call.asked.id} at {call.parent.path}"
        try:
            encoder.encode(value, whose)  # Limits first: validating a value that is too deep could crash.
            return encoder.encode(checked(value, call.asked.schema, call.asked.type), whose)
        except Unfit as error:
            raise InvalidAnswer(f"{whose} does not fit: {error}.") from None
        except UnsupportedValue as error:
            raise InvalidAnswer(str(error)) from None

    def _after(self, turn: Turn) -> Cells:
        writes: Sequence[Write] = turn.written()
        if not self._program.root.shares_state and turn.status not in ("completed", "paused"):
            writes = ()
        return applied(self.cells, writes, self._program.schema)


async def read_history(committer: Committer, thread: ThreadInfo, after: int, burst: Burst | None = None) -> History:
    """The thread from the turn that begins after that seq."""
    records = await committer.read(committer.store.read, thread.key, after)
    if burst and len(records) >= MANY:
        burst.begin()
    history = History(after, records)
    if not history.turns:
        raise StoreError(f"{committer.store} has no records of the thread {thread.thread_id!r}.")
    return history


def check_mapping(option: str, given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{option} is a dict, not {brief(given)}.")
    return given or {}


def _questions(history: History) -> dict[str, Recorded]:
    return {call.asked.id: call for call in history.calls.values() if call.asked}
