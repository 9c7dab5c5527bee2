"""A `state_schema`: which keys exist, what fits them, and which have reducers."""

import dataclasses
import operator
import sys
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from ratoon.errors import GraphError, UsageError, near_misses
from ratoon.ledger.writes import MESSAGES, PREFIXES, UNSET, Write
from ratoon.state.cells import Cell, Cells, Sum, is_input, only_adds, reduced
from ratoon.state.chat_messages import AddMessages, with_lasting_ids
from ratoon.state.loans import Loan
from ratoon.state.narrowing import with_all_keys
from ratoon.state.validators import key_validators, whole_validator
from ratoon.values.classes.annotations import without_required
from ratoon.values.classes.shapes import Rule, shape_of
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.copies import copy_of, unchanged
from ratoon.values.json.outward import has_fields
from ratoon.values.misfit import misfit
from ratoon.values.pieces import WORTH_SHARING, sharing

Encode: TypeAlias = Callable[..., bytes]
_EMPTY: dict[Any, Callable[[], Any]] = {
    **{kind: kind for kind in (list, dict, set, frozenset, tuple)},
    abc.Sequence: list,
    abc.Mapping: dict,
}
_VALUE_SETTINGS = frozenset({
    "allow_inf_nan", "arbitrary_types_allowed", "coerce_numbers_to_str", "from_attributes", "regex_engine",
    "str_max_length", "str_min_length", "str_strip_whitespace", "str_to_lower", "str_to_upper", "strict",
    "use_enum_values",
})  # fmt: skip
"""The part of a model_config that is about single values."""


@dataclasses.dataclass(frozen=True)
class Field:
    convert: Converter
    reducer: Callable[[Any, Any], Any] | None = None
    default: Callable[[], Any] | None = None
    rule: Rule | None = None
    container: Any = None
    """Its type without arguments, notes or `| None`."""

    def empty(self) -> Any:
        """What the first increment is added to. Without a container to start from, it is the value."""
        make = _EMPTY.get(self.container)
        return make() if make else UNSET

    def checked(self, value: Any, key: str, by: str, current: Callable[[str], Cell | None]) -> Any:
        """The value to store for a write. A reducer is tried now, so that a bad write is never committed."""
        if self.reducer is None:
            return self._converted(value)
        # pydantic would make a list of a model's fields, and two messages of `("user", "Hello")`.
        is_one_item = isinstance(self.reducer, AddMessages) or (self.container in _EMPTY and has_fields(value))
        if not is_one_item:
            with suppress(Unfit):  # An increment need not be of the key's type, as long as the sum is.
                value = self._converted(value)
                if only_adds(self.reducer, value, value) and (type(value) is list or self.convert.takes_items_singly):
                    return value
        loan = None if (cell := current(key)) is None else Loan.of(cell, None)
        try:
            self._check_total(
                reduced(self.reducer, loan.value if loan else self.empty(), copy_of(value), key, by), loan
            )
        except Unfit as error:
            raise Unfit(f"its reducer must return the key's new value, and {error}") from None
        if loan:
            loan.end()
        return value

    def _converted(self, value: Any) -> Any:
        """The value itself if the annotation leaves it as it is."""
        made = self.convert(value)
        return value if made is value or unchanged(made, value) else with_all_keys(made, value)

    def _check_total(self, total: Any, before: Loan | None) -> None:
        edits = before.edits_in(total) if before and self.convert.takes_items_singly else None
        for items in [total] if edits is None else copy_of(edits).values():
            self.convert(items)


