"""A model or a dataclass where another type is wanted: the plain data that may stand for it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ratoon.values.classes.annotations import adapter_for
from ratoon.values.json.outward import fields_of, has_fields, objects_in


def lookalikes_of(value: Any, wanted: frozenset[str]) -> Iterator[Any]:
    """Best first. `wanted` has the names of the fields of the classes in the wanted type.

    A field that its own class excludes may fill a field of that name. A dict gets what the class would give out.
    """
    if next(objects_in(value), None) is None:
        return

    def by_field(each: Any) -> Any:
        if getattr(each, "__pydantic_root_model__", False):
            return each.root
        named = {name: item for name, item in fields_of(each).items() if name in wanted}
        return _dumped(each) | named if named else each

    def as_given_out(each: Any) -> Any:
        dumped = _dumped(each)
        # A class whose fields all have defaults would take any object at all.
        return each if wanted and isinstance(dumped, dict) and wanted.isdisjoint(dumped) else dumped

    for open_object in (by_field, as_given_out) if wanted else (as_given_out,):
        with suppress(TypeError, ValueError):  # Its class cannot write it.
            yield _opened(value, open_object)


def _dumped(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else adapter_for(type(value)).dump_python(value)


def _opened(value: Any, open_object: Callable[[Any], Any]) -> Any:
    """With each outermost object opened."""
    if has_fields(value):
        return open_object(value)
    if isinstance(value, dict):
        return {key: _opened(item, open_object) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_opened(item, open_object) for item in value)
    return value
