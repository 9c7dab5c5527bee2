"""A tool's arguments: the JSON Schema that a model is shown, and the check of what it sends."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, NotRequired

from typing_extensions import TypedDict

from ratoon.agents.schemas import checkable
from ratoon.errors import UsageError
from ratoon.nodes.parameters import Parameter
from ratoon.values.answers import check_json
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.incoming import with_secrets
from ratoon.values.json.outward import jsonable, revealed


class Arguments:
    """Described by a type whose values are JSON objects, or by a JSON Schema."""

    def __init__(self, described: Any, tool: str, validator: Any = None) -> None:
        """A pydantic `validator` checks in place of the JSON Schema."""
        self._described, self._tool, self._validator = described, tool, validator
        self._convert = None if isinstance(described, dict) else Converter(described)

    @property
    def annotation(self) -> Any:
        """A type that shows a model the same schema, to be part of another."""
        from pydantic import WithJsonSchema

        return self._described if self._convert else Annotated[dict[str, Any], WithJsonSchema(self.schema)]

    @cached_property
    def schema(self) -> dict[str, Any]:
        if self._convert is None:
            return dict(self._described)
        try:
            return self._convert.adapter.json_schema()
        except Exception as error:
            raise UsageError(
                f"A parameter of the tool {self._tool!r} has no JSON Schema, so no model can fill it: "
                f"{str(error).splitlines()[0]} Take such a value from `ctx.state` or a closure."
            ) from None

    def converted(self, arguments: Any) -> Any:
        """Raises `Unfit`."""
        if self._convert is not None:
            return self._convert(arguments)
        if self._validator is None:
            check_json(jsonable(arguments), self._checkable)
            return arguments
        try:
            # As JSON, since a strict type takes a date or a tuple only from that.
            return self._validator.validate_json(json.dumps(revealed(arguments, by_alias=True)))
        except ValueError as error:
            raise Unfit(problems_of(error)) from None

    def edited(self, arguments: Any, original: Any) -> Any:
        """The same for a person's edit of `original`. What was hidden from them and not replaced is put back."""
        if original is None:
            return self.converted(arguments)
        if self._convert is not None:
            return self._convert.returned(arguments, original)
        return self.converted(with_secrets(arguments, original))

    @cached_property
    def _checkable(self) -> dict[str, Any]:
        return checkable(self._described)

    def as_meant(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Checks what a model sent. Where the tool takes one object, its fields alone will do."""
        try:
            self.converted(arguments)
        except Unfit:
            properties = self.schema.get("properties", {})
            for name, described in properties.items() if len(properties) == 1 else ():
                if "$ref" in described and name not in arguments:
                    with suppress(Unfit):
                        self.converted({name: arguments})
                        return {name: arguments}
            raise
        return arguments


def with_numbers_read(sent: dict[str, Any], converted: Any) -> dict[str, Any]:
    """What a model sent, but with "90" as 90 and "false" as False where the tool takes them so.

    Not the converted values themselves, which a validator may have changed and would change again.
    """
    taken = converted if isinstance(converted, dict) else getattr(converted, "__dict__", {})
    read = dict(sent)
    for name, value in sent.items():
        if type(value) is str and (kind := type(taken.get(name))) in (int, float, bool):
            with suppress(Unfit):
                read[name] = Converter(kind)(value)
    return read


def problems_of(error: Any) -> str:
    """What pydantic found, without the values."""
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}".lstrip(": ") for each in error.errors()[:10])


def signature_type(name: str, parameters: Iterable[Parameter], notes: dict[str, str]) -> Any:
    """A TypedDict of a function's parameters. It refuses other keys, which a child would see as state."""
    from pydantic import ConfigDict, Field, with_config
    from pydantic.fields import FieldInfo

    fields: dict[str, Any] = {}
    for parameter in parameters:
        hint = parameter.convert.annotation if parameter.convert else Any
        if note := notes.get(parameter.name):
            hint = Annotated[hint, Field(description=note)]
        is_required = parameter.required
        if isinstance(field := parameter.default, FieldInfo):
            hint, is_required = Annotated[hint, field], field.is_required()
        fields[parameter.name] = hint if is_required else NotRequired[hint]
    made: Any = TypedDict(name, fields)  # type: ignore[misc]
    return with_config(ConfigDict(extra="forbid"))(made)


def read_docstring(text: str | None) -> tuple[str | None, dict[str, str]]:
    """The description, and that of each parameter. Google's, NumPy's and Sphinx's styles are read."""
    from griffe import Docstring, Parser

    for style in (Parser.google, Parser.numpy, Parser.sphinx):
        sections = Docstring(text or "").parse(style, warnings=False)
        notes = {p.name: p.description for each in sections if each.kind.value == "parameters" for p in each.value}
        if notes:
            return "\n\n".join(each.value for each in sections if each.kind.value == "text") or None, notes
    return text, {}
