"""Checking a value against an annotation. pydantic does it, and is imported only once it is needed."""

import sys
import typing
from functools import cached_property, reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

import typing_extensions

from ratoon.errors import UsageError
from ratoon.values.json.incoming import Incoming
from ratoon.values.json.quoting import brief_outward

if TYPE_CHECKING:
    from pydantic import TypeAdapter


class Unfit(Exception):
    """A value does not fit. The text says why; whoever catches it knows whose value it was."""


class Converter:
    """Validates and converts values for one annotation."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def __call__(self, value: Any) -> Any:
        if type(value) is self.annotation or self.annotation is Any:
            return value
        return self.returned(value, None)

    def returned(self, value: Any, original: Any) -> Any:
        """For a value that may be `original` as `jsonable` showed it, edited or not. What that hid is put back."""
        try:
            incoming = self.incoming
            data = incoming.read(value, original) if incoming.differs or original is not None else value
            return incoming.validated(self.adapter.validator, data)
        except ValueError as error:
            problems = error.errors(include_url=False)[:3] if hasattr(error, "errors") else []
            reasons = [": ".join(filter(None, (".".join(map(str, p["loc"])), p["msg"]))) for p in problems]
            raise Unfit(f"{self._quoted(value)} is no {self} ({'; '.join(reasons) or error})") from None
        except (TypeError, RuntimeError) as error:
            if type(error).__name__ != "PydanticUserError":
                raise
            raise UsageError(f"pydantic cannot check values against {self}: {error}") from None

    def _quoted(self, value: Any) -> str:
        """An error is stored and shown, so it holds nothing that the value's class or the wanted one would hide."""
        if value is not None and self.incoming.hides:
            return f"the {type(value).__name__}"
        return brief_outward(value)

    @cached_property
    def incoming(self) -> Incoming:
        # Copying builds the schema of a class that names one which was defined later.
        return Incoming(dict(self.adapter.core_schema))

    def __str__(self) -> str:
        return self.bare.__name__ if isinstance(self.bare, type) else str(self.bare).replace("typing.", "")

    @property
    def bare(self) -> Any:
        """The annotation without the notes of `Annotated`."""
        return self.annotation.__origin__ if get_origin(self.annotation) is typing.Annotated else self.annotation

    @cached_property
    def adapter(self) -> "TypeAdapter[Any]":
        from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter

        annotation = _portable(self.annotation, ())
        try:
            return TypeAdapter(annotation)
        except PydanticSchemaGenerationError:
            # A registered type is checked with isinstance. A dataclass takes no setting, but a wrapper does.
            wrap: Any = typing.NewType
            return TypeAdapter(wrap("Value", annotation), config=ConfigDict(arbitrary_types_allowed=True))


def _portable(hint: Any, within: tuple[Any, ...]) -> Any:
    """Before Python 3.12 pydantic refuses `typing.TypedDict`, so each is rebuilt from typing_extensions."""
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        if hint in within:
            return dict[str, Any]
        fields = {
            key: _presence(hint, key, field)[_portable(without_required(field), (*within, hint))]
            for key, field in typing.get_type_hints(hint, include_extras=True).items()
        }
        return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]
    origin, arguments = get_origin(hint), get_args(hint)
    rebuilt = tuple(_portable(argument, within) for argument in arguments)
    if all(new is old for new, old in zip(rebuilt, arguments, strict=True)):
        return hint
    return reduce(or_, rebuilt) if origin is UnionType else origin[rebuilt]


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
