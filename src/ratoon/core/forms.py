"""How each type that msgpack lacks is taken apart and put together again.

A form has a code, which is part of the stored format. Objects are rebuilt without calling `__init__` or
any validator: those ran when the value was made, and a store must not choose code to run.
"""

import dataclasses
import datetime as dt
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum, Flag
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from ratoon.core.classes import class_name, find_class, remember, same_class
from ratoon.core.errors import UnsupportedValue, UsageError

T = TypeVar("T")


class Form(NamedTuple):
    code: int
    split: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]
    """Takes the parts. A form that has `plain` stands for many classes, and takes the class's name first."""
    plain: Callable[..., Any] | None = None
    """What a reader without the class shows."""


def _class(name: str, fits: Callable[[type], bool], kind: str) -> Any:
    if not fits(cls := find_class(name)):
        raise UnsupportedValue(f"A stored value is the {kind} {name}, but that class is no {kind} now.")
    return cls


def _lacks(name: str, field: str) -> UnsupportedValue:
    return UnsupportedValue(f"A stored {name} was made before its field {field!r}. Give the field a default.")


def _pydantic(cls: type, module: str, base: str) -> bool:
    # No value can be pydantic's before pydantic is loaded, and loading it takes longer than all of ratoon.
    return issubclass(cls, getattr(sys.modules.get(module), base, ()))


def _is_model(cls: type) -> bool:
    return _pydantic(cls, "pydantic.main", "BaseModel")


def _is_url(cls: type) -> bool:
    return _pydantic(cls, "pydantic.networks", "AnyUrl")


def _is_dataclass(cls: type) -> bool:
    # One that extends a dict or an exception holds more than its attributes.
    return dataclasses.is_dataclass(cls) and not issubclass(cls, dict | list | set | tuple | str | BaseException)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _attributes(value: object) -> dict[str, Any]:
    cls = type(value)
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), cached_property)
    }


def _split_dataclass(value: Any) -> tuple[Any, ...]:
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return (fields | _attributes(value),)


def _build_dataclass(name: str, stored: dict[str, Any]) -> Any:
    cls = _class(name, _is_dataclass, "dataclass")
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in stored:
            object.__setattr__(value, field.name, stored.pop(field.name))
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.init:
            raise _lacks(name, field.name)
    getattr(value, "__dict__", {}).update(stored)
    return value


def _split_model(value: Any) -> tuple[Any, ...]:
    held = value.__dict__
    fields = {name: held[name] for name in value.__pydantic_fields__ if name in held}
    unset = [name for name in fields if name not in value.__pydantic_fields_set__]
    return fields, unset or None, value.__pydantic_extra__, value.__pydantic_private__


def _build_model(name: str, stored: dict[str, Any], unset: list[str] | None, extra: Any, private: Any) -> Any:
    cls = _class(name, _is_model, "pydantic model")
    fields: dict[str, Any] = {}
    for key, field in cls.__pydantic_fields__.items():
        if key in stored:
            fields[key] = stored[key]
        elif field.is_required():
            raise _lacks(name, key)
        else:
            fields[key] = field.get_default(call_default_factory=True, validated_data=fields)
    value = object.__new__(cls)
    object.__setattr__(value, "__dict__", fields)
    given = (stored.keys() & fields).difference(unset or ()).union(extra or ())
    object.__setattr__(value, "__pydantic_fields_set__", given)
    if not cls.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_extra__", extra)
    if private is not None or not cls.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_private__", private)
    return value


def _build_named_tuple(name: str, stored: dict[str, Any]) -> Any:
    cls = _class(name, _is_named_tuple, "NamedTuple")
    known = cls._field_defaults | stored
    if missing := [field for field in cls._fields if field not in known]:
        raise _lacks(name, missing[0])
    return tuple.__new__(cls, [known[field] for field in cls._fields])


def _split_enum(member: Enum) -> tuple[Any, ...]:
    return member.name, member.value if type(member.value) in (str, int, float, bool) else None


def _build_enum(name: str, member: str, value: Any) -> Any:
    cls = _class(name, lambda cls: issubclass(cls, Enum), "Enum")
    if issubclass(cls, Flag):
        return cls(value)
    if member in cls.__members__:
        return cls[member]
    if renamed := [each for each in cls if value is not None and each.value == value]:
        return renamed[0]
    raise UnsupportedValue(f"A stored value is {name}.{member}, and the Enum has no such member now.")


def _split_offset(zone: dt.tzinfo) -> tuple[Any, ...]:
    return zone.__getinitargs__() if type(zone) is dt.timezone else (zone.utcoffset(None),)  # type: ignore[attr-defined]


