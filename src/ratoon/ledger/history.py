"""Records read back as a tree of calls. Replay, `get`, events and the CLI all read the ledger through this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, get_args

from ratoon.errors import Damaged
from ratoon.ledger import records as r
from ratoon.ledger.past import Bookmark, Shortcut, Standing, WritePlaces
from ratoon.ledger.recorded import ASK, REQUEST, UNDO, LeftToUndo, Parking, Recorded, StandingRequest, Stretch, Turn
from ratoon.ledger.records import (
    ENDED,
    Failure,
    Record,
    Request,
    Row,
    Steering,
    StoredWrites,
    failure_in,
    from_row,
)
from ratoon.ledger.results import NO_USAGE, moment, read_usage, usage_in
from ratoon.ledger.veils import veils_its_steps
from ratoon.ledger.writes import Progress, Write, compacted, stored_at
from ratoon.values.codec import NONE, decode

T = TypeVar("T")
_WAITS = (ASK, REQUEST, "$sleep", "$receive", "$before", "$after", "$timeout")
_NO_MESSAGES = b"\x90"


class History:
    """Owns the turns of a thread from some turn's beginning on, and their calls. Records can be added at any time."""

    def __init__(self, seq: int = 0, rows: Iterable[Row] = ()) -> None:
        self.seq, self._time, self._stretch = seq, 0.0, Stretch(0.0)
        self.turns: list[Turn] = []
        self.calls: dict[int, Recorded] = {}
        self._writes: dict[int, list[Write]] = {}
        self._first_writes: dict[int, Sequence[Write]] = {}  # By seq, those that no record can point to.
        self.fills: dict[r.ValuePlace, r.Fill] = {}
        self.class_labels: set[bytes] = set()
        """Those of the classes whose objects are in the thread's large values."""
        self._pruned: r.Pruned | None = None
        self.extend(rows)

    def extend(self, rows: Iterable[Row]) -> None:
        try:
            for row in rows:
                cls, size, method = _BY_KIND[row[0]]
                if method is None or len(row) != size:
                    self.apply(from_row(row), row[1])
                else:  # As those two do it, without calling them for each record.
                    self.seq, self._time = self.seq + 1, row[1]
                    method(self, self.calls[row[2]], r.quickly(cls, row[2:]))
        except Exception as error:
            raise Damaged(
                f"Record {self.seq} of the thread is damaged: {type(error).__name__}: {error!s:.200}"
            ) from error

    def apply(self, record: Record, time: float) -> None:
        self.seq, self._time = self.seq + 1, time
        if type(record) is r.TurnStarted:
            turn = self.calls[self.seq] = Turn(self.seq, record, time)
            turn.writes = self._first_writes[self.seq] = self._read_writes(record.writes, "The run's state=")
            if turn.spent_before is None and self.turns and self.turns[-1].spent_before is not None:
                turn.spent_before = self.turns[-1].thread_usage
            self.turns.append(turn)
            self.class_labels.update(record.labels)
            self._stretch = turn.stretch
        elif record:  # One that was dropped is empty.
            _APPLY[type(record)](self, self.calls[record[0]], record)  # Each begins with the call that it is about.

    def input_of(self, call: Recorded) -> bytes:
        """A step's input is not stored again: it is the output that led to it."""
        blob, via = call.start.input, call.start.via
        if blob is not None or call.parent is None:
            return blob or NONE
        if call.took is not None:
            return call.took
        if isinstance(via, tuple):
            return call.output or NONE
        if via and via not in self.calls:
            steps = [call.parent.bookmark, *(shortcut for shortcut, _ in call.parent.shortcuts.values())]
            return next((step.input for step in steps if step and step.via == via), NONE)
        return (self.calls[via].output or NONE) if via else self.input_of(call.parent)

    def values(self) -> list[bytes]:
        """Those that may yet be handed to a node, or be in a result."""
        found = [write.blob for _, write in self._placed_writes()]
        if calls := self._live_calls():
            found += filter(None, [self.turns[-1].start.input, *[call.output for call in calls]])
            found += [call.bookmark.input for call in calls if call.bookmark]
        return found

    def replace_values(self, replace: Callable[[r.ValuePlace, bytes], bytes]) -> None:
        """Each of `values`, before anything has read them."""
        for place, write in self._placed_writes():
            write.replace_value(replace(place, write.blob))
        for call in self._live_calls():
            if call.output:
                call.output = replace((call.id, "output"), call.output)
            if call.parent is None:
                call.start = call.start._replace(input=replace((call.id, "input"), call.start.input or NONE))
            if bookmark := call.bookmark:
                self._place(call, bookmark._replace(input=replace((bookmark.via, "output"), bookmark.input)))

    def _placed_writes(self) -> Iterator[tuple[r.ValuePlace, Write]]:
        for seq, writes in self._writes.items():
            for write in writes.values() if isinstance(writes, dict) else writes:
                if write.ref and write.ref[0] == seq:
                    yield write.ref, write
        for seq, first in self._first_writes.items():
            yield from (((seq, index), write) for index, write in enumerate(first) if not write.ref)

    def _live_calls(self) -> list[Recorded]:
        if not self.turns or (turn := self.turns[-1]).status in ENDED:
            return []
        return [call for call in self.calls.values() if call.id >= turn.id]

    def _read_writes(self, entries: StoredWrites, by: str) -> list[Write]:
        return [Write.read(each, by) if len(each) > 2 else self._writes[each[0]][each[1]] for each in entries]

    def _keep_writes(self, writes: Iterable[tuple[int, int, str, Sequence[Any]]]) -> None:
        """Of records that are left out."""
        for seq, index, by, entry in writes:
            write = Write.read(entry, by)
            write.ref = seq, index
            self._writes.setdefault(seq, {})[index] = write  # type: ignore[arg-type]

    def _stand_as(self, standing: Standing) -> None:
        turn = self.turns[-1]
        turn.progress = Progress([], {}).changed(0, (), self._read_writes(standing.progress, turn.name))
        turn.open = {call: self.calls[call] for call in standing.questions}
        turn.total, turn.restarts = read_usage(standing.usage), standing.restarts
        turn.on_divergence = standing.on_divergence
        for call in standing.have_work:
            self.calls[call].has_work = True
        for call in standing.have_waited:
            self.calls[call].has_waited = True

    def _place(self, graph: Recorded, bookmark: Bookmark) -> None:
        graph.bookmark, graph.bookmarked = bookmark, self._writes_at(bookmark.writes)
        shortcuts = [Shortcut(*each) for each in bookmark.shortcuts]
        graph.shortcuts = {each.after: (each, self._writes_at(each.writes)) for each in shortcuts}

    def _writes_at(self, places: WritePlaces) -> list[Write]:
        found = ((self._writes[seq][index], is_update) for seq, index, is_update in places)
        return [write.as_update() if is_update else write for write, is_update in found]

    def _bookmarked(self, turn: Turn, record: r.Bookmarked) -> None:
        """Only pruning reads it."""

    def _was_pruned(self, turn: Turn, record: r.Pruned) -> None:
        self._pruned, turn.pruned, turn.pruned_seqs = record, record.calls, range(self.seq, record.until + 1)
        self._keep_writes(record.writes)

    def _started(self, parent: Recorded, record: r.CallStarted) -> None:
        if record.held is r.HELD_AS_BEFORE:
            record = r.quickly(r.CallStarted, record[:-1] + parent.children[-1].start[-1:])
        call = self.calls[self.seq] = Recorded(self.seq, parent, record, self._time, self._stretch)
        if record.name[0] == "$" and record.name.startswith(_WAITS):
            above: Recorded | None = parent
            while above is not None and not above.has_waited:
                above.has_waited, above = True, above.parent
        if parent.last_cancelled:
            self._settle_cancels(parent, went_on=True)
        if parent.undoable and record.run_id == UNDO:
            parent.undo_call = call
        elif isinstance(parent.children, list):
            parent.children.append(call)
        else:
            parent.children = [call]

    def _restarted(self, call: Recorded, record: r.Restarted) -> None:
        if call.ended_at and not call.failure:
            call.milestones = _with(call.milestones, (max(call.end, call.cancelled_at), call.ended_at, None))
        call.milestones = _with(call.milestones, (self.seq, self._time, record))
        call.retried, call.called_again_at = call.retried + (call.failure is not None), self.seq
        call.may_have_acted |= call.was_cut_off and (call.cancelled or not call.stretch.has_paused)
        call.output = call.steering = call.failure = call.ended_at = call.parked = None
        call.handled = call.is_caught = call.refused = call.cancelled = call.withdrawn = False
        call.writes, call.read, call.stretch, call.cancelled_at = (), (), self._stretch, 0

    def _wrote(self, call: Recorded, record: r.Wrote) -> None:
        call.writes = self._writes[self.seq] = self._read_writes(record.writes, call.path)
        call.read = record.read
        stored_at(call.writes, self.seq)

    def _summed(self, call: Recorded, record: r.Summed) -> None:
        self._writes[self.seq] = self._read_writes(record.writes, f"Earlier steps of {call.path}")
        stored_at(self._writes[self.seq], self.seq)

    def _finished(self, call: Recorded, record: r.Finished) -> None:
        call.ended_at, call.output, call.end = self._time, record.output, self.seq
        if record.steering:
            call.steering = Steering(*record.steering)
        if call.name[0] == "$":
            self.turns[-1].open.pop(call.id, None)
            if call.name == REQUEST and (asker := call.parent):
                asker.carried = compacted([*asker.carried, *(asker.uncarried or ()), *call.writes])
                asker.started_over, asker.uncarried, asker.changes = self.seq, (), asker.uncarried_changes
            if call.name not in ("$receive", "$poll") or call.output == _NO_MESSAGES:
                return
        self.turns[-1].restarts = 0
        worked: Recorded | None = call
        while worked is not None and not worked.has_work:
            worked.has_work, worked = True, worked.parent

    def _failed(self, call: Recorded, record: r.Failed) -> None:
        call.milestones = _with(call.milestones, (self.seq, self._time, record))
        call.ended_at, call.failure, call.end = self._time, failure_in(record), self.seq
        call.started_over = self.seq if call.retries else call.started_over
        call.retries, call.wait, call.request = (), None, None
        if call.parent:
            call.parent.last_failed = call
        if call in (turn := self.turns[-1]).failing:
            turn.failing = {other: each for other, each in turn.failing.items() if other is not call}
        self.turns[-1].open.pop(call.id, None)
        self._settle_cancels(call, went_on=_had_won_a_race(call, record))
        self._forget_last_events(call)

    def _retried(self, call: Recorded, record: r.Retried) -> None:
        call.milestones = _with(call.milestones, (self.seq, self._time, record))
        call.retried, call.request, call.started_over = call.retried + 1, None, self.seq
        self._settle_cancels(call, went_on=_had_won_a_race(call, record))
        call.retries = [*call.retries, (record.wake_at, failure_in(record))]
        self._forget_last_events(call)

    def _forget_last_events(self, call: Recorded) -> None:
        # What a failed attempt said after its last child is not replayed, but said anew by the next attempt.
        last = call.children[-1].id if call.children else 0
        call.events = [(seq, event) for seq, event in call.events if seq < last]

    def _cancelled(self, call: Recorded, record: r.Cancelled) -> None:
        call.ended_at, call.stretch, call.cancelled_at, call.parked = self._time, self._stretch, self.seq, None
        if call.output is None:
            call.cancelled, call.end = True, self.seq
        self.turns[-1].open.pop(call.id, None)
        self._settle_cancels(call, went_on=False)
        if record.by_caller and (parent := call.parent) and call.start.via is None:
            # A TaskGroup cancels its other tasks while a failure is on its way up. That is no decision.
            failed = parent.last_failed
            call.withdrawn = not (failed and failed.stretch is self._stretch and failed.failure and not failed.handled)
            parent.last_cancelled = _with(parent.last_cancelled, call)

    def _settle_cancels(self, parent: Recorded, *, went_on: bool) -> None:
        for call in parent.last_cancelled:
            if call.stretch is self._stretch and call.cancelled_at:
                call.withdrawn = went_on
        parent.last_cancelled = ()

    def _emitted(self, call: Recorded, record: r.Emitted) -> None:
        call.events = _with(call.events, (self.seq, record))

    def _asked(self, call: Recorded, record: r.Asked) -> None:
        call.asked, call.cancelled, call.withdrawn = record, False, False
        self.turns[-1].open[call.id] = call

    def _answered(self, call: Recorded, record: r.Answered) -> None:
        call.answered = record

    def _recalled(self, turn: Turn, record: r.Recalled) -> None:
        self._first_writes[self.seq] = self._read_writes(record.writes, "Memory")
        turn.recall(self._first_writes[self.seq])

    def _touched(self, turn: Turn, record: r.Touched) -> None:
        turn.touched = {**turn.touched, (record.key, record.how): record.start}

    def _remembered(self, turn: Turn, record: r.Remembered) -> None:
        turn.remembered = {**turn.remembered, **{each[0]: each[1:] for each in record.keys}}

    def _requested(self, call: Recorded, record: r.Requested) -> None:
        requests, writes = [Request(*each) for each in record.requests], self._read_writes(record.writes, call.path)
        steering, self._first_writes[self.seq] = record.steering and Steering(*record.steering), writes
        call.request = StandingRequest(self.seq, requests, writes, steering, record.read)
        call.uncarried = None if record.places is None else writes
        call.uncarried_changes, call.read_before = record.changes, record.read
        if places := {write.mark: place for write, place in zip(writes, record.places or (), strict=False) if place}:
            call.places = {**call.places, **places}

    def _waiting(self, call: Recorded, record: r.Waiting) -> None:
        call.wait = record

    def _job_changed(self, call: Recorded, record: r.JobChanged) -> None:
        call.job = record.job

    def _parked(self, call: Recorded, record: r.Parked) -> None:
        writes = self._read_writes(record.writes, call.path) if record.writes else ()
        call.parked = r.quickly(Parking, (self.seq, record.question, writes))

    def _labelled(self, turn: Turn, record: r.Labelled) -> None:
        self.class_labels.update(record.labels)

    def _filled(self, turn: Turn, record: r.Filled) -> None:
        self.fills.update({fill[0]: fill for fill in record.fills})

    def _totalled(self, call: Recorded, record: r.Totalled) -> None:
        call.totals, call.totalled_at = record.totals, self.seq

    def _state_given(self, call: Recorded, record: r.StateGiven) -> None:
        call.given = self._first_writes[self.seq] = self._read_writes(record.writes, call.path)

    def _handled(self, call: Recorded, record: r.Handled) -> None:
        call.handled, call.is_caught = True, record.is_caught
        if call.parent:
            self._settle_cancels(call.parent, went_on=True)

    def _state_read(self, call: Recorded, record: r.StateRead) -> None:
        call.state_read += record.values

    def _patched(self, call: Recorded, record: r.Patched) -> None:
        call.patches = {**call.patches, record.name: record.applies}

    def _chatted(self, call: Recorded, record: r.Chatted) -> None:
        if record.what == "streamed":
            call.streamed = self.seq, decode(record.value)
        elif record.what in ("unsent", "held"):
            call.marks |= {record.what}
        elif record.what == "sent":
            call.marks = frozenset()
        elif record.what == "apart":
            call.is_apart = True
        elif call.prompt is None:
            call.prompt, self.turns[-1].chats = record.value, _with(self.turns[-1].chats, call)

    def _abandoned(self, call: Recorded, record: r.Abandoned) -> None:
        for child in record.children:
            self.calls[child].abandoned = True
            if record.replaced_by:
                self.calls[record.replaced_by].replaces = self.calls[child]

    def _blamed(self, call: Recorded, record: r.Blamed) -> None:
        call.caught = record.caught
        failures = [self.calls[each] for each in record.failures]
        first = min((each.end for each in failures if each.failure), default=self.seq)
        for child in call.children:
            child.abandoned = child.abandoned or child.id > record.since
            child.withdrawn = child.withdrawn and child.cancelled_at < first
        for failed in failures:
            failed.handled = failed.is_caught = failed.withdrawn = False

    def _claimed(self, call: Recorded, record: r.Claimed) -> None:
        call.abandoned, call.called_again_at = False, self.seq
        if call.is_doubted and (parent := call.parent):
            call.is_doubted, parent.set_aside = False, [each for each in parent.set_aside if each is not call]
            parent.children = sorted([*parent.children, call], key=lambda each: each.id)
        if record.matched_by:
            blob, via, bound, held = (*record.matched_by, None)[:4]
            call.matched_by, call.state_read = call.start._replace(input=blob, via=via, bound=bound, held=held), ()

    def _undoable(self, call: Recorded, record: r.Undoable) -> None:
        output = record.late_output if call.output is None else call.output
        call.has_undo_mark, call.undo_if_sent = output is not None, record.undo if output is None else None
        if record.undo is None:
            return
        if output is not None:
            call.end = call.end or self.seq
            call.undoable = LeftToUndo(self.seq if call.output is None else call.end, record.undo, output)
            call.undo_call, call.was_undone = None, False
        self.turns[-1].has_undo = True
        holder: Recorded | None = call
        while holder is not None and not holder.holds_undo:
            holder.holds_undo, holder = True, holder.parent

    def _undoing(self, call: Recorded, record: r.Undoing) -> None:
        others = [each for each in self.turns[-1].undoing if each is not call]
        self.turns[-1].undoing = others if record.is_over else [*others, call]
        if record.failure:
            self.turns[-1].failing = {**self.turns[-1].failing, call: (self.seq, Failure(*record.failure))}

    def _consulted(self, call: Recorded, record: r.Consulted) -> None:
        call.consulted, self.turns[-1].has_undo = {**dict(record.digests), **(call.consulted or {})}, True

    def _forked(self, turn: Turn, record: r.Forked) -> None:
        turn.milestones = _with(turn.milestones, (self.seq, self._time, record))
        turn.forked_at, turn.undoing, turn.failing = self.seq, (), {}

    def _reset(self, call: Recorded, record: r.Reset) -> None:
        assert call.parent is not None
        if record.how == "undone":
            call.undoable, call.was_undone = None, True
        # The loser of a race still has to be waited for and cancelled, and a turn keeps its root.
        if record.how == "reopened" or (record.how == "undone" and (call.withdrawn or call.parent.parent is None)):
            self._reopen(call)
        else:
            if call.start.via is not None:
                call.took = self.input_of(call)
            call.abandoned, call.is_doubted = True, record.how == "doubted"
            call.parent.set_aside = _with(call.parent.set_aside, call)

    def _reopen(self, call: Recorded) -> None:
        """It follows the resets of its children, and takes those out all at once."""
        aside = set(call.set_aside)
        if any(each.name == REQUEST and each in aside for each in call.children):
            call.carried = call.uncarried = call.changes = call.uncarried_changes = ()
        call.children = [each for each in call.children if each not in aside]
        call.has_work = bool(call.bookmark) or any(each.has_work for each in call.children)
        call.output = call.steering = call.request = call.parked = None
        if veils_its_steps(call.name, call.job):  # The tool has its work to do again. Its steps stay veiled.
            call.job = b""
        call.started_over = self.seq if call.retries else call.started_over
        call.writes, call.retries, call.reopened_at = (), (), [*call.reopened_at, self.seq]

    def _refused(self, call: Recorded, record: r.Refused) -> None:
        call.refused = True

    def _spent(self, call: Recorded, record: r.Spent) -> None:
        usage = usage_in(record)
        call.usage = (call.usage or NO_USAGE) + usage
        self.turns[-1].total += usage

    def _status_changed(self, turn: Turn, record: r.StatusChanged) -> None:
        turn.milestones = _with(turn.milestones, (self.seq, self._time, record))
        goes_on = record.status == "running"
        self._stretch.has_paused, self._stretch = record.status == "paused", Stretch(self._time)
        if record.on_divergence or not goes_on:
            turn.on_divergence = record.on_divergence or "fail"
        turn.restarts = turn.restarts + 1 if goes_on and turn.status == "running" else 0
        turn.ended_at, turn.status = None if goes_on else self._time, record.status
        turn.failure, turn.wake_at = record.failure and Failure(*record.failure), moment(record.wake_at)
        if record.status == "failed":
            turn.failing = {}
        if record.questions is not None:
            turn.open = {call: self.calls[call] for call in record.questions}
        if record.progress is not None or record.totals or record.status == "completed":
            turn.last_totals = record.totals
            turn.totals = record.totals if record.status == "paused" else turn.totals
        if record.progress is not None:
            kept, dropped, writes = record.progress
            turn.progress = turn.progress.changed(kept, dropped, self._read_writes(writes, turn.name))
        if (pruned := self._pruned) and pruned.until == self.seq:
            self._stand_as(Standing(*pruned.standing))
            for call, bookmark in pruned.bookmarks.items():
                self._place(self.calls[call], Bookmark(*bookmark))


def _had_won_a_race(call: Recorded, failure: r.Failed | r.Retried) -> bool:
    """Whether it cancelled children because another had finished, and then failed for a reason of its own."""
    if not call.last_cancelled or "Timeout" in failure.error_type + failure.traceback:
        return False
    loser = call.last_cancelled[-1]
    has_winner = any(each.output is not None and loser.id < each.end for each in call.children if each is not loser)
    return has_winner and loser.withdrawn


def _with(items: Sequence[T], item: T) -> list[T]:
    """Most calls share an empty tuple, and get a list of their own with the first item."""
    items = items if isinstance(items, list) else []
    items.append(item)
    return items


_APPLY: dict[type, Callable[[History, Any, Any], None]] = {
    method.__annotations__["record"]: method
    for name, method in vars(History).items()
    if name != "apply" and "record" in getattr(method, "__annotations__", ())
}
"""For each kind of record, the method above that takes it."""
_BY_KIND = [(cls, len(cls._fields) + 2, _APPLY.get(cls)) for cls in get_args(Record)]
