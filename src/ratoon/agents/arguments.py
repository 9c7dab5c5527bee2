"""A tool's arguments: the JSON Schema that a model is shown, and the check of what it sends."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, NotRequired

from typing_extensions import TypedDict

from ratoon.errors import UsageError
from ratoon.nodes.parameters import Parameter
from ratoon.values.answers import check_json
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.outward import jsonable


class Arguments:
    """Described by a type whose values are JSON objects, or by a JSON Schema."""

    def __init__(self, described: Any, tool: str) -> None:
        self._described, self._tool = described, tool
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
        check_json(jsonable(arguments), self._described)
        return arguments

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


def signature_type(name: str, parameters: Iterable[Parameter], notes: dict[str, str]) -> Any:
    """A TypedDict of a function's parameters. It refuses other keys, which a child would see as state."""
    from pydantic import ConfigDict, Field, with_config

    fields: dict[str, Any] = {}
    for parameter in parameters:
        hint = parameter.convert.annotation if parameter.convert else Any
        if note := notes.get(parameter.name):
            hint = Annotated[hint, Field(description=note)]
        fields[parameter.name] = hint if parameter.required else NotRequired[hint]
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
