"""What a callable holds: a closure's values, a partial's arguments, a bound object, an instruction.

Such a value is input where it tells calls apart. A plain value in something that was made for the call always
does. Anything else may be long-lived, as a client with its token and its counters is. It is read once in each attempt
of the parent, and counts only if it differs between calls of one name.
"""

import dis
import gc
import inspect
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, IntEnum
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias
from uuid import UUID
from zlib import crc32

from ratoon.ledger.records import Held
from ratoon.values.codec import SCALARS
from ratoon.values.packing import pack
from ratoon.values.secrets import is_secret_name

_MOST_VALUES, _MOST_ITEMS, _DEPTH = 32, 1000, 4
_PLAIN_MODULES = ("uuid", "decimal", "fractions", "datetime", "pathlib", "ipaddress")
_TIMESTAMPS = 1e9
_RANDOM = re.compile(r"[\da-f-]{16,}")


class _Tells(IntEnum):
    AS_LAST_RESORT = 0
    """It is of a kind that changes by itself: a number, a time, a token, a collection."""
    IF_IT_DIFFERS = 1
    ALWAYS = 2


_Value: TypeAlias = tuple[str, int, _Tells]


def references_to(thing: object) -> int:
    """For a method, to its object. Compare it with a count that was taken in the same way."""
    return sys.getrefcount(thing.__self__) + 100 if type(thing) is MethodType else sys.getrefcount(thing)


class _Probe:
    def count(self, node: Any) -> int:
        return references_to(node)

    def counts(self) -> tuple[int, int, int]:
        kept = _Probe()
        return self.count(_Probe()), self.count(_Probe().count), self.count(kept)


*_IN_BRACKETS, _IN_A_VARIABLE = _Probe().counts()
"""What `run_node` counts for something that was made in the call's own brackets, for a method of such a thing, and
for something that one variable holds."""


def _was_made_for_the_call(given: object, references: int, called_in: FrameType) -> bool:
    if references in _IN_BRACKETS:
        return True
    if references != _IN_A_VARIABLE or not (isinstance(given, FunctionType | partial) or _is_ratoons(given)):
        return False
    outer = called_in.f_code.co_freevars
    return any(value is given and name not in outer for name, value in called_in.f_locals.items())


def _held_alone(holder: object, most: int | None = None) -> set[int]:
    """The ids of what nothing else leads to, so that it was made with its holder."""
    most, ids, things = most or _ONE_HOLDER, set[int](), [holder]
    for _ in range(2 * _DEPTH):
        things = [each for each in gc.get_referents(*things)[:_MOST_ITEMS] if sys.getrefcount(each) <= most]
        ids.update(map(id, things))
    return ids


_ONE_HOLDER = next(most for most in range(1, 10) if _held_alone([[]], most))


def _is_ratoons(thing: object) -> bool:
    return type(thing).__module__.startswith("ratoon.")


def place_in_code() -> Held:
    """Where the user's code that led here stands. It says which question is asked, while that code is unchanged."""
    frame, function, code, place = sys._getframe(2), 0, 0, 0
    while not frame.f_globals.get("__name__", "").startswith(("ratoon.", "asyncio.")) and frame.f_back:
        function = crc32(frame.f_code.co_qualname.encode(), function)
        code = crc32(frame.f_code.co_linetable, crc32(frame.f_code.co_code, code))
        place, frame = crc32(str(frame.f_lineno - frame.f_code.co_firstlineno).encode(), place), frame.f_back
    return (("function", function, False), ("code", code, False), ("place", place, False)) if code else ()


def may_hold(func: object) -> bool:
    return type(func) is not FunctionType or bool(func.__closure__) or "<" in func.__code__.co_qualname


