"""A `state_schema`: which keys exist, what fits them, and which have reducers."""

import dataclasses
import operator
from collections import abc
from collections.abc import Callable, Iterable
from inspect import signature
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from ratoon.errors import GraphError, UsageError, near_misses
from ratoon.ledger.writes import MESSAGES, UNSET, Write
from ratoon.state.cells import Cell, Cells, Sum, reduced
from ratoon.values.classes.annotations import without_required
from ratoon.values.classes.shapes import Rule, shape_of
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.copies import copy_of
from ratoon.values.misfit import misfit

_EMPTY: dict[Any, Callable[[], Any]] = {
    **{kind: kind for kind in (list, dict, set, frozenset, tuple)},
    abc.Sequence: list,
    abc.Mapping: dict,
}


@dataclasses.dataclass(frozen=True)
class Field:
    convert: Converter
    reducer: Callable[[Any, Any], Any] | None = None
    default: Callable[[], Any] | None = None
    rule: Rule | None = None

    def empty(self) -> Any:
        """What the first increment is added to. Without a container to start from, it is the value."""
        hint = self.convert.bare
        make = _EMPTY.get(get_origin(hint) or hint)
        return make() if make else UNSET

    def checked(self, value: Any, key: str, by: str, current: Callable[[str], Cell | None]) -> Any:
        """The value to store for a write. A reducer is tried now, so that a bad write is never committed."""
        if self.reducer is None:
            return self.convert(value)
        try:
            value = self.convert(value)
            if self.reducer is operator.add and type(value) is list:
                return value
        except Unfit:
            pass  # An increment need not be of the key's type, as long as the sum is.
        cell = current(key)
        total = self.empty() if cell is None else copy_of(cell.value)
        try:
            self.convert(reduced(self.reducer, total, copy_of(value), key, by))
        except Unfit as error:
            raise Unfit(f"its reducer must return the key's new value, and {error}") from None
        return value


_SMALL = frozenset({int, bool, float})
ANYTHING = Field(Converter(Any))
_PRIVATE = Field(Converter(Any), operator.add)


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    fields: dict[str, Field]
    name: str | None = None
    """A named schema is closed: it refuses other keys."""

    def field(self, key: str, by: str) -> Field:
        if field := self.fields.get(key):
            return field
        if type(key) is not str:
            raise UsageError(f"{by} wrote to the state key {key!r}. State keys are strings.")
        if key == MESSAGES:
            return _PRIVATE
        if self.name is None:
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

    def write(
        self, key: str, value: Any, by: str, encode: Callable[..., bytes], current: Callable[[str], Cell | None]
    ) -> Write:
        field = self.field(key, by)
        if field is not ANYTHING:
            try:
                value = field.checked(value, key, by, current)
            except Unfit as error:
                raise UsageError(f"{by} wrote an unfit value to the state key {key!r}: {error}.") from None
        blob = encode(value, "The state key {key!r}", by, key)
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
    try:
        if isinstance(cls, type) and hasattr(cls, "model_fields"):
            fields = {key: _model_field(info, _validators(cls, key)) for key, info in cls.model_fields.items()}
        elif is_typeddict(cls):
            fields = {key: _field(hint) for key, hint in get_type_hints(cls, include_extras=True).items()}
        elif isinstance(cls, type) and dataclasses.is_dataclass(cls):
            hints = get_type_hints(cls, include_extras=True)
            fields = {f.name: _field(hints[f.name], _default(f)) for f in dataclasses.fields(cls)}
        else:
            raise GraphError(f"state_schema is a TypedDict, a dataclass or a pydantic model, not {cls!r}.")
    except NameError as error:
        raise GraphError(
            f"The annotations of the state_schema {cls.__name__} cannot be read: {error}. "
            "Define or import that name at the top level of its module."
        ) from None
    rules = shape_of(cls).shown
    return Schema({key: dataclasses.replace(f, rule=rules.get(key)) for key, f in fields.items()}, cls.__name__)


def _default(field: "dataclasses.Field[Any]") -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    return None if field.default is dataclasses.MISSING else lambda: field.default


def _validators(model: Any, key: str) -> list[Any]:
    """A key is checked alone, so this leaves out the field validators that take `info` to see other keys."""
    from pydantic import AfterValidator, BeforeValidator, PlainValidator, WrapValidator

    kinds = {"after": AfterValidator, "before": BeforeValidator, "plain": PlainValidator, "wrap": WrapValidator}
    return [
        kinds[each.info.mode](each.func)
        for each in model.__pydantic_decorators__.field_validators.values()
        if {key, "*"} & {*each.info.fields} and len(signature(each.func).parameters) == 1 + (each.info.mode == "wrap")
    ]


def _model_field(info: Any, validators: list[Any]) -> Field:
    notes = [*info.metadata, *validators]
    hint = Annotated[(info.annotation, *notes)] if notes else info.annotation
    if info.is_required() or info.default_factory_takes_validated_data:
        return _field(hint)
    return _field(hint, lambda: info.get_default(call_default_factory=True))


def _checks(note: Any) -> list[Any]:
    """A key is checked outside its class, where pydantic warns about a `Field`'s alias or `exclude`."""
    if type(note).__name__ != "FieldInfo":
        return [note]
    from pydantic import Field

    return [*note.metadata, *([Field(discriminator=note.discriminator)] if note.discriminator else [])]


def _field(hint: Any, default: Callable[[], Any] | None = None) -> Field:
    hint = without_required(hint)
    if get_origin(hint) is not Annotated:
        return Field(Converter(hint), None, default)
    base, *notes = get_args(hint)
    reducers = [note for note in notes if callable(note) and not isinstance(note, type)]
    rest = [check for note in notes if note not in reducers for check in _checks(note)]
    hint = Annotated[(base, *rest)] if rest else base
    return Field(Converter(hint), reducers[-1] if reducers else None, default)
