"""State that a caller wrote and its child read is a part of the child's identity, so such reads go on record."""

from collections.abc import Iterable
from itertools import chain

from ratoon.engine.execution import Execution
from ratoon.ledger.matching import Written
from ratoon.ledger.records import Bound, StateRead


class CallerReads(set[str]):
    """Records each of the caller's own writes the first time that it is read, and passes all reads on."""

    def __init__(self, execution: Execution, call: int, written: Written, known: Bound, outer: set[str] | None) -> None:
        super().__init__(key for key, _ in known)
        self._execution, self._call, self._written, self._outer = execution, call, written, outer
        self._is_urgent = False

    def commit_each(self) -> None:
        """The call has its key and may act, so what tells it from another must outlive a crash."""
        if not self._is_urgent and self:
            self._execution.commit_now()
        self._is_urgent = True

    def add(self, key: str) -> None:
        if self._outer is not None:
            self._outer.add(key)
        if key not in self and key in self._written:
            super().add(key)
            self._execution.on_loop(self._record, ((key, self._written[key]),))
            if self._is_urgent:
                self._execution.commit_now()

    def update(self, *groups: Iterable[str]) -> None:
        for key in chain(*groups):
            self.add(key)

    def _record(self, values: Bound) -> None:
        if not self._execution.halted:
            self._execution.journal.append(StateRead(self._call, values))
