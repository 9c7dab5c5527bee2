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
from itertools import chain, compress, islice, repeat
from sys import getrefcount
from typing import Any, Self, TypeAlias

from ratoon.values.forms import Contents, contents_of
from ratoon.values.packing import joined

Edits: TypeAlias = dict[int, Any]
"""By position, a list or dict of the items that stand there in place of as many others, or that follow the last."""
_SMALLEST_BLOCK, _SPLIT_INTO, _FEW_EDITS = 32, 8, 2
_FULL_BLOCK = 512
"""With about this many lists, dicts and objects, a block stays in the processor's cache from one pass to the next."""
_NO_TEXT = object()


class Watched:
    """Owns the outermost list or dict of a value, and the record of everything below it.

    The record is in blocks of items, so that an edit costs a block and not the whole. They are large at first, which
    is the quickest to check, and a block that is edited is split.
    """

    __slots__ = ("_blocks", "_in_doubt", "_is_private", "_is_wrapped", "top")

    def __init__(self, value: Any, is_private: bool) -> None:
        self._is_private, self._is_wrapped = is_private, type(value) not in (list, dict)
        self.top: Any = [value] if self._is_wrapped else value.copy()
        self._blocks = [_Block(0)]
        self._in_doubt: list[_Block] = []
        """Those that may have been touched since the value came back."""

    @classmethod
    def of(cls, value: Any, *, is_private: bool) -> Self | None:
        """None if it holds something that can change unseen, such as an array, or an object as an outermost key.

        `is_private` says that it is a copy which no code has yet, so its dicts may be rebuilt for a quicker check.
        """
        if not _has_fixed_keys(value):
            return None
        watched = cls(value, is_private)
        return watched if watched._extend(_items(watched.top)) else None

    @property
    def is_list(self) -> bool:
        return type(self.top) is list and not self._is_wrapped

    @property
    def has_pieces(self) -> bool:
        """Whether it is a list or dict with anything in it that can change."""
        return not self._is_wrapped and any(block.things for block in self._blocks)

    def lend(self) -> Any:
        """The value, in an outermost list or dict of the borrower's own. Whatever is new must have no other holder."""
        for block in self._blocks:
            block.count_holders()
        return self.top[0] if self._is_wrapped else self.top.copy()

    def take_back(self, *, is_untouched: bool) -> None:
        """If it is known to be untouched now, only the blocks of which somebody has kept a piece can change later."""
        self._in_doubt = list(filter(_Block.is_held_elsewhere, self._blocks) if is_untouched else self._blocks)

    def is_held_elsewhere(self) -> bool:
        """After `take_back`, whether anything that was lent is still in somebody's hands."""
        return any(map(_Block.is_held_elsewhere, self._in_doubt))

    def clear_doubts(self) -> bool:
        """For when nobody holds a piece any more. If it returns False, one was changed, and this is of no more use."""
        blocks, self._in_doubt = self._in_doubt, []
        return all(map(_Block.is_untouched, blocks))

    def edits_in(self, value: Any, *, looks_inside: bool = True) -> Edits | None:
        """Where `value` may differ from this. None if it is shorter, of another type, or has other keys."""
        top = self.top
        if self._is_wrapped:
            return {} if value is top[0] and self._blocks[0].is_untouched() else None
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
        # Small blocks would only slow a value that changes all over, as a list does that loses its first item.
        splits = len(edits) <= max(_FEW_EDITS, len(self._blocks) // 2)
        for start, items in edits.items():
            is_tail, size = start == len(self.top), max(len(self.top), start + len(items))
            if type(items) is list:
                self.top[start : start + len(items)] = items
            else:
                self.top.update(items)
            if len(self.top) != size or not _has_fixed_keys(items):  # A copy of the key NaN is another key.
                return False
            if not (self._extend(_items(items)) if is_tail else self._replace_block(start, _items(items), splits)):
                return False
        return True

    def _extend(self, items: list[Any]) -> bool:
        if not self._is_private:  # Its items may all lead to one another, and each block would record them all.
            return self._blocks[-1].add(items, is_private=False)
        for at in range(0, len(items), _FULL_BLOCK):
            if len((last := self._blocks[-1]).things) >= _FULL_BLOCK:
                self._blocks.append(last := _Block(last.stop))
            if not last.add(items[at : at + _FULL_BLOCK], is_private=True):
                return False
        return True

    def _replace_block(self, start: int, items: list[Any], splits: bool) -> bool:
        at = bisect_left(self._blocks, start, key=lambda block: block.start)
        size = max(_SMALLEST_BLOCK, -(-len(items) // _SPLIT_INTO)) if splits else len(items)
        self._blocks[at : at + 1] = made = [_Block(start + each) for each in range(0, len(items), size)]
        return all(block.add(items[block.start - start :][:size], self._is_private) for block in made)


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
        self._items, self._addresses, self._keys = bytearray(), bytearray(), bytearray()
        self._referents: list[Any] = []  # They are kept alive, so that nothing else can get their addresses.
        self._dicts: list[Any] = []  # Those whose keys may not be among their referents.
        self._collections: list[Any] = []  # Referents do not say where one of these ends.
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
        if self._addresses != _addresses(get_referents(*self.things)):
            return False
        if self._dicts and self._keys != _addresses(chain.from_iterable(self._dicts)):
            return False
        return list(map(len, self._collections)) == self._sizes

    def add(self, level: list[Any], is_private: bool) -> bool:
        """Returns whether these items can be watched."""
        self.stop += len(level)
        self._items += _addresses(level)
        known = len(self.things)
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
                if issubclass(kind, (tuple, frozenset)):
                    some = [items for items in some if not _is_fixed(items)]
                elif issubclass(kind, (list, dict, set, deque)):
                    self._collections += some
                    self._sizes += map(len, some)
                    if kind is dict and is_private and _CAN_SHOW_KEYS:
                        _show_keys(some)
                    elif issubclass(kind, dict):
                        # In Python 3.13.0 an object's `__dict__` lists no referents, whatever it holds.
                        if not all(map(get_referents, filter(None, some))):
                            return False
                        self._dicts += some
                        keys += joined(some)
                elif kind.__dictoffset__:
                    attributes += map(vars, some)
                things += some
            self.things += things
            level = get_referents(*things)
            level += attributes  # Whether an object counts its `__dict__` among its referents depends on the Python.
        referents = get_referents(*self.things[known:])  # An object's may have changed with its `__dict__`'s layout.
        self._referents += referents + keys
        self._keys += _addresses(keys)
        self._addresses += _addresses(referents)
        return True


def _show_keys(dicts: list[Any]) -> list[Any]:
    """A dict lists its keys among its referents once it has had one that is no text. That saves a pass over them."""
    deque(map(dict.setdefault, dicts, repeat(_NO_TEXT)), 0)
    deque(map(dict.pop, dicts, repeat(_NO_TEXT)), 0)
    return dicts


_CAN_SHOW_KEYS = "key" in get_referents(*_show_keys([{"key": None}]))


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