_SMALL = frozenset({int, bool, float})
ANYTHING = Field(Converter(Any))
_PRIVATE = Field(Converter(Any), operator.add)


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    fields: dict[str, Field]
    name: str | None = None
    """A named schema is closed: it refuses other keys."""
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    """Other names under which a key may be written."""
    whole: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Runs the validators that see several keys, and returns the values as they left them."""
    refuser_above: "Callable[[str], Schema | None] | None" = None
    """For a subgraph that only renames keys, `refuser` of the key that a write becomes in its parent."""

    def refuser(self, key: str) -> "Schema | None":
        """The closed schema that has no place for this key, if there is one."""
        if key in self.fields or key == MESSAGES or key.startswith(PREFIXES):
            return None
        return self if self.name else self.refuser_above(key) if self.refuser_above else None

    @cached_property
    def has_reducers(self) -> bool:
        return any(field.reducer for field in self.fields.values())

    def validated(self, cells: Cells, by: str) -> dict[str, Any]:
        """Checks the state as a whole, and returns what the validators changed."""
        if self.whole is None or any(is_input(cells.get(key)) for key in self.fields):
            return {}  # Under a mapping input the real state is hidden. The caller checks that.
        before = {key: cells[key].value for key in self.fields if key in cells}
        try:
            after = self.whole(copy_of(before))
        except (ValueError, AssertionError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise UsageError(f"{by} left the state in a form that its state_schema refuses: {reason}") from error
        return {
            key: value
            for key, value in after.items()
            if key in before and not self.fields[key].reducer and not unchanged(value, before[key])
        }

    def field(self, key: str, by: str) -> Field:
        if field := self.fields.get(key):
            return field
        if type(key) is not str:
            raise UsageError(f"{by} wrote to the state key {key!r}. State keys are strings.")
        if key == MESSAGES:
            return _PRIVATE
        if self.name is None or key.startswith(PREFIXES):
            return ANYTHING
        raise UsageError(
            f"{by} wrote to the state key {key!r}, which {self.name} does not declare. " + near_misses(key, self.fields)
        )

    def adder(self, write: Write) -> Field:
        field = _PRIVATE if write.key == MESSAGES else self.fields.get(write.key)
        if field is None or field.reducer is None:
            raise misfit(
                UsageError(
                    f"{write.by} added to the state key {write.key!r} through a reducer that the state_schema "
                    "no longer has. Put the reducer back to open this thread."
                )
            )
        return field

    def write(self, key: str, value: Any, by: str, encode: Encode, current: Callable[[str], Cell | None]) -> Write:
        key = self.aliases.get(key, key)
        return self.write_checked(key, self.checked(key, value, by, current), by, encode, current)

    def checked(self, key: str, value: Any, by: str, current: Callable[[str], Cell | None]) -> Any:
        """What to store. It is the value itself if that needs no converting."""
        if (field := self.field(key, by)) is ANYTHING:
            return value
        try:
            return field.checked(value, key, by, current)
        except Unfit as error:
            raise UsageError(f"{by} wrote an unfit value to the state key {key!r}: {error}.") from None

    def write_checked(
        self, key: str, value: Any, by: str, encode: Encode, current: Callable[[str], Cell | None]
    ) -> Write:
        field, blob = self.field(key, by), encode(value, "The state key {key!r}", by, key)
        if len(blob) >= WORTH_SHARING and field.reducer is None and type(before := current(key)) is Write:
            blob = sharing(before.blob, blob)
        return Write(key, blob, field.reducer is not None, by, value if type(value) in _SMALL else UNSET, field.rule)

    def defaults(self, cells: Cells) -> dict[str, Any]:
        """The default of each key that has one and is not set."""
        return {key: f.default() for key, f in self.fields.items() if f.default and key not in cells}


OPEN = Schema({})


def applied(cells: Cells, writes: Iterable[Write], schema: Schema) -> Cells:
    for write in writes:
        key = write.key
        cells = cells.insert(key, Sum(cells.get(key), write, schema.adder(write)) if write.adds else write)
    return cells


def schema_of(cls: Any) -> Schema:
    """Reads a TypedDict, a dataclass or a pydantic model."""
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", None) or {}
    for_values = {name: value for name, value in config.items() if name in _VALUE_SETTINGS}
    infos = getattr(cls, "__pydantic_fields__", {})
    try:
        if isinstance(cls, type) and hasattr(cls, "__pydantic_fields__"):
            if not getattr(cls, "__pydantic_complete__", True) and hasattr(cls, "model_rebuild"):
                cls.model_rebuild()  # It names something that was defined after it.
                infos = cls.__pydantic_fields__
            fields = {key: _model_field(cls, key, info, config, for_values) for key, info in infos.items()}
        elif is_typeddict(cls):
            hints = get_type_hints(cls, include_extras=True)
            fields = {key: _field(hint, None, for_values) for key, hint in hints.items()}
        elif isinstance(cls, type) and dataclasses.is_dataclass(cls):
            hints = get_type_hints(cls, include_extras=True)
            fields = {f.name: _field(hints[f.name], _default(f), for_values) for f in dataclasses.fields(cls)}
        else:
            raise GraphError(f"state_schema is a TypedDict, a dataclass or a pydantic model, not {cls!r}.")
    except NameError as error:
        raise GraphError(
            f"The annotations of the state_schema {cls.__name__} cannot be read: {error}. "
            "Define or import that name at the top level of its module."
        ) from None
    aliases = {alias: key for key, info in infos.items() for alias in _aliases(info) if alias not in fields}
    for alias, key in aliases.items():
        if alias.startswith(PREFIXES):
            raise GraphError(
                f"The field {key!r} of {cls.__name__} has the alias {alias!r}, but its state key is {key!r}, so the "
                f"prefix would do nothing. Remove the field, since `ctx.state[{alias!r}]` fits any state_schema. To "
                f"give it a type, use `pydantic.create_model(..., **{{{alias!r}: (type, default)}})` or a TypedDict."
            )
    rules = shape_of(cls).shown
    return Schema(
        {key: dataclasses.replace(f, rule=rules.get(key)) for key, f in fields.items()},
        None if config.get("extra") == "allow" else cls.__name__,
        aliases,
        whole_validator(cls, list(fields), config),
    )


def _aliases(info: Any) -> list[str]:
    given = getattr(info.validation_alias, "choices", None) or [info.validation_alias or info.alias]
    return [alias for alias in given if isinstance(alias, str)]


def _default(field: "dataclasses.Field[Any]") -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    return None if field.default is dataclasses.MISSING else lambda: field.default


def _model_field(cls: Any, key: str, info: Any, config: Any, for_values: dict[str, Any]) -> Field:
    notes = [*_checks(info), *key_validators(cls, key)]
    field = _field(Annotated[(info.annotation, *notes)] if notes else info.annotation, None, for_values)
    if info.is_required() or info.default_factory_takes_validated_data:
        return field
    is_checked = config.get("validate_default") if info.validate_default is None else info.validate_default

    def default() -> Any:
        value = info.get_default(call_default_factory=True)
        return field.convert(value) if is_checked else value

    return dataclasses.replace(field, default=default)


def _checks(note: Any) -> list[Any]:
    """A key is checked outside its class, where pydantic warns about a `Field`'s alias or `exclude`."""
    if type(note).__name__ != "FieldInfo":
        return [note]
    from pydantic import Field

    return [*note.metadata, *([Field(discriminator=note.discriminator)] if note.discriminator else [])]


