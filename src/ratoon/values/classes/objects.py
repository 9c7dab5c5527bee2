"""Models, dataclasses and NamedTuples, taken apart and put together again under today's class.

While a class keeps its shape, an object is rebuilt without `__init__` or any validator: those ran when it was made.
If the class has changed, the object is validated, and nothing in it is dropped in silence.

One trap is a validator that is not safe to run twice, such as one that turns euros into cents. So a field that is
known not to have changed keeps its stored value. Another is a new field with a factory such as `uuid4`, which gives
an old object another value at each reading. See `made_up` and `filling` for those.
"""

import dataclasses
from base64 import urlsafe_b64encode
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from enum import Enum
from functools import cached_property, lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

from ratoon.errors import UnsupportedValue
from ratoon.values.classes import made_up
from ratoon.values.classes.annotations import adapter_for, fits, hints_of, parts_of
from ratoon.values.classes.labels import Label, ShownObject
from ratoon.values.classes.shapes import Declared, Shape, is_dataclass, is_model, is_named_tuple

_UNEXPECTED = ("extra_forbidden", "unexpected_keyword_argument")
_FILE_KINDS = ("binary", "image-url", "audio-url", "video-url", "document-url")
_RESHAPING = ("AfterValidator", "PlainValidator", "WrapValidator")
_new, _set = object.__new__, object.__setattr__


def split_model(value: Any) -> tuple[Any, ...]:
    """Like `split_dataclass`, it may return the object's own `__dict__`, which the caller must leave as it is."""
    fields, declared, given = value.__dict__, value.__pydantic_fields__, value.__pydantic_fields_set__
    if [*fields] != [*declared]:
        fields = {name: fields[name] for name in declared if name in fields}
    unset = None if given.issuperset(fields) else list(filterfalse(given.__contains__, fields))
    return fields, unset, value.__pydantic_extra__, value.__pydantic_private__


def build_model(label: Label, fields: dict[str, Any], unset: list[str] | None, extra: Any, private: Any) -> Any:
    shape = label.checked or label.check(is_model, "pydantic model", fields)
    if label.digest != shape.digest or len(fields) != len(shape.fields):
        fields, unset, extra, private = _upgraded(shape, label.digest, _Contents(fields, unset, extra, private))
    if shape.private or private:
        private = _with_private_defaults(shape, fields, private)
    given = set(fields)
    if unset:
        given.difference_update(unset)
    if extra:
        given.update(extra)
    value, is_root = _new(shape.cls), shape.cls.__pydantic_root_model__
    _set(value, "__dict__", fields)
    _set(value, "__pydantic_fields_set__", given)
    if not is_root:
        _set(value, "__pydantic_extra__", extra)
    if private is not None or not is_root:
        _set(value, "__pydantic_private__", private)
    return value


def show_model(label: Label, fields: dict[str, Any], unset: Any, extra: Any, private: Any) -> Any:
    return label.shown(fields | extra if extra else fields)


@lru_cache(1024)
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


@lru_cache(1024)
def fields_in_dict(cls: Any) -> list[str] | None:
    """The names of a dataclass's fields, if its objects simply keep them in their `__dict__`."""
    names = _field_names(cls)
    is_indirect = any(hasattr(type(vars(base).get(name)), "__set__") for base in cls.__mro__ for name in names)
    return (
        None if is_indirect or not cls.__dictoffset__ or cls.__getattribute__ is not object.__getattribute__ else names
    )


def split_dataclass(value: Any) -> tuple[Any, ...]:
    cls: Any = type(value)
    if (names := fields_in_dict(cls)) and [*(held := value.__dict__)] == names:
        return (held,)
    fields = {name: getattr(value, name) for name in _field_names(cls) if hasattr(value, name)}
    others = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in fields and not name.startswith("__")
        if not isinstance(getattr(cls, name, None), cached_property)
    }
    return (fields | others, list(others)) if others else (fields,)


def build_dataclass(label: Label, fields: dict[str, Any], others: list[str] | None = None) -> Any:
    extra = {name: fields.pop(name) for name in others} if others else None
    shape = label.checked or label.check(is_dataclass, "dataclass", fields)
    if label.digest != shape.digest:
        if not label.digest:
            extra = {name: fields.pop(name) for name in _unmarked_attributes(shape, fields)}
        fields, _, extra, _ = _upgraded(shape, label.digest, _Contents(fields, extra=extra or {}))
    return _without_init(shape.cls, fields, extra)


