"""Records read back as a tree of calls. Replay, `get`, events and the CLI all read the ledger through this."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from ratoon.errors import Damaged
from ratoon.ledger import records as r
from ratoon.ledger.records import Bound, Failure, Origin, Record, Request, Status, Steering, Via
from ratoon.ledger.results import Question, Usage, moment
from ratoon.ledger.writes import Progress
from ratoon.state.cells import Write
from ratoon.values.codec import NONE, decode
from ratoon.values.json.outward import readable

_NO_MESSAGES = b"\x90"


class Asked(NamedTuple):
    id: str
    changed: str | None
    schema: bytes
    type: bytes
    path: str | None


class Hold(NamedTuple):
    seq: int
    requests: list[Request]
    writes: list[Write]
    steering: Steering | None


class Recorded:
    """All that the ledger says about one call."""

    output: bytes | None = None
    """Set once it is finished."""
    steering: Steering | None = None
    writes: Sequence[Write] = ()
    failure: Failure | None = None
    end = 0
    """The seq of its FINISH or FAIL."""
    ended_at: float | None = None
    children: Sequence["Recorded"] = ()
    events: Sequence[tuple[int, str, str | None, bytes]] = ()
    retries: Sequence[tuple[float | None, Failure]] = ()
    """The failed attempts since it last began afresh, each with the time of the next."""
    retried = 0
    """How many attempts failed and were followed by another, in all."""
    asked: Asked | None = None
    wait: tuple[float | None, str | None] | None = None
    """Its deadline, and the topic that it waits for."""
    given: Sequence[Write] = ()
    hold: Hold | None = None
    usage: Usage | None = None
    matched_by: tuple[bytes | None, Via | None, Bound | None] | None = None
    has_work = False
    """Whether it, or a call below it, did work that must not be done again."""
    handled = left = refused = cancelled = False

    def __init__(self, seq: int, parent: "Recorded | None", record: Record) -> None:
        self.id, self.parent = seq, parent
        self.name: str
        self.run_id: int | str
        self.branch: str | None
        self.input: bytes | None
        self.via: Via | None
        self.bound: Bound | None
        self.started_at: float
        _, self.started_at, _, self.name, self.run_id, self.branch, self.input, self.via, self.bound = record[:9]
        self.occurrence, self.after, self.seen = record[9:12]

    @cached_property
    def path(self) -> str:
        parts, call = [], self
        while call.parent is not None:
            parts.append(f"{call.name}@{call.run_id}")
            call = call.parent
        return "/".join(reversed(parts))

    @property
    def settled(self) -> bool:
        """Whether a replay gets its outcome instead of running it."""
        return self.output is not None or self.handled

    @property
    def built_in(self) -> bool:
        return self.name.startswith("$")

    @property
    def asker(self) -> str:
        """The path that a question is about."""
        assert self.asked and self.parent
        return self.asked.path or self.parent.path

    def question(self, *, plain: bool = False) -> Question:
        assert self.asked and self.input and self.parent
        message, payload, *_ = readable(self.input, plain=plain)
        schema = decode(self.asked.schema)
        deadline = moment(self.wait[0]) if self.wait else None
        return Question(self.asked.id, self.asker, message, payload, schema, self.asked.changed, deadline)


class Turn(Recorded):
    """One input to a thread, as the parent of the root call. Its `writes` are the state that came with it."""

    status: Status = "running"
    wake_at: datetime | None = None
    progress = Progress([], {})
    """The writes up to the last pause."""

    def __init__(self, seq: int, record: Record) -> None:
        self.salt: str
        _, time, _, number, self.salt, workflow, node_input = record[:7]
        super().__init__(seq, None, (r.TURN, time, 0, workflow, number, None, node_input, None, None, 0, 0, 0))
        self.number: int = number
        self.origin = Origin(*record[9]) if record[9] else None
        self.on_divergence = "fail"
        """What whoever resubmitted it chose, until it next stops."""
        self.restarts = 0
        """How often in a row it was taken up while it still stood as running, with nothing finished in between."""
        self.open: dict[int, Recorded] = {}
        """The questions that wait for an answer."""
        self.total = Usage()

    @property
    def root(self) -> Recorded | None:
        return self.children[-1] if self.children else None

    def written(self) -> Sequence[Write]:
        """What the turn's nodes have written. Before it pauses or ends, that is in the order of finishing."""
        if (root := self.root) is None:
            return ()
        if root.output is not None:
            return root.writes
        if self.status == "paused":
            return self.progress.writes()
        finished = sorted((call for call in root.children if call.output is not None), key=lambda c: c.end)
        return [write for call in finished for write in call.writes]


