"""Models, dataclasses and NamedTuples, taken apart and put together again.

While a class keeps its shape, an object is rebuilt without `__init__` or any validator: those ran when it was
made, and may not be safe to run twice. Otherwise its fields go through `upgrades` first.
"""

import dataclasses
from functools import cached_property
from typing import Any

from ratoon.values.classes.labels import Label
from ratoon.values.classes.shapes import Shape, is_dataclass, is_model, is_named_tuple
from ratoon.values.classes.upgrades import Contents, upgraded, with_private_defaults


def split_model(value: Any) -> tuple[Any, ...]:
    held = value.__dict__
    fields = {name: held[name] for name in value.__pydantic_fields__ if name in held}
    unset = [name for name in fields if name not in value.__pydantic_fields_set__]
    return fields, unset or None, value.__pydantic_extra__, value.__pydantic_private__


def build_model(label: Label, fields: dict[str, Any], unset: list[str] | None, extra: Any, private: Any) -> Any:
    shape = label.shape(fields)
    cls = shape.cls
    if label.digest != shape.digest or len(fields) != len(shape.fields) or not hasattr(cls, "model_config"):
        label.cls(is_model, "pydantic model", fields)
        fields, unset, extra, private = upgraded(shape, label.digest, Contents(fields, unset, extra, private))
    if shape.private or private:
        private = with_private_defaults(shape, fields, private)
    value = object.__new__(cls)
    object.__setattr__(value, "__dict__", fields)
    given = set(fields).difference(unset or ()).union(extra or ()) if unset or extra else set(fields)
    object.__setattr__(value, "__pydantic_fields_set__", given)
    if not cls.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_extra__", extra)
    if private is not None or not cls.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_private__", private)
    return value


def show_model(label: Label, fields: dict[str, Any], unset: Any, extra: Any, private: Any) -> Any:
    return label.shown(fields | extra if extra else fields)


def split_dataclass(value: Any) -> tuple[Any, ...]:
    cls = type(value)
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    others = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in fields and not name.startswith("__")
        if not isinstance(getattr(cls, name, None), cached_property)
    }
    return (fields | others, list(others)) if others else (fields,)


def build_dataclass(label: Label, fields: dict[str, Any], others: list[str] | None = None) -> Any:
    extra = {name: fields.pop(name) for name in others or ()}
    cls, shape = label.cls(is_dataclass, "dataclass", fields), label.shape(fields)
    if label.digest != shape.digest:
        if not label.digest:
            extra = {name: fields.pop(name) for name in _unmarked_attributes(shape, fields)}
        fields, _, extra, _ = upgraded(shape, label.digest, Contents(fields, None, extra, None))
    value = object.__new__(cls)
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    if extra:
        vars(value).update(extra)
    return value


def _unmarked_attributes(shape: Shape, stored: dict[str, Any]) -> list[str]:
    """Format 1 puts other attributes after the fields, where they look like fields that the class has lost."""
    last = max((at for at, name in enumerate(stored) if name in shape.fields), default=-1)
    unknown = list(stored)[last + 1 :] if shape.cls.__dictoffset__ else []
    if not unknown or (stored.keys() >= shape.fields.keys() and not shape.is_pydantic):
        return unknown
    methods = [each for base in shape.cls.__mro__ for each in vars(base).values() if hasattr(each, "__code__")]
    mentioned = {name for each in methods for name in (*each.__code__.co_names, *each.__code__.co_consts)}
    return [name for name in unknown if name in mentioned or name[0] == "_" or shape.config.get("extra") == "allow"]


def show_dataclass(label: Label, fields: dict[str, Any], others: list[str] | None = None) -> Any:
    hidden = (others or ()) if label.digest else [name for name in fields if name.startswith("_")]
    return label.shown({name: item for name, item in fields.items() if name not in hidden})


def build_named_tuple(label: Label, fields: dict[str, Any]) -> Any:
    cls, shape = label.cls(is_named_tuple, "NamedTuple", fields), label.shape(fields)
    if label.digest != shape.digest:
        fields = upgraded(shape, label.digest, Contents(fields, None, None, None)).fields
    return tuple.__new__(cls, [fields[name] for name in cls._fields])
