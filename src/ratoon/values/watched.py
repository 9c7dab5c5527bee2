"""A value with a record of all that is in it, which tells in a few passes of C whether anything has been touched.

`==` would not do: it takes 1 for True and ignores a dict's order. So the record is of identities. For each list, dict
and object inside the value it has what that refers to, and how many others refer to it. The first shows a change, and
the second shows that somebody has kept a piece and could change it later.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from ctypes import string_at
from gc import get_referents
from itertools import compress, islice
from sys import getrefcount
from typing import Any, Self, TypeAlias

from ratoon.values.forms import Contents, contents_of
from ratoon.values.packing import joined

Edits: TypeAlias = dict[int, Any]
"""By position, a list or dict of the items that stand there in place of as many others, or that follow the last."""
_SMALLEST_BLOCK, _SPLIT_INTO = 32, 8


class Watched:
    """Owns the outermost list or dict of a value, and the record of everything below it.

    The record is in blocks of items, so that an edit costs a block and not the whole. There is one at first, which is
    the quickest to check, and a block that is edited is split.
    """

    __slots__ = ("_blocks", "_is_wrapped", "top")

    def __init__(self, value: Any) -> None:
        self._is_wrapped = type(value) not in (list, dict)
        self.top: Any = [value] if self._is_wrapped else value.copy()
        self._blocks = [_Block(0)]

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None if it holds something that can change unseen, such as an array, or an object as an outermost key."""
        if not _has_fixed_keys(value):
            return None
        watched = cls(value)
        return watched if watched._blocks[0].add(_items(watched.top)) else None

    @property
    def has_pieces(self) -> bool:
        """Whether it is a list or dict with anything in it that can change."""
        return not self._is_wrapped and any(block.things for block in self._blocks)

    def lend(self) -> Any:
        """The value, in an outermost list or dict of the borrower's own. Whatever is new must have no other holder."""
        for block in self._blocks:
            block.count_holders()
        return self.top[0] if self._is_wrapped else self.top.copy()

    def is_held_elsewhere(self) -> bool:
        """Whether anything that was lent is still in somebody's hands."""
        return any(map(_Block.is_held_elsewhere, self._blocks))

    def is_untouched(self) -> bool:
        """Whether all below the outermost list or dict is as it was."""
        return all(map(_Block.is_untouched, self._blocks))

    def edits_in(self, value: Any, *, looks_inside: bool = True) -> Edits | None:
        """Where `value` may differ from this. None if it is shorter, of another type, or has other keys."""
        top = self.top
        if self._is_wrapped:
            return {} if value is top[0] and self.is_untouched() else None
        if type(value) is not type(top) or len(value) < len(top):
            return None
        if type(top) is dict and not _addresses(value).startswith(_addresses(top)):
            return None
        now, edits = memoryview(_addresses(_items(value))), {}
        for block in self._blocks:
            if not block.has_items(now) or (looks_inside and not block.is_untouched()):
                edits[block.start] = _slice(value, block.start, block.stop)
        if len(value) > len(top):
            edits[len(top)] = _slice(value, len(top), None)
        return edits

    def apply(self, edits: Edits) -> bool:
        """Takes over the items, which nobody else may hold. If it returns False, this is of no more use."""
        for start, items in edits.items():
            is_tail, size = start == len(self.top), max(len(self.top), start + len(items))
            if type(items) is list:
                self.top[start : start + len(items)] = items
            else:
                self.top.update(items)
            if len(self.top) != size or not _has_fixed_keys(items):  # A copy of the key NaN is another key.
                return False
            if not (self._blocks[-1].add(_items(items)) if is_tail else self._replace_block(start, _items(items))):
                return False
        return True

    def _replace_block(self, start: int, items: list[Any]) -> bool:
        at = bisect_left(self._blocks, start, key=lambda block: block.start)
        size = max(_SMALLEST_BLOCK, -(-len(items) // _SPLIT_INTO))
        self._blocks[at : at + 1] = made = [_Block(start + each) for each in range(0, len(items), size)]
        return all(block.add(items[block.start - start :][:size]) for block in made)


class _Block:
    """Owns the record of some items in a row."""

    __slots__ = (
        "_addresses", "_collections", "_counts", "_dicts", "_items", "_keys", "_referents", "_sizes",
        "start", "stop", "things",
    )  # fmt: skip

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self.things: list[Any] = []
        self._counts: list[int] = []
        self._items = self._addresses = self._keys = b""
        self._referents: list[Any] = []  # They are kept alive, so that nothing else can get their addresses.
        # Keys are not among a dict's referents, and referents do not say where one collection ends.
        self._dicts: list[Any] = []
        self._collections: list[Any] = []
        self._sizes: list[int] = []

    def count_holders(self) -> None:
        if (counted := len(self._counts)) < len(self.things):
            self._counts += map(getrefcount, map(self.things.__getitem__, range(counted, len(self.things))))

    def is_held_elsewhere(self) -> bool:
        return list(map(getrefcount, self.things))[: len(self._counts)] != self._counts

    def has_items(self, addresses: memoryview) -> bool:
        """Given those of a whole list's items."""
        return self._items.startswith(addresses[self.start * tuple.__itemsize__ : self.stop * tuple.__itemsize__])

    def is_untouched(self) -> bool:
        if _addresses(get_referents(*self.things)) != self._addresses:
            return False
        return list(map(len, self._collections)) == self._sizes and _addresses(joined(self._dicts)) == self._keys

    def add(self, level: list[Any]) -> bool:
        """Returns whether these items can be watched."""
        self.stop += len(level)
        self._items += _addresses(level)
        referents: list[Any] = []
        keys: list[Any] = []
        seen: set[int] = set()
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
                some = _not_seen(some, seen)  # What is not stored, such as a cached property, may lead in a circle.
                if issubclass(kind, tuple | frozenset):
                    some = [items for items in some if not _is_fixed(items)]
                elif issubclass(kind, list | dict | set | deque):
                    self._collections += some
                    self._sizes += map(len, some)
                    if issubclass(kind, dict):
                        self._dicts += some
                        keys += joined(some)
                elif kind.__dictoffset__:
                    attributes += map(vars, some)
                things += some
            self.things += things
            referents += (level := get_referents(*things))
            level += attributes  # Whether an object counts its `__dict__` among its referents depends on the Python.
        self._referents += referents + keys
        self._keys += _addresses(keys)
        self._addresses += _addresses(referents)
        return True


def _items(collection: Any) -> list[Any]:
    return list(collection.values()) if type(collection) is dict else collection


def _slice(collection: Any, start: int, stop: int | None) -> Any:
    return collection[start:stop] if type(collection) is list else dict(islice(collection.items(), start, stop))


def _is_fixed(items: Iterable[Any]) -> bool:
    return all(contents_of(kind) is Contents.FIXED for kind in set(map(type, items)))


def _has_fixed_keys(value: Any) -> bool:
    return type(value) is not dict or _is_fixed(value) or _is_fixed(joined(map(_parts_of_key, value)))


def _parts_of_key(key: Any) -> Iterable[Any]:
    return key if type(key) in (tuple, frozenset) else (key,)


def _not_seen(things: list[Any], seen: set[int]) -> list[Any]:
    """Each once. They count as seen from now on."""
    ids = set(map(id, things))
    if len(ids) < len(things) or not seen.isdisjoint(ids):
        things = list({id(each): each for each in things if id(each) not in seen}.values())
    seen |= ids
    return things


def _addresses(items: Iterable[Any]) -> bytes:
    """The `id` of each, which is what a tuple holds after its header. It is far quicker to compare than by `is`."""
    held = tuple(items)
    return string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)
