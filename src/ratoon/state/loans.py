"""The copies of state values that calls read, and whether they have changed them.

To copy a large value for each step would make a step cost what the state does. So a copy that comes back untouched,
and of which nobody has kept a piece, is put by as a *spare* and lent again. A spare of a reducer's total catches up by
taking the increments that came since.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ratoon.errors import UnsupportedValue
from ratoon.ledger.writes import UNSET, Write
from ratoon.state.cells import Cell, Reducer, Sum, is_input, only_adds, reduced, root_of, stamp_of
from ratoon.state.narrowing import lost_fields, with_all_keys
from ratoon.values.codec import SCALARS, decode
from ratoon.values.conversion import Converter
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.forms import Contents, contents_of
from ratoon.values.watched import Watched

_WORTH_WATCHING = 256
"""In bytes. A smaller value is copied and compared sooner than it is watched."""
_MOST_SPARES = 4


class Converted(NamedTuple):
    """What an annotation made of a cell's value."""

    by: Converter
    value: Any
    """A copy that is never lent, or `UNSET` if it is nothing that state can hold."""
    has_lost_fields: bool


class Spare:
    """Owns a watched copy of a cell's value, and the list of annotations that are known to leave it as it is."""

    __slots__ = ("_fitting", "converted", "is_in_doubt", "stamp", "watched")

    def __init__(self, watched: Watched, stamp: int, convert: Converter | None, converted: Converted | None) -> None:
        self.watched, self.stamp, self.converted = watched, stamp, converted
        self._fitting = [convert] if convert else []
        self.is_in_doubt = False
        """Whether it may have been touched since it came back."""

    def fits(self, convert: Converter | None) -> bool:
        if convert is None or convert in self._fitting or any(map(convert.is_like, self._fitting)):
            return True
        if is_kept := convert.keeps(self.watched.lend()):
            self._fitting.append(convert)
        return is_kept

    def add(self, added: Any) -> bool:
        """Takes over more items. Returns whether it is still of use."""
        self._fitting = [each for each in self._fitting if each.takes_items_singly and each.keeps(added)]
        return self.watched.extend(added)

    def catch_up(self, reducer: Reducer | None, increments: Sequence[Write]) -> bool:
        """Returns whether it is still of use."""
        total, is_trusted = self.watched.lend(), True
        for write in increments:
            increment = decode(write.blob)
            is_trusted = is_trusted and only_adds(reducer, total, increment)
            total = reduced(reducer, total, increment, write.key, write.by)
        if (added := self.watched.added_in(total)) is None:
            return False
        return self.add(added) if is_trusted else self.watched.is_untouched() and self.add(copy_of(added))


