"""Tells a reducer's increment from a new total, such as `n + 1`, which the reducer would add to the old one."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from opcode import opmap
from types import FrameType
from typing import Any

from ratoon.errors import UsageError
from ratoon.values.copies import copy_of
from ratoon.values.forms import BUILT_IN
from ratoon.values.json.outward import fields_of, has_fields

AMOUNTS = (int, float, Decimal, timedelta)
_SWAPS = bytes([opmap["SWAP"], 3, opmap["SWAP"], 2])


class _Marked:
    """A number or text that was read as a total, or was computed from one."""

    _keys: frozenset[str]
    _was_formatted = False
    _sums: list[Any] | None = None
    """For a field of a total, what adding to it gave. The class may well have turned those into plain numbers."""
    _counted_from: Mapping[str, Any] = {}
    """Keys of memory and their values, as long as this is that value with amounts added or taken away."""

    def _plain(self) -> Any:
        return type(self).__bases__[1].__getnewargs__(self)[0]  # type: ignore[attr-defined]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(plain := self._plain()), (plain,)


class _Int(_Marked, int):
    pass


class _Float(_Marked, float):
    pass


class _Text(_Marked, str):
    def __format__(self, spec: str) -> str:
        self._was_formatted = True  # An f-string gives plain text, so the mark cannot follow.
        return format(self._plain(), spec)


class _Decimal(_Marked, Decimal):
    def _plain(self) -> Decimal:
        return Decimal(self)

    def __deepcopy__(self, _: object) -> Any:
        return self._plain()


class _Duration(_Marked, timedelta):
    def _plain(self) -> timedelta:
        return timedelta(self.days, self.seconds, self.microseconds)

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return self._plain().__reduce__()  # type: ignore[return-value]


_MARKED: dict[type, Any] = {int: _Int, float: _Float, str: _Text, Decimal: _Decimal, timedelta: _Duration}
BUILT_IN.update({_Decimal: BUILT_IN[Decimal], _Duration: BUILT_IN[timedelta]})  # They are stored as their bases.


def marked(value: Any, keys: frozenset[str]) -> Any:
    if (kind := _MARKED.get(type(value))) is None:
        return value
    made = kind(value.days, value.seconds, value.microseconds) if kind is _Duration else kind(value)
    made._keys = keys
    return made


def is_marked(value: Any, key: str) -> bool:
    return isinstance(value, _Marked) and key in value._keys


def as_count(value: Any, key: str) -> Any:
    """An amount that was read from memory. The mark tells `n + 1`, which commutes, from `n * 2` and `max(n, 5)`."""
    if type(plain := unmarked(value)) not in AMOUNTS:
        return value
    return _count_on(marked(value, frozenset()), {key: plain})


def counted_from(value: Any) -> Mapping[str, Any]:
    return value._counted_from if isinstance(value, _Marked) else {}


def _count_on(value: Any, starts: Mapping[str, Any]) -> Any:
    if starts and isinstance(value, _Marked):
        value._counted_from = starts
    return value


def unmarked(value: Any) -> Any:
    return value._plain() if isinstance(value, _Marked) else value


def with_own_item(total: Any) -> Any:
    """A container is known by its items. If any literal could hold the same objects, it gets one that none can."""
    if type(total) not in (list, tuple, dict):
        return _with_marked_amounts(total)
    if not all(map(_is_everywhere, reversed(items := _items(total)))):
        return total
    if (at := next((at for at, item in enumerate(items) if type(item) in _MARKED), None)) is None:
        return total
    items = list(items)
    items[at] = marked(items[at], frozenset())
    return dict(zip(total, items, strict=True)) if type(total) is dict else type(total)(items)


def _with_marked_amounts(total: Any) -> Any:
    """A Counter, or an object that adds up its fields, is known by what is added to the amounts in it."""
    if not (amounts := _amounts(total)):
        return total
    for name, amount in amounts.items():
        amounts[name] = marked(amount, frozenset())
        amounts[name]._sums = []
    if type(total := copy(total)) is Counter:
        dict.update(total, amounts)
    else:
        for name, amount in amounts.items():
            object.__setattr__(total, name, amount)
    return total


def _amounts(value: Any) -> dict[Any, Any]:
    entries = value if type(value) is Counter else fields_of(value) if has_fields(value) else {}
    return {name: each for name, each in entries.items() if type(unmarked(each)) in AMOUNTS and each}


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def is_augmented_assignment(frame: FrameType) -> bool:
    """Whether the frame is storing the result of `x[key] += y` or the like, which no type needs a mark for.

    The compiler puts these two swaps before that store, and before no other.
    """
    return frame.f_code.co_code.endswith(_SWAPS, 0, frame.f_lasti)


def _keeping_mark(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        keys = frozenset().union(*(each._keys for each in operands if isinstance(each, _Marked)))
        plain = [each._plain() if isinstance(each, _Marked) else each for each in operands]
        result = operation(*(plain[::-1] if reflected else plain))
        # `sum` over the fields of a total adds only zero and each other to them.
        if operation is operator.add and operands[0]._sums is not None and plain[1] is operands[1] and plain[1]:
            operands[0]._sums.append(result)
        made = marked(result, keys)
        if operation in (operator.add, operator.sub, round):
            first, second = counted_from(operands[0]), counted_from(operands[1]) if operands[1:] else {}
            if second:  # To one key another's value is an amount like any. Its own, as in `n + n`, is not.
                both = {**first, **second} if operation is operator.add else first
                first = {key: start for key, start in both.items() if (key in first) != (key in second)}
            _count_on(made, first)
        return made

    return method


# `limit - total` and `-total` are left out: they are how an increment that reaches a given total is written.
for _kind in _MARKED.values():
    for _name in ("add",) if _kind is _Text else ("add", "mul", "sub", "truediv", "floordiv"):
        setattr(_kind, f"__{_name}__", _keeping_mark(getattr(operator, _name)))
        if _name in ("add", "mul"):
            setattr(_kind, f"__r{_name}__", _keeping_mark(getattr(operator, _name), reflected=True))
    for _name in ("strip", "lstrip", "rstrip") if _kind is _Text else ():
        setattr(_kind, _name, _keeping_mark(getattr(str, _name)))
    if _kind not in (_Text, _Duration):
        _kind.__round__ = _keeping_mark(round)


def _quantize(self: _Decimal, *arguments: Any, **options: Any) -> Any:
    return _count_on(marked(self._plain().quantize(*arguments, **options), self._keys), self._counted_from)


_Decimal.quantize = _quantize  # type: ignore[method-assign, assignment]


def check_is_increment(
    value: Any, total: Any, reducer: Callable[[Any, Any], Any], key: str, by: str, *, is_augmented: bool
) -> None:
    """`total` is what the writer last read from the key."""
    if not (is_augmented or _is_made_from(value, total, key)):
        return
    # Under `max`, say, a total counts once however often it is added. A dict's old entries would undo a sibling's.
    if isinstance(value, dict):
        if _gives(reducer, value, {}):
            return
    elif _gives(reducer, value, value) and _gives(reducer, total, total):  # Under `add`, zero alone would pass.
        return
    hint = ""
    if type(total) in (_Int, _Float, _Decimal):
        hint = f" If this number is the increment, pass it through `{type(total._plain()).__name__}()`."
    raise UsageError(
        f"{by} assigned something made from the total to the state key {key!r}, whose reducer would add it to that "
        f"total again. Write only the increment: `ctx.state[{key!r}] = {increment_like(value)}`.{hint}"
    )


def increment_like(total: Any) -> str:
    """An example for an error."""
    examples = {str: '"more"', list: "[item]", tuple: "(item,)", set: "{item}", dict: "{name: item}", int: "1"}
    return next((text for kind, text in examples.items() if isinstance(total, kind)), "increment")


def _gives(reducer: Callable[[Any, Any], Any], total: Any, increment: Any) -> bool:
    """Whether the increment is itself the new total."""
    try:
        return bool(reducer(copy_of(total), copy_of(increment)) == increment)
    except Exception:
        return False


def _is_made_from(value: Any, total: Any, key: str) -> bool:
    if isinstance(value, _Marked):
        return key in value._keys
    if isinstance(total, _Text):
        return total._was_formatted and type(value) is str and 0 < len(total) < len(value) and value.startswith(total)
    if type(total) is dict and type(value) is dict:
        if not (total and total.keys() <= value.keys()):
            return False
        kept = [item for name, item in total.items() if value[name] is item]
        return len(kept) == len(total) < len(value) or (len(total) > 1 and not all(map(_is_everywhere, kept)))
    if type(total) not in (list, tuple):
        return type(value) is type(total) and _holds_a_sum(_amounts(value), _amounts(total))
    if type(value) not in (list, tuple) or not total or len(value) < 2:  # One item may well be added again.
        return False
    if all(map(_is_everywhere, reversed(total))):
        ends = zip(total, value, strict=False), zip(reversed(total), reversed(value), strict=False)
        return len(total) < len(value) and any(all(old is new for old, new in pairs) for pairs in ends)
    ids = {*map(id, value)}
    if len(total) <= len(value) and ids.issuperset(map(id, total)):
        return True
    # Its end, as in `notes[-9:]`, or most of it, as a filter leaves.
    parts = [total[-2:]] if len(total) >= 2 * len(value) else [total[-2:], total]
    return any(_count_among(part, ids) > max(1, len(part) // 2) for part in parts)


def _count_among(items: Any, ids: set[int]) -> int:
    return len({id(item) for item in items if id(item) in ids and not _is_everywhere(item)})


def _holds_a_sum(amounts: dict[Any, Any], of_total: dict[Any, Any]) -> bool:
    if of_total and all(isinstance(amounts.get(name), _Marked) for name in of_total):
        return True
    return any(unmarked(amounts.get(name)) in (getattr(each, "_sums", None) or ()) for name, each in of_total.items())


def _is_everywhere(item: Any) -> bool:
    """Python keeps one object for such a value, so to find it again says little about where it came from."""
    if type(item) in (str, bytes, tuple):
        return len(item) < 2
    return item is None or isinstance(item, bool | Enum) or (type(item) is int and -5 <= item <= 256)
