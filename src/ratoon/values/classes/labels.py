"""What is stored with an object about its class: the name, the shape, and what a reader without it may show.

A label is `name NUL traits NUL shape NUL shown`, and ends early where the rest is empty. Format 1 has only the name.
"""

import json
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from ratoon.errors import UnsupportedValue
from ratoon.values.classes.names import find_classes, only_class, remember
from ratoon.values.classes.shapes import Rule, Shape, shape_of

MASK = "**********"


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

    __slots__ = ("_full_name", "_shapes", "_shown", "digest", "name")

    def __init__(self, data: bytes) -> None:
        self.name, self._full_name, self.digest, self._shown = _parsed(data)
        self._shapes: list[Shape] = []

    def shape(self, fields: Collection[str] = ()) -> Shape:
        """That of today's class. Among several of one name, the object's fields may tell which it is."""
        shapes = self._shapes = self._shapes or list(map(shape_of, find_classes(self._full_name)))
        if len(shapes) == 1:
            return shapes[0]
        likely = [each for each in shapes if each.fields.keys() >= {*fields}]
        if self.digest:
            likely = [each for each in likely if each.digest_of(fields) == self.digest] or likely
        likely = [each for each in likely if len(each.fields) == len(fields)] or likely
        return shape_of(only_class(self.name, [each.cls for each in likely]))

    def cls(self, is_kind: Callable[[type], bool], kind: str, fields: Collection[str] = ()) -> Any:
        if not is_kind(cls := self.shape(fields).cls):
            raise UnsupportedValue(f"A stored value is the {kind} {self.name}, but that class is no {kind} now.")
        return cls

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
        return [shown for cls in find_classes(name) if (shown := shape_of(cls).shown)]
    except UnsupportedValue:
        return []
