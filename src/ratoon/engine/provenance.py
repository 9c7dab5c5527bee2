"""Where a parent got a callable from: it made it for the call, it has it by name, or it picked it."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from enum import Enum
from functools import cache
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from ratoon.engine.bytecode import facts_about
from ratoon.engine.checksums import attributes_of, is_plain

_MOST_ITEMS, _MOST_IN_REACH, _DEPTH = 1000, 50_000, 8
_ROUNDS = 3
_CACHED: type = type(cache(len))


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


def is_in_brackets(references: int) -> bool:
    """Whether nothing holds it but the call's own brackets."""
    return references in _IN_BRACKETS


def is_in_a_variable(given: object, references: int, called_in: FrameType) -> bool:
    """Whether nothing holds it, or a method's object, but one variable of the calling function."""
    if references not in _IN_A_VARIABLE and references - 1 not in _IN_A_VARIABLE:
        return False
    thing, outer = given.__self__ if type(given) is MethodType else given, called_in.f_code.co_freevars
    # Before Python 3.13, each look at a frame's variables leaves a copy of them there. That is no holder.
    before = sys.getrefcount(thing)
    variables = called_in.f_locals
    was_copied = type(variables) is dict and sys.getrefcount(thing) == before
    is_local = any(value is thing and name not in outer for name, value in variables.items())
    return is_local and references - was_copied in _IN_A_VARIABLE


def has_by_name(thing: object, frame: FrameType | None) -> bool:
    """Whether it is a global, an outer variable or `self` of the calling code, or directly in one of those."""
    while frame and not frame.f_globals.get("__name__", "").startswith(("ratoon.", "asyncio.")):
        if id(thing) in map(id, list(frame.f_globals.values())):
            return True
        words = facts_about(frame.f_code).words
        named = [*map(frame.f_globals.get, words), *map(frame.f_locals.get, ("self", *frame.f_code.co_freevars))]
        for each in [each for each in named if each is not None]:
            has_dict = type(each).__dictoffset__  # A proxy without one would pass the question on, and may fail.
            attributes = map(getattr(each, "__dict__", {}).get, ("func", *words)) if has_dict else ()
            items = list(islice(each.values(), _MOST_ITEMS)) if type(each) is dict else ()
            if id(thing) in map(id, (each, *attributes, *items)):
                return True
        frame = frame.f_back
    return False


def held_alone(holder: object, most: int | None = None) -> set[int]:
    """The ids of what nothing else leads to, so that it was made with its holder."""
    most, ids, things = most or _ONE_HOLDER, set[int](), [holder]
    for _ in range(_DEPTH):
        things = [each for each in gc.get_referents(*things)[:_MOST_ITEMS] if sys.getrefcount(each) <= most]
        ids.update(map(id, things))
    return ids


_ONE_HOLDER = next(most for most in range(1, 10) if held_alone([[]], most))


def wrapped_alone(wrapper: object) -> set[int]:
    """The same for the function under a decorator, to which `functools.wraps` adds a second way."""
    if type(wrapper) is not FunctionType or not hasattr(wrapper, "__wrapped__"):
        return set()
    return held_alone(vars(wrapper), _ONE_HOLDER + 1) & {id(wrapper.__wrapped__)}


class Reach:
    """The objects that a parent's code can get at. That takes a search, so it is only for a call that differs."""

    def __init__(self, parent: object, called_in: FrameType) -> None:
        self._words: set[str] = set()
        used = self._used_by(called_in.f_code, called_in.f_globals)
        for _ in range(_ROUNDS):  # A getter's words are found only after the object that they lead into.
            self._things: dict[int, object] = {}
            self._items: list[object] = []
            known = len(self._words)
            self._follow([parent, *used], to_items=False)
            if len(self._words) == known:
                break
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

    def is_only_local(self, thing: object) -> bool:
        """Whether only the calling function's variables lead to it, so that it was made in this run of the parent."""
        return self._is_users and id(thing) in self._things and id(thing) not in self._in_tables | self._named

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

    def _used_by(self, code: CodeType, names: dict[str, Any]) -> list[object]:
        """The globals that it names, and the modules that it may import."""
        words = facts_about(code).words
        self._words.update(words, (each for word in words if word.isupper() and type(each := names.get(word)) is str))
        modules = [*words, *(f"{names.get('__package__')}.{word}" for word in words)]
        return [*map(names.get, words), *map(sys.modules.get, modules)]

    def _is_spelt_out(self, key: Any) -> bool:
        """Whether the code has the key as a constant: a text, a class, a member of an enum, or a tuple of those."""
        if type(key) is tuple:
            return all(map(self._is_spelt_out, key))
        word = key.__name__ if isinstance(key, type) else key.name if isinstance(key, Enum) else key
        return type(word) is str and word in self._words

    def _inside(self, thing: Any) -> tuple[Iterable[object], Iterable[object]]:
        """What it holds by name, and as items to pick from."""
        kind = type(thing)
        if issubclass(kind, dict):
            entries = list(islice(dict.items(thing), _MOST_IN_REACH))
            return [each for key, each in entries if self._is_spelt_out(key)], [each for _, each in entries]
        if issubclass(kind, list | tuple | set | frozenset | deque):
            return (), list(thing)
        if kind is FunctionType:
            is_ours = thing.__globals__.get("__name__", "").startswith("ratoon.")
            used = () if is_ours else self._used_by(thing.__code__, thing.__globals__)
            return [*gc.get_referents(*thing.__closure__ or ()), *(thing.__defaults__ or ()), *used], ()
        if kind is _CACHED:  # Its results are in a dict or, if it has a size, each just after its key.
            parts = gc.get_referents(thing)
            named = [each for key, each in pairwise(parts) if self._is_spelt_out(key)]
            return [*named, *(each for each in parts if type(each) in (dict, FunctionType))], parts
        if issubclass(kind, type | ModuleType):
            return list(map(vars(thing).get, self._words)), ()
        if kind is ContextVar:
            return [thing.get(None)], ()
        if is_from_ratoon(thing):  # The rest of the engine is nothing that a parent picks from.
            held = thing._holds().values() if hasattr(kind, "_holds") else ()
            return [getattr(thing, "__dict__", {}).get("func"), *held], ()
        if kind in (MethodType, classmethod, staticmethod, property) or kind.__module__ == "functools":
            return [*gc.get_referents(thing), *getattr(thing, "args", ())], ()
        return ([] if kind in (FrameType, CodeType) else [kind, *attributes_of(thing).values()]), ()


def is_from_ratoon(thing: object) -> bool:
    return str(type(thing).__module__).startswith("ratoon.")  # Cython has metaclasses whose module is no text.