def _field(hint: Any, default: Callable[[], Any] | None, config: dict[str, Any]) -> Field:
    hint, reducer, container = _split(hint)
    return Field(Converter(hint, config), with_lasting_ids(reducer), default, None, get_origin(container) or container)


def _split(hint: Any, within: tuple[Any, ...] = ()) -> tuple[Any, Any, Any]:
    """An annotation without its reducer, the reducer, and the bare type, however they are wrapped."""
    hint = without_required(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        base, reducer, bare = _split(arguments[0], within)
        reducers = [note for note in arguments[1:] if callable(note) and not isinstance(note, type)]
        rest = [check for note in arguments[1:] if note not in reducers for check in _checks(note)]
        return Annotated[(base, *rest)] if rest else base, reducers[-1] if reducers else reducer, bare
    if origin in (Union, UnionType):
        parts = [_split(each, within) for each in arguments]
        if found := next((part for part in parts if part[1]), None):
            return Union[tuple(part[0] for part in parts)], found[1], found[2]  # noqa: UP007
        kinds = [part[2] for part in parts if part[2] is not type(None)]
        return hint, None, kinds[0] if len(kinds) == 1 else hint
    alias = origin or hint
    if type(alias).__name__ == "TypeAliasType" and alias not in within:
        value = alias.__value__
        if isinstance(value, str):
            value = get_type_hints(SimpleNamespace(__annotations__={"it": value}), _names_around(alias), None, True)[
                "it"
            ]
        given = dict(zip(alias.__type_params__, arguments, strict=False))
        if given and hasattr(value, "__parameters__") and value.__parameters__:
            value = value[tuple(given.get(each, each) for each in value.__parameters__)]
        base, reducer, bare = _split(value, (*within, alias))
        return base if reducer else hint, reducer, bare
    return hint, None, hint


def _names_around(alias: Any) -> dict[str, Any]:
    return {**getattr(sys.modules.get(alias.__module__), "__dict__", {}), alias.__name__: alias}
