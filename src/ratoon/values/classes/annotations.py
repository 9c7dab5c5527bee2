"""What an annotation says about stored values."""

import operator
import re
import sys
import typing
from collections import abc, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import typing_extensions
from typing_extensions import get_type_hints, is_typeddict

if typing.TYPE_CHECKING:
    from pydantic import TypeAdapter

_LIMITS: dict[str, Callable[[Any, Any], Any]] = {
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "min_length": lambda value, limit: len(value) >= limit,
    "max_length": lambda value, limit: len(value) <= limit,
    "pattern": lambda value, pattern: re.search(pattern, value),
}
_RULES = (*_LIMITS, "multiple_of", "max_digits", "decimal_places", "strip_whitespace", "to_lower", "to_upper")
VALIDATORS = (
    "AfterValidator",
    "BeforeValidator",
    "PlainValidator",
    "WrapValidator",
    "Json",
    "EncodedStr",
    "EncodedBytes",
)
_UNIONS = (typing.Union, UnionType)


def hints_of(cls: type) -> dict[str, Any]:
    """A class's annotations. One that names something out of reach, as under TYPE_CHECKING, stays text."""
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        for name, hint in getattr(base, "__annotations__", {}).items():
            hints[name] = hint
            alone = type("Field", (), {"__annotations__": {name: hint}, "__module__": base.__module__})
            with suppress(Exception):
                hints |= get_type_hints(alone, localns={base.__name__: base}, include_extras=True)
    return hints


def _opened(hint: Any) -> tuple[Any, list[Any]]:
    """The type behind aliases and `Annotated`, and the notes on it."""
    notes: list[Any] = []
    while True:
        if get_origin(hint) is Annotated:
            for note in hint.__metadata__:
                notes += [note, *note.metadata] if type(note).__name__ == "FieldInfo" else [note]
            hint = hint.__origin__
        elif get_origin(hint) in (typing.Required, typing.NotRequired, typing.Final):
            hint = get_args(hint)[0]
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        else:
            return type(None) if hint is None else hint, notes


def described(hint: Any, within: tuple[Any, ...] = ()) -> str:
    """The same text in every process and Python version, however the annotation is spelt."""
    hint, notes = _opened(hint)
    if hint in within:
        return "..."
    origin, arguments, within = get_origin(hint), get_args(hint), (*within, hint)
    if origin is Literal:
        text = "|".join(sorted(repr(each.value if isinstance(each, Enum) else each) for each in arguments))
    elif origin in _UNIONS:
        text = "|".join(sorted(described(each, within) for each in arguments))
    elif is_typeddict(hint):
        text = str(sorted((key, described(each, within)) for key, each in hints_of(hint).items()))
    elif isinstance(hint, str | typing.ForwardRef):
        text = getattr(hint, "__forward_arg__", str(hint))
    else:
        text = getattr(origin or hint, "__name__", "") + "".join(f"[{described(each, within)}]" for each in arguments)
    rules = [f"{rule}={value}" for note in notes for rule in _RULES if (value := getattr(note, rule, None)) is not None]
    return " ".join([text, *sorted(rules), *(kind for note in notes if (kind := type(note).__name__) in VALIDATORS)])


def parts_of(hint: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Every type and note in an annotation, down to the classes that answer for their own fields."""
    hint, notes = _opened(hint)
    if hint not in within:
        yield from (hint, *notes)
        origin = get_origin(hint)
        inner = [*get_args(hint), *([origin] if origin else [])] if origin is not Literal else []
        for each in hints_of(hint).values() if is_typeddict(hint) else inner:
            yield from parts_of(each, (*within, hint))


def fits(value: Any, hint: Any) -> bool:
    """Whether the value is already what the annotation asks for. True where that cannot be told."""
    hint, notes = _opened(hint)
    for note in notes if value is not None else ():
        if type(note).__name__ == "SkipValidation":
            return True
        for rule, holds in _LIMITS.items():
            with suppress(TypeError, re.error):
                if (limit := getattr(note, rule, None)) is not None and not holds(value, limit):
                    return False
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin in _UNIONS:
        return any(fits(value, each) for each in arguments)
    if is_typeddict(hint):
        hints = hints_of(hint)
        return isinstance(value, dict) and all(fits(value[key], hints[key]) for key in hints.keys() & value)
    if not _is_instance(value, origin or hint):
        return False
    if isinstance(value, abc.Mapping) and len(arguments) == 2:
        return all(fits(key, arguments[0]) and fits(item, arguments[1]) for key, item in value.items())
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return len(value) == len(arguments) and all(map(fits, value, arguments))
    if arguments and type(value) in (list, tuple, set, frozenset, deque):
        return all(fits(item, arguments[0]) for item in value)
    return True


def _is_instance(value: Any, cls: Any) -> bool:
    if generic := getattr(cls, "__pydantic_generic_metadata__", None):
        return isinstance(value, generic["origin"] or cls)
    if hasattr(cls, "__get_pydantic_core_schema__") and not hasattr(cls, "get_secret_value"):
        return True  # Such as EmailStr, whose values are plain text.
    try:
        return isinstance(value, (int, float) if cls is float else cls)
    except TypeError:  # Any, a type variable, a protocol or text.
        return True


def adapter_for(hint: Any) -> "TypeAdapter[Any]":
    """pydantic's TypeAdapter, also for the annotations that pydantic refuses as they are."""
    from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter

    annotation = portable(hint, ())
    try:
        return TypeAdapter(annotation)
    except PydanticSchemaGenerationError:
        # A registered type is checked with isinstance. A dataclass takes no setting, but a wrapper does.
        wrap: Any = typing.NewType
        return TypeAdapter(wrap("Value", annotation), config=ConfigDict(arbitrary_types_allowed=True))


def portable(hint: Any, within: tuple[Any, ...]) -> Any:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each is rebuilt from typing_extensions."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        if hint in within:
            return dict[str, Any]
        fields = {
            key: _presence(hint, key, field)[portable(without_required(field), (*within, hint))]
            for key, field in typing.get_type_hints(hint, include_extras=True).items()
        }
        return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]
    origin, arguments = get_origin(hint), get_args(hint)
    rebuilt = tuple(portable(argument, within) for argument in arguments)
    if all(new is old for new, old in zip(rebuilt, arguments, strict=True)):
        return hint
    return reduce(operator.or_, rebuilt) if origin is UnionType else origin[rebuilt]


def _presence(typed_dict: Any, key: str, field: Any) -> Any:
    # `__required_keys__` misses a `NotRequired` that was written as a string.
    if (origin := get_origin(field)) in (typing.Required, typing.NotRequired):
        return origin
    return typing.Required if key in typed_dict.__required_keys__ else typing.NotRequired


def without_required(hint: Any) -> Any:
    """A TypedDict's field without its `Required`, `NotRequired` or `ReadOnly`."""
    origin = get_origin(hint)
    if origin in (typing.Required, typing.NotRequired, typing_extensions.ReadOnly):
        return without_required(get_args(hint)[0])
    if origin is typing.Annotated:
        return typing.Annotated[(without_required(hint.__origin__), *hint.__metadata__)]
    return hint