class History:
    """The turns of a thread from some turn's beginning on. More records can be added at any time."""

    is_foreign = False
    """Set by a reader that has some classes but not this thread's workflow, and so not its state_schema."""

    def __init__(self, seq: int = 0, records: Iterable[Record] = ()) -> None:
        self.seq = seq
        self.turns: list[Turn] = []
        self.calls: dict[int, Recorded] = {}
        self._writes: dict[int, list[Write]] = {}
        self.extend(records)

    def extend(self, records: Iterable[Record]) -> None:
        calls = self.calls
        try:
            for record in records:
                self.seq += 1
                if record[0] == r.TURN:
                    self._turn(record)
                else:
                    _READERS[record[0]](self, calls[record[2]], record)
        except Exception as error:
            raise Damaged(
                f"Record {self.seq} of the thread is damaged: {type(error).__name__}: {error!s:.200}"
            ) from error

    def input_of(self, call: Recorded) -> bytes:
        """A declared node's input is not stored again: it is the output that led to it."""
        if call.input is not None or call.parent is None:
            return call.input or NONE
        if isinstance(call.via, tuple):
            return call.output or NONE
        return (self.calls[call.via].output or NONE) if call.via else self.input_of(call.parent)

    def _read_writes(self, stored: Iterable[Any], by: str) -> list[Write]:
        return [Write.read(e, by) if len(e) > 2 else self._writes[e[0]][e[1]] for e in stored]

    def _turn(self, record: Record) -> None:
        turn = self.calls[self.seq] = Turn(self.seq, record)
        turn.writes = self._read_writes(record[7], "The run's state=")
        self.turns.append(turn)

    def _start(self, parent: Recorded, record: Record) -> None:
        call = self.calls[self.seq] = Recorded(self.seq, parent, record)
        if isinstance(parent.children, list):
            parent.children.append(call)
        else:
            parent.children = [call]

    def _restart(self, call: Recorded, record: Record) -> None:
        call.retried += call.failure is not None
        call.output = call.steering = call.failure = call.ended_at = None
        call.handled = call.refused = call.cancelled = False
        call.writes = ()

    def _wrote(self, call: Recorded, record: Record) -> None:
        call.writes = self._writes[self.seq] = self._read_writes(record[3], call.path)
        for index, write in enumerate(call.writes):
            write.ref = write.ref or (self.seq, index)

    def _finish(self, call: Recorded, record: Record) -> None:
        call.ended_at, call.output, call.end = record[1], record[3], self.seq
        if record[4]:
            call.steering = Steering(*record[4])
        if call.built_in:
            self.turns[-1].open.pop(call.id, None)
            if call.name not in ("$receive", "$poll") or call.output == _NO_MESSAGES:
                return
        self.turns[-1].restarts = 0
        worked: Recorded | None = call
        while worked is not None and not worked.has_work:
            worked.has_work, worked = True, worked.parent

    def _fail(self, call: Recorded, record: Record) -> None:
        call.ended_at, call.failure, call.end = record[1], Failure(*record[3:8]), self.seq
        call.retries, call.wait, call.hold = (), None, None
        self.turns[-1].open.pop(call.id, None)
        self._forget_last_events(call)

    def _retry(self, call: Recorded, record: Record) -> None:
        call.retried, call.hold = call.retried + 1, None
        call.retries = [*call.retries, (record[3], Failure(*record[4:9]))]
        self._forget_last_events(call)

    def _forget_last_events(self, call: Recorded) -> None:
        # What a failed attempt said after its last child is not replayed, but said anew by the next attempt.
        last = call.children[-1].id if call.children else 0
        call.events = [event for event in call.events if event[0] < last]

    def _cancel(self, call: Recorded, record: Record) -> None:
        call.ended_at, call.cancelled = record[1], True
        self.turns[-1].open.pop(call.id, None)

    def _event(self, call: Recorded, record: Record) -> None:
        if not isinstance(call.events, list):
            call.events = []
        call.events.append((self.seq, record[3], record[4], record[5]))

    def _ask(self, call: Recorded, record: Record) -> None:
        call.asked, call.cancelled = Asked(*record[3:8]), False
        self.turns[-1].open[call.id] = call

    def _hold(self, call: Recorded, record: Record) -> None:
        requests, writes = [Request(*each) for each in record[3]], self._read_writes(record[4], call.path)
        call.hold = Hold(self.seq, requests, writes, Steering(*record[5]) if record[5] else None)

    def _wait(self, call: Recorded, record: Record) -> None:
        call.wait = record[3], record[4]

    def _give(self, call: Recorded, record: Record) -> None:
        call.given = self._read_writes(record[3], call.path)

    def _handled(self, call: Recorded, record: Record) -> None:
        call.handled = True

    def _leave(self, call: Recorded, record: Record) -> None:
        for child in record[3]:
            self.calls[child].left = True

    def _blame(self, call: Recorded, record: Record) -> None:
        for child in call.children:
            child.left = child.left or child.id > record[3]
        for failed in record[4]:
            self.calls[failed].handled = False

    def _claim(self, call: Recorded, record: Record) -> None:
        call.left, call.matched_by = False, record[3] or call.matched_by

    def _refuse(self, call: Recorded, record: Record) -> None:
        call.refused = True

    def _usage(self, call: Recorded, record: Record) -> None:
        usage = Usage(*record[3:6])
        call.usage = (call.usage or Usage()) + usage
        self.turns[-1].total += usage

    def _status(self, turn: Turn, record: Record) -> None:
        if record[3] != "running" or len(record) > 8:
            turn.on_divergence = record[8] if len(record) > 8 else "fail"
        turn.restarts = turn.restarts + 1 if turn.status == record[3] == "running" else 0
        turn.ended_at, turn.status = None if record[3] == "running" else record[1], record[3]
        turn.failure, turn.wake_at = Failure(*record[6]) if record[6] else None, moment(record[7])
        if record[4] is not None:
            turn.open = {call: self.calls[call] for call in record[4]}
        if record[5] is not None:
            kept, dropped, stored = record[5]
            turn.progress = turn.progress.changed(kept, dropped, self._read_writes(stored, turn.name))


_READERS: dict[int, Any] = {
    r.START: History._start,
    r.RESTART: History._restart,
    r.WROTE: History._wrote,
    r.FINISH: History._finish,
    r.FAIL: History._fail,
    r.RETRY: History._retry,
    r.CANCEL: History._cancel,
    r.EVENT: History._event,
    r.ASK: History._ask,
    r.HOLD: History._hold,
    r.HANDLED: History._handled,
    r.LEAVE: History._leave,
    r.BLAME: History._blame,
    r.CLAIM: History._claim,
    r.REFUSE: History._refuse,
    r.USAGE: History._usage,
    r.STATUS: History._status,
    r.WAIT: History._wait,
    r.GIVE: History._give,
}
