"""Events, which are records as a listener sees them. A record makes one event at most, and lends it its seq."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ratoon.ledger import records as r
from ratoon.ledger.recorded import Recorded, question_of
from ratoon.ledger.records import Record, StoredWrites
from ratoon.ledger.veils import is_veiled, veils_its_steps
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.values.json.outward import readable

Kind: TypeAlias = Literal[
    "started", "output", "state", "message", "token", "thinking", "void", "custom", "question", "failed", "resumed",
    "result",
]  # fmt: skip
LiveKind: TypeAlias = Literal["token", "thinking"]
LIVE = get_args(LiveKind)
"""The kinds of event that are not stored."""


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
    """Its place in the thread's ledger. A token or thinking is not stored, and has the seq of the record before it."""

    @classmethod
    def custom(cls, name: str, data: Any = None) -> "StreamEvent":
        """An event of your own, for `NodeOutput.with_event`."""
        return cls("custom", name=name, data=data)


class _Open(NamedTuple):
    path: str
    branch: str | None
    name: str
    input: bytes | None = None
    """That of a question."""
    is_veiled: bool = False
    veils: bool = False
    """Whether its children are. See `veils`."""


_TURN = _Open("", None, "$turn")


class EventBuilder:
    """Turns a thread's records into events, given in order. Owns the paths of the calls that it has seen start."""

    def __init__(self, earlier: Mapping[int, Recorded], *, plain: bool = False) -> None:
        self._earlier, self._plain = earlier, plain
        self._last_wait = r.Waiting(0, None, None)
        self._open: dict[int, _Open] = {}

    def event(self, seq: int, record: Record, *, heard: bool = False) -> StreamEvent | None:
        """A record whose event has been `heard` before is only taken note of."""
        match record:
            case r.TurnStarted():
                self._open = {seq: _TURN}
            case r.Pruned() if not heard:
                return StreamEvent("custom", data={"calls": record.calls}, name="$pruned", seq=seq)
            case r.Waiting():
                self._last_wait = record  # A question's comes right before it.
            case r.CallStarted(name=name):
                above = (parent := self._call(record.parent)).path
                if name[0] == "$":
                    self._open[seq] = _Open(above, record.branch, name, record.input)
                    return None
                path = f"{above}/{name}@{record.run_id}" if above else f"{name}@{record.run_id}"
                self._open[seq] = _Open(path, record.branch, name, None, parent.veils, parent.veils)
                return None if heard else StreamEvent("started", path, record.branch, None, name, seq)
            case r.JobChanged() if veils_its_steps((call := self._call(record.call)).name, record.job):
                self._open[record.call] = call._replace(veils=True)
            case r.Asked() if not heard:
                call, wait = self._call(record.call), self._last_wait
                shown = readable(call.input or b"", plain=self._plain)
                question = question_of(record, call.path, shown, wait.until if wait.call == record.call else None)
                return StreamEvent("question", question.path, call.branch, question, None, seq)
            case r.Finished() | r.Wrote() | r.Emitted() | r.Restarted() | r.Failed() | r.Retried() if not heard:
                call = self._call(record.call)
                if call.is_veiled and isinstance(record, r.Finished):
                    return StreamEvent("output", call.path, call.branch, None, call.name, seq)
                if call.is_veiled and isinstance(record, r.Failed | r.Retried):
                    record = record._replace(message="")
                if call.name[0] != "$" and (told := self._told(record)):
                    name = record.name if isinstance(record, r.Emitted) and record.name else call.name
                    return StreamEvent(told[0], call.path, call.branch, told[1], name, seq)
        return None

    def _told(self, record: Record) -> tuple[Kind, Any] | None:
        match record:
            case r.Finished():
                return "output", readable(record.output, plain=self._plain)
            case r.Wrote() if updates := self._updates(record.writes):
                return "state", updates
            case r.Emitted():
                return record.kind, readable(record.data, plain=self._plain)
            case r.Restarted():
                return "resumed", None
            case r.Failed() | r.Retried():
                retry = isinstance(record, r.Retried)
                return "failed", {"error_type": record.error_type, "message": record.message, "retry": retry}
        return None

    def _call(self, call: int) -> _Open:
        if known := self._open.get(call):
            return known
        record = self._earlier[call]
        if record.parent is None:
            return _TURN
        path = record.parent.path if record.built_in else record.path
        veils = (veiled := is_veiled(record)) or veils_its_steps(record.name, record.job)
        return _Open(path, record.start.branch, record.name, record.start.input, veiled, veils)

    def _updates(self, entries: StoredWrites) -> dict[str, Any]:
        """The call's own writes. Several increments to one key are shown joined where they are lists."""
        updates: dict[str, Any] = {}
        for write in (Write.read(entry) for entry in entries if len(entry) > 2 and entry[0] != MESSAGES):
            for key, value in write.shown(plain=self._plain).items():
                joins = write.adds and type(value) is type(updates.get(key)) is list
                updates[key] = updates[key] + value if joins else value
        return updates
