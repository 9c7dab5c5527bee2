"""Keeps a changed reducer from making another total of the increments that a thread has on record.

A turn that stops notes each reducer that it has used. Nothing is compared, or worked out again, until that is another.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from ratoon.errors import LimitExceeded, RatoonError, ReplayDivergence, UsageError
from ratoon.ledger.records import Total, Totals
from ratoon.ledger.writes import Write
from ratoon.state.cells import Cell, Cells
from ratoon.state.schema import ANYTHING, Schema
from ratoon.values.codec import MAX_DEPTH, Encoder, encode
from ratoon.values.misfit import misfit
from ratoon.values.sameness import bound_mark, same_value

_STANDARD: dict[str, Any] = {
    each.__name__: each
    for each in (operator.add, operator.iadd, operator.concat, operator.or_, operator.ior, operator.and_, max, min)
}
"""Any later program has these too, and can work the old total out. So a pause need not look at it."""
_SAMPLED = 64
_SMALL_TOTAL, _TOTAL_PER_INCREMENT = 1024, 4
"""A total is stored if it is of that size, or at a turn's end within that many times its increments."""
_ADVICE = "Put the old reducer back, and give the new one a new key."


def noted_totals(cells: Cells, schema: Schema, writes: Iterable[Write], *, is_end: bool) -> Totals | None:
    """For the keys that `writes` add to. `cells` have them in."""
    noted: list[Total] = []
    for key, increments in increments_among(writes, schema).items():
        if (mark := _mark(schema.fields[key].reducer)) in _STANDARD:
            noted.append(Total(key, mark, len(increments)))
            continue
        with suppress(RatoonError):  # Whoever reads the total is told.
            value, size = cells[key].value, sum(len(each.blob) for each in increments) if is_end else 0
            try:
                whole = Encoder(_SMALL_TOTAL + _TOTAL_PER_INCREMENT * size, MAX_DEPTH).encode(value)
            except LimitExceeded:
                noted.append(Total(key, mark, len(increments), _sample(value)))
            else:
                noted.append(Total(key, mark, len(increments), None, whole))
    return noted or None


def increments_among(writes: Iterable[Write], schema: Schema) -> dict[str, list[Write]]:
    by_key: dict[str, list[Write]] = {}
    for write in writes if schema.fields else ():
        if write.adds and (field := schema.fields.get(write.key)) and field.reducer:
            by_key.setdefault(write.key, []).append(write)
    return by_key


def changed_totals(noted: Totals | None, schema: Schema, marks: dict[str, str] | None = None) -> list[Total]:
    """Those whose reducer is another today, or gone. `marks` keeps today's from one call to the next."""
    changed, marks = [], {} if marks is None else marks
    for total in noted or ():
        if (key := total[0]) not in marks:
            marks[key] = _mark(schema.fields.get(key, ANYTHING).reducer)
        if marks[key] != total[1]:
            changed.append(Total(*total))
    return changed


def with_old_reducers(changed: list[Total], schema: Schema) -> Schema:
    """As far as they are known. A key whose total is stored needs only some reducer, which will not run."""
    fields = {
        total.key: replace(schema.fields.get(total.key, ANYTHING), reducer=_STANDARD.get(total.mark, operator.add))
        for total in changed
        if total.mark in _STANDARD or (total.whole and not schema.fields.get(total.key, ANYTHING).reducer)
    }
    return replace(schema, fields=schema.fields | fields) if fields else schema


def check_paused_totals(changed: list[Total], schema: Schema, cells_under: Callable[[Schema], Cells]) -> None:
    """`cells_under` gives the state at that pause, as a schema adds it up."""
    for total in changed:
        if not schema.fields.get(key := total.key, ANYTHING).reducer:
            continue
        if total.mark in _STANDARD:
            total = total._replace(whole=encode(cells_under(with_old_reducers(changed, schema))[key].value))
        if not _is_as_noted(total, cells_under(schema)[key]):
            raise _divergence(
                key, f'before it paused. {_ADVICE} To go on with the new total, resume with `on_divergence="reuse"`.'
            )


def check_earlier_total(total: Total, cell: Cell) -> None:
    if not _is_as_noted(total, cell):
        raise _divergence(total.key, f"in earlier turns. The old total is not on record. {_ADVICE}")


def _is_as_noted(total: Total, cell: Cell) -> bool:
    try:
        value = cell.value
    except UsageError:  # The new reducer does not take the old increments.
        return False
    return same_value(total.whole, encode(value)) if total.whole else same_value(total.sample or b"", _sample(value))


def _divergence(key: str, rest: str) -> RatoonError:
    start = f"The reducer of the state key {key!r} has changed, and makes another total of what this thread added"
    return misfit(ReplayDivergence(f"{start} {rest}"))


def _sample(total: Any) -> bytes:
    return bound_mark(encode(_shortened(total, 2)), None)


def _shortened(value: Any, depth: int) -> Any:
    """Of a long value, its length and some of its items."""
    if isinstance(value, str | bytes | list | tuple) and len(value) > _SAMPLED:
        return [len(value), _shortened(value[:: -(len(value) // _SAMPLED + 1)], depth)]
    if isinstance(value, set | frozenset) and len(value) > _SAMPLED:
        return [len(value)]
    if isinstance(value, dict) and len(value) > _SAMPLED:
        ends = (*islice(value.items(), _SAMPLED // 2), *islice(reversed(value.items()), _SAMPLED // 2))
        return [len(value), _shortened(dict(ends), depth)]
    if depth and type(value) is dict:
        return {key: _shortened(item, depth - 1) for key, item in value.items()}
    return [_shortened(item, depth - 1) for item in value] if depth and type(value) is list else value


def _mark(reducer: Any) -> str:
    """It may differ for no good reason, which only costs a comparison."""
    if _STANDARD.get(name := getattr(reducer, "__name__", "")) is reducer:
        return name
    return sha256(repr(list(_parts(reducer, 6))).encode()).hexdigest()[:12]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """Code, and the functions and constants that it uses."""
    inner: Sequence[Any] = ()
    if isinstance(value, FunctionType):
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__]
        inner += [value.__globals__.get(name) for name in value.__code__.co_names]
        with suppress(ValueError):  # A cell has no value yet.
            inner += [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        inner = value.co_consts
    elif isinstance(value, partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        inner = value.__func__, getattr(value.__self__, "__dict__", None)
    elif isinstance(value, tuple | dict):
        inner = list(islice(value.values() if isinstance(value, dict) else value, _SAMPLED))
    elif isinstance(value, str | int | float):
        yield value
    elif callable(value):
        yield getattr(value, "__qualname__", None)
        inner = () if isinstance(value, type) else (type(value).__call__, getattr(value, "__dict__", None))
        depth = depth if inner and isinstance(inner[0], FunctionType) else 0
    for each in inner if depth else ():
        yield from _parts(each, depth - 1)
