"""State as a persistent map of cells, so that a branch or a child gets its own without a copy.

A cell's value is never handed out, only copies of it. A key with a reducer is folded when it is read, so
appending to a long list, or merging many branches that did, costs what is added and no more.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

from rpds import HashTrieMap

from ratoon.errors import StateConflict, UsageError
from ratoon.values.classes.labels import MASK, shown_by
from ratoon.values.classes.shapes import Rule
from ratoon.values.codec import decode
from ratoon.values.copies import copy_of
from ratoon.values.fingerprint import brief
from ratoon.values.json.outward import brief_outward
from ratoon.values.sameness import same_value

if TYPE_CHECKING:
    from ratoon.state.schema import Field, Schema

UNSET: Any = object()
_marks = count()


class Write:
    """One write to one key: its new value or, if `adds`, an increment for its reducer."""

    __slots__ = ("_value", "adds", "blob", "by", "key", "mark", "ref", "rule")

    def __init__(
        self, key: str, blob: bytes, adds: bool = False, by: str = "", value: Any = UNSET, rule: Rule | None = None
    ) -> None:
        self.key, self.blob, self.adds, self.by = key, blob, adds, by
        self.rule = rule
        """What the state_schema lets a reader without the app show of it, if not all."""
        self.ref: tuple[int, int] | None = None
        """Where the ledger holds it, so that a parent's record points there instead of repeating it."""
        self.mark = next(_marks)
        """Stands for this write where its value need not be kept."""
        self._value = value

    @property
    def value(self) -> Any:
        if self._value is UNSET:
            self._value = decode(self.blob)
        return self._value

    @classmethod
    def read(cls, stored: Sequence[Any], by: str = "") -> "Write":
        return cls(stored[0], stored[1], stored[2], by, UNSET, *stored[3:4])

    def stored(self) -> tuple[Any, ...]:
        return (self.key, self.blob, self.adds) if self.rule is None else (self.key, self.blob, self.adds, self.rule)

    def shown(self) -> dict[str, Any]:
        """Its key and value for a reader without the app, or nothing if the key is excluded."""
        return shown_by({self.key: self.rule}, {self.key: decode(self.blob, plain=True)})

    def check_agrees(self, other: "Write") -> None:
        """Two parallel writes to one key may stand only if they are the same."""
        if self.blob != other.blob and not same_value(self.blob, other.blob):
            mine, theirs = (brief(next(iter(write.shown().values()), MASK)) for write in (self, other))
            raise StateConflict(
                f"{self.by} wrote {mine} and {other.by} wrote {theirs} to the state key {self.key!r}, in "
                f"parallel. Use two keys, or give the key a reducer in the state_schema: "
                f"`{self.key}: Annotated[list, operator.add]`."
            )


class Given:
    """A value that is seen as state, though nobody wrote it there: a default, or a parent's under another key."""

    __slots__ = ("input_at", "value")

    def __init__(self, value: Any, input_at: int | None = None) -> None:
        self.value, self.input_at = value, input_at
        """If it is an entry of a child's mapping input, that child's depth. To the child it is no state to change."""


class Sum:
    """A cell plus an increment."""

    __slots__ = ("_field", "_known")

    def __init__(self, before: "Cell | None", write: Write, field: "Field") -> None:
        self._field = field
        # One attribute, because sync nodes read cells from their own threads.
        self._known: Given | tuple[Cell | None, Write] = before, write

    @property
    def value(self) -> Any:
        if isinstance(known := self._known, Given):
            return known.value
        increments = []
        cell: Cell | None = self
        while type(cell) is Sum and not isinstance(known := cell._known, Given):
            cell, write = known
            increments.append(write)
        # A reducer may change its arguments, so it gets copies.
        total = self._field.empty() if cell is None else copy_of(cell.value)
        for write in reversed(increments):
            total = reduced(self._field.reducer, total, decode(write.blob), write.key, write.by)
        self._known = Given(total)
        return total


def reduced(reducer: Callable[[Any, Any], Any] | None, total: Any, increment: Any, key: str, by: str) -> Any:
    """`total`, which this may change, with an increment added."""
    if total is UNSET or reducer is None:
        return increment
    if reducer is operator.add and type(total) is type(increment) is list:
        reducer = operator.iadd
    try:
        return reducer(total, increment)
    except Exception as error:
        raise UsageError(
            f"{by} wrote {brief_outward(increment)} to the state key {key!r}, and its reducer raised "
            f"{type(error).__name__}: {error}. A write is what the reducer adds, such as `[item]` for a list."
        ) from error


Cell: TypeAlias = Write | Given | Sum
Cells: TypeAlias = "HashTrieMap[str, Cell]"
EMPTY: Cells = HashTrieMap()


def applied(cells: Cells, writes: Iterable[Write], schema: "Schema") -> Cells:
    for write in writes:
        key = write.key
        cells = cells.insert(key, Sum(cells.get(key), write, schema.adder(write)) if write.adds else write)
    return cells


def compacted(writes: Iterable[Write]) -> list[Write]:
    """Without values that are overwritten."""
    return list({write if write.adds else write.key: write for write in writes}.values())


def laid_over(cells: Cells, values: dict[Any, Any], input_at: int | None = None) -> Cells:
    return cells.update({key: Given(value, input_at) for key, value in values.items() if type(key) is str})


MESSAGES = "$messages"
"""The key under which agents keep the conversation. It appends, fits every schema and is not listed."""


def values_of(cells: Cells) -> dict[str, Any]:
    """The values themselves, for when the cells are of no more use."""
    return {key: cells[key].value for key in public_keys(cells)}


EVERY_KEY = "$every"
"""Among the keys that a call has read, this says that it listed them."""


def public_keys(cells: Cells) -> list[str]:
    return sorted(key for key in cells if key != MESSAGES)
