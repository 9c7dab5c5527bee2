"""The copies of state values that calls read, and whether they have changed them.

To copy a large value for each step would make a step cost what the state does. So a copy that comes back untouched,
and of which nobody has kept a piece, is put by as a *spare* and lent again. A spare of a reducer's total catches up by
taking the increments that came since.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

from ratoon.errors import LimitExceeded, UnsupportedValue
from ratoon.ledger.writes import UNSET, Write
from ratoon.state.cells import Cell, Reducer, Sum, is_input, only_adds, reduced, root_of, stamp_of
from ratoon.state.narrowing import lost_fields, with_all_keys
from ratoon.values.codec import SCALARS, Encoder, decode
from ratoon.values.conversion import Converter
from ratoon.values.copies import copy_of, encodes_as, unchanged
from ratoon.values.forms import Contents, contents_of
from ratoon.values.packing import joined
from ratoon.values.splices import is_plain_dict, slices, spliced
from ratoon.values.watched import Edits, Watched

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

    __slots__ = ("_fitting", "converted", "is_as_stored", "stamp", "watched")

    def __init__(self, watched: Watched, stamp: int, convert: Converter | None, converted: Converted | None) -> None:
        self.watched, self.stamp, self.converted = watched, stamp, converted
        self._fitting = [convert] if convert else []
        self.is_as_stored: bool | None = None
        """Whether the cell's bytes say all of it, which they do not if a class has changed since. None until asked."""

    def fits(self, convert: Converter | None) -> bool:
        if convert is None or convert in self._fitting or any(map(convert.is_like, self._fitting)):
            return True
        if is_kept := convert.keeps(self.watched.lend()):
            self._fitting.append(convert)
        return is_kept

    def apply(self, edits: Edits) -> bool:
        """Takes over their items. Returns whether it is still of use."""
        self._fitting = [
            each for each in self._fitting if each.takes_items_singly and all(map(each.keeps, edits.values()))
        ]
        return self.watched.apply(edits)

    def catch_up(self, reducer: Reducer | None, increments: Sequence[Write]) -> bool:
        """Returns whether it is still of use."""
        added, top = [decode(write.blob) for write in increments], self.watched.top
        if self.watched.is_list and all(only_adds(reducer, top, each) for each in added):
            return self.apply({len(top): joined(added)})
        total, is_trusted = self.watched.lend(), True
        for write, increment in zip(increments, added, strict=True):
            is_trusted = is_trusted and only_adds(reducer, total, increment)
            total = reduced(reducer, total, increment, write.key, write.by)
        if (edits := self.watched.edits_in(total, looks_inside=not is_trusted)) is None:
            return False
        return self.apply(edits if is_trusted else copy_of(edits))


class Loan:
    """A value in the hands of a call's code, and the cell whose value it was."""

    __slots__ = ("_base", "_edits", "_last_seen", "_original", "_spare", "_watched", "cell", "converted", "value")

    def __init__(self, value: Any, cell: Cell, original: Any = UNSET, watched: Watched | None = None) -> None:
        """`original` is a copy of `value`, for when that is not the cell's."""
        self.value, self.cell, self._original, self._watched = value, cell, original, watched
        self.converted: Converted | None = None
        self._spare: Spare | None = None
        self._base = cell
        """The cell whose value is watched. With `_edits`, which are private copies, that is the value of `cell`."""
        self._edits: Edits = {}
        self._last_seen: set[int] | None = None
        """Where the value had been touched when this last looked."""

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
        is_worth_it = len(write.blob) >= _WORTH_WATCHING
        return cls(value, write, original, Watched.of(value, is_private=False) if is_worth_it else None)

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
        if (edits := self.edits_in(self.value)) is not None:
            if not edits and not self._edits:
                return False
            if (were := self._items_before(edits)) is not None:
                return not unchanged(edits, were)
        return not unchanged(self.value, self.cell.value if self._original is UNSET else self._original)

    def edits_in(self, value: Any) -> Edits | None:
        """Where `value` may differ from what was first lent. None if that cannot be told quickly."""
        if self._watched is None:
            return None
        edits = self._watched.edits_in(value)
        self._last_seen = None if edits is None else edits.keys() - {len(self._watched.top)}
        return edits

    def write_edits(
        self, value: Any, convert: Converter, encoder: Encoder, write: Callable[[bytes], Write]
    ) -> Write | None:
        """Stores `value` with no more work than its edits take, unless it needs converting or more work."""
        if not (self._spare and convert.takes_items_singly and (edits := self.edits_in(value)) and self._can_splice):
            return None
        if not (all(map(convert.keeps, edits.values())) and self._spare.fits(convert)):
            return None
        try:
            blobs = {start: encoder.encode(items) for start, items in edits.items()}
        except (UnsupportedValue, LimitExceeded):
            return None  # Encoding all of it will say whose value it is.
        if (blob := spliced(cast(Write, self._base).blob, blobs)) is None or len(blob) > encoder.max_bytes:
            return None
        self.value, self.cell = value, (made := write(blob))
        self._edits = {start: decode(blob) for start, blob in blobs.items()}
        return made

    def end(self, *, has_just_looked: bool = True) -> None:
        """Puts the spare by. `has_just_looked` says that no code has run since this last looked at the value."""
        self.value = None
        if (spare := self._spare) is None:
            return
        is_known = has_just_looked and self._last_seen is not None and self._last_seen <= self._edits.keys()
        self._spare = self._watched = None
        if not self._edits or spare.apply(self._edits):
            self._edits = {}
            spare.watched.take_back(is_untouched=is_known)
            _put_by(spare, self.cell)

    @property
    def _can_splice(self) -> bool:
        """Whether the watched items are those of a stored list or dict, one for one."""
        if self._watched is None or type(self._base) is not Write or self._original is not UNSET:
            return False
        if not (type(self._watched.top) is list or is_plain_dict(self._base.blob)):
            return False
        if (spare := self._spare) and spare.is_as_stored is None:
            spare.is_as_stored = encodes_as(self._base.value, self._base.blob)
        return spare is None or bool(spare.is_as_stored)

    def _items_before(self, edits: Edits) -> Edits | None:
        """What `cell` has where these stand, or nothing if they make it longer. None if that takes longer."""
        if not (self._watched and self._edits.keys() <= edits.keys()):
            return None
        if (size := len(self._watched.top)) in edits and size not in self._edits:
            return {}
        counts = {start: len(items) for start, items in edits.items() if start not in self._edits}
        if not counts:
            return self._edits
        if not self._can_splice or (blobs := slices(cast(Write, self._base).blob, counts)) is None:
            return None
        return dict(sorted((self._edits | dict(zip(counts, map(decode, blobs), strict=True))).items()))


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
        if (stamp := spare.stamp) != stamp_of(cell):
            missing = cell.increments_since(stamp) if type(cell) is Sum else None
        if missing is None or (spare.converted and (missing or not (convert and convert.is_like(spare.converted.by)))):
            continue
        try:
            shelf.remove(spare)  # type: ignore[union-attr]
        except ValueError:  # A sync node, on its own thread, was quicker.
            continue
        # Only now is it ours to look at: such a node may also have used it meanwhile, and put it back.
        if spare.stamp != stamp or spare.watched.is_held_elsewhere():
            _put_by(spare, cell)
            continue
        if not spare.watched.clear_doubts():
            continue
        if missing and type(cell) is Sum and not spare.catch_up(cell.reducer, missing):
            continue
        spare.stamp = stamp_of(cell)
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
    watched = Watched.of(value, is_private=True) if is_worth_it else None
    return (value, converted) if watched is None else Spare(watched, stamp_of(cell), convert, converted)
