"""Values as JSON, for models, people and other programs. A class that has rules for that is written by pydantic.

Whatever leaves ratoon as JSON passes through `jsonable`. `incoming` is the way back.
"""

import copy
import datetime as dt
import json
import math
import sys
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, get_args, get_type_hints
from uuid import UUID

from ratoon.errors import UnsupportedValue
from ratoon.values.classes.annotations import adapter_for
from ratoon.values.classes.shapes import METADATA_RULES
from ratoon.values.codec import SCALARS, decode, encode
from ratoon.values.fingerprint import brief

_AS_THEY_ARE = frozenset({type(None), bool, str})


def jsonable(value: Any) -> Any:
    """Any value that ratoon can store, or one of its results, as data that strict JSON can hold."""
    kind: Any = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is int:
        return value if value.bit_length() < 14_000 else hex(value)  # Python prints no longer decimals.
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if kind is dict:
        return {key if type(key) is str else json_key(key): jsonable(item) for key, item in value.items()}
    if kind is list:
        return list(map(jsonable, value))
    return _writer(kind)(value)


def json_key(key: Any) -> str:
    shown = jsonable(key)
    return shown if isinstance(shown, str) else json.dumps(shown)


def readable(blob: bytes, *, plain: bool = False) -> Any:
    """A stored value to be shown: with its classes if they are loaded, and otherwise as a reader without them."""
    if not plain:
        with suppress(UnsupportedValue):
            return decode(blob)
    return decode(blob, plain=True)


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def has_fields(value: Any) -> bool:
    return is_dataclass(type(value)) or hasattr(type(value), "__pydantic_fields__")


def fields_of(value: Any) -> dict[str, Any]:
    """What a model or a dataclass holds, by the fields' names, hidden or not."""
    names = [field.name for field in fields(value)] if is_dataclass(value) else type(value).__pydantic_fields__
    held = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return held | (getattr(value, "__pydantic_extra__", None) or {})


def objects_in(value: Any) -> Iterator[Any]:
    """Every model and dataclass in a value, at any depth."""
    if has_fields(value):
        yield value
        value = list(fields_of(value).values())
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from objects_in(item)


def _duration(value: dt.timedelta) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def _member(member: Enum) -> Any:
    try:
        return jsonable(member.value)
    except UnsupportedValue:
        return member.name


# The first that fits. A base type's own method is named where a subclass may print itself differently.
_WRITERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (Enum, _member),
    (str, str.__str__),
    (int, lambda value: jsonable(int.__int__(value))),
    (float, lambda value: jsonable(float.__float__(value))),
    (bytes, lambda value: (value if _is_text(value) else b64encode(value)).decode()),
    (dict, lambda value: jsonable(dict(value))),
    (list | tuple | deque, lambda value: list(map(jsonable, value))),
    (set | frozenset, lambda value: sorted(map(jsonable, value), key=repr)),
    (dt.date | dt.time, lambda value: value.isoformat()),
    (dt.timedelta, _duration),
    (Decimal | UUID | PurePath | complex, str),
    (dt.tzinfo, lambda zone: str(zone.tzname(None) if " object at " in str(zone) else zone)),
]


@lru_cache(1024)
def _writer(cls: type) -> Callable[[Any], Any]:
    if _serializer(cls) is not None:
        return _by_its_class
    if is_secret(cls):
        return str
    if is_dataclass(cls) and not issubclass(cls, dict | Enum):
        write = or_why_not if cls.__module__.startswith("ratoon.") else jsonable
        names = [field.name for field in fields(cls)]
        return lambda value: {name: write(getattr(value, name, None)) for name in names}
    if any(base.__module__ == "numpy" for base in cls.__mro__) and hasattr(cls, "tolist"):
        return _from_numpy
    return next((write for base, write in _WRITERS if issubclass(cls, base)), _as_stored)


def or_why_not(value: Any) -> Any:
    """For a field of a result or a call: one value whose serializer raises must not hide a thread, or a whole inbox."""
    try:
        return jsonable(value)
    except UnsupportedValue as error:
        return f"<{error}>"


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind in "Mm":  # `tolist` gives a bare count where the unit is finer than a datetime's.
        value = value.astype(str)
    plain = value.tolist()
    return str(value) if type(plain) is type(value) else jsonable(plain)


def _as_stored(value: Any) -> Any:
    plain = decode(encode(value), plain=True)
    return str(value) if type(plain) is type(value) else jsonable(plain)


@lru_cache(1024)
def _serializer(cls: type) -> Any:
    """pydantic's, if the class is pydantic's own or is a dataclass that uses its notation."""
    if hasattr(cls, "__pydantic_serializer__"):
        return cls.__pydantic_serializer__
    if not (is_dataclass(cls) and "pydantic" in sys.modules and _has_rules(cls)):
        return None
    return adapter_for(cls).serializer


