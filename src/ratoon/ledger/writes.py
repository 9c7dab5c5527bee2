"""Writes to a workflow's state, and how records hold them."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple
from zlib import adler32

from ratoon.errors import StateConflict
from ratoon.ledger.records import StoredWrites
from ratoon.values.classes.labels import MASK, shown_by
from ratoon.values.classes.shapes import Rule
from ratoon.values.codec import decode
from ratoon.values.fingerprint import CONTAINERS, brief
from ratoon.values.json.outward import readable
from ratoon.values.sameness import same_value

UNSET: Any = object()
MESSAGES = "$messages"
"""The key under which agents keep the conversation. It appends, fits every schema and is not listed."""
ARGUMENTS = "$arguments"
"""The key under which one call finds a mapping input that may fill its parameters. It is not listed either."""
MEMORY = ("user:", "app:")
"""Keys that begin so are shared with other threads. They fit every schema, and cross every boundary."""
TEMPORARY = "temp:"
"""Keys that begin so last for one turn. They fit every schema too."""
PREFIXES = (*MEMORY, TEMPORARY)
_marks = count()


class _Unflagged(tuple[int, int]):
    """Where the ledger holds a write's value, but not that it is an update."""


class Write:
    """One write to one key: its new value or, if `adds`, an increment for its reducer."""

    __slots__ = ("_value", "adds", "blob", "by", "is_update", "key", "mark", "never_updates", "ref", "rule", "spares")

    def __init__(
        self, key: str, blob: bytes, adds: bool = False, by: str = "", value: Any = UNSET, rule: Rule | None = None
    ) -> None:
        self.key, self.blob, self.adds, self.by = key, blob, adds, by
        self.is_update = False
        """Whether its writer had read the key and changed it, so that no parallel write may stand beside it."""
        self.never_updates = False
        """Whether no earlier read makes it an update: `setdefault` made it, or format 1, which may have merged it."""
        self.rule = rule
        """What the state_schema lets a reader without the app show of it, if not all."""
        self.ref: tuple[int, int] | None = None
        """Where the ledger holds it, so that a parent's record points there instead of repeating it."""
        self.mark = next(_marks)
        """Stands for this write where its value need not be kept."""
        self.spares: list[Any] | None = None
        """Copies of its value that can be lent again."""
        self._value = value

    @classmethod
    def read(cls, entry: Sequence[Any], by: str = "") -> "Write":
        write = cls(entry[0], entry[1], entry[2], by, UNSET, *entry[3:4])
        write.is_update, write.never_updates = (entry[4], False) if len(entry) > 4 else (False, True)
        return write

    def as_update(self) -> "Write":
        """For a write that turns out to rest on a read by its writer's caller, or by an earlier step."""
        if self.is_update:
            return self
        made = Write(self.key, self.blob, self.adds, self.by, self._value, self.rule)
        made.is_update, made.ref, made.spares = True, self.ref and _Unflagged(self.ref), self.spares
        return made

    @property
    def value(self) -> Any:
        if self._value is UNSET:
            self._value = decode(self.blob)
        return self._value

    def replace_value(self, blob: bytes) -> None:
        """For one that was just read from the ledger."""
        self.blob, self._value = blob, UNSET

    def take_value_from(self, other: "Write") -> None:
        """Spares decoding it, if the other has the same bytes."""
        if self._value is UNSET and self.blob == other.blob:
            self._value = other._value

    def entry(self) -> tuple[Any, ...]:
        if not (self.adds or self.never_updates):
            return self.key, self.blob, self.adds, self.rule, self.is_update
        return (self.key, self.blob, self.adds) if self.rule is None else (self.key, self.blob, self.adds, self.rule)

    def shown(self, *, plain: bool = True) -> dict[str, Any]:
        """Its key and value, or nothing if the key is excluded. Unless `plain`, the reader hides it itself."""
        if not plain:
            return {self.key: readable(self.blob)}
        return shown_by({self.key: self.rule}, {self.key: decode(self.blob, plain=True)})

    def has_value(self, blob: bytes) -> bool:
        if self.blob == blob:
            return True
        if type(self.blob) is type(blob) is bytes and self.blob[0] not in CONTAINERS and blob[0] not in CONTAINERS:
            return False
        return same_value(self.blob, blob)

    def restates(self, blob: bytes) -> bool:
        """`has_value` for a value that was just read, which has nearly always been changed. Mere reordering of a set
        or a dict keeps the number of bytes and their sum, so most changes show without decoding."""
        if self.blob == blob:
            return True
        return len(self.blob) == len(blob) and _byte_sum(self.blob) == _byte_sum(blob) and self.has_value(blob)

    def check_agrees(self, other: "Write", is_update: bool) -> None:
        """Two parallel writes to one key may stand only if they are the same, and neither side made an update."""
        if not self.has_value(other.blob):
            mine, theirs = (brief(next(iter(write.shown().values()), MASK)) for write in (self, other))
            raise StateConflict(
                f"{self.by} wrote {mine} and {other.by} wrote {theirs} to the state key {self.key!r}, in "
                f"parallel. Use two keys, or give the key a reducer in the state_schema: "
                f"`{self.key}: Annotated[list, operator.add]`."
            )
        if is_update:
            kind = type(self.value).__name__ if type(self.value) in (int, float, str) else "list"
            raise StateConflict(
                f"{self.by} and {other.by} wrote to the state key {self.key!r} in parallel, and it was read before "
                "it was changed, so an update would be lost though the values are equal. Give the key a reducer in "
                f"the state_schema, `{self.key}: Annotated[{kind}, operator.add]`, and write only the increment."
            )


