"""A value with a record of all that is in it, which tells in a few passes of C whether anything has been touched.

`==` would not do: it takes 1 for True and ignores a dict's order. So the record is of identities. For each list, dict
and object inside the value it has what that refers to, and how many others refer to it. The first shows a change, and
the second shows that somebody has kept a piece and could change it later.
"""

from collections import deque
from collections.abc import Iterable
from ctypes import string_at
from gc import get_referents
from itertools import compress, islice
from operator import is_not
from sys import getrefcount
from typing import Any, Self

from ratoon.values.copies import looks_unchanged
from ratoon.values.forms import Contents, contents_of


class Watched:
    """Owns the outermost list or dict of a value, and the record of everything below it."""

    def __init__(self, value: Any) -> None:
        self._is_wrapped = type(value) not in (list, dict)
        self.top: Any = [value] if self._is_wrapped else value.copy()
        self._replaced = 0
        self._things: list[Any] = []
        self._counts: list[int] = []
        self._referents: list[Any] = []  # They are kept alive, so that nothing else can get their addresses.
        self._addresses = b""
        # Keys are not among a dict's referents, and referents do not say where one collection ends.
        self._collections: list[Any] = []
        self._were: list[Any] = []

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None if it holds something that can change unseen, such as an array."""
        watched = cls(value)
        return watched if watched._record(_items(watched.top)) else None

    @property
    def has_pieces(self) -> bool:
        """Whether it is a list or dict with anything in it that can change."""
        return bool(self._things) and not self._is_wrapped

    def lend(self) -> Any:
        """The value, in an outermost list or dict of the borrower's own. Whatever is new must have no other holder."""
        if (counted := len(self._counts)) < len(self._things):
            self._counts += map(getrefcount, islice(self._things, counted, None))
        return self.top[0] if self._is_wrapped else self.top.copy()

    def is_held_elsewhere(self) -> bool:
        """Whether anything that was lent is still in somebody's hands."""
        return list(map(getrefcount, self._things))[: len(self._counts)] != self._counts

    def is_untouched(self) -> bool:
        """Whether all below the outermost list or dict is as it was."""
        if _addresses(get_referents(*self._things)) != self._addresses:
            return False
        return looks_unchanged(self._collections, self._were)

    def added_in(self, value: Any) -> Any:
        """What `extend` needs to make this into `value`, judging by the outermost list or dict. None if it cannot."""
        top = self.top
        if self._is_wrapped:
            return [] if value is top[0] else None
        if type(value) is not type(top) or not _addresses(value).startswith(_addresses(top)):
            return None
        if type(top) is list:
            return value[len(top) :]
        added = dict(islice(value.items(), len(top), None))
        if _addresses(value.values()).startswith(_addresses(top.values())):
            return added
        return dict(compress(value.items(), map(is_not, value.values(), top.values()))) | added

    def extend(self, added: Any) -> bool:
        """Takes over items that nobody else holds. If it returns False, this is of no more use."""
        if type(added) is list:
            self.top += added
        else:
            if replaced := len(added.keys() & self.top.keys()):  # What they held stays on record.
                self._replaced, self._counts = self._replaced + replaced, []
            self.top.update(added)
        return self._replaced <= len(self.top) and self._record(_items(added))

    def _record(self, level: list[Any]) -> bool:
        referents: list[Any] = []
        while level:
            kinds = list(map(type, level))
            things: list[Any] = []
            attributes: list[Any] = []
            for kind in (each := set(kinds)):
                if (contents := contents_of(kind)) is Contents.FIXED:
                    continue
                if contents is Contents.HIDDEN:
                    return False
                some = level if len(each) == 1 else list(compress(level, map({kind}.__contains__, kinds)))
                if issubclass(kind, tuple | frozenset):
                    some = [items for items in some if not _is_fixed(items)]
                elif issubclass(kind, list | dict | set | deque):
                    self._collections += some
                    self._were += map(kind.copy, some)
                elif kind.__dictoffset__:
                    attributes += map(vars, some)
                things += some
            self._things += things
            referents += (level := get_referents(*things))
            if attributes:  # Whether an object counts its `__dict__` among its referents depends on the Python.
                found = set(map(id, level))
                level = level + [each for each in attributes if id(each) not in found]
        self._referents += referents
        self._addresses += _addresses(referents)
        return True


def _items(collection: Any) -> list[Any]:
    return list(collection.values()) if type(collection) is dict else collection


def _is_fixed(items: Iterable[Any]) -> bool:
    return all(contents_of(kind) is Contents.FIXED for kind in set(map(type, items)))


def _addresses(items: Iterable[Any]) -> bytes:
    """The `id` of each, which is what a tuple holds after its header. It is far quicker to compare than by `is`."""
    held = tuple(items)
    return string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)
