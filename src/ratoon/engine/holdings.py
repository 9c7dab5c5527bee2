"""What a callable holds: a closure's values, a partial's arguments, a bound object, an instruction.

It is read as plain values, each with a label. Three rules say which of them tell a call from another:

1. What was made for the call is input.
2. Anything else may live long and change, so it is read once in each attempt, apart from what the caller refills. It
   counts where it differs between calls of one function, or from the record because the parent picked another object.
3. What changes by itself (a secret, a time, a count, a collection) counts only between calls that are otherwise alike.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from functools import partial
from itertools import chain, islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias
from uuid import UUID

from ratoon.engine.bytecode import EVERY_PART, facts_about, facts_about_class
from ratoon.engine.checksums import attributes_of, checksum, is_plain
from ratoon.engine.provenance import (
    Reach,
    has_by_name,
    held_alone,
    is_from_ratoon,
    is_in_a_variable,
    is_in_brackets,
    references_to,
    wrapped_alone,
)
from ratoon.ledger.matching import Matcher
from ratoon.ledger.records import Held
from ratoon.values.secrets import is_secret_name

_MOST_VALUES, _DEPTH = 32, 4
_TIMESTAMPS = 1e9
_RANDOM = re.compile(r"[\da-f-]{16,}")
_NAMES_AN_ID = re.compile(r"[._](id|number)$")


class _Tells(IntEnum):
    AS_LAST_RESORT = 0
    IF_IT_DIFFERS = 1
    ALWAYS = 2


_Value: TypeAlias = tuple[str, int, _Tells, object]
"""A label, a checksum, when it counts, and the object or function that it describes, if it says which one that is."""


def may_hold(func: object) -> bool:
    return type(func) is not FunctionType or bool(func.__closure__) or "<" in func.__code__.co_qualname


class Holdings:
    """Owns what one attempt of a parent has seen its children hold."""

    def __init__(self, parent: object, matcher: Matcher | None, follows_undo: bool, deps: object) -> None:
        """`parent` is the user's node, and `matcher` has the records of its children if it runs again."""
        self._follows_undo, self._deps = follows_undo, deps
        self.from_results: dict[Held, set[str]] = {}
        """After an undo, for what each call holds, the labels of the values that an earlier result may have given."""
        caller: Any = getattr(parent, "func", None)
        while type(caller) is MethodType or hasattr(caller, "__wrapped__"):
            caller = getattr(caller, "__func__", None) or caller.__wrapped__
        self._parent, self._matcher, self._code = parent, matcher, getattr(caller, "__code__", None)
        self._scope = f"{getattr(caller, '__qualname__', '')}."
        self._outer = {id(cell) for cell in getattr(caller, "__closure__", None) or ()}
        inner = [each for each in getattr(self._code, "co_consts", ()) if type(each) is CodeType]
        self._functions = Counter(each.co_qualname for each in inner)
        self._shared = frozenset[str]().union(*(facts_about(each).assigns for each in inner))
        """Its variables that its lanes and children assign, such as a count of what is done."""
        self._first_sight: dict[tuple[int, str], tuple[object, list[_Value]]] = {}
        self._first: dict[object, dict[str, int]] = {}
        self._is_another: dict[tuple[str, str, int], bool] = {}
        self._last: tuple[object, str, Held] = (None, "", ())

    def of(self, name: str, holder: object, given: object, references: int, called_in: FrameType) -> Held:
        """`given` is what `run_node` got, with so many references to it."""
        if self._last[0] is holder and self._last[1] == name:
            return self._last[2]
        is_kept = is_in_a_variable(given, references, called_in)  # Before anything else looks at the variables.
        self._called_in, self._is_lasting = f"{called_in.f_code.co_qualname}.", True
        self._fresh: set[int] = set()
        self._variables: dict[str, tuple[bool, object]] = {}
        """By label, a closure's variables and a partial's arguments, each after whether the parent set it."""
        self._code_seen = [facts_about(called_in.f_code)]
        self._refilled = self._refilled_in(called_in)
        self._rows: dict[str, Mapping[str, Any]] = {}
        is_made = is_kept or is_in_brackets(references)
        self._kept = id(getattr(given, "__self__", given)) if is_kept else 0
        self._is_used_once = is_in_brackets(references) and (holder is given or isinstance(holder, partial))
        self._frame: FrameType | None = called_in
        if is_made and holder is not given and is_from_ratoon(given):
            is_made = self._came_with_its_node(holder)
        elif is_made and type(holder) is MethodType:
            self._fresh.add(id(holder.__self__))
        values = list(islice(chain(self._read("", holder, is_made, _DEPTH), self._read_rows()), _MOST_VALUES))
        self._frame = None
        self._rows.clear()
        picked = self._picked_anew(name, values, called_in) if type(given) is not str else ()
        steady = {label: mark for label, mark, tells, _ in values if tells}
        code = {label: mark for label, mark in steady.items() if label.endswith((".code", ".method"))}
        first_code = self._first.setdefault(name, code)
        first = self._first.setdefault((name, frozenset(code.items())), steady)
        if code != first_code:  # The code tells it from that one, so the rest is compared among calls of this code.
            first = {label: mark for label, mark in first.items() if label not in code} | first_code
        like_it = self._first.setdefault((name, *steady.items()), {label: mark for label, mark, _, _ in values})
        held = tuple(
            (
                _stored(label),
                mark,
                tells is _Tells.ALWAYS or label in picked or (first if tells else like_it).get(label) != mark,
            )
            for label, mark, tells, _ in values
        )
        self._last = (holder if self._is_lasting else None, name, held)
        if self._follows_undo:
            self.from_results[held] = self._labels_from_results(values, called_in)
        return held

    def _labels_from_results(self, values: list[_Value], called_in: FrameType) -> set[str]:
        """All of what only the parent's variables hold, nothing of what came from outside, and else what is steady."""
        objects = [value for is_own, value in self._variables.values() if is_own and not is_plain(value)]
        reaches = [Reach(each, called_in) for each in (self._parent, self._deps)] if objects else []
        counts = {
            f"{label}.": is_own and (is_plain(value) or all(each.is_only_local(value) for each in reaches))
            for label, (is_own, value) in self._variables.items()
            if not (is_own and callable(value))  # Its own variables have their say.
        }
        return {
            _stored(label)
            for label, _, tells, _ in values
            if next((each for above, each in counts.items() if f"{label}.".startswith(above)), tells)
        }

    def _picked_anew(self, name: str, values: list[_Value], called_in: FrameType) -> list[str]:
        """The labels that differ from the record because they are another object's, and not because one changed."""
        if self._matcher is None or not (recorded := self._matcher.held_in_common(name)):
            return []
        picked, reach = [], None
        for label, mark, tells, owner in values:
            old, part = recorded.get(_stored(label), mark), label.rpartition(".")[2]
            if (
                old == mark
                or owner is None
                or not (tells or _is_amount(owner, part))
                or self._changes_later(owner, part)
            ):
                continue
            if (key := (name, label, mark)) not in self._is_another:
                reach = reach or Reach(self._parent, called_in)
                others = (self._read_other(each) for each in reach.others_like(owner))
                if tells:
                    self._is_another[key] = reach.shows_picked(owner) or any(old in marks for marks in others)
                else:
                    self._is_another[key] = reach.is_only_local(owner)
            if self._is_another[key]:
                self._matcher.tell_apart(name, _stored(label))
                picked.append(label)
        return picked

    def _changes_later(self, owner: object, part: str) -> bool:
        """Whether the call itself or the code after it assigns that part, so that a replay finds it changed."""
        refilled = self._refilled.get(id(owner), {})
        if (is_before := refilled.get(part, refilled.get(EVERY_PART))) is not None:
            return not is_before
        return any(part in (each.sets_keys if isinstance(owner, dict) else each.sets) for each in self._code_seen)

    def _read_other(self, thing: Any) -> list[int]:
        if isinstance(thing, dict):
            return [checksum(each) for each in _entries(thing).values() if is_plain(each)]
        return [mark for _, mark, _, _ in islice(self._read("", thing, False, _DEPTH), _MOST_VALUES)]

    def _refilled_in(self, frame: FrameType) -> Mapping[int, Mapping[str, bool]]:
        """By the id of a dict or an object, the keys that the calling code overwrites, and whether before the call."""
        refilled: dict[int, dict[str, bool]] = {}
        for variable, key, place in facts_about(code := frame.f_code).refills:
            if code is self._code or variable in (*code.co_varnames, *code.co_cellvars):  # Not what lanes share.
                thing = frame.f_locals.get(variable, frame.f_globals.get(variable))
                refilled.setdefault(id(thing), {}).setdefault(key, place < frame.f_lasti)
        return refilled

    def _came_with_its_node(self, func: object) -> bool:
        """A node that is made for the call, as by `node(fetch, timeout=5)`, may stand for something long-lived."""
        return type(func) is MethodType or not has_by_name(func, self._frame)

    def _came_with_its_method(self, method: MethodType) -> bool:
        """Each mention of `client.fetch` makes a new method, which says nothing about the client."""
        if id(method.__self__) in self._fresh:
            return True
        if is_kept := bool(self._frame and is_in_a_variable(method, references_to(method), self._frame)):
            self._kept = id(method.__self__)
        return is_kept

    def _read(self, label: str, thing: Any, is_fresh: bool, depth: int, owner: object = None) -> Iterator[_Value]:
        kind, is_fresh = type(thing), is_fresh or id(thing) in self._fresh
        if is_fresh and (depth == _DEPTH or isinstance(thing, FunctionType | MethodType | partial)):
            self._fresh |= held_alone(thing) | wrapped_alone(thing)
        if is_plain(thing):
            yield label, checksum(thing), _how_it_tells(label, thing, is_fresh), owner
        elif isinstance(thing, type | ModuleType):
            yield label, checksum(thing.__name__), _Tells.IF_IT_DIFFERS, None
        elif depth and kind is FunctionType:
            yield from self._read_function(label, thing, is_fresh, depth - 1)
        elif depth and kind is MethodType:
            yield f"{label}.method", checksum(getattr(thing, "__qualname__", "")), _Tells.IF_IT_DIFFERS, None
            is_fresh = is_fresh and self._came_with_its_method(thing)
            yield from self._read(f"{label}.self", thing.__self__, is_fresh, depth - 1)
        elif depth and isinstance(thing, partial):
            arguments = {f"args[{at}]": each for at, each in enumerate(thing.args)} | thing.keywords
            self._variables.update({f"{label}.{name}": (is_fresh, each) for name, each in arguments.items()})
            yield from self._read_each(label, arguments.items(), is_fresh, depth - 1, thing)
            yield from self._read(f"{label}.func", thing.func, False, depth - 1)
        elif depth:
            values: Iterable[_Value] = self._read_object(thing, is_fresh, depth - 1)
            if not is_fresh or id(thing) == self._kept:
                values = self._with_refills(thing, self._once(thing, values), is_fresh)
                if isinstance(thing, dict) and isinstance(owner, FunctionType | partial):
                    self._rows[label] = thing
            yield from ((label + inner, mark, tells, of) for inner, mark, tells, of in values)

    def _read_each(
        self, label: str, named: Iterable[tuple[str, Any]], is_fresh: bool, depth: int, owner: object
    ) -> Iterator[_Value]:
        """An object inside something that was made for the call may still be a long-lived one."""
        for name, value in named:
            yield from self._read(f"{label}.{name}", value, is_fresh and is_plain(value), depth, owner)

    def _once(self, thing: object, values: Iterable[_Value], part: str = "") -> list[_Value]:
        if (key := (id(thing), part)) not in self._first_sight:
            self._first_sight[key] = thing, []  # The thing is kept, or another could get its id.
            self._first_sight[key][1].extend(list(islice(values, _MOST_VALUES)))
        return self._first_sight[key][1]

    def _with_refills(self, thing: object, values: list[_Value], is_fresh: bool) -> list[_Value]:
        if not (keys := self._refilled.get(id(thing))):
            return values
        self._is_lasting, owner = False, thing if is_fresh or isinstance(thing, dict) else None
        entries = _entries(thing) if isinstance(thing, dict) else attributes_of(thing)
        is_all = EVERY_PART in keys and entries is thing
        now = {f".{key}": each for key, each in entries.items() if is_all or key in keys}
        fresh = [(label, checksum(each), _how_it_tells(label, each, False), owner) for label, each in now.items()]
        return [*fresh, *(each for each in values if each[0] not in now)]

    def _read_rows(self) -> Iterator[_Value]:
        """The entries of the dicts that a function holds. They come last, so that they crowd nothing out."""
        for label, row in list(self._rows.items()):
            if not self._refilled.get(id(row)):
                entries = ((key, each) for key, each in _entries(row).items() if is_plain(each))
                values = self._once(row, self._read_each("", entries, False, 0, row), "entries")
                yield from ((label + inner, mark, tells, of) for inner, mark, tells, of in values if tells)

    def _read_object(self, thing: Any, is_fresh: bool, depth: int) -> Iterator[_Value]:
        if isinstance(thing, list | dict | set | tuple | frozenset):
            # One that is empty or holds only numbers is more likely there for several calls to fill or to count in.
            items = islice(thing.values() if isinstance(thing, dict) else thing, _MOST_VALUES)
            is_input = is_fresh and (self._is_used_once or any(not isinstance(each, int) for each in items))
            yield "", checksum(thing), _Tells.ALWAYS if is_input else _Tells.AS_LAST_RESORT, None
        elif is_from_ratoon(thing):  # An instruction may have been edited, so it is never fresh.
            for name, value in thing._holds().items() if hasattr(type(thing), "_holds") else ():
                is_code = is_from_ratoon(value) or isinstance(value, FunctionType | partial)
                is_new = is_fresh and is_code and self._came_with_its_node(value)
                yield from self._read(f".{name}", value, is_new, depth + is_code, thing)
        else:
            own = facts_about_class(type(thing))  # type: ignore[arg-type]
            for name, value in (thing._holds() if hasattr(type(thing), "_holds") else attributes_of(thing)).items():
                is_inner = name[0] == "_" and not (is_fresh or isinstance(value, dict) or is_plain(value))
                has_changed = name in own.changing and (not is_fresh or id(thing) == self._kept)
                if is_inner or has_changed or name in own.made_up:
                    continue
                may_be_own = name in own.optional and type(value) in (str, UUID) and bool(_RANDOM.fullmatch(str(value)))
                is_input = is_fresh and not (may_be_own and id(thing) == self._kept)
                owner = None if may_be_own or name in own.preset else thing
                yield from self._read_each("", [(name, value)], is_input, depth, owner)

    def _read_function(self, label: str, func: FunctionType, is_fresh: bool, depth: int) -> Iterator[_Value]:
        facts = facts_about(code := func.__code__)
        self._code_seen.append(facts)
        if not may_hold(func):
            yield label, checksum(func.__qualname__), _Tells.IF_IT_DIFFERS, None
            return
        is_own = code.co_qualname.startswith((self._scope, self._called_in))
        self._is_lasting &= not is_own
        has_namesakes = self._functions[code.co_qualname] > 1
        yield f"{label}.code", facts.names, _Tells.ALWAYS if has_namesakes else _Tells.IF_IT_DIFFERS, None
        yield f"{label}.operations", facts.operations, _Tells.AS_LAST_RESORT, None
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(func.__defaults__ or ()), strict=False)
        named = (*defaults, *(func.__kwdefaults__ or {}).items())
        self._variables[f"{label}.code"] = False, None  # An edit is no other input.
        for name, value in named:
            self._variables[f"{label}.{name}"] = is_own or is_fresh, value
        yield from self._read_each(label, named, is_own or is_fresh, depth, func)
        for name, cell in zip(code.co_freevars, func.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                value, is_shared = cell.cell_contents, name in facts.assigns or name in self._shared
                is_outer = is_shared or id(cell) in self._outer
                is_new = (is_own or id(cell) in self._fresh) and not is_outer
                self._variables[f"{label}.{name}"] = is_new, value
                values = self._read_each(label, [(name, value)], is_new, depth, None if is_outer else func)
                yield from values if is_new or id(value) in self._refilled else self._once(cell, values)


def _stored(label: str) -> str:
    return label.lstrip(".") or "value"


def _entries(row: Mapping[Any, Any]) -> Mapping[str, Any]:
    """Those of a dict that is used as a record is."""
    return row if len(row) <= _MOST_VALUES // 2 and all(type(key) is str for key in row) else {}


def _how_it_tells(label: str, value: Any, is_fresh: bool) -> _Tells:
    if is_fresh and type(value) is datetime and not (value.minute % 5 or value.second or value.microsecond):
        return _Tells.ALWAYS  # An appointment, since a clock hardly ever reads so.
    if _is_made_up(value) or ((name := label.rpartition(".")[2]) != "key" and is_secret_name(name)):
        return _Tells.AS_LAST_RESORT
    if is_fresh:
        return _Tells.ALWAYS
    is_count = isinstance(value, int | float) and not _NAMES_AN_ID.search(label)
    return _Tells.AS_LAST_RESORT if is_count or value is None or not is_plain(value) else _Tells.IF_IT_DIFFERS


def _is_amount(owner: object, name: str) -> bool:
    value = attributes_of(owner).get(name)
    return type(value) in (int, float) and _how_it_tells(name, value, True) is _Tells.ALWAYS


def _is_made_up(value: Any) -> bool:
    """Whether it looks like a reading of a clock, or like a temporary folder."""
    if type(value) is float:
        return value > _TIMESTAMPS or value != round(value, 6)
    if isinstance(value, str | os.PathLike):
        return os.path.dirname(value) == tempfile.tempdir
    return type(value).__name__ == "datetime"
