"""What is stored with an object about its class, and the way back from that to the class.

A label is `name NUL traits NUL shape NUL shown`, and ends early where the rest is empty. Format 1 has only the name.
The traits tell apart classes of one name that no module holds, such as those made in a function.

A store is data, so a name in it never causes an import: only classes that are already loaded are found.
The trap is `__main__`. One file is `__main__` as a script, `app` under the CLI and `shop.app` as a module,
and a thread may pass through all three.
"""

import json
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from ratoon.errors import UnsupportedValue, class_name, same_class
from ratoon.values.classes.shapes import Rule, Shape, shape_of, traits_of

MASK = "**********"
"""What pydantic writes for a secret."""

# Classes that their module does not hold under their name: made in a function, generic, or found by search.
_unlisted: WeakValueDictionary[str, type] = WeakValueDictionary()
_name_of = lru_cache(1024)(class_name)


def remember(cls: type) -> str:
    """A name by which `find_class` leads back to this very class."""
    name = _name_of(cls)
    if not _is_listed(cls):
        name = f"{name}\0{traits_of(cls)}"
    elif name.startswith(cls.__module__ + ":"):
        _unlisted.pop(name, None)
        return name
    _unlisted[name] = cls
    return name


def find_class(name: str) -> type:
    return _only_class(name, _find_classes(name))


def _only_class(name: str, classes: list[type]) -> type:
    if len(classes) != 1:
        raise UnsupportedValue(
            f"A stored value is a {name.partition(chr(0))[0]}. Several classes have that name, and none is the same "
            "as when the value was stored. Give each class a name of its own, and leave this name to the value's."
        )
    return classes[0]


def _find_classes(name: str) -> list[type]:
    """The class of that name or, if several different ones have it and the name does not say which, all those."""
    bare, _, traits = name.partition("\0")
    module, _, qualname = bare.partition(":")
    generic = _in_module(module, qualname.partition("[")[0]) if "[" in qualname else None
    found = _unlisted.get(name) or (None if traits else _in_module(module, qualname))
    if found and (generic is None or generic in found.__mro__):
        return [found]
    if module.startswith("ratoon.") and (own := _own_classes(qualname)):
        if len(own) == 1:
            _unlisted[name] = own[0]
        return own
    alike = [cls for cls in _loaded() if cls.__qualname__ == qualname and same_class(bare, class_name(cls))]
    if generic:  # A module that was loaded again leaves the `Page[int]` of its old `Page` behind.
        alike = [cls for cls in alike if generic in cls.__mro__]
    alike = [cls for cls in alike if class_name(cls) == bare] or alike
    exact = [cls for cls in alike if (traits_of(cls) == traits if traits else _is_listed(cls))]
    if not alike and not generic and (found := _in_module(module, qualname)):
        return [found]
    if not alike and "[" in qualname:
        return _find_classes(bare.partition("[")[0])  # pydantic makes `Page[int]` only when some code spells it.
    if len({class_name(cls) for cls in exact or alike}) != 1:
        raise UnsupportedValue(
            f"A stored value is a {qualname} from the module {module!r}, and no such class is loaded. "
            f"Import {module} before you open this thread. If the class was renamed or moved, "
            f"keep the old name there: `{qualname.rpartition('.')[2]} = NewName`."
        )
    if exact:
        _unlisted[name] = exact[-1]
        return exact[-1:]
    # A function that runs twice makes its class twice. The one that was in use last stands for both.
    by_traits = {traits_of(cls): cls for cls in alike}
    return [_unlisted.get(f"{class_name(cls)}\0{each}", cls) for each, cls in by_traits.items()]


def _own_classes(qualname: str) -> list[type]:
    """ratoon's classes move between its modules from release to release. A public one wins over a namesake."""
    if public := _in_module("ratoon", qualname) or _in_module("ratoon.testing", qualname):
        return [public]
    named = (cls for cls in _loaded() if cls.__qualname__ == qualname)
    return [cls for cls in named if cls.__module__.startswith("ratoon.") and _is_listed(cls)]


def _is_listed(cls: type) -> bool:
    return _in_module(cls.__module__, cls.__qualname__) is cls