class Holdings:
    """Owns what one attempt of a parent has seen its children hold."""

    def __init__(self, caller: object) -> None:
        """`caller` is the parent's function, if it is one."""
        while type(caller) is MethodType or hasattr(caller, "__wrapped__"):
            caller = getattr(caller, "__func__", None) or caller.__wrapped__
        self._scope = f"{getattr(caller, '__qualname__', '')}."
        self._outer = {id(cell) for cell in getattr(caller, "__closure__", None) or ()}
        inner = [each for each in getattr(getattr(caller, "__code__", None), "co_consts", ()) if type(each) is CodeType]
        self._functions = Counter(each.co_qualname for each in inner)
        self._shared = frozenset[str]().union(*(_facts_about(each)[2] for each in inner))
        """Its variables that its lanes and children assign, such as a count of what is done."""
        self._first_sight: dict[int, tuple[object, list[_Value]]] = {}
        self._first: dict[object, dict[str, int]] = {}
        self._last: tuple[object, str, Held] = (None, "", ())

    def of(self, name: str, holder: object, given: object, references: int, called_in: FrameType) -> Held:
        """`given` is what `run_node` got, with so many references to it."""
        if self._last[0] is holder and self._last[1] == name:
            return self._last[2]
        self._called_in, self._is_lasting = f"{called_in.f_code.co_qualname}.", True
        is_temporary = _was_made_for_the_call(given, references, called_in)
        self._fresh: set[int] = set()
        values = list(islice(self._read("", holder, is_temporary, _DEPTH), _MOST_VALUES))
        steady = {label: mark for label, mark, tells in values if tells}
        first = self._first.setdefault(name, steady)
        like_it = self._first.setdefault((name, *steady.items()), {label: mark for label, mark, _ in values})
        held = tuple(
            (
                label.lstrip(".") or "value",
                mark,
                tells is _Tells.ALWAYS or (first if tells else like_it).get(label) != mark,
            )
            for label, mark, tells in values
        )
        self._last = (holder if self._is_lasting else None, name, held)
        return held

    def _read(self, label: str, thing: Any, is_fresh: bool, depth: int) -> Iterator[_Value]:
        kind, is_fresh = type(thing), is_fresh or id(thing) in self._fresh
        if is_fresh and (depth == _DEPTH or isinstance(thing, FunctionType | partial)):
            self._fresh |= _held_alone(thing)
        if _is_plain(thing):
            yield label, _checksum(thing), _how_it_tells(label, thing, is_fresh)
        elif isinstance(thing, type | ModuleType):
            yield label, _checksum(thing.__name__), _Tells.IF_IT_DIFFERS
        elif depth and kind is FunctionType:
            yield from self._read_function(label, thing, is_fresh, depth - 1)
        elif depth and kind is MethodType:
            yield f"{label}.method", _checksum(getattr(thing, "__qualname__", "")), _Tells.IF_IT_DIFFERS
            yield from self._read(f"{label}.self", thing.__self__, is_fresh, depth - 1)
        elif depth and isinstance(thing, partial):
            for name, value in (
                *((f"args[{at}]", each) for at, each in enumerate(thing.args)),
                *thing.keywords.items(),
            ):
                yield from self._read(f"{label}.{name}", value, is_fresh and _is_plain(value), depth - 1)
            yield from self._read(f"{label}.func", thing.func, False, depth - 1)
        elif depth:
            values = self._read_object(thing, is_fresh, depth - 1)
            yield from ((label + inner, *rest) for inner, *rest in (values if is_fresh else self._once(thing, values)))  # type: ignore[misc]

    def _once(self, thing: object, values: Iterator[_Value]) -> list[_Value]:
        if id(thing) not in self._first_sight:
            self._first_sight[id(thing)] = thing, []  # The thing is kept, or another could get its id.
            self._first_sight[id(thing)][1].extend(list(islice(values, _MOST_VALUES)))
        return self._first_sight[id(thing)][1]

    def _read_object(self, thing: Any, is_fresh: bool, depth: int) -> Iterator[_Value]:
        if isinstance(thing, list | dict | set | tuple | frozenset):
            # One that is empty or holds only numbers is more likely there for the child to fill or to count in.
            items = thing.values() if isinstance(thing, dict) else thing
            is_input = is_fresh and any(not isinstance(each, int) for each in islice(items, _MOST_VALUES))
            yield "", _checksum(thing), _Tells.ALWAYS if is_input else _Tells.AS_LAST_RESORT
            return
        if holds := getattr(type(thing), "_holds", None):
            attributes: Mapping[str, Any] = holds(thing)
            if _is_ratoons(thing):  # An instruction may have been edited, so it is never fresh.
                for name, value in attributes.items():
                    is_code = _is_ratoons(value) or isinstance(value, FunctionType | partial)
                    yield from self._read(f".{name}", value, is_fresh and is_code, depth + 1 if is_code else depth)
                return
        else:
            attributes = {} if _is_ratoons(thing) else _attributes(thing)
        changing = _assigned_later(type(thing))  # type: ignore[arg-type]
        takes = getattr(getattr(type(thing).__init__, "__code__", None), "co_varnames", ())
        for name, value in attributes.items():
            if name.lstrip("_") not in takes and type(value) in (str, UUID) and _RANDOM.fullmatch(str(value)):
                continue  # It made itself an id, as a session does.
            if is_fresh or (name not in changing and (name[0] != "_" or isinstance(value, dict) or _is_plain(value))):
                yield from self._read(f".{name}", value, is_fresh and _is_plain(value), depth)

    def _read_function(self, label: str, func: FunctionType, is_fresh: bool, depth: int) -> Iterator[_Value]:
        code = func.__code__
        if not may_hold(func):
            yield label, _checksum(func.__qualname__), _Tells.IF_IT_DIFFERS
            return
        names, steps, assigned = _facts_about(code)
        is_own = code.co_qualname.startswith((self._scope, self._called_in))
        self._is_lasting &= not is_own
        yield f"{label}.code", names, _Tells.ALWAYS if self._functions[code.co_qualname] > 1 else _Tells.IF_IT_DIFFERS
        yield f"{label}.operations", steps, _Tells.AS_LAST_RESORT
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(func.__defaults__ or ()), strict=False)
        for name, value in (*defaults, *(func.__kwdefaults__ or {}).items()):
            yield from self._read(f"{label}.{name}", value, (is_own or is_fresh) and _is_plain(value), depth)
        for name, cell in zip(code.co_freevars, func.__closure__ or (), strict=True):
            is_new = (is_own or id(cell) in self._fresh) and name not in assigned and name not in self._shared
            if is_new and id(cell) not in self._outer:
                yield from self._read_cell(f"{label}.{name}", cell, True, depth)
            else:
                yield from self._once(cell, self._read_cell(f"{label}.{name}", cell, False, depth))

    def _read_cell(self, label: str, cell: CellType, is_fresh: bool, depth: int) -> Iterator[_Value]:
        try:
            value = cell.cell_contents
        except ValueError:  # The variable is not set yet.
            return
        yield from self._read(label, value, is_fresh and _is_plain(value), depth)