def _byte_sum(blob: bytes) -> int:
    return adler32(bytes(blob)) & 0xFFFF


def with_updates_stored(writes: Sequence[Write]) -> Sequence[Write]:
    """For a call whose writes may yet meet parallel ones: its record must say which are updates."""
    for write in writes:
        if type(write.ref) is _Unflagged:
            write.ref = None
    return writes


def stored(writes: Sequence[Write]) -> StoredWrites:
    """As a record holds them: `Write.entry`, or `(seq, index)` for one that an earlier record holds."""
    return tuple([(*write.ref,) if write.ref else write.entry() for write in writes])


def stored_at(writes: Sequence[Write], seq: int) -> StoredWrites:
    """The same, for the `Wrote` record at `seq`, to which later records can point."""
    entries: list[Any] = []
    for write in writes:
        entries.append((*write.ref,) if write.ref else write.entry())
        write.ref = write.ref or (seq, len(entries) - 1)
    return tuple(entries)


def compacted(writes: Iterable[Write]) -> list[Write]:
    """Without values that are overwritten."""
    kept: dict[object, Write] = {}
    for write in writes:
        before = kept.get(key := write if write.adds else write.key)
        kept[key] = write.as_update() if before and before.is_update else write
    return list(kept.values())


class Progress(NamedTuple):
    """The state of a paused turn. A turn may pause a thousand times, so each pause stores only what is new."""

    increments: list[Write]
    values: dict[str, Write]

    def writes(self) -> list[Write]:
        return [*self.values.values(), *self.increments]

    def changes(self, writes: Sequence[Write]) -> tuple[int, tuple[str, ...], tuple[Any, ...]]:
        """What leads from here to `writes`: how many increments stay, the keys that go, and the new writes."""
        now = Progress([], {}).changed(0, (), writes)
        kept = 0
        for old, new in zip(self.increments, now.increments, strict=False):
            if not _same(old, new):
                break
            kept += 1
        fresh = [write for key, write in now.values.items() if not _same(self.values.get(key), write)]
        return kept, tuple(self.values.keys() - now.values.keys()), stored([*fresh, *now.increments[kept:]])

    def changed(self, kept: int, dropped: Iterable[str], writes: Sequence[Write]) -> "Progress":
        values = self.values | {write.key: write for write in writes if not write.adds}
        for key in dropped:
            del values[key]
        return Progress(self.increments[:kept] + [write for write in writes if write.adds], values)


def _same(old: Write | None, new: Write) -> bool:
    return old is not None and old.key == new.key and old.blob == new.blob