def _without_init(cls: Any, fields: dict[str, Any], extra: dict[str, Any] | None = None) -> Any:
    value = _new(cls)
    if fields_in_dict(cls):
        _set(value, "__dict__", fields)
    else:
        for name, item in fields.items():
            _set(value, name, item)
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
    if label.name.startswith("pydantic_ai.messages:") and fields.get("kind") in _FILE_KINDS:
        return _shown_file(fields)
    hidden = (others or ()) if label.digest else [name for name in fields if name.startswith("_")]
    return label.shown({name: item for name, item in fields.items() if name not in hidden})


def _shown_file(fields: dict[str, Any]) -> ShownObject:
    """pydantic-ai's files have a serializer, which would get all their fields masked, though it hides nothing."""
    shown = ShownObject({name.removeprefix("_"): item for name, item in fields.items()})
    if isinstance(data := shown.get("data"), bytes):
        shown["data"] = urlsafe_b64encode(data).decode()
    return shown


def build_named_tuple(label: Label, fields: dict[str, Any]) -> Any:
    shape = label.checked or label.check(is_named_tuple, "NamedTuple", fields)
    if label.digest != shape.digest:
        fields = _upgraded(shape, label.digest, _Contents(fields)).fields
    return tuple.__new__(shape.cls, map(fields.__getitem__, shape.cls._fields))


class _Contents(NamedTuple):
    fields: dict[str, Any]
    unset: list[str] | None = None
    extra: Any = None
    private: Any = None


def _upgraded(shape: Shape, digest: str, old: _Contents) -> _Contents:
    """What an object holds under today's class. `digest` is its class's when it was stored, and "" in format 1."""
    if digest in (shape.digest, shape.digest_of(old.fields)):
        kept = set(old.fields)
    elif digest:
        kept = {name for name in old.fields if shape.validated.get(name) in digest.split(".")}
    else:
        kept = {name for name, value in old.fields.items() if name in shape.fields and _fits(shape, name, value)}
    is_open = shape.config.get("extra") == "allow"
    if kept == old.fields.keys() == shape.fields.keys() and (is_open or not (old.extra and is_model(shape.cls))):
        extra = (old.extra or {} if is_open else None) if is_model(shape.cls) else old.extra
        return old._replace(fields={name: old.fields[name] for name in shape.fields}, extra=extra)
    if digest == shape.digest:  # It was made without some field, as model_construct allows.
        return old
    new = (_validated if shape.is_pydantic else _converted)(shape, old, kept, bool(digest))
    new.fields.update({name: old.fields[name] for name in kept})
    for name in new.fields.keys() - old.fields.keys():
        _note_default(shape, name, new.fields[name])
    return new


def _with_private_defaults(
    shape: Shape, fields: dict[str, Any], stored: dict[str, Any] | None
) -> dict[str, Any] | None:
    if stored is not None and stored.keys() == shape.private.keys():
        return stored
    private = {name: value for name, value in (stored or {}).items() if name in shape.private}
    for name, declared in shape.private.items():
        if name not in private and has_default(declared):
            private[name] = default_of(declared, fields | private)
            _note_default(shape, name, private[name])
    if shape.private.keys() - private.keys() and hasattr(shape.cls.model_post_init, "__wrapped__"):
        with suppress(Exception):  # One without a default may be set there. If not, it stays unset as in a new object.
            private = shape.cls.model_construct(**_copies(fields)).__pydantic_private__ | private
    return private if shape.private else None


def _copies(fields: dict[str, Any]) -> dict[str, Any]:
    """For code of the class, which may change what it is given."""
    return {name: copy(value) for name, value in fields.items()}


def _fits(shape: Shape, name: str, value: Any) -> bool:
    field = shape.fields[name]
    if shape.config.get("use_enum_values") and any(isinstance(part, type(Enum)) for part in parts_of(field.hint)):
        return True
    if type(value) is type(field.default) and value is not None:
        with suppress(ValueError):  # An array compares item by item.
            if value == field.default:
                return True  # Nothing checks a default against the annotation.
    return (value is None and field.default is None) or fits(value, field.hint)


