"""A call that came after an undone one keeps its record only if nothing that it rests on has changed.

That is its input, what its callable holds, and the state that it read. So once a turn has made a call that can be
undone, each later call records a digest of the state keys that it reads.
"""

from collections.abc import Iterable, Set
from hashlib import sha256
from itertools import chain

from ratoon.engine.execution import Execution
from ratoon.engine.runnable import CallSpec
from ratoon.ledger.matching import Identity, identity
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import CallStarted, Consulted
from ratoon.ledger.writes import MESSAGES
from ratoon.state.cells import EVERY_KEY, Cells, state_digest
from ratoon.values.codec import NONE
from ratoon.values.sameness import same_value


class Consultations(set[str]):
    """Records each key that a call, or one below it, reads, as it was when the call began. It passes all reads on."""

    def __init__(self, execution: Execution, call: int, spec: CallSpec, known: Iterable[str], outer: set[str] | None):
        super().__init__(known)
        self._execution, self._call, self._cells, self._outer = execution, call, spec.cells, outer

    def add(self, key: str) -> None:
        reads: set[str] | None = self
        while type(reads) is Consultations:  # A loop, since the tree may be deeper than Python's stack.
            reads = reads._note(key)
        if reads is not None:
            reads.add(key)

    def update(self, *groups: Iterable[str]) -> None:
        for key in chain(*groups):
            self.add(key)

    def _note(self, key: str) -> set[str] | None:
        if key not in self and (key[:1] != "$" or key in (MESSAGES, EVERY_KEY)):
            super().add(key)
            self._execution.on_loop(self._record, key)
        return self._outer

    def _record(self, key: str) -> None:
        if not self._execution.halted:
            self._execution.journal.append(Consulted(self._call, [(key, _short_digest(self._cells, key))]))


class Doubts:
    """Owns the records of one parent's children that are in doubt, to be taken once each."""

    def __init__(self, parent: Recorded) -> None:
        self._alike: dict[Identity, list[Recorded]] = {}
        for record in sorted(parent.set_aside, key=lambda each: each.id):
            if record.is_doubted:
                self._alike.setdefault(_kind_of(record.matched_by), []).append(record)

    def take(self, spec: CallSpec, call: CallStarted, from_results: Set[str]) -> Recorded | None:
        """See `Holdings.from_results`."""
        for record in (alike := self._alike.get(_kind_of(call), [])):
            holds_the_same = _holds_the_same(record, call, from_results)
            if holds_the_same and _is_given_the_same(record, spec) and _reads_the_same(record, spec):
                alike.remove(record)
                return record
        return None


def _kind_of(call: CallStarted) -> Identity:
    """The call that led to a step may be a new one, but the way there is the same."""
    return identity(call) if call.via is None else (call.name, call.occurrence)


def _holds_the_same(record: Recorded, call: CallStarted, from_results: Set[str]) -> bool:
    """A long-lived object may have changed meanwhile, which is no reason to do the work twice."""
    old, new = record.matched_by.held or (), call.held or ()
    labels = {label for label, _, tells in (*old, *new) if tells} | from_results
    return record.built_in or {each[:2] for each in old if each[0] in labels} == {
        each[:2] for each in new if each[0] in labels
    }


def _is_given_the_same(record: Recorded, spec: CallSpec) -> bool:
    if spec.via is None or not any(each and each.takes_input for each in (spec.node, spec.node.on_error)):
        return True
    return same_value(record.took or NONE, spec.input) and (spec.upstream is None or spec.input != NONE)


def _reads_the_same(record: Recorded, spec: CallSpec) -> bool:
    if record.consulted is None:  # It began before the code had an undo.
        return not (spec.node.has_context or spec.node.binds) or record.built_in
    return all(_short_digest(spec.cells, key) == digest for key, digest in record.consulted.items())


def _short_digest(cells: Cells, key: str) -> bytes | None:
    """A fingerprint may be the value itself."""
    return None if (digest := state_digest(cells, key)) is None else sha256(digest).digest()
