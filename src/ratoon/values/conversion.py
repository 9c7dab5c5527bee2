"""Checking a value against an annotation. pydantic does it, and is imported only once it is needed."""

import json
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from ratoon.errors import UsageError
from ratoon.values.classes.annotations import adapter_for, portable
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.genai import is_content, text_of
from ratoon.values.json.incoming import Incoming
from ratoon.values.json.outward import brief_outward
from ratoon.values.lookalikes import lookalikes_of

if TYPE_CHECKING:
    from pydantic import TypeAdapter


class Unfit(Exception):
    """A value does not fit. The text says why; whoever catches it knows whose value it was."""


class Converter:
    """Validates and converts values for one annotation."""

    def __init__(self, annotation: Any, config: Any = None) -> None:
        """`config` has the settings of the pydantic class that the annotation is from."""
        self.annotation, self.config = annotation, config or None

    def __call__(self, value: Any) -> Any:
        return value if self.takes_as_it_is(value) else self.returned(value, None)

    def takes_as_it_is(self, value: Any) -> bool:
        """Whether its type alone says that it fits."""
        return (type(value) is self.annotation and not self.config) or self.annotation is Any

    def keeps(self, value: Any) -> bool:
        """Whether the value fits, and needs no converting."""
        try:
            return self.takes_as_it_is(value) or unchanged(self(copy_of(value)), value)
        except Unfit:
            return False

    def is_like(self, other: "Converter") -> bool:
        return bool(self.annotation == other.annotation and self.config == other.config and self._text == other._text)

    @cached_property
    def _text(self) -> str:
        """`A | B` equals `B | A`, but pydantic prefers the first that fits."""
        return repr(self.annotation)

    @cached_property
    def takes_items_singly(self) -> bool:
        """Whether a list or dict fits if each item does, so that to add one need not check them all again."""
        hint = self.annotation
        if (
            get_origin(hint) in (Union, UnionType)
            and len(kinds := [k for k in get_args(hint) if k is not NoneType]) == 1
        ):
            hint = kinds[0]
        return hint is Any or (get_origin(hint) or hint) in (list, dict, Sequence, Mapping)

    def returned(self, value: Any, original: Any) -> Any:
        """For a value that may be `original` as `jsonable` showed it, edited or not. What that hid is put back."""
        try:
            incoming = self.incoming
            data = incoming.read(value, original) if incoming.differs or original is not None else value
            return incoming.validated(self.adapter.validator, data)
        except ValueError as error:
            raise self._unfit(value, error) from None
        except (TypeError, RuntimeError) as error:
            if type(error).__name__ == "PydanticUserError":
                raise UsageError(f"pydantic cannot check values against {self}: {error}") from None
            if isinstance(error, TypeError):  # As from the function that tells LangChain's messages apart.
                raise self._unfit(value, error) from error
            raise

    def _unfit(self, value: Any, error: Exception) -> Unfit:
        problems = error.errors(include_url=False)[:3] if hasattr(error, "errors") else []
        reasons = [": ".join(filter(None, (".".join(map(str, p["loc"])), p["msg"]))) for p in problems]
        return Unfit(f"{self._quoted(value)} is no {self} ({'; '.join(reasons) or error})")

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
        if not self.config:
            return adapter_for(self.annotation)
        from pydantic import TypeAdapter

        # A class with fields takes no settings from outside, but a wrapper does.
        wrap: Any = typing.NewType
        config = self.config | {"arbitrary_types_allowed": True}
        return TypeAdapter(wrap("Value", portable(self.annotation, ())), config=config)


class NodeConverter(Converter):
    """For what passes between nodes. There a model also fits a dict, and another class that has its fields."""

    def __call__(self, value: Any) -> Any:
        if self.takes_as_it_is(value):
            return value
        try:
            return self.returned(value, None)
        except Unfit as error:
            unfit = error
        for data in lookalikes_of(value, self.incoming.field_names):
            try:
                return self.adapter.validate_python(data, by_name=True)
            except (ValueError, TypeError) as error:
                unfit = self._unfit(value, error)
        raise unfit

    def from_input(self, value: Any) -> Any:
        """A node's input may also be an object or a list that is written as JSON text, and text as a `Content`."""
        try:
            return self(value)
        except Unfit:
            if is_content(value) and (text := text_of(value)) is not None:
                return self.from_input(text)
            if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
                with suppress(json.JSONDecodeError, RecursionError):
                    return self(json.loads(value))
            raise