def _attributes(thing: object) -> Mapping[str, Any]:
    slots = (name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__")
    return {**{name: getattr(thing, name, None) for name in slots}, **getattr(thing, "__dict__", {})}


@lru_cache(1024)
def _assigned_later(cls: type) -> frozenset[str]:
    """The attributes that its own methods change once it is made, such as a counter or a token."""
    members = (each for base in cls.__mro__ for name, each in vars(base).items() if not name.endswith("init__"))
    methods = (inspect.unwrap(each) for each in members if type(each) is FunctionType)
    steps = (step for method in methods if type(method) is FunctionType for step in dis.get_instructions(method))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _is_plain(value: Any) -> bool:
    if (kind := type(value)) in SCALARS or isinstance(value, Enum | str):
        return True
    if isinstance(value, tuple | frozenset):
        return len(value) <= _MOST_ITEMS and all(type(each) in SCALARS for each in value)
    return kind.__module__.startswith(_PLAIN_MODULES)


def _is_made_up(value: Any) -> bool:
    """Whether it looks like a reading of a clock, or like a temporary folder."""
    if type(value) is float:
        return value > _TIMESTAMPS or value != round(value, 6)
    if isinstance(value, str | os.PathLike):
        return os.path.dirname(value) == tempfile.tempdir
    return type(value).__name__ == "datetime"


def _how_it_tells(label: str, value: Any, is_fresh: bool) -> _Tells:
    if _is_made_up(value) or ((name := label.rpartition(".")[2]) != "key" and is_secret_name(name)):
        return _Tells.AS_LAST_RESORT
    if is_fresh:
        return _Tells.ALWAYS
    return _Tells.AS_LAST_RESORT if value is None or isinstance(value, int | float) else _Tells.IF_IT_DIFFERS


def _checksum(value: Any) -> int:
    """The same in any process, whatever the order of sets and dicts. It reads no more than so many items."""
    total, queue = 0, [(0, value)]
    for place, each in queue:
        if isinstance(each, list | tuple):
            inner: Any = enumerate(each, place + 1)
        elif isinstance(each, set | frozenset):
            inner = ((place + 1, item) for item in each) if len(each) <= _MOST_ITEMS else ()
        elif _is_plain(each):
            text = each if type(each) is str else hex(each) if type(each) is int else repr(each)
            total += crc32(text.encode(errors="replace"), crc32(type(each).__name__.encode(), place & 0xFFFFFFFF))
            continue
        else:
            # Of other objects only records are read, since a client or a lock has no end.
            is_record = hasattr(type(each), "__dataclass_fields__") or hasattr(type(each), "model_fields")
            items = each if isinstance(each, dict) else _attributes(each) if is_record else {}
            inner = ((place + _checksum(key), item) for key, item in items.items() if _is_plain(key))
        room = max(0, _MOST_ITEMS - len(queue))
        queue += [(crc32(str(at).encode(), place & 0xFFFFFFFF), item) for at, item in islice(inner, room)]
    return total & 0xFFFFFFFF


@lru_cache(1024)
def _facts_about(code: CodeType) -> tuple[int, int, frozenset[str]]:
    """Checksums of what it names and of what it does, and the outer variables that it assigns. No line counts."""
    inner = [_facts_about(each) for each in code.co_consts if isinstance(each, CodeType)]
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    steps = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
    return (
        _checksum([code.co_name, code.co_names, code.co_freevars, constants, [each[0] for each in inner]]),
        _checksum([[(each.opname, each.arg) for each in steps], [each[1] for each in inner]]),
        frozenset(each.argval for each in steps if each.opname == "STORE_DEREF").union(*(each[2] for each in inner)),
    )


def checksum_of_format_1(func: Any, caller: object) -> int:
    """All that a record of format 1 has to tell closures and partials apart by. It is a part of its `seen`."""
    if isinstance(func, partial):
        held = [*func.args, *func.keywords.values()]
    elif type(func) is FunctionType and func.__qualname__.startswith(f"{getattr(caller, '__qualname__', None)}."):
        held = [func.__code__.co_firstlineno, *(func.__defaults__ or ())]
        for cell in func.__closure__ or ():
            with suppress(ValueError):
                held.append(cell.cell_contents)
    else:
        return 0
    plain = (
        each
        for each in held
        if type(each) in SCALARS or (type(each) is tuple and len(each) < 20 and set(map(type, each)) <= SCALARS)
    )
    return crc32(pack([each[:1000] if type(each) in (str, bytes) else each for each in plain]))
