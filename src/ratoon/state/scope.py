"""One call's state: what it was given, what it wrote, and what its children handed back.

Writes stand in the order of the calls that made them, not the order in which those finished, so a child
that ends late is slotted in before its faster successors. Values are read as private copies, and a copy
that was changed in place counts as a write.
"""

import sys
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from types import FrameType
from typing import Any
from zlib import crc32

from rpds import HashTrieMap

from ratoon.errors import UsageError
from ratoon.ledger.records import Bound, Change, CodePlace
from ratoon.ledger.writes import MESSAGES, UNSET, Write
from ratoon.state.cells import EMPTY, EVERY_KEY, Cell, Cells, Given, encoded, is_input, is_only_input, public_keys
from ratoon.state.changes import Changes, Repeats, Unexamined, changes_among
from ratoon.state.chat_messages import holds_changes, is_add_messages
from ratoon.state.code_places import Stack, where
from ratoon.state.loans import Loan
from ratoon.state.memory import MemoryUse
from ratoon.state.narrowing import widened
from ratoon.state.schema import Schema, applied
from ratoon.state.totals import (
    AMOUNTS,
    as_count,
    check_is_increment,
    increment_like,
    is_augmented_assignment,
    marked,
    with_own_item,
)
from ratoon.values.codec import SCALARS, Encoder, decode, encode
from ratoon.values.conversion import Converter
from ratoon.values.copies import copy_of
from ratoon.values.fingerprint import fingerprint
from ratoon.values.packing import pack
from ratoon.values.sameness import bound_mark


