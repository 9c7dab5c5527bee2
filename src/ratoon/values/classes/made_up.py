"""The values that a factory such as `uuid4` has given to objects that were stored before their class had the field.

They are noted, so that a call which is given such an object is not taken for a new one.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias

MadeUp: TypeAlias = tuple[str, str]
"""The field's name, and the value's repr."""

_MOST_NOTED = 100_000
noted: dict[MadeUp, bool] = {}
"""The latest, and whether each *lasts*: it is on record, and so will be the same at the next reading."""
collected: ContextVar[list[MadeUp] | None] = ContextVar("collected", default=None)


def note(name: str, value: Any) -> None:
    if (found := collected.get()) is not None:
        found.append((name, repr(value)))
    else:
        noted.setdefault((name, repr(value)), False)
        _forget_oldest()


def note_lasting(values: Iterable[MadeUp]) -> None:
    _forget_oldest()
    noted.update(dict.fromkeys(values, True))


def lasts(name: str, value: Any) -> bool | None:
    """None if it was not made up."""
    return noted.get((name, repr(value)))


def _forget_oldest() -> None:
    if len(noted) > _MOST_NOTED:
        for old in list(noted)[: _MOST_NOTED // 2]:
            noted.pop(old, None)
