"""What state crosses into a workflow, and what comes back out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ratoon.errors import GraphError, near_misses
from ratoon.ledger.writes import ARGUMENTS, MEMORY, MESSAGES, Write
from ratoon.state.cells import EMPTY, Cells, Given, laid_over
from ratoon.state.schema import ANYTHING, Schema, applied
from ratoon.values.codec import decode


class Boundary:
    def __init__(
        self,
        schema: Schema | None,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        isolated: bool = False,
    ) -> None:
        self.schema, self._isolated = schema, isolated
        self._inputs, self._outputs = _checked("inputs", inputs), _checked("outputs", outputs)
        if not isinstance(isolated, bool):
            raise GraphError(f"isolated is True or False, not {isolated!r}.")
        for key in (*self._inputs.values(), *self._outputs):
            if schema:
                _check_declared(key, schema)
        self._source = {inner: outer for outer, inner in self._inputs.items()}
        self._is_open = not (isolated or self._inputs or self._outputs)
        self._outputs[MESSAGES] = MESSAGES  # Branches decide who sees the conversation, so it crosses every boundary.

    def described(self) -> list[object]:
        return [self._inputs, self._outputs, self._isolated]

    def mapped_inputs(self) -> Iterable[str]:
        """The parent's keys that come in under a name that `inputs` gives."""
        return self._inputs

    def outer_keys(self, keys: Iterable[str]) -> tuple[str, ...]:
        """The parent's keys that these are read from."""
        return tuple(outer for key in keys if (outer := self._read_from(key)) is not None)

    def enter(self, cells: Cells, outer: Schema) -> tuple[Cells, Schema]:
        if self._is_open and self.schema in (None, outer):
            return cells, outer
        inside = cells
        if self._isolated:
            inside = EMPTY.update(
                {k: cell for k, cell in cells.items() if k in (MESSAGES, ARGUMENTS) or k.startswith(MEMORY)}
            )
        for key, source in self._source.items():
            inside = inside.insert(key, Given(cells[source].value)) if source in cells else inside.discard(key)
        self.check_mappings(outer, cells)
        schema = self.schema_within(outer)
        return (laid_over(inside, schema.defaults(inside)) if self.schema else inside), schema

    def check_mappings(self, outer: Schema, cells: Cells = EMPTY) -> None:
        """A key that a caller has laid over the state can be read, though no schema declares it."""
        for key in (*(key for key in self._inputs if key not in cells), *self._outputs.values()):
            _check_declared(key, outer)

    def schema_within(self, outer: Schema) -> Schema:
        if self._is_open and self.schema in (None, outer):
            return outer
        fields = dict(self.schema.fields) if self.schema else {}
        # A key that is read from the parent and written back to it is one key, with the parent's reducer.
        for key in list(fields) if self.schema else [*outer.fields, *self._source]:
            origin = self._read_from(key)
            if origin is not None and origin in outer.fields and origin == self._written_to(key):
                shared, own = outer.fields[origin], fields.get(key)
                rule = shared.rule if not own or own.rule is None or shared.rule is False else own.rule
                fields[key] = replace(own, reducer=own.reducer or shared.reducer, rule=rule) if own else shared
        if self.schema:
            return replace(self.schema, fields=fields)
        return Schema(fields, refuser_above=lambda key: outer.refuser(to) if (to := self._written_to(key)) else None)

    def leave(
        self,
        writes: Sequence[Write],
        inside: Cells,
        inner: Schema,
        cells: Cells,
        outer: Schema,
        encode: Callable[..., bytes],
    ) -> Sequence[Write]:
        """The workflow's writes as its parent's. `inside` is its state at the end, `cells` the parent's."""
        if inner is outer:
            return writes
        handed: dict[object, Write] = {}
        for write in writes:
            if (key := self._written_to(write.key)) is None:
                continue
            if self.schema and write.key in self.schema.fields and outer.refuser(key):
                continue  # Only this workflow declares it, so it stays inside.
            field, own = outer.field(key, write.by), inner.fields.get(write.key, ANYTHING)
            adds = field.reducer is not None
            fits = field.convert.annotation == own.convert.annotation and field.reducer == own.reducer
            fits = fits and field.convert.config == own.convert.config
            if key == write.key and adds == write.adds and (fits or field is ANYTHING or key == MESSAGES):
                handed[write if adds else key] = write
            elif adds:
                handed[write] = made = outer.write(key, decode(write.blob), write.by, encode, cells.get)
                cells = applied(cells, [made], outer)
            elif key not in handed:
                # The parent has no reducer here, so it gets the sum.
                made = outer.write(key, inside[write.key].value, write.by, encode, cells.get)
                made.never_updates = write.never_updates and not write.adds
                # A sum rests on the value that it began with, if that is the parent's.
                is_sum = write.adds and self._read_from(write.key) == key
                handed[key] = made.as_update() if write.is_update or is_sum else made
        return list(handed.values())

    def _read_from(self, key: str) -> str | None:
        return self._source.get(key, None if self._isolated and not key.startswith(MEMORY) else key)

    def _written_to(self, key: str) -> str | None:
        return self._outputs.get(key, None if self._isolated and not key.startswith(MEMORY) else key)


def _check_declared(key: str, schema: Schema) -> None:
    if refuser := schema.refuser(key):
        raise GraphError(
            f"A SubgraphNode maps the key {key!r}, which {refuser.name} does not declare. "
            + near_misses(key, refuser.fields)
        )


def _checked(option: str, keys: Mapping[str, str] | None) -> dict[str, str]:
    if keys is None:
        return {}
    if not isinstance(keys, Mapping) or not all(isinstance(key, str) for pair in keys.items() for key in pair):
        raise GraphError(f'{option} maps state keys to state keys, as in `{{"document": "text"}}`, not {keys!r}.')
    if len(set(keys.values())) < len(keys):
        raise GraphError(f"{option} maps two keys to one: {keys!r}.")
    return dict(keys)