def _in_module(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _loaded() -> Iterator[type]:
    """Every class in the process; among siblings, the oldest first."""
    seen: set[int] = set()
    queue: list[type] = [object]
    for parent in queue:
        subclasses: list[type] = type.__subclasses__(parent)
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                queue.append(cls)
                yield cls


def label_of(cls: type) -> str:
    return _label(cls, remember(cls))


@lru_cache(1024)
def _label(cls: type, name: str) -> str:
    shape, (bare, _, traits) = shape_of(cls), name.partition("\0")
    shown = [json.dumps(shape.shown, separators=(",", ":"))] if shape.shown else []
    return "\0".join([bare, traits, shape.digest, *shown])


@lru_cache(1024)
def _parsed(data: bytes) -> tuple[str, str, str, dict[str, Rule]]:
    name, traits, digest, shown, *_ = *data.decode().split("\0"), "", "", ""
    return name, f"{name}\0{traits}" if traits else name, digest, json.loads(shown) if shown else {}


class Label:
    """A label that was read. It lasts for one value, because classes come and go."""

    __slots__ = ("_full_name", "_shapes", "_shown", "checked", "digest", "name")

    def __init__(self, data: bytes, cls: type | None = None) -> None:
        """`cls` is the class, if the reader knows it."""
        self.name, self._full_name, self.digest, self._shown = _parsed(data)
        self._shapes: list[Shape] = [shape_of(cls)] if cls else []
        self.checked: Shape | None = None
        """What `check` has found, if that holds for every object with this label."""

    def shapes(self) -> list[Shape]:
        """Those of today's classes that it may mean."""
        self._shapes = self._shapes or list(map(shape_of, _find_classes(self._full_name)))
        return self._shapes

    def shape(self, fields: Collection[str] = ()) -> Shape:
        """That of today's class. Among several of one name, the object's fields may tell which it is."""
        if len(shapes := self._shapes or self.shapes()) == 1:
            return shapes[0]
        likely = [each for each in shapes if each.fields.keys() >= {*fields}]
        if self.digest:
            likely = [each for each in likely if each.digest_of(fields) == self.digest] or likely
        likely = [each for each in likely if len(each.fields) == len(fields)] or likely
        return shape_of(_only_class(self.name, [each.cls for each in likely]))

    def check(self, is_kind: Callable[[type], bool], kind: str, fields: Collection[str] = ()) -> Shape:
        """`shape`, of a class that must still be of the kind that was stored."""
        if not is_kind((shape := self.shape(fields)).cls):
            raise UnsupportedValue(f"A stored value is the {kind} {self.name}, but that class is no {kind} now.")
        if len(self._shapes) == 1:
            self.checked = shape
        return shape

    def cls(self, is_kind: Callable[[type], bool], kind: str) -> Any:
        return (self.checked or self.check(is_kind, kind)).cls

    def shown(self, fields: dict[str, Any]) -> Any:
        """The fields as they may be shown. What the class hid then, or hides today, stays hidden."""
        rules = self._shown
        for today in _rules_today(self._full_name, len(sys.modules)):
            rules = today | rules | {name: rule for name, rule in today.items() if type(rule) is bool}
        shown = ShownObject(shown_by(rules, fields) if rules else fields)
        return shown[""] if "root" in fields and "" in shown and len(fields) == 1 else shown


class ShownDict(dict[str, Any]):
    """A value without its class. It can stand in a set or as a key, as the value could."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class ShownObject(ShownDict):
    """One that was a model, a dataclass or a NamedTuple."""


def shown_by(rules: Mapping[str, Rule | None], fields: dict[str, Any]) -> dict[str, Any]:
    """An object's fields, or keys of state, as their rules let them be shown. The values may be changed."""
    shown = {}
    for name, value in fields.items():
        match rules.get(name, rules.get("*")):
            case None:
                shown[name] = value
            case True:
                shown[name] = MASK
            case str(outward):
                shown[outward] = value
            case [outward, *keys]:
                _keep_only(keys, value)
                shown[outward] = value
    return shown


def _keep_only(keys: list[str], value: Any) -> None:
    if type(value) is ShownObject:
        for key in value.keys() - keys:
            del value[key]
    elif isinstance(value, dict | list | tuple | set | frozenset | deque):
        for item in value.values() if isinstance(value, dict) else value:
            _keep_only(keys, item)


@lru_cache(1024)
def _rules_today(name: str, modules: int) -> list[dict[str, Rule]]:
    """The search for a class that is missing is slow, so it is made again only once more `modules` are loaded."""
    try:
        return [shown for cls in _find_classes(name) if (shown := shape_of(cls).shown)]
    except UnsupportedValue:
        return []
