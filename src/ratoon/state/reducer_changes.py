"""Notices a changed reducer that makes another total of the increments that a paused thread has on record.

A pause notes each reducer and a sample of its total. Totals are compared only once the reducer is another.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from ratoon.errors import RatoonError, ReplayDivergence
from ratoon.ledger.records import Totals
from ratoon.state.cells import Cells, Sum
from ratoon.state.schema import Schema
from ratoon.values.codec import encode
from ratoon.values.misfit import misfit
from ratoon.values.sameness import bound_mark, same_value

_STANDARD: dict[str, Any] = {
    each.__name__: each
    for each in (operator.add, operator.iadd, operator.concat, operator.or_, operator.ior, operator.and_, max, min)
}
"""Any later program has these too, and can work the old total out. So a pause need not look at it."""
_SAMPLED = 64


def noted_totals(cells: Cells, schema: Schema) -> Totals | None:
    noted = []
    for key, field in schema.fields.items():
        if field.reducer and type(cell := cells.get(key)) is Sum:
            with suppress(RatoonError):  # Whoever reads the total is told.
                mark = _mark(field.reducer)
                noted.append((key, mark, None if mark in _STANDARD else _sample(cell.value)))
    return noted or None


def check_totals(noted: Totals, schema: Schema, cells_under: Callable[[Schema], Cells]) -> None:
    """`cells_under` gives the state at that pause, as a schema adds it up."""
    for key, mark, sample in noted:
        field = schema.fields.get(key)
        if not (field and field.reducer) or _mark(field.reducer) == mark:
            continue
        total = cells_under(schema)[key].value
        if sample is None:
            old = replace(schema, fields=schema.fields | {key: replace(field, reducer=_STANDARD[mark])})
            is_same = same_value(encode(cells_under(old)[key].value), encode(total))
        else:
            is_same = same_value(sample, _sample(total))
        if not is_same:
            raise misfit(
                ReplayDivergence(
                    f"The reducer of the state key {key!r} has changed, and makes another total of what this thread "
                    "added before it paused. Put the old reducer back, and give the new one a new key. To go on "
                    'with the new total, resume with `on_divergence="reuse"`.'
                )
            )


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
