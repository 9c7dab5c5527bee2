"""State as a persistent map of cells, so that a branch or a child gets its own without a copy.

A cell's value is never handed out, only copies of it. A key with a reducer is folded when it is read, so
appending to a long list, or merging many branches that did, costs what is added and no more.
"""

import operator
from collections.abc import Callable
from hashlib import sha256
from typing import Any, Protocol, TypeAlias

from rpds import HashTrieMap

from ratoon.errors import UsageError
from ratoon.ledger.writes import ARGUMENTS, MEMORY, MESSAGES, UNSET, Write
from ratoon.values.codec import decode, encode
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.fingerprint import fingerprint
from ratoon.values.json.outward import brief_outward, readable
from ratoon.values.packing import pack

Reducer: TypeAlias = Callable[[Any, Any], Any]


class Reducing(Protocol):
    """A key with a reducer."""

    @property
    def reducer(self) -> Reducer | None: ...
    def empty(self) -> Any: ...


class Given:
    """A value that is seen as state, though nobody wrote it there: a default, or a parent's under another key."""

    __slots__ = ("hides", "input_at", "spares", "value")

    def __init__(self, value: Any, input_at: int | None = None, hides: "Cell | None" = None) -> None:
        self.hides = hides
        self.spares: list[Any] | None = None
        self.value, self.input_at = value, input_at
        """If it is an entry of a child's mapping input, that child's depth. To the child it is no state to change."""


class Sum:
    """A cell plus an increment."""

    __slots__ = ("_field", "_known", "root", "stamp")

    def __init__(self, before: "Cell | None", write: Write, field: Reducing) -> None:
        self._field = field
        # One attribute, because sync nodes read cells from their own threads.
        self._known: Given | tuple[Cell | None, Write] = before, write
        self.root: Write | Given = write if before is None else root_of(before)
        self.stamp: int = hash((stamp_of(before), write.mark, id(field.reducer)))

    @property
    def reducer(self) -> Reducer | None:
        return self._field.reducer

    def increments_since(self, stamp: int) -> list[Write] | None:
        """Those that lead here from the cell with that stamp, if it is known to be on the way."""
        increments = []
        cell: Cell | None = self
        reducer = self._field.reducer
        while type(cell) is Sum and cell._field.reducer is reducer and not isinstance(known := cell._known, Given):
            cell, write = known
            increments.append(write)
            if cell is not None and stamp_of(cell) == stamp:
                return increments[::-1]
        return None

    @property
    def value(self) -> Any:
        if isinstance(known := self._known, Given):
            return known.value
        increments = []
        cell: Cell | None = self
        reducer = self._field.reducer  # Earlier increments may have another, as in a parent graph or before a deploy.
        while type(cell) is Sum and cell._field.reducer is reducer and not isinstance(known := cell._known, Given):
            cell, write = known
            increments.append(write)
        total = self._field.empty() if cell is None else cell.value
        added = [(write, decode(write.blob)) for write in reversed(increments)]
        if cell is not None:  # A reducer may change its arguments, so it gets copies.
            total = total.copy() if all(only_adds(reducer, total, each) for _, each in added) else copy_of(total)
        for write, increment in added:
            total = reduced(reducer, total, increment, write.key, write.by)
        self._known = Given(total)
        return total


def only_adds(reducer: Reducer | None, total: Any, increment: Any) -> bool:
    """Whether the reducer is known to put the increment's items with the total's, and to look into none."""
    if (kind := type(total)) is not type(increment):
        return False
    return (reducer is operator.add and kind is list) or (reducer is operator.or_ and kind in (dict, set))


def reduced(reducer: Reducer | None, total: Any, increment: Any, key: str, by: str) -> Any:
    """`total`, which this may change, with an increment added."""
    if total is UNSET or reducer is None:
        return increment
    if only_adds(reducer, total, increment):
        reducer = operator.iadd if reducer is operator.add else operator.ior
    try:
        return reducer(total, increment)
    except Exception as error:
        if total is None and isinstance(error, TypeError | AttributeError):
            return increment  # The None of an optional key stands for nothing yet.
        raise UsageError(
            f"{by} wrote {brief_outward(increment)} to the state key {key!r}, and its reducer raised "
            f"{type(error).__name__}: {error}. A write is what the reducer adds, such as `[item]` for a list."
        ) from error


Cell: TypeAlias = Write | Given | Sum
Cells: TypeAlias = "HashTrieMap[str, Cell]"
EMPTY: Cells = HashTrieMap()


def root_of(cell: Cell) -> Write | Given:
    """What a total began with. It keeps the spare copies for all the totals that follow."""
    return cell.root if isinstance(cell, Sum) else cell


def stamp_of(cell: Cell | None) -> int:
    """Equal for cells with one root and the same increments, though each scope that they pass makes its own."""
    return cell.stamp if type(cell) is Sum else 0


def encoded(cell: Cell) -> bytes:
    return cell.blob if isinstance(cell, Write) else encode(cell.value)


def laid_over(cells: Cells, values: dict[Any, Any], input_at: int | None = None) -> Cells:
    return cells.update({k: Given(value, input_at, cells.get(k)) for k, value in values.items() if type(k) is str})


def with_arguments(cells: Cells, blob: bytes) -> Cells:
    """With a mapping input that only the parameters and placeholders of the call itself can see."""
    return cells.insert(ARGUMENTS, Write(ARGUMENTS, blob))


def arguments_in(cells: Cells) -> dict[str, Any]:
    return cells[ARGUMENTS].value if ARGUMENTS in cells else {}


def without_arguments(cells: Cells) -> Cells:
    return cells.discard(ARGUMENTS) if ARGUMENTS in cells else cells


def is_input(cell: Cell | None) -> bool:
    return type(cell) is Given and cell.input_at is not None


def is_only_input(cell: Cell | None) -> bool:
    """An input with the very value of the state that it hides is that state, passed on by a caller who read it."""
    while type(cell) is Given and cell.input_at is not None:
        if cell.hides is None or not unchanged(cell.value, cell.hides.value):
            return True
        cell = cell.hides
    return False


def values_of(cells: Cells, *, is_strict: bool = False) -> dict[str, Any]:
    """The values themselves, for when the cells are of no more use."""
    return {key: cells[key].value if is_strict else _reported(key, cells[key]) for key in public_keys(cells)}


def _reported(key: str, cell: Cell) -> Any:
    """Every thread gets all of memory, so another workflow's class there must not fail a run that never used it."""
    return readable(cell.blob) if type(cell) is Write and key.startswith(MEMORY) else cell.value


EVERY_KEY = "$every"
"""Among the keys that a call has read, this says that it listed them."""


def public_keys(cells: Cells) -> list[str]:
    return sorted(key for key in cells if key not in (MESSAGES, ARGUMENTS))


def state_digest(cells: Cells, key: str) -> bytes | None:
    """None for a key that is not set."""
    if key == EVERY_KEY:
        return sha256(pack([(name, state_digest(cells, name)) for name in public_keys(cells)])).digest()
    return None if (cell := cells.get(key)) is None else fingerprint(encoded(cell))
