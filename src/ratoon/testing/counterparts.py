"""Which recorded call of a turn stands for a call of its rerun.

A resume follows the ledger and stops where the code leaves it. A rerun is meant to leave it, so a call may take any
record of its turn with the same name and input, and prefers one under the same parent. Each record is taken once.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from ratoon.engine.call import Call
from ratoon.ledger.recorded import MODEL_REQUEST
from ratoon.ledger.records import Held
from ratoon.testing.past import PastCall, PastTurn
from ratoon.testing.state_changes import Same
from ratoon.values.fingerprint import fingerprint

_MOST_COMPARED = 32
"""How many records are looked into one by one, where none is the very same."""


class Counterparts:
    """Owns which of a turn's records are taken, and by which running calls."""

    def __init__(self, turn: PastTurn, same: Same) -> None:
        self._turn, self._same, self.calls = turn, same, turn.calls()
        self._taken: set[PastCall] = set()
        self._of_running: dict[int, tuple[PastCall, bool]] = {}
        self._found_by: dict[tuple[object, ...], deque[PastCall]] = {}
        self._telling: dict[str, set[str]] = {}
        """By name, the labels of the held values that told its calls apart. The first call's record cannot say."""
        for call in sorted(self.calls, key=lambda call: call.is_spare):
            self._telling.setdefault(call.name, set()).update(label for label, _, tells in call.held if tells)
            mark = fingerprint(call.input)
            for key in (call.parent, call.name), (call.parent, call.name, mark), ("anywhere", call.name, mark):
                self._found_by.setdefault(key, deque()).append(call)

    def of(self, call: Call | None) -> PastCall | None:
        return self._of_running.get(call.id, (None,))[0] if call else None

    def is_exact(self, call: Call | None) -> bool:
        """Whether it was given what its counterpart was."""
        return call is not None and self._of_running.get(call.id, (None, False))[1]

    def pair(self, call: Call, record: PastCall, *, is_exact: bool) -> None:
        self._of_running[call.id] = record, is_exact
        self._taken.add(record)

    def take_below(self, record: PastCall) -> list[PastCall]:
        """For one whose result is handed back whole. Its undo is not part of that."""
        below = [each for child in record.children if not child.is_undo for each in child.with_all_below()]
        self._taken.update(below)
        return below

    def exact(self, call: Call, blob: bytes, fits: Callable[[PastCall], bool]) -> PastCall | None:
        """One with this input that `fits`, and whose callable held the same."""
        first, held = None, call.spec.held
        telling = self._telling.get(call.node.name, set()) | {label for label, _, tells in held if tells}
        marks = {label: mark for label, mark, _ in held if label in telling and not _is_code(label)}
        found = (each for each in self._with_input(call, blob) if _holds(each.held, marks) and fits(each))
        for each in islice(found, _MOST_COMPARED):
            if _code(each.held) == _code(held):
                return each
            first = first or each  # Its function may have been edited.
        return first

    def next_named(self, call: Call) -> PastCall | None:
        """The earliest of that name under the same parent, whatever it was given."""
        if call.depth == 1:
            return self._turn.root
        return next(self._left(parent, call.node.name), None) if (parent := self.of(call.parent)) else None

    def missed(self) -> list[PastCall]:
        """Those that nothing stands for, without the calls below them."""
        left = (each for each in self.calls if each not in self._taken and not each.is_spare)
        return [each for each in left if each.parent is None or each.parent in self._taken]

    def _with_input(self, call: Call, blob: bytes) -> Iterator[PastCall]:
        node, spec, parent = call.node, call.spec, self.of(call.parent)
        if call.depth == 1:
            yield from filter(None, [self._turn.root])
            return
        ignores_input = spec.via is not None and not node.takes_input
        if parent:
            yield from self._left(parent, node.name, fingerprint(blob))
            # A graph's input_schema may have converted what its first step gets.
            is_graphs_own = spec.via == 0 and self.is_exact(call.parent)
            for each in islice(self._left(parent, node.name), _MOST_COMPARED):
                if ignores_input or (is_graphs_own and each.is_first_step) or self._same(each.input, blob):
                    yield each
        if node.name[0] != "$" and node.name != MODEL_REQUEST and not ignores_input:
            yield from self._left("anywhere", node.name, fingerprint(blob))

    def _left(self, *key: object) -> Iterator[PastCall]:
        queue = self._found_by.get(key, deque())
        while queue and queue[0] in self._taken:
            queue.popleft()
        return (each for each in queue if each not in self._taken)


def _is_code(label: str) -> bool:
    return label.endswith(("code", "method"))


def _code(held: Held) -> list[int]:
    return [mark for label, mark, _ in held if _is_code(label)]


def _holds(held: Held, marks: dict[str, int]) -> bool:
    return all(marks.get(label, mark) == mark for label, mark, _ in held)
