"""Events, which are records as a listener sees them. A record makes one event at most, and lends it its seq."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ratoon.ledger import records as r
from ratoon.ledger.history import Recorded
from ratoon.ledger.records import Failure, Record
from ratoon.ledger.results import Question, moment
from ratoon.state.cells import MESSAGES, Write
from ratoon.values.codec import decode
from ratoon.values.json.outward import readable, readable_write

Kind: TypeAlias = Literal[
    "started", "output", "state", "message", "token", "custom", "question", "failed", "resumed", "result"
]


_TOLD = frozenset({r.TURN, r.START, r.RESTART, r.WROTE, r.FINISH, r.FAIL, r.RETRY, r.EVENT, r.ASK})


@dataclass(frozen=True, slots=True)
class StreamEvent:
    """Something that happened at `path`."""

    kind: Kind
    path: str = ""
    branch: str | None = None
    data: Any = None
    name: str | None = None
    """A custom event's name; otherwise the node's."""
    seq: int = 0
    """Its place in the thread's ledger. A token is not stored, and has the seq of the record before it."""

    @classmethod
    def custom(cls, name: str, data: Any = None) -> "StreamEvent":
        """An event of your own, for `NodeOutput.with_event`."""
        return cls("custom", name=name, data=data)


class Narrator:
    """Turns a thread's records into events, given in order. It remembers no values but questions."""

    def __init__(self, earlier: Mapping[int, Recorded], *, plain: bool = False) -> None:
        self._earlier, self._plain = earlier, plain
        self._deadline: tuple[int, float | None] = 0, None
        self._open: dict[int, tuple[str, str | None, str, bytes | None]] = {}

    def event(self, seq: int, record: Record, *, heard: bool = False) -> StreamEvent | None:
        """A record whose event has been `heard` before is only taken note of."""
        kind = record[0]
        if kind == r.WAIT:
            self._deadline = record[2], record[3]  # A question's comes right before it.
        if kind not in _TOLD or (heard and kind > r.START):
            return None
        if kind == r.TURN:
            self._open = {seq: ("", None, "$turn", None)}
            return None
        path, branch, name, shown = self._call(record[2])
        if kind == r.START:
            name, branch = record[3], record[5]
            if name[0] == "$":
                self._open[seq] = path, branch, name, record[6]
                return None
            path = f"{path}/{name}@{record[4]}" if path else f"{name}@{record[4]}"
            self._open[seq] = path, branch, name, None
            return None if heard else StreamEvent("started", path, branch, None, name, seq)
        if kind == r.ASK:
            message, payload, *_ = self._decode(shown or b"")
            path, deadline = record[7] or path, moment(self._deadline[1]) if self._deadline[0] == record[2] else None
            question = Question(record[3], path, message, payload, decode(record[5]), record[4], deadline)
            return StreamEvent("question", path, branch, question, None, seq)
        if name[0] == "$":
            return None
        match kind:
            case r.FINISH:
                return StreamEvent("output", path, branch, self._decode(record[3]), name, seq)
            case r.WROTE if updates := self._updates(record[3]):
                return StreamEvent("state", path, branch, updates, name, seq)
            case r.EVENT:
                return StreamEvent(record[3], path, branch, self._decode(record[5]), record[4] or name, seq)
            case r.RESTART:
                return StreamEvent("resumed", path, branch, None, name, seq)
            case r.FAIL | r.RETRY:
                failure = Failure(*(record[3:8] if kind == r.FAIL else record[4:9]))
                data = {"error_type": failure.error_type, "message": failure.message, "retry": kind == r.RETRY}
                return StreamEvent("failed", path, branch, data, name, seq)
        return None

    def _call(self, call: int) -> tuple[str, str | None, str, bytes | None]:
        if known := self._open.get(call):
            return known
        past = self._earlier[call]
        if past.parent is None:
            return "", None, "$turn", None
        return past.parent.path if past.built_in else past.path, past.branch, past.name, past.input

    def _updates(self, stored: tuple[Any, ...]) -> dict[str, Any]:
        """The call's own writes. Several increments to one key are shown joined where they are lists."""
        updates: dict[str, Any] = {}
        for write in (Write.read(entry) for entry in stored if len(entry) > 2 and entry[0] != MESSAGES):
            for key, value in readable_write(write, plain=self._plain).items():
                joins = write.adds and type(value) is type(updates.get(key)) is list
                updates[key] = updates[key] + value if joins else value
        return updates

    def _decode(self, blob: bytes) -> Any:
        return readable(blob, plain=self._plain)
