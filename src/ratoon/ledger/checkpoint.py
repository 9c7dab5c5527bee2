"""A turn's records without the steps that its graphs are past, so that a resume costs the same in every round.

The ledger stays the truth. A checkpoint is made from the records that its execution had read anyway, and whoever
loads it reads the ledger on from there. Its bookmarks are newer than that: they are those of the pause.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ratoon.errors import Damaged
from ratoon.ledger import records as r
from ratoon.ledger.history import History
from ratoon.ledger.past import Bookmark, Standing
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import DROPPED, Row, kind_of, to_row
from ratoon.ledger.results import stored_usage
from ratoon.ledger.writes import stored

_STARTS = kind_of(r.TurnStarted), kind_of(r.CallStarted)
_STATUS, _RESTARTED, _ABANDONED = kind_of(r.StatusChanged), kind_of(r.Restarted), kind_of(r.Abandoned)
_CLAIMED, _SUPERSEDED = kind_of(r.Claimed), {*map(kind_of, (r.Summed, r.Bookmarked, r.Pruned, r.Dropped))}
_WRITES_AT = {kind_of(cls): cls._fields.index("writes") + 2 for cls in (r.Wrote, r.Requested, r.StateGiven, r.Parked)}
_PARKED, _TOTALLED, _REMEMBERED = kind_of(r.Parked), kind_of(r.Totalled), kind_of(r.Remembered)


class Abridged(NamedTuple):
    """The records of one turn up to `seq` that still matter, and what the others added up to."""

    seq: int
    rows: Sequence[tuple[int, Row]] = ()
    """Each with its seq."""
    writes: Sequence[tuple[int, int, str, Sequence[Any]]] = ()
    """Those that can still be pointed at in records that are left out: the seq, the index, the writer and the entry."""
    standing: Sequence[Any] = ()


class Checkpoint(NamedTuple):
    turn: int
    """The seq of the turn's start."""
    state: Mapping[str, Any]
    """The state before that, as a snapshot has it."""
    shape: bytes
    """A digest of the edges, and of all else that the bookmarks rest on."""
    bookmarks: Mapping[int, Sequence[Any]]
    """By the call of a graph."""
    abridged: Sequence[Any]


class AbridgedHistory(History):
    """Owns the rows that it was built from, to make the next checkpoint of."""

    def __init__(self, checkpoint: Checkpoint, later: Iterable[Row]) -> None:
        """Raises `Damaged` if the later records are about what was left out, as after a replay by other code."""
        self._base = base = Abridged(*checkpoint.abridged)
        self._rows = list(base.rows)
        super().__init__()
        self._keep_writes(base.writes)
        super().extend(self._at_their_seqs(base.rows))
        self.seq, self.left_out = base.seq, 0
        if base.standing:
            self._stand_as(Standing(*base.standing))
        self.extend(later)
        try:
            for call, bookmark in checkpoint.bookmarks.items():
                if graph := self.calls.get(call):
                    self._leave_out_past(graph, Bookmark(*bookmark))
        except KeyError as error:
            raise Damaged(f"A bookmark points at record {error}, which is not there.") from None

    @property
    def bookmarks(self) -> dict[int, Bookmark]:
        return {call.id: call.bookmark for call in self.calls.values() if call.bookmark}

    def extend(self, rows: Iterable[Row]) -> None:
        if DROPPED in (rows := list(rows)) and self._base.rows:
            raise Damaged("The thread has been pruned since its checkpoint was read.")
        self._rows += enumerate(rows, self.seq + 1)
        super().extend(rows)

    def abridged(self) -> Abridged:
        """If little would go, the rows are better read from the ledger than stored a second time."""
        return self.abridge() if self._pruned or self.left_out * 4 >= len(self.calls) else self._base

    def abridge(self) -> Abridged:
        turn, calls, rows = self.turns[-1], self.calls.values(), self._rows_that_matter()
        progress = stored(turn.progress.writes())
        pointing = [progress, *(row[_WRITES_AT[row[0]]] for _, row in rows if row[0] in _WRITES_AT)]
        places = {(entry[0], entry[1]) for entries in pointing for entry in entries if len(entry) == 2}
        places.update((seq, index) for call in calls if call.bookmark for seq, index, _ in call.bookmark.places())
        kept = {seq for seq, _ in rows}
        writes = [(seq, i, (w := self._writes[seq][i]).by, w.entry()) for seq, i in places if seq not in kept]
        standing = Standing(
            progress, list(turn.open), stored_usage(turn.total), turn.restarts, turn.on_divergence,
            [call.id for call in calls if call.has_work], [call.id for call in calls if call.has_waited],
        )  # fmt: skip
        return Abridged(self.seq, rows, writes, standing)

    def _at_their_seqs(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Row]:
        for seq, row in rows:
            self.seq = seq - 1
            yield row

    def _leave_out_past(self, graph: Recorded, bookmark: Bookmark) -> None:
        past = [self.calls[each] for each in bookmark.leaves_out([each.id for each in graph.children])]
        for call in past:
            past += call.children
            del self.calls[call.id]
        self.left_out += len(past)
        graph.children = [each for each in graph.children if each.id in self.calls]
        self._place(graph, bookmark)

    def _rows_that_matter(self) -> list[tuple[int, Row]]:
        """Each resume adds changes of status, and a restart of every unfinished call. Of a run of them, the ends do."""
        rows: dict[int, Row] = {}
        restarts: dict[int, list[int]] = {}
        for seq, row in self._rows_of_known_calls():
            rows[seq] = row
            if row[0] == _RESTARTED:
                (run := restarts.setdefault(row[2], [])).append(seq)
                if len(run) > 2:
                    del rows[run.pop(1)]
            elif row[0] not in _STARTS:
                restarts.pop(row[2], None)
        is_status = [False, *(row[0] == _STATUS for row in rows.values()), False]
        return [
            (seq, (*row[:4], None, None, *row[6:]) if is_status[index] else row)
            for index, (seq, row) in enumerate(rows.items(), 1)
            if not (is_status[index] and is_status[index - 1] and is_status[index + 1])
        ]

    def _rows_of_known_calls(self) -> Iterator[tuple[int, Row]]:
        calls, turn = self.calls, self.turns[-1].id
        for seq, row in self._rows:
            if (kind := row[0]) in _SUPERSEDED:
                continue
            about = seq if kind in _STARTS else row[2]
            if about not in calls or (kind == _CLAIMED and about == turn):
                continue
            if kind == _PARKED and not ((parked := calls[about].parked) and parked.seq == seq):
                continue
            if kind == _TOTALLED and calls[about].totalled_at != seq:
                continue
            if kind == _REMEMBERED and all(self.turns[-1].remembered[each[0]] != each[1:] for each in row[3]):
                continue
            if kind == _ABANDONED and (record := r.Abandoned(*row[2:])).replaced_by not in calls:
                if children := [child for child in record.children if child in calls]:
                    yield seq, to_row(r.Abandoned(about, children), row[1])
            else:
                yield seq, row
