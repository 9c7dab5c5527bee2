"""Tells a reducer's increment from a new total, such as `n + 1`, which the reducer would add to the old one."""

import operator
from collections.abc import Callable
from typing import Any

from ratoon.errors import UsageError
from ratoon.values.copies import copy_of, looks_unchanged


class _Marked:
    """A number or text that was read as a total, or was computed from one."""

    _keys: frozenset[str]
    _was_formatted = False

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


_MARKED: dict[type, Any] = {int: _Int, float: _Float, str: _Text}


def marked(value: Any, keys: frozenset[str]) -> Any:
    if (kind := _MARKED.get(type(value))) is None:
        return value
    made = kind(value)
    made._keys = keys
    return made


def _keeping_mark(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        keys = frozenset().union(*(each._keys for each in operands if isinstance(each, _Marked)))
        plain = [each._plain() if isinstance(each, _Marked) else each for each in operands]
        return marked(operation(*(plain[::-1] if reflected else plain)), keys)

    return method


# `limit - total` and `-total` are left out: they are how an increment that reaches a given total is written.
for _kind in _MARKED.values():
    for _name in ("add",) if _kind is _Text else ("add", "mul", "sub", "truediv", "floordiv"):
        setattr(_kind, f"__{_name}__", _keeping_mark(getattr(operator, _name)))
        if _name in ("add", "mul"):
            setattr(_kind, f"__r{_name}__", _keeping_mark(getattr(operator, _name), reflected=True))
    for _name in ("strip", "lstrip", "rstrip") if _kind is _Text else ():
        setattr(_kind, _name, _keeping_mark(getattr(str, _name)))
    if _kind is not _Text:
        _kind.__round__ = _keeping_mark(round)


def check_is_increment(value: Any, total: Any, reducer: Callable[[Any, Any], Any], key: str, by: str) -> None:
    """`total` is what the writer last read from the key."""
    if not _is_made_from(value, total, key):
        return
    # Under `max`, say, a total counts once however often it is added. A dict's old entries would undo a sibling's.
    if _gives(reducer, value, {} if isinstance(value, dict) else value):
        return
    examples = {str: '"more"', list: "[item]", tuple: "(item,)", dict: "{name: item}"}
    example = next((text for kind, text in examples.items() if isinstance(value, kind)), None)
    raise UsageError(
        f"{by} assigned something made from the total to the state key {key!r}, whose reducer would add it to that "
        f"total again. Write only the increment: `ctx.state[{key!r}] = {example or 1}`."
        + ("" if example else " If this number is the increment, pass it through `int()` or `float()`.")
    )


def _gives(reducer: Callable[[Any, Any], Any], total: Any, increment: Any) -> bool:
    """Whether the increment is itself the new total."""
    try:
        return looks_unchanged(reducer(copy_of(total), copy_of(increment)), increment)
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
    if type(total) not in (list, tuple) or type(value) not in (list, tuple) or not 0 < len(total) < len(value):
        return False
    if all(map(operator.is_, total, value)) or all(map(operator.is_, reversed(total), reversed(value))):
        return True
    return not all(map(_is_everywhere, total)) and {*map(id, total)} <= {*map(id, value)}


def _is_everywhere(item: Any) -> bool:
    """Python keeps one object for such a value, so to find it again says little about where it came from."""
    if type(item) in (str, bytes, tuple):
        return len(item) < 2
    return item is None or (isinstance(item, int) and (type(item) is not int or -5 <= item <= 256))
