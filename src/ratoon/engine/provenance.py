"""Where a parent got a callable from: it made it for the call, it has it by name, or it picked it."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from ratoon.engine.bytecode import facts_about
from ratoon.engine.checksums import attributes_of, is_plain

_MOST_ITEMS, _MOST_IN_REACH, _DEPTH = 1000, 50_000, 8


def references_to(thing: object) -> int:
    """For a method, to its object. Compare it with a count that was taken in the same way."""
    return sys.getrefcount(thing.__self__) + 100 if type(thing) is MethodType else sys.getrefcount(thing)


class _Probe:
    def count(self, node: Any) -> int:
        return references_to(node)

    def counts(self) -> list[int]:
        kept = _Probe()
        return [self.count(_Probe()), self.count(_Probe().count), self.count(kept), self.count(kept.count)]


_IN_BRACKETS, _IN_A_VARIABLE = _Probe().counts()[:2], _Probe().counts()[2:]
"""What `run_node` counts for something that was made in the call's own brackets and for its method, and the
same for something that one variable holds."""


def is_in_a_variable(references: int) -> bool:
    return references in _IN_A_VARIABLE


def was_made_for_the_call(given: object, references: int, called_in: FrameType) -> bool:
    """Whether nothing holds it but the call's own brackets, or one variable of the calling function."""
    if references in _IN_BRACKETS:
        return True
    if not is_in_a_variable(references):
        return False
    thing, outer = given.__self__ if type(given) is MethodType else given, called_in.f_code.co_freevars
    return any(value is thing and name not in outer for name, value in called_in.f_locals.items())


def held_alone(holder: object, most: int | None = None) -> set[int]:
    """The ids of what nothing else leads to, so that it was made with its holder."""
    most, ids, things = most or _ONE_HOLDER, set[int](), [holder]
    for _ in range(_DEPTH):
        things = [each for each in gc.get_referents(*things)[:_MOST_ITEMS] if sys.getrefcount(each) <= most]
        ids.update(map(id, things))
    return ids


_ONE_HOLDER = next(most for most in range(1, 10) if held_alone([[]], most))


class Reach:
    """The objects that a parent's code can get at. That takes a search, so it is only for a call that differs."""

    def __init__(self, parent: object, called_in: FrameType) -> None:
        self._things: dict[int, object] = {}
        self._words = set(facts_about(called_in.f_code).words)
        self._items: list[object] = []
        used = [called_in.f_globals.get(word) for word in self._words]
        self._follow([parent, *used], to_items=False)
        self._named = {*self._things, *map(id, called_in.f_globals.values())}
        self._follow(self._items, to_items=True)
        self._in_tables = set(self._things)
        self._follow(called_in.f_locals.values(), to_items=True)
        self._is_users = not called_in.f_globals.get("__name__", "").startswith("ratoon.")

    def shows_picked(self, thing: object) -> bool:
        """Not if a global, the parent's closure or its `self` leads to it by attributes and constant keys alone."""
        if id(thing) in self._named or is_from_ratoon(thing) or not self._is_users:
            return False  # An instruction may have been edited.
        # A function in a long-lived table is more likely a handler whose settings have changed.
        return id(thing) not in self._in_tables or type(thing) is not FunctionType

    def others_like(self, thing: object) -> list[object]:
        return [each for each in self._things.values() if type(each) is type(thing) and each is not thing]

    def _follow(self, roots: Iterable[object], *, to_items: bool) -> None:
        queue, room = deque((each, _DEPTH) for each in roots), _MOST_IN_REACH
        while queue:
            thing, depth = queue.popleft()
            if depth and id(thing) not in self._things and not is_plain(thing):
                self._things[id(thing)] = thing
                named, items = self._inside(thing)
                self._items += islice(items, 0 if to_items else _MOST_IN_REACH - len(self._items))
                found = [*named, *(islice(items, max(room, 0)) if to_items else ())] if room > 0 else []
                queue += [(each, depth - 1) for each in found]
                room -= len(found)

    def _inside(self, thing: Any) -> tuple[Iterable[object], Iterable[object]]:
        """What it holds by name, and as items to pick from."""
        kind = type(thing)
        if issubclass(kind, dict):
            return [dict.get(thing, word) for word in self._words], list(dict.values(thing))
        if issubclass(kind, list | tuple | set | frozenset | deque):
            return (), list(thing)
        if kind is FunctionType:
            is_ours = thing.__globals__.get("__name__", "").startswith("ratoon.")
            self._words |= (words := frozenset[str]() if is_ours else facts_about(thing.__code__).words)
            cells = gc.get_referents(*thing.__closure__ or ())
            return [*cells, *(thing.__defaults__ or ()), *map(thing.__globals__.get, words)], ()
        if issubclass(kind, type | ModuleType):
            return list(map(vars(thing).get, self._words)), ()
        if kind is ContextVar:
            return [thing.get(None)], ()
        if is_from_ratoon(thing):  # The rest of the engine is nothing that a parent picks from.
            held = thing._holds().values() if hasattr(kind, "_holds") else ()
            return [getattr(thing, "__dict__", {}).get("func"), *held], ()
        if kind is MethodType or kind.__module__ == "functools":
            return [*gc.get_referents(thing), *getattr(thing, "args", ())], ()
        return ([] if kind in (FrameType, CodeType) else [kind, *attributes_of(thing).values()]), ()


def is_from_ratoon(thing: object) -> bool:
    return type(thing).__module__.startswith("ratoon.")