def _split_zone(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise UnsupportedValue("a ZoneInfo that was read from a file and has no key")
    return (zone.key,)


def _split_time(value: dt.datetime | dt.time) -> tuple[Any, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _time_builder(cls: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _as_text(value: object) -> tuple[str]:
    return (str(value),)


_registered: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_decoders: dict[str, Callable[[Any], Any]] = {}


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Lets instances of exactly `cls` be inputs, outputs and state.

    `encode` returns any value that ratoon can store, and `decode` gets it back. The ledger knows the type
    by `name`, which defaults to its module and class name::

        register_type(Fraction, lambda f: (f.numerator, f.denominator), lambda pair: Fraction(*pair))
    """
    if not isinstance(cls, type) or cls in BUILT_IN or cls in (str, bytes, int, float, bool, list):
        raise UsageError(f"register_type takes a class that ratoon does not store by itself, not {cls!r}.")
    name = name or class_name(cls)
    _registered[cls], _decoders[name] = (name, encode), decode


def _build_registered(name: str, data: Any) -> Any:
    decode = _decoders.get(name) or next((d for n, d in _decoders.items() if same_class(n, name)), None)
    if decode is None:
        raise UnsupportedValue(f"A stored value is a {name}. Call register_type for it before it is read.")
    try:
        return decode(data)
    except Exception as error:
        raise UnsupportedValue(
            f"The decoder that register_type was given for {name} raised {type(error).__name__}: {error}. "
            "It must accept all that the encoder returns, and once returned."
        ) from error


BIG_INT = 0
SET = Form(2, iter, lambda *items: set(items))
FROZENSET = Form(3, iter, lambda *items: frozenset(items))
PAIRS = Form(4, lambda d: chain.from_iterable(d.items()), lambda *p: dict(zip(p[::2], p[1::2], strict=True)))
_OFFSET = Form(9, _split_offset, dt.timezone)
_PATH = Form(13, _as_text, Path)

BUILT_IN: dict[type, Form] = {
    tuple: Form(1, iter, lambda *items: items),
    set: SET,
    frozenset: FROZENSET,
    dict: PAIRS,
    dt.datetime: Form(5, _split_time, _time_builder(dt.datetime)),
    dt.time: Form(6, _split_time, _time_builder(dt.time)),
    dt.date: Form(7, _as_text, dt.date.fromisoformat),
    dt.timedelta: Form(8, lambda d: (d.days, d.seconds, d.microseconds), dt.timedelta),
    dt.timezone: _OFFSET,
    ZoneInfo: Form(10, _split_zone, ZoneInfo),
    Decimal: Form(11, _as_text, lambda text: Decimal(str(text))),  # Given a huge int, Decimal takes minutes.
    UUID: Form(12, lambda value: (value.bytes,), lambda data: UUID(bytes=data)),
    PosixPath: _PATH,
    WindowsPath: _PATH,
    PurePosixPath: Form(14, _as_text, PurePosixPath),
    PureWindowsPath: Form(15, _as_text, PureWindowsPath),
}
IMMUTABLE = frozenset(BUILT_IN) - {tuple, set, frozenset, dict}


def _itself(data: Any) -> Any:
    return data


_REGISTERED = Form(32, lambda value: (_registered[type(value)][1](value),), _build_registered, _itself)
_BY_KIND: list[tuple[Callable[[type], bool], Form]] = [
    (_is_model, Form(33, _split_model, _build_model, lambda fields, _, extra, __: fields | (extra or {}))),
    (
        lambda cls: issubclass(cls, Enum),
        Form(34, _split_enum, _build_enum, lambda member, value: member if value is None else value),
    ),
    (_is_dataclass, Form(35, _split_dataclass, _build_dataclass, _itself)),
    (_is_named_tuple, Form(36, lambda value: (value._asdict(),), _build_named_tuple, _itself)),
    (_is_url, Form(37, _as_text, lambda name, text: _class(name, _is_url, "URL")(text), _itself)),
]
BY_CODE = {form.code: form for form in (*BUILT_IN.values(), _REGISTERED, *(form for _, form in _BY_KIND))}


@lru_cache(1024)
def _kind_of(cls: type) -> Form | None:
    return next((form for fits, form in _BY_KIND if fits(cls)), None)


def has_plain_fields(value: Any) -> bool:
    """Whether it is a model or a dataclass that holds nothing outside its `__dict__`."""
    cls: Any = type(value)
    if (form := _kind_of(cls)) is None or cls in _registered:
        return False
    if form.split is _split_model:
        return not (value.__pydantic_extra__ is not None or getattr(value, "__pydantic_private__", None))
    return form.split is _split_dataclass and not hasattr(cls, "__slots__") and not hasattr(cls, "__copy__")


def form_of(cls: type) -> tuple[Form, str]:
    """The form of a class, and the name that is stored with it, if it needs one."""
    if form := BUILT_IN.get(cls):
        return form, ""
    if cls in _registered:
        return _REGISTERED, _registered[cls][0]
    if form := _kind_of(cls):
        return form, remember(cls)
    if _pydantic(cls, "pydantic_core", "TzInfo"):
        return _OFFSET, ""
    if cls.__name__ == "coroutine":
        raise UnsupportedValue("a coroutine, which cannot be stored. Is an `await` missing?")
    if cls.__name__ == "generator":
        raise UnsupportedValue("a generator, which cannot be stored. Put `list(...)` around it.")
    raise UnsupportedValue(
        f"a {cls.__module__}.{cls.__qualname__}, which cannot be stored. Use plain data, a dataclass or a "
        f"pydantic model, or call ratoon.register_type({cls.__name__}, encode, decode)."
    )
