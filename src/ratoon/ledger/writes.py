"""The state of a paused turn. A turn may pause a thousand times, so each pause stores only what is new."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ratoon.ledger.records import literal
from ratoon.state.cells import Write


class Progress(NamedTuple):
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
        return kept, tuple(self.values.keys() - now.values.keys()), literal([*fresh, *now.increments[kept:]])

    def changed(self, kept: int, dropped: Iterable[str], writes: Sequence[Write]) -> "Progress":
        values = self.values | {write.key: write for write in writes if not write.adds}
        for key in dropped:
            del values[key]
        return Progress(self.increments[:kept] + [write for write in writes if write.adds], values)


def _same(old: Write | None, new: Write) -> bool:
    return old is not None and old.key == new.key and old.blob == new.blob