class Scope(MutableMapping[str, Any]):
    """`ctx.state`. Owns one call's writes, and the copies of values that it has lent to the call's code."""

    # Without slots, `ctx.state.key = value` would be taken, and lost.
    __slots__ = (
        "_cells", "_changes", "_clock", "_depth", "_encoder", "_is_listed", "_latest", "_lent", "_memory", "_narrowed",
        "_observed", "_open", "_outdated", "_path", "_reads", "_recent", "_repeats", "_schema", "_settled",
        "_signature", "_times_set", "_totals", "_unexamined", "_unsigned", "_updated", "written",
    )  # fmt: skip

    def __init__(
        self,
        cells: Cells,
        schema: Schema,
        encoder: Encoder,
        path: str,
        depth: int = 0,
        reads: set[str] | None = None,
        memory: MemoryUse | None = None,
    ) -> None:
        self._memory, self._is_listed = memory, False
        self._times_set: HashTrieMap[str, Any] = EMPTY
        self._schema, self._encoder, self._path, self._depth = schema, encoder, path, depth
        self._reads = reads  # For a cache, the keys that the result may depend on.
        self._clock = 0  # Counts the calls and writes made so far.
        self._open: dict[object, int] = {}  # The children that may still slot writes in, with when each was called.
        self._signature = 0
        self._recent: list[tuple[int, Sequence[Write]]] = []
        self._cells = [cells]  # Before the recent writes, and then after each, as far as it was needed.
        self._settled: dict[object, Write] = {}
        self._latest: dict[str, tuple[int, Write]] = {}
        self._lent: dict[str, Loan] = {}
        self._outdated: dict[str, Loan] = {}  # For keys that a child has written since.
        self._observed: dict[str, Cell | None] = {}  # What it found under each key that it read before writing it.
        self._updated: dict[str, int] = {}  # When each key was last changed by somebody who had read it.
        self._totals: dict[str, list[Any]] = {}  # What it first and last read from each key that has a reducer.
        self._narrowed: dict[str, tuple[Any, Any]] = {}  # What an annotation that dropped fields made, and of what.
        self.written: HashTrieMap[str, Any] = EMPTY  # A mark for each of its own writes, as `shown_to` last saw it.
        self._repeats: Repeats | None = None
        self._changes: Changes | None = None
        self._unexamined: Unexamined = []
        self._unsigned: list[Write] = []

    def __getitem__(self, key: str) -> Any:
        if (value := self.read(key, None)) is UNSET:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any, made_at: Stack | None = None) -> None:
        schema = self._schema
        key = schema.aliases.get(key, key) if schema.aliases else key
        if type(key) is str and ":" in key and self._memory:
            if (held := self.cell(key)) is None and self._is_listed:  # A copy of the state showed that it is unset.
                self._memory.note_read(key, self._path)
            self._times_set = self._times_set.insert(key, times := self._times_set.get(key, 0) + 1)
            self._memory.note_write(key, value, held, schema.fields.get(key), self._path, times, sys._getframe(1))
        loan = self._lent.pop(key, self._outdated.pop(key, None)) if self._lent or self._outdated else None
        is_in_place = loan is not None and value is loan.value
        if loan and self._changes is None and (write := self._write_edits(key, value, loan)):
            self._lent[key] = loan
        else:
            whole = widened(value, *self._narrowed[key]) if key in self._narrowed else value
            stored = schema.checked(key, whole, self._path, self.cell)
            write = schema.write_checked(key, stored, self._path, self._encoder.encode, self.cell)
            if write.adds:
                self._check_increment(key, value, loan, sys._getframe(1))
                if self._changes is not None:
                    stack = where(sys._getframe(1), made_at)
                    if self._repeats and self._repeats.takes(write, stack):
                        return self._note_repeat(write)
                    self._changes.stacks[write.mark] = stack
            else:
                if self._changes is not None:
                    stack = where(sys._getframe(1), made_at, is_in_place) if key in self._observed else ()
                    if (once := self._once(self._changes, write, value, whole, stack)) is None:
                        return None
                    write, stored = once, stored if once is write else UNSET
                # An amount of memory is read afresh, so that the next addition is counted from this value.
                is_lent = type(value) not in SCALARS and not (":" in key and isinstance(value, AMOUNTS))
                if is_lent and (stored is value or is_in_place):
                    self._lent[key] = Loan.of_written(value, write, UNSET if stored is value else copy_of(value))
        if self._changes is None and (write.adds or key in self._observed):
            before = None if write.adds else self.cell(key)
            self._unexamined.append((write, before, where(sys._getframe(1), made_at, is_in_place)))
        self._clock += 1
        if not write.adds and key in self._observed and self._changes_what_was_read(write):
            write.is_update, self._updated[key] = True, self._clock
        self._unsigned.append(write)
        self._latest[key] = self._clock, write
        self._recent.append((self._clock, (write,)))
        return None

    def _write_edits(self, key: str, value: Any, loan: Loan) -> Write | None:
        if (field := self._schema.field(key, self._path)).reducer:
            return None
        return loan.write_edits(
            value, field.convert, self._encoder, partial(Write, key, by=self._path, rule=field.rule)
        )

    def _check_increment(self, key: str, value: Any, loan: Loan | None, writer: FrameType) -> None:
        if is_add_messages(reducer := self._schema.field(key, self._path).reducer):  # It replaces what it has.
            if loan and loan.is_changed() and not holds_changes(value, loan.value, loan.cell.value):
                raise self._changed_in_place(key, value)
        elif loan and (value is loan.value or loan.is_changed()):
            raise self._changed_in_place(key, value)
        elif key in self._totals and reducer:
            is_augmented = is_augmented_assignment(writer)
            for total in self._totals[key]:
                check_is_increment(value, total, reducer, key, self._path, is_augmented=is_augmented)
        if loan:
            loan.end()

    def _note_repeat(self, write: Write) -> None:
        """It is not made again, but the node's children must keep the identities that they had."""
        self._clock += 1
        self._unsigned.append(write)

    def _once(self, changes: Changes, write: Write, value: Any, whole: Any, stack: Stack) -> Write | None:
        """The write without what the node did before its RequestInput. None if that is all of it."""
        kept, first = self._without_repeats(changes, write, whole, stack)
        if kept is whole and first is None:
            return write
        key, cell, is_held = write.key, self.cell(write.key), type(value) is list and value is whole
        if is_held:  # The code may go on appending to it.
            length = len(cell.value or ()) if cell else 0
            value[length:] = copy_of(kept[length:])
        if first is None:
            return self._schema.write(key, kept, self._path, self._encoder.encode, self.cell)
        self._note_repeat(Write(key, encode(first)))
        if is_held and cell:
            self._lent[key] = Loan(value, cell)
        return None

    def _without_repeats(self, changes: Changes, write: Write, value: Any, stack: Stack) -> tuple[Any, Any]:
        if write.key not in self._observed or is_only_input(cell := self.cell(write.key)):
            changes.overwrite(write.key)
            return value, None
        now = value if isinstance(value, AMOUNTS) else write.value
        kept, first = changes.without_repeats(write.key, cell and cell.value, now, stack)
        return value if first is None and (kept is now or type(kept) not in (str, list, tuple)) else kept, first

    def __delitem__(self, key: str) -> None:
        raise UsageError(f"{self._path} cannot delete the state key {key!r}. Write `ctx.state[{key!r}] = None`.")

    def __contains__(self, key: object) -> bool:
        if self._reads is not None and isinstance(key, str):
            self._reads.add(key)
        self._is_memory_read(key)
        if key in self.cells():
            return True
        if isinstance(key, str):
            self._observe(key, None)
        return False

    def __iter__(self) -> Iterator[str]:
        if self._reads is not None:
            self._reads.add(EVERY_KEY)
        self._is_listed = True
        return iter(public_keys(self.cells()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.to_dict())

    def get(self, key: str, default: Any = None) -> Any:
        self._note_default(key, default)
        if (value := self.read(key, None)) is not UNSET:
            return value
        return as_count(default, key) if self._is_memory_read(key) else default

    def _note_default(self, key: str, default: object) -> None:
        if type(key) is str and ":" in key and self._memory and self.cell(key) is None:
            self._memory.note_default(key, default, self._path)

    def _is_memory_read(self, key: object) -> bool:
        return type(key) is str and ":" in key and self._memory is not None and self._memory.note_read(key, self._path)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if self.cell(key) is None:
            self._observed.pop(key, None)
            self._note_default(key, default)
            self[key] = as_count(default, key) if self._is_memory_read(key) else default
            self._mark_as_default(key)
            self._observed[key] = self.cell(key)  # Parallel defaults agree, but a change to one is an update.
        return self[key]

    def _mark_as_default(self, key: str) -> None:
        if latest := self._latest.get(key):
            latest[1].never_updates = True

    def cell(self, key: str) -> Cell | None:
        return self.cells().get(key)

    def cells(self) -> Cells:
        """The state as it stands."""
        known = self._cells
        if self._recent:
            for _, writes in self._recent[len(known) - 1 :]:
                known.append(applied(known[-1], writes, self._schema))
            if not self._open:
                self._settle()
                del known[:-1]
        return known[-1]

    def read(self, key: str, convert: Converter | None) -> Any:
        """This call's own copy of a value, or `UNSET`. It stays the same object until the key is written."""
        if self._reads is not None:
            self._reads.add(key)
        cell = (self.cells() if self._recent else self._cells[-1]).get(key)
        if self._latest or key in self._observed:
            self._observe(key, cell)
        else:
            self._observed[key] = cell
        is_memory = type(key) is str and ":" in key and self._is_memory_read(key)
        if cell is None:
            return UNSET
        if (loan := self._lent.get(key)) is not None:
            if loan.cell is cell:
                return loan.value
            self._end_loan(key)
        value, loan = cell.value if type(cell) is Write and not cell.spares else UNSET, None
        if type(value) not in SCALARS or not (convert is None or convert.takes_as_it_is(value)):
            value = (loan := Loan.of(cell, convert)).value
            if loan.converted and loan.converted.has_lost_fields:
                self._narrowed[key] = loan.converted.value, cell.value
        if (field := self._schema.fields.get(key)) and field.reducer and not is_input(cell):
            total = marked(with_own_item(value), frozenset([key]))
            self._totals[key] = [*self._totals.get(key, ())[:1], loan.as_read if loan and total is value else total]
            value = total
        elif self._changes is not None:
            value = self._changes.traced(key, value)
        if is_memory and not (field and field.reducer):
            value = as_count(value, key)
        if loan is not None and loan.hand_out(value):
            self._lent[key] = loan
        return value

    def _observe(self, key: str, cell: Cell | None) -> None:
        if key not in self._observed or is_input(self._observed[key]):
            latest = self._latest.get(key)
            if latest is None or latest[1].by != self._path:  # To read back one's own write is to learn nothing.
                self._observed[key] = cell

    def _changes_what_was_read(self, write: Write) -> bool:
        if type(cell := self._observed[write.key]) is Write:
            return not (write.never_updates or write.restates(cell.blob))
        if write.never_updates or is_only_input(cell):
            return False
        return cell is None or not write.restates(encoded(cell))

    def keys_read(self) -> Iterator[str]:
        """Those that it or its children read, where a change by somebody else would be an update."""
        for key, cell in self._observed.items():
            if key not in self._updated and key not in self._totals and key != MESSAGES and not is_only_input(cell):
                yield key

    def read_by_child(self, keys: Iterable[str], cells: Cells) -> None:
        for key in keys:
            self._observe(key, cells.get(key))

    def open_child(self, child: object) -> None:
        self._open[child] = self._clock = self._clock + 1

    def move_to_now(self, child: object) -> None:
        """A replay has held the child back until its turn, so its writes stand where they did the first time."""
        if child in self._open:
            self.open_child(child)

    def close_child(self, child: object, writes: Sequence[Write]) -> None:
        began = self._open.pop(child)
        if writes:
            self._receive(began, writes)

    def expect_again(self, earlier: Sequence[Write], places: Mapping[int, CodePlace]) -> None:
        """These writes are in its state already, from before a RequestInput."""
        self._repeats = Repeats(earlier, places)

    def note_changes(self, earlier: Sequence[Change]) -> None:
        """For a node that may run again after a RequestInput. It made the `earlier` changes before one."""
        self._changes = Changes(earlier)

    def changes(self) -> Changes:
        """For a body that has ended with a RequestInput."""
        return self._changes or changes_among(self._unexamined)

    def add(self, writes: Sequence[Write]) -> None:
        """Writes that count as made now."""
        self._receive(self._clock, writes)

    def _receive(self, began: int, writes: Sequence[Write]) -> None:
        self._clock += 1
        writes = self._repeats.new_among(writes) if self._repeats else writes
        for write in writes:
            if write.key in self._lent:
                self._outdate(write.key)
            if not write.adds:
                if (latest := self._latest.get(write.key)) and latest[0] > began:
                    latest[1].check_agrees(write, write.is_update or self._updated.get(write.key, 0) > began)
                if write.is_update:
                    self._updated[write.key] = self._clock
                elif write.key in self._observed and self._changes_what_was_read(write):
                    self._updated.setdefault(write.key, 0)  # This call read it, which is nothing to other children.
                self._narrowed.pop(write.key, None)
                if self._changes is not None:
                    self._changes.overwrite(write.key)
            self._latest[write.key] = self._clock, write
        at = bisect(self._recent, began, key=lambda entry: entry[0])
        self._recent.insert(at, (began, writes))
        del self._cells[at + 1 :]

    def _outdate(self, key: str) -> None:
        loan, older = self._lent[key], self._outdated.pop(key, None)
        self._keep_change(key)
        self._outdated[key] = self._lent.pop(key, loan)
        if older:
            older.end(has_just_looked=False)

    def writes(self) -> list[Write]:
        """Ends the scope. All that was written, in order, without values that were overwritten."""
        for key in list(self._lent) if self._lent else ():
            self._end_loan(key)
        while self._outdated:
            key, loan = self._outdated.popitem()
            if not self._is_input(loan.cell) and loan.is_changed():
                raise UsageError(
                    f"{self._path} changed its copy of the state key {key!r} after a child wrote to that key, so "
                    f"the change would be lost. Read `ctx.state[{key!r}]` again after the call, or assign to it."
                )
            loan.end()
        if len(self._recent) == 1 and not self._settled and len(only := self._recent[0][1]) == 1:
            writes = [*only]
        else:
            self._settle()
            writes = list(self._settled.values())
        for at, write in enumerate(writes) if self._updated else ():
            if not write.is_update and write.key in self._updated:
                writes[at] = write.as_update()
        return writes

    def obey_validators(self) -> None:
        """Checks the state as a whole, if it was written to. What a validator changes is this call's write."""
        for key in list(self._lent):
            self._end_loan(key)
        if self._latest:
            self.update(self._schema.validated(self.cells(), self._path))

    def rewritten(self, entries: Iterable[Sequence[Any]], *, is_use_noted: bool = False) -> list[Write]:
        """Writes that were made elsewhere, each beginning as `Write.entry` does, checked as this call's own."""
        if is_use_noted:
            self._memory = None
        for key, blob, *rest in entries:
            if is_update := any(rest[2:]):
                self._is_memory_read(key)  # First, since to read back what the turn has set is no read.
            self[key] = decode(blob)
            if is_update:
                self._updated[key] = self._clock
            elif 0 < len(rest) < 3:
                self._mark_as_default(key)
        return self.writes()

    def so_far(self) -> list[Write]:
        """The same while the call goes on, without what it has changed in place."""
        return [*self._settled.values(), *(write for _, writes in self._recent for write in writes)]

    def shown_to(self, binds: Iterable[str], reads_more: bool) -> tuple[Bound | None, int]:
        """What a child's identity takes from this state.

        First, what this call itself wrote to the keys that the child binds. Second, a checksum of the other
        writes that the child may see. Those can depend on timing, so they only tell identical calls apart.
        """
        if not self._latest and not self._lent and not self._unsigned:
            return None, 0
        for key in list(self._lent) if reads_more else binds:
            if key in self._lent:
                self._keep_change(key)
        for write in self._unsigned:
            self._sign(write)
        self._unsigned.clear()
        bound = tuple((key, self.written[key]) for key in binds if key in self.written)
        others = [latest[1].ref for key in binds if (latest := self._latest.get(key)) and latest[1].ref]
        return bound or None, crc32(pack(others), self._signature if reads_more else 0)

    def _sign(self, write: Write) -> None:
        key = write.key
        if (before := self.written.get(key)) is not None:
            self._signature ^= crc32(pack((key, fingerprint(before))))
        self.written = self.written.insert(key, mark := bound_mark(write.blob, before if write.adds else None))
        self._signature ^= crc32(pack((key, fingerprint(mark))))

    def _settle(self) -> None:
        for _, writes in self._recent:
            for write in writes:
                self._settled[write if write.adds else write.key] = write
        self._recent.clear()

    def _keep_change(self, key: str) -> None:
        loan = self._lent[key]
        if not self._is_input(loan.cell) and loan.is_changed():
            if self._schema.field(key, self._path).reducer:
                raise self._changed_in_place(key, loan.value)
            self[key] = loan.value

    def _end_loan(self, key: str) -> None:
        self._keep_change(key)
        if loan := self._lent.pop(key, None):
            loan.end()

    def _is_input(self, cell: Cell) -> bool:
        return type(cell) is Given and cell.input_at == self._depth

    def _changed_in_place(self, key: str, total: Any) -> UsageError:
        return UsageError(
            f"{self._path} changed the state key {key!r} in place or wrote it back whole, but the key has a "
            f"reducer. Write only what is new: `ctx.state[{key!r}] = {increment_like(total)}`."
        )
