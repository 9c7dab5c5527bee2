"""What the processes of a fleet know a node's limits by. In one process, the node object is enough.

Two processes that disagree would each use the whole limit, as would old and new workers during a deploy. So a name
has as little in it as will do: what a node runs and holds counts only where that tells it from a namesake.
"""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from ratoon.engine.bytecode import facts_about, facts_about_class
from ratoon.engine.checksums import attributes_of, checksum, is_plain
from ratoon.engine.provenance import is_from_ratoon

_DEPTH = 5


class _Namesakes:
    """Owns what differs between the nodes that one file gives the same name and limits."""

    def __init__(self) -> None:
        self.unread: WeakSet[LimitName] = WeakSet()
        self.first: Mapping[str, int] | None = None
        self.differing: set[str] = set()

    def compare(self, marks: Mapping[str, int]) -> None:
        self.first = marks if self.first is None else self.first
        self.differing.update(label for label, _ in marks.items() ^ self.first.items())


_namesakes: WeakValueDictionary[object, _Namesakes] = WeakValueDictionary()
_lock = threading.RLock()


class LimitName:
    """The file that gives a node its limits, and the node's name there. Renamed copies keep it."""

    def __init__(self, node: Any, limits: object) -> None:
        self._origin, self._marks = (_calling_file(), node.name), dict[str, int]()
        # A twin with the same attributes. If a copy kept the node itself alive, a queue would have two of one name.
        self._node = object.__new__(type(node))
        self._node.__dict__ = vars(node)
        with _lock:
            self._namesakes = _namesakes.setdefault((self._origin, repr(limits)), _Namesakes())
            self._namesakes.unread.add(self)  # The node is not whole yet.

    def __call__(self) -> object:
        with _lock:
            while (namesakes := self._namesakes).unread:
                each = namesakes.unread.pop()
                each._marks = dict(_marks_of("", each._node, _DEPTH))
                namesakes.compare(each._marks)
            return self._origin, [(label, self._marks.get(label)) for label in sorted(namesakes.differing)]


def _marks_of(label: str, thing: Any, depth: int) -> Iterator[tuple[str, int]]:
    """Checksums of its code and its settings. What changes as it runs is left out, since processes differ in that."""
    if is_plain(thing):
        yield label, checksum(thing)
    elif depth and not isinstance(thing, type | type(sys)):
        for name, part in _parts_of(thing).items():
            yield from _marks_of(f"{label}.{name}", part, depth - 1)


def _parts_of(thing: Any) -> Mapping[str, Any]:
    if isinstance(thing, FunctionType):
        facts = facts_about(code := thing.__code__)
        parts = {"$code": (code.co_qualname, facts.names), **(thing.__kwdefaults__ or {})}
        parts |= {f"${at}": each for at, each in enumerate(thing.__defaults__ or ())}
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                parts |= {} if name in facts.assigns else {name: cell.cell_contents}
        return parts
    if isinstance(thing, MethodType):
        return {"func": thing.__func__, "self": thing.__self__}
    if isinstance(thing, partial):
        return {"$func": thing.func, **{f"${at}": each for at, each in enumerate(thing.args)}, **thing.keywords}
    if is_from_ratoon(thing):
        holds = thing._holds() if hasattr(thing, "_holds") else {}
        return {**holds, **{name: getattr(thing, name, None) for name in ("func", "model")}}
    own = facts_about_class(type(thing))  # type: ignore[arg-type]
    settings = {name: each for name, each in attributes_of(thing).items() if is_plain(each)}
    for name in own.changing | own.made_up | own.preset:
        settings.pop(name, None)
    return {"$class": type(thing).__qualname__, **settings}


def _calling_file() -> str:
    """Without its folder, which differs between machines, as a module's name does with the way it is started."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("ratoon", "typing"):
        frame = frame.f_back
    return PurePath(frame.f_code.co_filename).stem
