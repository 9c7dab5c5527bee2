"""Whether a call of a rerun would read other state than its record did.

A recorded result may rest on state as much as on the input: a refund of the `amount` in state is another call once that
is 400. The ledger does not hold the state that each call saw. It does hold every write, so a key has changed if the
rerun wrote what the original did not, or left out or brought forward what it did.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ratoon.engine.call import Call
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.nodes.walker import plan_of
from ratoon.state.cells import Sum, encoded
from ratoon.testing.names import names_in_reach
from ratoon.testing.past import PastCall, PastThread, PastWrite
from ratoon.values.codec import decode
from ratoon.values.fingerprint import fingerprint

Same = Callable[[bytes, bytes], bool]
_EVERY_KEY = "*"


class _Written(NamedTuple):
    at: int
    call: PastCall | None
    """None if it came with a turn."""
    write: PastWrite


class StateChanges:
    """Owns, for one rerun, which of the original's writes it has repeated and which others it has made."""

    def __init__(self, past: PastThread, same: Same) -> None:
        self._same = same
        self._written: dict[str, list[_Written]] = {}
        for turn in past.turns:
            found = [_Written(turn.began, None, write) for write in (*turn.memory, *turn.state)]
            for call in sorted(turn.calls(), key=lambda call: call.ended):
                found += [_Written(call.ended, call, w) for w in call.writes if w.is_own and not call.is_spare]
            for each in found:
                self._written.setdefault(each.write.key, []).append(each)
        self._written.pop(MESSAGES, None)
        self._repeated: set[tuple[PastCall | None, str]] = set()
        self._all_repeated: dict[str, int] = {}
        """By key, how many of its first writes have been."""
        self._last_repeated: dict[str, PastCall] = {}
        self._new: dict[str, set[bytes]] = {}
        self._given_otherwise: dict[int, frozenset[str]] = {}
        """By a running call, the keys that it was handed with other values."""
        self._words: dict[object, set[str]] = {}

    def note_replayed(self, records: Iterable[PastCall]) -> None:
        for record in records:
            for write in record.writes:
                if write.is_own:
                    self._note_repeated(record, write.key)

    def note_running(self, call: Call, record: PastCall | None, has_same_input: bool) -> None:
        keys = set(self._given_otherwise.get(call.start.parent, ()))
        if record:
            keys |= self._other_from_caller(call, record)
        if not has_same_input and call.spec.via is None and (call.node.lays_input_over_state or call.node.fills):
            keys |= _differing_entries(decode(record.input, plain=True) if record else None, call.spec.input)
        if (plan := plan_of(call.node.source)) and plan.is_renamed:  # Its nodes know the keys by other names.
            outer = call.node.binds or self._every_key()
            keys |= {_EVERY_KEY} if record is None or self._any_differs(outer, call, record, keys) else set()
        if keys:
            self._given_otherwise[call.id] = frozenset(keys)

    def note_finished(self, record: PastCall | None, writes: Sequence[Write]) -> list[tuple[str, Any, Any]]:
        """For a call that has run. Returns the keys that it wrote otherwise, each with the old and the new bytes."""
        old: dict[str, list[PastWrite]] = {}
        for each in record.writes if record else ():
            old.setdefault(each.key, []).append(each)
        changes: dict[str, tuple[str, Any, Any]] = {}
        for write in writes:
            before = old.get(write.key, [])
            if not (write.ref or write.key == MESSAGES or any(self._same(each.value, write.blob) for each in before)):
                self._new.setdefault(write.key, set()).add(fingerprint(write.blob))
                changes[write.key] = write.key, before[-1].value if before else None, write.blob
        kept = {write.key for write in writes}
        for key, before in old.items():
            if record and key != MESSAGES and key not in changes and any(each.is_own for each in before):
                if key in kept:
                    self._note_repeated(record, key)
                else:
                    changes[key] = key, before[-1].value, None
        return list(changes.values())

    def is_given_the_same(self, call: Call, record: PastCall) -> bool:
        """As far as its caller and the calls around it go."""
        return not self._other_from_caller(call, record)

    def reads_the_same(self, call: Call, record: PastCall) -> bool:
        if self._other_from_caller(call, record):
            return False
        if not (call.node.binds or call.node.has_context):
            return True
        otherwise = self._given_otherwise.get(call.start.parent, frozenset())
        return not self._any_differs(self._keys_read(call, record, otherwise), call, record, otherwise)

    def _note_repeated(self, record: PastCall, key: str) -> None:
        self._repeated.add((record, key))
        self._last_repeated[key] = record

    def _every_key(self) -> set[str]:
        return {*self._written, *self._new}

    def _other_from_caller(self, call: Call, record: PastCall) -> set[str]:
        if (old := record.given_state) is None:
            return set()
        bound = dict(call.spec.bound or ())
        marks = {key: bound.get(key) or call.spec.written.get(key) for key in old}
        return (bound.keys() - old.keys()) | {k for k, now in marks.items() if not (now and self._same(old[k], now))}

    def _keys_read(self, call: Call, record: PastCall, otherwise: Iterable[str]) -> set[str]:
        """A record leaves out some reads, such as those of totals. So a key that the code mentions counts too."""
        keys = {*call.node.binds, *record.read, *(write.key for write in record.writes if write.updates)}
        if not call.node.has_context or call.node.source is None:
            return keys
        if call.depth <= 2 and record.branch is None and any(each.answer_schema for each in record.children):
            return keys | self._every_key() | {*otherwise}  # None of its reads is on record, and a person has a say.
        function = vars(call.node.source).get("func") or getattr(type(call.node.source), "call", None)
        function = function or type(call.node.source).run
        if (words := self._words.get(code := getattr(function, "__code__", None) or id(call.node.source))) is None:
            words = self._words[code] = names_in_reach(function)
        return keys | (words - {write.key for write in record.writes})

    def _any_differs(self, keys: Iterable[str], call: Call, record: PastCall, otherwise: Iterable[str]) -> bool:
        given = set(otherwise)
        return any(
            key in given or (_EVERY_KEY in given and key in call.cells) or self._differs(key, call, record)
            for key in keys
        )

    def _differs(self, key: str, call: Call, record: PastCall) -> bool:
        written, new = self._written.get(key, []), self._new.get(key)
        if not (written or new) or key in (record.given_state or ()):
            return False
        cell, before = call.cells.get(key), bisect(written, record.began, key=lambda each: each.at)
        last = written[before - 1] if before else None
        if type(cell) is not Sum and not (last and last.write.adds):
            now = None if cell is None else encoded(cell)
            if last and now and self._same(last.write.value, now):
                return False
            if new and now and fingerprint(now) in new:
                return True
            return bool(last and self._is_left_out(last, call, record)) or self._comes_early(key, call, record)
        done = self._all_repeated.get(key, 0)
        while done < before and self._is_repeated(written[done]):
            done = self._all_repeated[key] = done + 1
        is_short = any(self._is_left_out(each, call, record) for each in written[done:before])
        return bool(new) or is_short or self._comes_early(key, call, record)

    def _is_repeated(self, written: _Written) -> bool:
        return written.call is None or (written.call, written.write.key) in self._repeated

    def _is_left_out(self, written: _Written, call: Call, reader: PastCall) -> bool:
        return written.call is not None and not self._is_repeated(written) and _surely_sees(call, reader, written.call)

    def _comes_early(self, key: str, call: Call, reader: PastCall) -> bool:
        writer = self._last_repeated.get(key)
        return writer is not None and 0 < reader.ended < writer.began and _surely_sees(call, reader, writer)


def _surely_sees(call: Call, reader: PastCall, writer: PastCall) -> bool:
    """Not if they are in parallel branches, or in lanes that race. An agent's tools take turns."""
    above_writer = set(writer.upwards())
    for running, record in zip((call, *call.ancestors()), reader.upwards(), strict=False):
        if record.parent in above_writer and (parent := running.parent) and parent.children:
            is_beside_others = running.task is not parent.task or len(parent.children.open) > 1
            if is_beside_others and not (parent.children.graph or record.is_tool):
                return False
            break
    mine, theirs = ((each.parent if each.is_tool and each.parent else each).branch for each in (reader, writer))
    return not (mine and theirs) or f"{mine}.".startswith(f"{theirs}.") or theirs.startswith(f"{mine}.")


def _differing_entries(old: Any, blob: bytes) -> set[str]:
    old, new = (each if isinstance(each, dict) else {} for each in (old, decode(blob, plain=True)))
    return {key for key in {*old, *new} if key not in old or key not in new or old[key] != new[key]}
