"""Takes the past rounds of a paused turn's cycles out of its ledger. Every record that stays keeps its seq."""

from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.errors import Damaged
from ratoon.ledger.checkpoint import Abridged, AbridgedHistory, Checkpoint
from ratoon.ledger.history import History
from ratoon.ledger.records import DROPPED, Bookmarked, Pruned, Row, Waiting, kind_of, to_row


def pruned(rows: list[Row], checkpoint: Checkpoint, seq: int, cutoff: float) -> tuple[list[Row], Checkpoint] | None:
    """The whole ledger without the rounds before the cutoff, and what replaces its checkpoint, which is of `seq`."""
    if (found := _last_bookmarks(rows, checkpoint, seq, cutoff)) is None:
        return None
    (pause, bookmarks), start = found, checkpoint.turn - 1
    try:
        history = AbridgedHistory(checkpoint._replace(bookmarks=bookmarks, abridged=Abridged(start)), rows[start:pause])
        if not history.left_out or all(max(each.numbers.values()) == 1 for each in history.bookmarks.values()):
            return None
        abridged, turn = history.abridge(), history.turns[-1]
        kept = dict(abridged.rows)
        left = [*rows[:start], *(kept.get(at, DROPPED) for at in range(start + 1, pause + 1)), *rows[pause:]]
        summary = Pruned(turn.id, pause, turn.pruned + history.left_out, history.bookmarks, *abridged[2:])
        left[left.index(DROPPED, start)] = to_row(summary, rows[pause - 1][1])
        checkpoint = checkpoint._replace(bookmarks={**history.bookmarks, **checkpoint.bookmarks}, abridged=abridged)
        History(start, left[start:])
        AbridgedHistory(checkpoint, left[pause:])
    except Damaged:
        return None  # A later replay of the whole turn has pointed at those rounds.
    return left, checkpoint


def awaited(rows: list[Row]) -> set[str | None]:
    """What the records have waited for. For a queued call, that is the id of the thread that runs it."""
    kind = kind_of(Waiting)
    return {Waiting(*row[2:]).topic for row in rows if row[0] == kind}


def _last_bookmarks(
    rows: list[Row], checkpoint: Checkpoint, seq: int, cutoff: float
) -> tuple[int, Mapping[int, Sequence[Any]]] | None:
    """With the seq of their pause."""
    if rows[seq - 1][1] <= cutoff:
        return seq, checkpoint.bookmarks
    kind = kind_of(Bookmarked)
    for at in range(seq - 1, checkpoint.turn, -1):
        row = rows[at - 1]
        if row[0] == kind and row[1] <= cutoff and (record := Bookmarked(*row[2:])).shape == checkpoint.shape:
            return at + 1, record.bookmarks
    return None
