"""What a node added to keys without a reducer, so that after its RequestInput the same addition counts once.

Such a key is written whole. A change is the difference: an amount for a number, more text, or more items.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import ulp
from typing import Any

from ratoon.ledger.records import Change
from ratoon.state.totals import AMOUNTS, is_marked, marked, unmarked
from ratoon.values.codec import decode, encode
from ratoon.values.copies import unchanged
from ratoon.values.sameness import same_value

_SEQUENCES = (str, list, tuple)


class Changes:
    """Owns the changes of all of a node's runs, and which of the earlier ones this run has yet to make again."""

    __slots__ = ("_left", "_overwritten", "made")

    def __init__(self, earlier: Iterable[Change]) -> None:
        self.made = list(earlier)
        self._overwritten: set[str] = set()
        self._left: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        for key, blob, result in self.made:
            added, reached = decode(blob), decode(result)
            if type(added) is list:  # One by one, because items that are appended in place arrive together.
                self._left[key] += [([item], at) for at, item in enumerate(added, reached - len(added) + 1)]
            else:
                self._left[key].append((added, reached))

    def traced(self, key: str, value: Any) -> Any:
        """A number as the node reads it. The mark tells `n + 1` from a literal that happens to be equal."""
        return marked(value, frozenset([key])) if type(value) in AMOUNTS and self._left.get(key) else value

    def overwrite(self, key: str) -> None:
        """The key's value does not hold the earlier changes any more, so to make them again is right."""
        self._overwritten.add(key)

    def without_repeats(self, key: str, before: Any, value: Any) -> tuple[Any, Any]:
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
                if (first := self._take(key, added, error)) is None:
                    self.made.append((key, encode(added), encode(value)))
                    if not value:  # As after `n -= n`.
                        self.overwrite(key)
                elif key not in self._overwritten:
                    return before, first
                return value, None
        elif type(value) in _SEQUENCES:
            before = type(value)() if before is None else before
            if type(before) is type(value) and unchanged(value[: len(before)], before):
                return self._grown(key, before, value) if len(value) > len(before) else (value, None)
        if value is not before and not (is_traced and value == before):
            self.overwrite(key)
        return value, None

    def _grown(self, key: str, before: Any, value: Any) -> tuple[Any, Any]:
        added, first = value[len(before) :], None
        if type(value) is str:
            new = added if (first := self._take(key, added)) is None else ""
        else:
            new = [item for item in added if (first := self._take(key, [item])) is None]
        kept = value if len(new) == len(added) or key in self._overwritten else before + type(value)(new)
        if kept is not value and not new:
            return kept, kept[:first]
        if new:
            self.made.append((key, encode(new), encode(len(kept))))
        return kept, None

    def _take(self, key: str, added: Any, error: float = 0) -> Any:
        """If an earlier run made this change, the amount or the length that it led to."""
        if left := self._left.get(key):
            blob = encode(added)
            for at, (earlier, _) in enumerate(left):
                if abs(earlier - added) <= error if type(earlier) is float is type(added) else _is(earlier, blob):
                    return left.pop(at)[1]
        return None


def _is(value: Any, blob: bytes) -> bool:
    return same_value(encode(value), blob)