def _refusal(shape: Shape, problem: str) -> UnsupportedValue:
    return UnsupportedValue(f"A stored {shape.cls.__qualname__} {problem}")


def _dropped_field(shape: Shape, name: str) -> UnsupportedValue:
    advice = "Put the field back"
    if shape.is_pydantic:
        advice += f", or give the one that replaces it `validation_alias=AliasChoices('new_name', {name!r})`"
    return _refusal(shape, f"has the field {name!r}, which its class would drop. {advice}.")


def _missing_field(shape: Shape, name: str) -> UnsupportedValue:
    return _refusal(shape, f"was made before its field {name!r}. Give the field a default.")


def _unfit(shape: Shape, name: str, reason: str) -> UnsupportedValue:
    what = f"has a value in its field {name!r} that does" if name else "does"
    return _refusal(shape, f"{what} not fit the class any more: {reason}. Let the class accept or convert it.")


def _validated(shape: Shape, old: _Contents, kept: Collection[str], has_digest: bool) -> _Contents:
    """By pydantic, for its models and dataclasses."""
    from pydantic import ValidationError

    is_a_model = is_model(shape.cls)
    no_init = {name for name, field in shape.fields.items() if getattr(field.info, "init", None) is False}
    data = {name: value for name, value in old.fields.items() if name not in no_init}
    data |= {name: value for name, value in (old.extra or {}).items() if is_a_model or name in shape.fields}
    try:
        value = _validate(shape, data)
    except Exception as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        at_fault = [each for each in problems if not _is_excused(shape, each["loc"], kept, has_digest)]
        if at_fault:
            where = ".".join(map(str, at_fault[0]["loc"]))
            if at_fault[0]["type"] in _UNEXPECTED:
                raise _dropped_field(shape, where) from None
            if at_fault[0]["type"] == "missing":
                lost = [name for name in data if name not in shape.fields and shape.config.get("extra") != "allow"]
                raise _dropped_field(shape, lost[0]) if lost else _missing_field(shape, where) from None
            raise _unfit(shape, where, at_fault[0]["msg"]) from None
        if not problems and len(kept) != len(old.fields) and not shape.validated.keys() & {*kept}:
            raise _unfit(shape, "", f"a validator raised {type(error).__name__}") from error
        return _by_field(shape, old, {*kept, *(str(each["loc"][0]) for each in problems)})
    if (lost_key := _first_dropped(shape, data, value)) is not None:
        raise _dropped_field(shape, lost_key)
    fields = {name: getattr(value, name) for name in shape.fields if hasattr(value, name)}
    if not is_a_model:
        others = getattr(value, "__dict__", {}) | (old.extra or {})
        return _Contents(fields, None, {name: each for name, each in others.items() if name not in fields}, None)
    unset = [name for name in fields if name not in value.model_fields_set or name in (old.unset or ())]
    private = getattr(value, "__pydantic_private__", None) or {}
    for name in private.keys() - (old.private or {}).keys():
        _note_default(shape, name, private[name])
    return _Contents(fields, unset, value.__pydantic_extra__, private | (old.private or {}) or None)


def _validate(shape: Shape, data: dict[str, Any], extra: str | None = None) -> Any:
    given = _copies(data)
    is_root = getattr(shape.cls, "__pydantic_root_model__", False) and given.keys() == {"root"}
    return shape.cls.__pydantic_validator__.validate_python(
        given["root"] if is_root else given, strict=False, by_alias=True, by_name=True, extra=extra
    )


def _is_excused(shape: Shape, place: Sequence[Any], kept: Collection[str], has_digest: bool) -> bool:
    """Whether a field may have failed only because its validator does not take its own result."""
    if not place or place[0] not in shape.fields:
        return False
    if place[0] in kept or has_digest:
        return place[0] in kept
    return any(each.mode != "before" for each in shape.decorators("field_validators", place[0])) or any(
        type(part).__name__ in _RESHAPING for part in parts_of(shape.fields[place[0]].hint)
    )