class Loan:
    """A value in the hands of a call's code, and the cell whose value it was."""

    __slots__ = ("_added", "_is_untouched", "_original", "_spare", "_watched", "base", "cell", "converted", "value")

    def __init__(self, value: Any, cell: Cell, original: Any = UNSET, watched: Watched | None = None) -> None:
        """`original` is a copy of `value`, for when that is not the cell's."""
        self.value, self.cell, self._original, self._watched = value, cell, original, watched
        self.converted: Converted | None = None
        self._spare: Spare | None = None
        self.base = cell
        """The cell that the spare is a copy of. This one's value is that and `_added`."""
        self._added: list[Any] = []
        self._is_untouched = False

    @classmethod
    def of(cls, cell: Cell, convert: Converter | None) -> Self:
        """A private copy, as the annotation converts it."""
        made = _take_spare(cell, convert) or _new_copy(cell, convert)
        if isinstance(made, Spare):
            loan = cls(made.watched.lend(), cell, UNSET, made.watched)
            loan._spare, loan.converted = made, made.converted
        else:
            loan = cls(made[0], cell)
            loan.converted = made[1]
        if loan.converted:
            loan._original = loan.converted.value
        return loan

    @classmethod
    def of_written(cls, value: Any, write: Write, original: Any = UNSET) -> Self:
        """The code that wrote a value still has it, and may change it again."""
        return cls(value, write, original, Watched.of(value) if len(write.blob) >= _WORTH_WATCHING else None)

    @property
    def as_read(self) -> Any:
        """The very items that were lent. To keep this does not stop a spare from being lent again."""
        return self._watched.top if self._watched and self._watched.has_pieces else self.value

    def hand_out(self, value: Any) -> bool:
        """Notes what the code gets: this, or the same with a mark. Returns whether that could be changed in place."""
        if self.converted and self.converted.value is UNSET:
            return False
        kind, self.value = type(self.value), value
        return contents_of(kind) is not Contents.FIXED

    def is_changed(self) -> bool:
        added = self.added_in(self.value)
        if added is not None and (type(added) is list or not added):
            return not unchanged(added, self._added) if self._added else bool(added)
        return not unchanged(self.value, self.cell.value if self._original is UNSET else self._original)

    def added_in(self, value: Any) -> Any:
        """If `value` is what `base` has, untouched, and perhaps more: the rest. None if that cannot be told quickly."""
        if self._watched is None:
            return None
        added = self._watched.added_in(value)
        self._is_untouched = added is not None and self._watched.is_untouched()
        return added if self._is_untouched else None

    def items_appended(self, value: Any, convert: Converter) -> list[Any] | None:
        """If `value` is the list in `base` with these after it, and `convert` would leave it all as it is."""
        if type(value) is not list or self._spare is None or self.converted or not convert.takes_items_singly:
            return None
        added = self.added_in(value)
        return added if added and convert.keeps(added) and self._spare.fits(convert) else None

    def grow(self, value: list[Any], write: Write, added: list[Any]) -> None:
        """`write` has stored `value`, and `added` is a private copy of what `items_appended` gave."""
        self.value, self.cell, self._added = value, write, added

    def end(self, *, has_just_looked: bool = True) -> None:
        """Puts the spare by. `has_just_looked` says that no code has run since this last looked at the value."""
        self.value = None
        if (spare := self._spare) is None:
            return
        self._spare = self._watched = None
        spare.is_in_doubt = not (has_just_looked and self._is_untouched) or spare.watched.is_held_elsewhere()
        if added := self._added:
            self._added = []
            if not spare.add(added):
                return
        _put_by(spare, self.cell)


def _put_by(spare: Spare, cell: Cell) -> None:
    root = root_of(cell)
    if root.spares is None:
        root.spares = []
    root.spares.append(spare)
    del root.spares[:-_MOST_SPARES]


def _take_spare(cell: Cell, convert: Converter | None) -> Spare | None:
    shelf: list[Spare] | None = root_of(cell).spares
    for spare in reversed(shelf.copy()) if shelf else ():
        missing: Sequence[Write] | None = ()
        if spare.stamp != stamp_of(cell):
            missing = cell.increments_since(spare.stamp) if type(cell) is Sum else None
        if missing is None or (spare.converted and (missing or not (convert and convert.is_like(spare.converted.by)))):
            continue
        if spare.is_in_doubt and spare.watched.is_held_elsewhere():
            continue
        try:
            shelf.remove(spare)  # type: ignore[union-attr]
        except ValueError:  # A sync node, on its own thread, was quicker.
            continue
        if spare.is_in_doubt and not spare.watched.is_untouched():
            continue
        if missing and type(cell) is Sum and not spare.catch_up(cell.reducer, missing):
            continue
        spare.stamp, spare.is_in_doubt = stamp_of(cell), False
        if spare.fits(convert):
            return spare
        _put_by(spare, cell)
    return None


def _new_copy(cell: Cell, convert: Converter | None) -> Spare | tuple[Any, Converted | None]:
    original, converted = cell.value, None
    value = copy_of(original)
    if convert is not None:
        value = convert(value)
        if type(value) not in SCALARS and not unchanged(value, original):
            has_lost = lost_fields(value, original) and lost_fields(value := with_all_keys(value, original), original)
            try:
                converted = Converted(convert, copy_of(value), has_lost)
            except UnsupportedValue:
                return value, Converted(convert, UNSET, False)
    if type(cell) is Write:
        is_worth_it = len(cell.blob) >= _WORTH_WATCHING and type(value) not in SCALARS
    else:
        is_worth_it = type(value) in (list, dict) and not is_input(cell)
    watched = Watched.of(value) if is_worth_it else None
    return (value, converted) if watched is None else Spare(watched, stamp_of(cell), convert, converted)
