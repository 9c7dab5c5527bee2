"""What a node added to state, so that after its RequestInput the same addition, at the same place, counts once.

A key without a reducer is written whole. A change is the difference: an amount for a number, more text, or more items.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import ulp
from typing import Any, TypeAlias

from ratoon.ledger.records import Change, CodePlace
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cell, is_only_input
from ratoon.state.code_places import Stack, may_be_at, place_of
from ratoon.state.totals import AMOUNTS, is_marked, marked, unmarked
from ratoon.values.codec import decode, encode
from ratoon.values.copies import unchanged
from ratoon.values.sameness import Likeness, same_value

_SEQUENCES = (str, list, tuple)


class Repeats:
    """Owns the increments to keys with a reducer that the earlier runs made, and this one has yet to make again."""

    def __init__(self, earlier: Sequence[Write], places: Mapping[int, CodePlace]) -> None:
        self._of_children = {write.ref for write in earlier if write.adds and write.ref}
        self._own: dict[tuple[str, bytes], list[tuple[Likeness, CodePlace]]] = defaultdict(list)
        for write in earlier:
            if write.adds and not write.ref:  # A class in it may have gained a field since.
                self._own[write.key, (old := Likeness(write.blob)).key].append((old, places.get(write.mark, ())))

    def takes(self, write: Write, stack: Stack) -> bool:
        """Whether the node's own increment is a repeat."""
        left = self._own.get((write.key, (new := Likeness(write.blob)).key), []) if self._own else []
        equal = [(at, place) for at, (old, place) in enumerate(left) if old.is_same(new)]
        if (at := _made_again(equal, stack)) is not None:
            del left[at]
        return at is not None

    def new_among(self, writes: Iterable[Write]) -> list[Write]:
        """A child's increment is a repeat if it comes from the same record."""
        return [write for write in writes if not (write.adds and write.ref in self._of_children)]


def _made_again(equal: Sequence[tuple[int, CodePlace]], stack: Stack) -> int | None:
    """Which of these equal additions the code at `stack` repeats."""
    here = place_of(stack) if equal else ()
    exact = next((at for at, place in equal if place == here), None)
    return next((at for at, place in equal if may_be_at(stack, place)), None) if exact is None else exact


class Changes:
    """Owns the changes of all of a node's runs, and which of the earlier ones this run has yet to make again."""

    __slots__ = ("_earlier", "_left", "_new", "_overwritten", "stacks")

    def __init__(self, earlier: Sequence[Change]) -> None:
        self._earlier = earlier
        self._new: list[tuple[tuple[str, bytes, bytes], Stack]] = []
        self.stacks: dict[int, Stack] = {}
        """By their marks, where this run made its increments to keys with a reducer."""
        self._overwritten: set[str] = set()
        self._left: dict[str, list[tuple[Any, Any, CodePlace]]] = defaultdict(list)
        for key, blob, result, place in earlier:
            added, reached = decode(blob), decode(result)
            if type(added) is list:  # One by one, because items that are appended in place arrive together.
                self._left[key] += [([item], at, place) for at, item in enumerate(added, reached - len(added) + 1)]
            else:
                self._left[key].append((added, reached, place))

    @property
    def made(self) -> tuple[Change, ...]:
        return (*self._earlier, *((*change, place_of(stack)) for change, stack in self._new))

    def places_of(self, writes: Sequence[Write]) -> list[CodePlace]:
        return [place_of(self.stacks.get(write.mark, ())) for write in writes]

    def traced(self, key: str, value: Any) -> Any:
        """A number as the node reads it. The mark tells `n + 1` from a literal that happens to be equal."""
        return marked(value, frozenset([key])) if type(value) in AMOUNTS and self._left.get(key) else value

    def overwrite(self, key: str) -> None:
        """The key's value does not hold the earlier changes any more, so to make them again is right."""
        self._overwritten.add(key)

    def without_repeats(self, key: str, before: Any, value: Any, stack: Stack) -> tuple[Any, Any]:
        """The value to write, and if all of the change is a repeat, what it gave the first time. Otherwise None."""
        is_traced, value = is_marked(value, key), unmarked(value)
        if type(value) in AMOUNTS:
            try:
                added = value - (type(value)() if before is None else before)
            except (TypeError, ArithmeticError):
                added = None
            if added:
                if not is_traced:
                    self.overwrite(key)
                error = 4 * ulp(abs(value) + abs(added)) if type(added) is float else 0
                if (first := self._take(key, added, stack, error)) is None:
                    self._new.append(((key, encode(added), encode(value)), stack))
                    if not value:  # As after `n -= n`.
                        self.overwrite(key)
                elif key not in self._overwritten:
                    return before, first
                return value, None
        elif type(value) in _SEQUENCES:
            before = type(value)() if before is None else before
            if type(before) is type(value) and unchanged(value[: len(before)], before):
                return self._grown(key, before, value, stack) if len(value) > len(before) else (value, None)
        if value is not before and not (is_traced and value == before):
            self.overwrite(key)
        return value, None

    def _grown(self, key: str, before: Any, value: Any, stack: Stack) -> tuple[Any, Any]:
        added, first = value[len(before) :], None
        if type(value) is str:
            new = added if (first := self._take(key, added, stack)) is None else ""
        else:
            new = [item for item in added if (first := self._take(key, [item], stack)) is None]
        kept = value if len(new) == len(added) or key in self._overwritten else before + type(value)(new)
        if kept is not value and not new:
            return kept, kept[:first]
        if new:
            self._new.append(((key, encode(new), encode(len(kept))), stack))
        return kept, None

    def _take(self, key: str, added: Any, stack: Stack, error: float = 0) -> Any:
        """If an earlier run made this change, the amount or the length that it led to."""
        if left := self._left.get(key):
            blob, here, equal = encode(added), place_of(stack), []
            for at, (earlier, _, place) in enumerate(left):
                if abs(earlier - added) <= error if type(earlier) is float is type(added) else _is(earlier, blob):
                    equal.append((at, place))
                    if place == here:
                        break
            if (found := _made_again(equal, stack)) is not None:
                return left.pop(found)[1]
        return None


def _is(value: Any, blob: bytes) -> bool:
    return same_value(encode(value), blob)


Unexamined: TypeAlias = list[tuple[Write, Cell | None, Stack]]
"""Writes that may be increments, each with what its key held and where it was made."""


def changes_among(writes: Unexamined) -> Changes:
    """For the first run of a node that did not say that it may run again. Few do, so this waits until one pauses."""
    changes = Changes(())
    for write, before, stack in writes:
        if write.adds:
            changes.stacks[write.mark] = stack
        elif not is_only_input(before):
            changes.without_repeats(write.key, before and before.value, write.value, stack)
    return changes
