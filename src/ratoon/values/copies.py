"""Private copies of values, and whether one has been changed.

Encoding would do both, but it copies every string. A node that reads a long conversation shares the strings
with the state and pays only for the containers. Objects are taken apart by their forms, so a copy holds just what
would be stored.
"""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial
from gc import get_referents
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any, cast

from ratoon.errors import LimitExceeded, UnsupportedValue
from ratoon.values.classes.labels import Label, label_of
from ratoon.values.codec import MANY, NUMBERS, SCALARS, decode, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.forms import BUILT_IN, ENUM, FROZENSET, IMMUTABLE, SET, Form, as_scalar, open_form
from ratoon.values.packing import joined, pack

_SHARED = SCALARS | IMMUTABLE
_UNCHECKED = 2**18
"""After copying this many collections and objects, it is worth asking whether the value has an end."""


def copy_of(value: Any) -> Any:
    """A copy that shares nothing mutable with the value, and in which nothing mutable is in two places."""
    if type(value) in _SHARED:
        return value
    try:
        return _Copier(value).copy(value)
    except RecursionError:  # Encoding goes deeper, and has words for a value that contains itself.
        return decode(encode(value))


class _Copier:
    """Copies one value, which may not have passed the limits yet."""

    __slots__ = ("_left", "_whole")

    def __init__(self, whole: Any) -> None:
        self._whole, self._left = whole, _UNCHECKED

    def copy(self, value: Any) -> Any:
        """Of anything whose type is not in `_SHARED`."""
        self._left -= 1
        if not self._left:
            encode(self._whole)  # It refuses a list that holds another twice, sixty levels deep.
        kind: Any = type(value)
        if kind is dict:
            made, shares_keys = value.copy(), True
            for key, item in value.items():
                if type(item) not in _SHARED:
                    made[key] = self.copy(item)
                if type(key) is not str and type(key) not in _SHARED:
                    shares_keys = False
            return made if shares_keys else dict(zip(self._copy_each(made), made.values(), strict=True))
        if kind is list:
            return self._copy_many(value) if len(value) > MANY else self._copy_each(value)
        if kind is tuple or kind is set:
            return kind(self._copy_each(value))
        if (form := open_form(kind)) is None:
            return decode(encode(value))
        return value if form is ENUM else _builder(form, kind)(*self._copy_each(form.split(value)))

    def _copy_each(self, items: Iterable[Any]) -> list[Any]:
        made = []
        for item in items:  # Before Python 3.12 a comprehension costs a call.
            made.append(item if type(item) in _SHARED else self.copy(item))
        return made

    def _copy_many(self, items: list[Any]) -> list[Any]:
        if _SHARED.issuperset(map(type, items)):
            return items.copy()
        kind = type(first := items[0])
        starts_with_a_row = kind in (dict, list) and len(first) <= MANY and _are_flat([first])
        # It looks at the copies, because in Python 3.13.0 an object's `__dict__` lists no referents.
        if starts_with_a_row and set(map(type, items)) == {kind} and _are_flat(made := list(map(kind.copy, items))):
            return made
        return self._copy_each(items)


def _are_flat(collections: list[Any]) -> bool:
    return _SHARED.issuperset(map(type, get_referents(*collections)))


@lru_cache(1024)
def _builder(form: Form, cls: type) -> Callable[..., Any]:
    return form.build if form.plain is None else partial(form.build, Label(label_of(cls).encode(), cls))


def unchanged(copy: Any, original: Any) -> bool:
    """Stricter than `==`, which takes 1 for True, ignores a dict's order and can be overridden."""
    try:
        try:
            return _is_same(copy, original)
        except RecursionError:
            return _encodes_alike(copy, original)
    except (UnsupportedValue, LimitExceeded):
        return False  # The write that follows fails too, and can say whose value it is.


def _is_same(mine: Any, theirs: Any) -> bool:
    if mine is theirs:
        return True
    kind = type(mine)
    if kind is not type(theirs):
        return _is_stored_alike(mine, theirs)
    if kind is dict:
        return _are_same(mine, theirs) and _are_same(mine.values(), theirs.values())
    if kind is list or kind is tuple:
        return _are_same(mine, theirs)
    if kind in SCALARS:  # 0.0 equals -0.0, and NaN equals nothing.
        return pack(mine) == pack(theirs) if kind is float else bool(mine == theirs)
    if (form := open_form(cast(Any, kind))) is None:
        return _encodes_alike(mine, theirs)
    if form is SET or form is FROZENSET:
        return len(mine) == len(theirs) and (_are_same(mine, theirs) or _encodes_alike(mine, theirs))
    return _are_same(tuple(form.split(mine)), tuple(form.split(theirs)))


def _are_same(mine: Collection[Any], theirs: Collection[Any]) -> bool:
    """Item by item. Where there are many, it takes all of one kind in a level at a time."""
    if len(mine) != len(theirs):
        return False
    if all(map(is_, mine, theirs)):
        return True
    if len(mine) > MANY:
        are_two = list(map(is_not, mine, theirs))
        mine, theirs = list(compress(mine, are_two)), list(compress(theirs, are_two))
        kinds = {*map(type, mine), *map(type, theirs)}
        if kinds <= NUMBERS:
            return pack(mine) == pack(theirs)
        if kinds == {str}:
            return mine == theirs
        if kinds in ({dict}, {list}, {tuple}):
            if list(map(len, mine)) != list(map(len, theirs)) or not _are_same(joined(mine), joined(theirs)):
                return False
            return dict not in kinds or _are_same(joined(map(dict.values, mine)), joined(map(dict.values, theirs)))
        if 1 < len(own_kinds := set(types := list(map(type, mine)))) < len(mine) // MANY:
            masks = (list(map(is_, types, repeat(kind))) for kind in own_kinds)
            return all(_are_same(list(compress(mine, mask)), list(compress(theirs, mask))) for mask in masks)
    return all(map(_is_same, mine, theirs))


def _is_stored_alike(mine: Any, theirs: Any) -> bool:
    """For two of different classes, of which one may be stored as its base."""
    if (form := BUILT_IN.get(type(mine))) is not None:
        return form is BUILT_IN.get(type(theirs)) and _encodes_alike(mine, theirs)
    mine, theirs = _as_base(mine), _as_base(theirs)
    return type(mine) is type(theirs) and _is_same(mine, theirs)


def _as_base(value: Any) -> Any:
    kind: Any = type(value)
    return convert(value) if kind not in SCALARS and (convert := as_scalar(kind)) else value


def _encodes_alike(mine: Any, theirs: Any) -> bool:
    return encodes_as(mine, encode(theirs))


def encodes_as(value: Any, blob: bytes) -> bool:
    if len(made := encode(value)) != len(blob):
        return False
    # Two equal sets may list their items in different orders.
    return made == blob or fingerprint(made) == fingerprint(blob)
