"""The defaults that old objects get for new fields.

The trap is a factory such as `uuid4`: it gives an old object another value each time that it is read. Those
values are noted here, so that a call is not taken for a different one because of them.
"""

from copy import deepcopy
from dataclasses import MISSING
from functools import lru_cache
from typing import Any

from ratoon.values.classes.shapes import Declared, Shape

_MOST_NOTED = 100_000
made_up: dict[tuple[str, str], None] = {}
"""The latest such values: the field's name, and the value's repr."""


def has_default(field: Declared) -> bool:
    return field.factory is not None or field.default is not MISSING


def default_of(field: Declared, others: dict[str, Any]) -> Any:
    if field.factory is None:
        return deepcopy(field.default) if field.info else field.default
    return field.factory(others) if _takes_data(field) else field.factory()


def _takes_data(field: Declared) -> bool:
    return bool(getattr(field.info, "default_factory_takes_validated_data", False))


@lru_cache(1024)
def varies(shape: Shape, name: str) -> bool:
    """Whether a field's default may be another each time. Two readings of a clock can be equal, so this is wary."""
    field = shape.fields.get(name) or shape.private.get(name)
    if field is None or field.factory is None:
        return False
    if _takes_data(field):
        return True
    first = field.factory()
    is_immutable = type(first).__hash__ is not None and not isinstance(first, tuple | frozenset)
    return (is_immutable and bool(first)) or repr(first) != repr(field.factory())


def note_default(shape: Shape, name: str, value: Any) -> None:
    if varies(shape, name):
        made_up[name, repr(value)] = None
        if len(made_up) > _MOST_NOTED:
            for old in list(made_up)[: _MOST_NOTED // 2]:
                made_up.pop(old, None)


def is_made_up(name: str, value: Any) -> bool:
    return (name, repr(value)) in made_up