def _has_rules(cls: Any) -> bool:
    try:
        hints = list(get_type_hints(cls, include_extras=True).values())
    except (NameError, TypeError):
        hints = [field.type for field in fields(cls)]
    for hint in hints:
        hints += get_args(hint)
        if isinstance(hint, type) and issubclass(hint, dict):  # A TypedDict, whose values know nothing of it.
            hints += [each for each in getattr(hint, "__annotations__", {}).values() if each not in hints]
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    notes = [*hints, *members, *(field.default for field in fields(cls))]
    return (
        hasattr(cls, "__pydantic_config__")
        or any(type(note).__module__.startswith("pydantic.") and not isinstance(note, type) for note in notes)
        or any(field.metadata.keys() & METADATA_RULES for field in fields(cls))
    )


def _by_its_class(value: Any) -> Any:
    try:
        try:
            return jsonable(_dumped(_prepared(value, False)))
        except (ValueError, TypeError):
            return jsonable(_dumped(_prepared(value, True)))
    except Exception as error:  # Its text may quote what the serializer was to hide.
        raise UnsupportedValue(
            f"A {type(value).__name__} cannot be written as JSON: a serializer or a computed field raised "
            f"{type(error.__cause__ or error).__name__}. Call model_dump_json() on one to see where."
        ) from None


def _dumped(value: Any, only: str | None = None) -> Any:
    cls: Any = type(value)
    # Without warnings, since they quote values.
    return _serializer(cls).to_python(
        value, mode="json", by_alias=True, warnings=False, fallback=jsonable, include=only and {only}
    )


def _prepared(value: Any, mend: bool, hint: Any = None) -> Any:
    """The value, or a copy in which what pydantic would get wrong is written already.

    It overlooks the rules of a plain dataclass in a field that does not name the class. And it refuses bytes that
    are no text and some keys, which `mend` replaces in the fields that it refuses.
    """
    kind: Any = type(value)
    if kind in SCALARS:
        return b64encode(value) if mend and kind is bytes and not _is_text(value) else value
    if isinstance(value, dict):
        items = {key: _prepared(item, mend, hint) for key, item in value.items()}
        if mend:
            return {json_key(key).encode(errors="replace").decode(): item for key, item in items.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, list | tuple | set | frozenset | deque):
        parts = [_prepared(item, mend, hint) for item in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else parts
    if not has_fields(value):
        return value
    has_rules = _serializer(kind) is not None
    if hint is not None and has_rules and not hasattr(kind, "__pydantic_serializer__") and not _names(hint, kind):
        return jsonable(value)
    prepared, hints = value, _hints(kind)
    for name, item in fields_of(value).items():
        if mend or type(item) not in SCALARS:
            refused = mend and (not has_rules or _refuses(value, name))
            if (new := _prepared(item, refused, hints.get(name, Any))) is not item:
                prepared = copy.copy(value) if prepared is value else prepared
                if name in hints:
                    object.__setattr__(prepared, name, new)
                else:
                    prepared.__pydantic_extra__[name] = new
    return prepared


@lru_cache(1024)
def _hints(cls: Any) -> dict[str, Any]:
    if hasattr(cls, "__pydantic_fields__"):
        return {name: field.annotation for name, field in cls.__pydantic_fields__.items()}
    return {field.name: field.type for field in fields(cls)}


def _names(hint: Any, cls: type) -> bool:
    return (hint is not object and hint in cls.__mro__) or any(_names(each, cls) for each in get_args(hint))


def _refuses(value: Any, name: str) -> bool:
    try:
        _dumped(value, None if getattr(value, "__pydantic_root_model__", False) else name)
    except (ValueError, TypeError):
        return True
    return False


def _is_text(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def brief_outward(value: Any) -> str:
    """For an error's text: as `brief`, with each object as its class lets it be shown."""
    try:
        if has_fields(value):
            return f"{type(value).__name__}({brief(jsonable(value))})"
        return brief(jsonable(value) if any(True for _ in objects_in(value)) else value)
    except (UnsupportedValue, RecursionError):
        return f"the {type(value).__name__}"


def revealed(value: Any, *, by_alias: bool) -> Any:
    """JSON with all that is hidden, which must never leave. With `by_alias`, under the keys that its class reads."""
    if is_secret(type(value)):
        value = value.get_secret_value()
    if getattr(value, "__pydantic_root_model__", False):
        return revealed(value.root, by_alias=by_alias)
    if has_fields(value):
        rules = getattr(type(value), "__pydantic_fields__", {}) if by_alias else {}
        value = {_read_as(rules.get(name)) or name: item for name, item in fields_of(value).items()}
    if isinstance(value, dict):
        return {json_key(key): revealed(item, by_alias=by_alias) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [revealed(item, by_alias=by_alias) for item in value]
    return jsonable(value)


def _read_as(field: Any) -> str | None:
    alias = getattr(field, "validation_alias", None)
    return next((each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)), None)