def _first_dropped(shape: Shape, data: dict[str, Any], value: Any) -> str | None:
    """A key that validation has passed over, at any depth."""
    from pydantic import ValidationError

    try:
        _validate(shape, data, "forbid")
    except ValidationError as error:
        is_read_by_code = any(each.mode != "after" for each in shape.decorators("model_validators"))
        for place in (each["loc"] for each in error.errors() if each["type"] in _UNEXPECTED):
            is_used = _is_kept_as_extra(value, place) or (
                is_read_by_code and place[0] not in shape.fields and _changes_result(shape, data, str(place[0]), value)
            )
            if not is_used:
                return ".".join(map(str, place))
    return None


def _is_kept_as_extra(value: Any, place: Sequence[Any]) -> bool:
    for step in place:
        try:
            value = value[step] if isinstance(value, dict | list | tuple) else getattr(value, step)
        except (LookupError, AttributeError, TypeError):
            return False
    return True


def _changes_result(shape: Shape, data: dict[str, Any], key: str, value: Any) -> bool:
    """Whether a validator has made something of a key, though it left the key in."""
    try:
        without = _validate(shape, {name: each for name, each in data.items() if name != key})
    except Exception:
        return True
    given = getattr(value, "model_fields_set", shape.fields.keys())
    return given != getattr(without, "model_fields_set", given) or any(
        repr(getattr(value, name)) != repr(getattr(without, name)) for name in given
    )


def _by_field(shape: Shape, old: _Contents, kept: Collection[str], *, insists: bool = True) -> _Contents:
    """Each field by its annotation alone. Unless it `insists`, a value that cannot be converted stays."""
    fields = {_renamed(shape, name, old.fields): value for name, value in old.fields.items()}
    fields |= {name: value for name, value in (old.extra or {}).items() if name in shape.fields}
    for name, value in fields.items():
        if name not in shape.fields:
            raise _dropped_field(shape, name)
        if name not in kept and not _fits(shape, name, value):
            try:
                fields[name] = _adapter(shape, name).validate_python(value, extra="forbid")
            except ValueError as error:
                if insists:
                    raise _unfit(shape, name, error.errors()[0]["msg"]) from None  # type: ignore[attr-defined]
    filled = dict(fields)
    for name, field in shape.fields.items():
        if name not in filled and has_default(field):
            filled[name] = default_of(field, filled)
    filled = {name: filled[name] for name in shape.fields if name in filled}
    declared = getattr(shape.cls, "__dataclass_fields__", {})
    for name in shape.fields:
        if name not in filled and (name not in declared or declared[name].init):
            raise _missing_field(shape, name)
    extra = old.extra and {name: value for name, value in old.extra.items() if name not in filled}
    return _Contents(filled, [*(old.unset or ()), *(name for name in filled if name not in fields)], extra, old.private)


def _renamed(shape: Shape, name: str, stored: Collection[str]) -> str:
    """The new field that has this name among its aliases."""
    for new, field in shape.fields.items() if name not in shape.fields else ():
        alias = getattr(field.info, "validation_alias", None)
        if new not in stored and name in getattr(alias, "choices", [alias]):
            return new
    return name


@lru_cache(1024)
def _adapter(shape: Shape, name: str) -> Any:
    return adapter_for(shape.fields[name].hint)


def _converted(shape: Shape, old: _Contents, kept: Collection[str], has_digest: bool) -> _Contents:
    """For the standard library's classes, which check no annotation. So in format 1 a misfit proves no change."""
    has_changed = has_digest or old.fields.keys() != shape.fields.keys()
    new = _by_field(shape, old, kept, insists=has_changed)
    if not has_changed or not hasattr(shape.cls, "__post_init__"):
        return new
    if any(
        hint is dataclasses.InitVar or isinstance(hint, dataclasses.InitVar) for hint in hints_of(shape.cls).values()
    ):
        return new  # It needs arguments that were never stored.
    value = _without_init(shape.cls, _copies(new.fields))
    try:
        value.__post_init__()
    except Exception as error:
        if len(kept) == len(old.fields) and new.fields.keys() == shape.fields.keys():
            return new
        raise _unfit(shape, "", f"__post_init__ raised {type(error).__name__}: {error}") from error
    fields = {name: getattr(value, name) for name in shape.fields if hasattr(value, name)}
    others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
    return _Contents(fields, None, others | (new.extra or {}), None)


def has_default(field: Declared) -> bool:
    return field.factory is not None or field.default is not dataclasses.MISSING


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


def _note_default(shape: Shape, name: str, value: Any) -> None:
    if varies(shape, name):
        made_up.note(name, value)
