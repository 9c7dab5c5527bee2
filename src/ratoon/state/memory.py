"""Memory: the state keys that threads share. Each turn changes its own copy, and this merges that with the others'."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, Literal, NamedTuple

from ratoon.errors import StateConflict, UsageError
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import Touched
from ratoon.ledger.writes import MEMORY, UNSET, Write
from ratoon.state.cells import Cell, Sum
from ratoon.state.counts import is_count_from_zero
from ratoon.state.schema import Field
from ratoon.state.totals import AMOUNTS, counted_from, unmarked
from ratoon.values.codec import decode, encode
from ratoon.values.sameness import same_value

_COLLECTIONS = (list, set, tuple, frozenset, dict, Counter)
_MAY_BE_EMPTY = (type(None), bool, str, int, float, *_COLLECTIONS)


class MemoryUse:
    """Owns what a turn's nodes have done with each key. It is recorded, since a replay does not run them again."""

    __slots__ = ("_record", "_times_set", "_turn", "touched")

    def __init__(self, turn: Turn, record: Callable[[Touched], object]) -> None:
        self._turn, self._record, self.touched = turn, record, dict(turn.touched)
        self._times_set: dict[tuple[str, str], int] = {}
        """By a key and a call's path, how often the call's latest attempt in this stretch has assigned to it."""

    def note_read(self, key: str, by: str) -> bool:
        """Returns whether it is a key of memory."""
        if (key, "set") in self.touched and key not in self._turn.remembered:
            return True  # The value is the turn's own, and no other thread has seen it.
        return self._note(key, "read", None, by)

    def note_default(self, key: str, default: object, by: str) -> None:
        """What a reader takes an unset key for. Only an empty one is recorded, since another may be a secret."""
        if (key, "set") not in self.touched and type(default) in _MAY_BE_EMPTY and not default:
            self._note(key, "read", encode(default), by)

    def note_write(
        self, key: str, value: Any, cell: Cell | None, field: Field | None, by: str, times: int, writer: FrameType
    ) -> None:
        """`times` counts this assignment among those of that call to the key."""
        start, is_amount = counted_from(value).get(key), type(unmarked(value)) in AMOUNTS
        self._times_set[key, by] = times
        if field and field.reducer:
            # If only a subgraph has the reducer, memory gets the total, which rests on what the key held.
            self.note_read(key, by)
            if field.reducer is not operator.add or not is_amount:
                self._note(key, "set", None, by)
            elif (key, "added") not in self.touched:
                self._note(key, "added", encode(value * 0 if cell is None else cell.value), by)
        elif start is not None and (cell is None or _same(cell.value, start)):
            self._note(key, "added", encode(start), by)
        elif cell is None and is_amount and not value and (key, "read") in self.touched:
            self._note(key, "added", encode(value), by)  # It found no count, and begins one.
        elif is_amount and (cell is None or cell.value in (None, 0)) and is_count_from_zero(writer):
            self._note(key, "added", encode(0), by)
        else:
            self._note(key, "set", None, by)

    def note_reads(self, keys: Iterable[str], by: str) -> None:
        """For what was read without `ctx.state`: by a result from the cache, or as a subgraph's input."""
        for key in keys:
            if ":" in key:
                self.note_read(key, by)

    def entries(self) -> list[tuple[Any, ...]]:
        return [(key, how, start) for (key, how), start in self.touched.items()]

    def take_over(self, entries: Iterable[Sequence[Any]], by: str) -> None:
        """The `entries` of a call that ran on another queue."""
        for key, how, start in entries:
            if how == "read":
                self.note_read(key, by)
            else:
                self._note(key, how, start, by)

    def times_set(self, key: str, by: str) -> int:
        return self._times_set.get((key, by), 0)

    def is_new_setting(self, key: str, by: str) -> bool:
        """Then memory gets the value even if the turn had the same before, since another may be there by now.

        `by` has set the key last. If it is only replaying that after a pause, it is no news.
        """
        if (key, "set") not in self.touched or (key, "read") in self.touched:
            return False
        if (last := self._turn.remembered.get(key)) is None:
            return True
        return self.times_set(key, by) > (last[3] if last[2] == by else 0)

    def in_place_of_unset(self, key: str, value: bytes, field: Field) -> bytes:
        """What a key that had no value goes back to, since it cannot be deleted.

        It keeps the value if nothing else is known to suit its readers, as None could fail them in every later thread.
        """
        kind, default = type(decode(value)), self.touched.get((key, "read"))
        may_not_suit = (key, "read") in self.touched and default is None and not field.reducer
        if kind in _COLLECTIONS and not (kind is dict and may_not_suit):
            return encode(kind())
        if start := self.touched.get((key, "added")):
            return start
        return value if field.reducer or may_not_suit else default or encode(None)

    def check_may_write(self, key: str) -> None:
        """A subgraph's `outputs` write to a key that no node has touched."""
        check_has_user(key, self._turn.tags.user, self._turn.name)

    def _note(self, key: str, how: Literal["read", "set", "added"], start: bytes | None, by: str) -> bool:
        if (is_memory := self._turn.is_scoped(key, MEMORY)) and (key, how) not in self.touched:
            check_has_user(key, self._turn.tags.user, by)
            self.touched[key, how] = start
            self._record(Touched(self._turn.id, key, how, start))
        return is_memory


def check_has_user(key: str, user: str | None, by: str) -> None:
    if user is None and key.startswith("user:"):
        raise UsageError(
            f"{by} uses the state key {key!r}, which belongs to the thread's user, but the thread has none. "
            'Start it with `runner.run(..., user="ann")`, or give the key another name.'
        )


class MemoryChange(NamedTuple):
    """What one turn has made of one key since it read it, or last handed it to memory."""

    key: str
    before: bytes | None
    after: bytes
    field: Field
    increments: Sequence[Write]
    """All of the turn's."""
    earlier: int
    """How many of them were handed over before."""
    set_by: tuple[str, int]
    """See `Remembered`."""
    takes_back: bool = False
    """Whether it only reverses an earlier change. That gives way to another thread's, if the two cannot be merged."""

    def merged(self, stored: bytes | None, use: MemoryUse, *, overwrites: bool) -> bytes:
        """The key's new value. `stored` is what memory has by now."""
        key, touched = self.key, use.touched
        use.check_may_write(key)
        if stored is None or (self.before is not None and same_value(stored, self.before)):
            return self.after
        if self.field.reducer:
            if (increments := self._new_increments()) is not None:
                return encode(self._total(stored, increments))
        elif (key, "read") not in touched and not self.takes_back:
            return self.after
        before = UNSET if self.before is None else decode(self.before)
        mine, theirs = decode(self.after), decode(stored)
        if (start := touched.get((key, "added"))) and (key, "set") not in touched:
            with suppress(TypeError, ArithmeticError):
                return encode(theirs + (mine - (decode(start) if before in (UNSET, None) else before)))
        if (both := _combined(before, mine, theirs)) is not UNSET:
            return encode(both)
        if self.takes_back:
            return stored
        if overwrites:
            return self.after
        raise StateConflict(
            f"Another thread has changed the state key {key!r} since this turn read it, and this turn changed it too, "
            "in a way that cannot be merged. Memory keeps the other's value. To start from that, cancel the turn and "
            'send its input again. To overwrite it, resume with on_divergence="reuse". To merge such changes, give '
            "the key a reducer in the state_schema."
        )

    def _new_increments(self) -> Sequence[Write] | None:
        """A long cycle sums up its earlier increments, so their count is only the first guess."""
        for first in (self.earlier, *reversed(range(len(self.increments)))):
            if (new := self.increments[first:]) and same_value(encode(self._total(self.before, new)), self.after):
                return new
        return None

    def _total(self, start: bytes | None, increments: Sequence[Write]) -> Any:
        cell: Cell | None = None if start is None else Write(self.key, start)
        for write in increments:
            cell = Sum(cell, write, self.field)
        return cell and cell.value


def _combined(before: Any, mine: Any, theirs: Any) -> Any:
    """Both changes, or `UNSET` if they cannot be told to be independent. A key that is absent is `UNSET` too."""
    if (kind := type(mine)) is type(theirs) and kind in (dict, list, set):
        before = kind() if before is UNSET or before is None else before
        if kind is type(before) is set:
            return (theirs - (before - mine)) | (mine - before)
        if kind is type(before) is dict:
            return _combined_entries(before, mine, theirs)
        if kind is type(before) is list:
            for grown, other in ((mine, theirs), (theirs, mine)):
                if len(grown) > len(before) and _same(grown[: len(before)], before):
                    return other + grown[len(before) :]
    # Two equal sums or equal endings are two updates. Two equal settings are one.
    is_longer = kind is type(before) is str and before and mine.startswith(before)
    return mine if kind in (str, bool, type(None)) and not is_longer and _same(mine, theirs) else UNSET


def _combined_entries(before: dict[Any, Any], mine: dict[Any, Any], theirs: dict[Any, Any]) -> Any:
    both = dict(theirs)
    for name in {**before, **mine}:
        old, new, other = (each.get(name, UNSET) for each in (before, mine, theirs))
        if _same(old, new) or (new is UNSET is other):
            continue
        if not _same(old, other) and (new := _combined(old, new, other)) is UNSET:
            return UNSET
        if new is UNSET:
            del both[name]
        else:
            both[name] = new
    return both


def _same(first: Any, second: Any) -> bool:
    return first is second or (first is not UNSET is not second and same_value(encode(first), encode(second)))
