"""A digest of what a cached node does: its code, and the values that the code can reach, as they are now.

The rule is plain. The app's own functions and classes are followed, values that can be stored count by their
content, and a library's functions count by their names. Anything else, such as a client, cannot be seen into.
"""

import dis
import io
import logging
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from types import (
    BuiltinMethodType,
    CodeType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any, NamedTuple

from ratoon.core.errors import RatoonError
from ratoon.core.fingerprint import fingerprint
from ratoon.core.values import SCALARS, encode, pack

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ADDS = frozenset({"append", "appendleft", "extend", "add", "update", "insert", "discard", "clear"})
_DEEPEST = 100


class Opaque(Exception):
    """The digest would rest on a value that cannot be seen into. The text says which."""


def code_digest(*roots: object, strict: bool = True) -> bytes:
    """Raises `Opaque` or, unless `strict`, takes such a value by its class."""
    return _Digest(strict).of(list(roots), "", 0)


class _Named(NamedTuple):
    """A value with the name under which the code knows it, for the error."""

    name: str
    value: Any


class _Digest:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._known: dict[int, tuple[object, bytes]] = {}  # Holding each value keeps its id from being used again.
        self._app = ""
        """The package of the first function that was met. An app may be installed among the libraries."""

    def of(self, value: Any, name: str, depth: int) -> bytes:
        if type(value) is _Named:
            name, value = value
        if type(value) in SCALARS:
            return pack(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, b""  # What refers back to it adds nothing.
            if (parts := self._parts(value) if depth < _DEEPEST else None) is None:
                if self._strict:
                    raise Opaque(f"{name or 'a value'}, a {type(value).__qualname__}")
                parts = [type(value).__qualname__]
            digests = [self.of(part, name, depth + 1) for part in parts]
            self._known[id(value)] = value, sha256(pack(digests)).digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, CodeType):  # Without line numbers, so that an edit further up the file changes nothing.
            return [value.co_code, value.co_names, value.co_varnames, *value.co_consts]
        if isinstance(value, FunctionType):
            return None if value is os.getenv else self._of_function(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            if by_name := self._of_library(value, type(value.__self__).__module__):
                return by_name
            return [getattr(value, "__func__", value.__qualname__), _Named("self", value.__self__)]
        if isinstance(value, partial):
            return [value.func, _Named("an argument of a partial", [value.args, value.keywords])]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            return self._of_class(value)
        if hasattr(type(value), "cache_parts"):
            return [type(value), *value.cache_parts()]
        with suppress(RatoonError):
            return [type(value), fingerprint(encode(value))]
        if type(value) is dict:
            return [part for key, item in value.items() for part in (key, _Named(str(key), item))]
        if type(value) in (list, tuple):
            return [type(value), *value]
        return self._of_known_kind(value)

    def _of_known_kind(self, value: Any) -> list[Any] | None:
        module = type(value).__module__
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, logging.Logger) or (isinstance(value, io.IOBase) and value in (sys.stdout, sys.stderr)):
            return []
        if module.startswith("typing") or isinstance(value, GenericAlias | UnionType | EllipsisType | range | slice):
            return [_shown(value)]
        if issubclass(type(value), getattr(sys.modules.get("pydantic_ai.models"), "Model", ())):
            inner = [getattr(value, name, None) for name in ("wrapped", "models", "function")]
            return [value.model_id, str(getattr(value, "base_url", None)), _shown(value.settings), *inner]
        if module.startswith("ratoon."):
            return [type(value), vars(value)] if hasattr(value, "__dict__") else None
        if module == "functools" and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        return self._of_library(value, getattr(value, "__module__", module)) if callable(value) else None

    def _of_library(self, function: Any, module: str) -> list[Any] | None:
        """For what a library offers as a function, though it is none: `random.random`, or `numpy.sqrt`."""
        home, name = sys.modules.get(module), getattr(function, "__name__", "")
        return [module, name] if home and not self._is_app(home) and vars(home).get(name) is function else None

    def _of_function(self, function: FunctionType) -> list[Any]:
        code, module = function.__code__, function.__globals__
        if not self._app and not function.__module__.startswith("ratoon."):
            self._app = function.__module__.partition(".")[0]
        is_app = self._is_app(sys.modules.get(module.get("__name__", "")))
        if not is_app and not function.__closure__:
            return [function.__module__, function.__qualname__]
        variables = {name: module[name] for name in _reading(code).names if name in module} if is_app else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                variables[name] = cell.cell_contents
        defaults = _Named("a default", [function.__defaults__, function.__kwdefaults__])
        return [code, defaults, _shown(function.__annotations__), *self._reached(code, variables)]

    def _reached(self, code: CodeType, variables: dict[str, Any]) -> Iterator[Any]:
        names, read, imported = _reading(code)
        found = [_Named(name, sys.modules[name]) for name in imported if name in sys.modules]
        for name, value in variables.items():
            if name in read or not isinstance(value, (*_CONTAINERS, int, float)):
                found.append(_Named(name, value))
        followed: set[ModuleType] = set()
        for name, value in found:
            yield _Named(name, value)
            if isinstance(value, ModuleType) and value not in followed:
                followed.add(value)
                found += [_Named(f"{name}.{each}", vars(value)[each]) for each in names if each in vars(value)]

    def _of_class(self, cls: type) -> list[Any]:
        if not self._is_app(sys.modules.get(cls.__module__)):
            return [cls.__module__, cls.__qualname__]
        fields = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "__annotations__", None)
        parts: list[Any] = [cls.__qualname__, _shown(fields), *cls.__bases__]
        for name, member in vars(cls).items():
            if isinstance(member, property | cached_property | staticmethod | classmethod):
                member = next(getattr(member, each) for each in ("fget", "func", "__func__") if hasattr(member, each))
            is_written = isinstance(member, FunctionType) and member.__code__.co_qualname.endswith(
                f"{cls.__name__}.{name}"
            )
            is_slot = type(member).__name__.endswith(("_descriptor", "_tuplegetter"))
            is_machinery = name.startswith(("__", "_abc_", "model_config")) or name[0] == name[-1] == "_"
            if is_written or not (is_slot or is_machinery or type(member) is cls):
                parts.append(_Named(f"{cls.__name__}.{name}", member))
        return parts

    def _is_app(self, module: ModuleType | None) -> bool:
        package = module.__name__.partition(".")[0] if module else self._app
        if package == self._app or module is None:
            return True
        is_installed = (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
        return not (is_installed or package == "ratoon" or package in sys.stdlib_module_names)


class _Reading(NamedTuple):
    names: tuple[str, ...]
    """Every global and attribute that the code names."""
    read: frozenset[str]
    """The variables that it does more with than add to. A list of calls, or a count, does not decide a result."""
    imported: tuple[str, ...]


@lru_cache(4096)
def _reading(code: CodeType) -> _Reading:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    inner = [_reading(each) for each in code.co_consts if isinstance(each, CodeType)]
    read = {
        step.argval
        for at, step in enumerate(steps)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME") and not _only_adds(steps[at : at + 4])
    }
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return _Reading(
        tuple(dict.fromkeys([*code.co_names, *(name for each in inner for name in each.names)])),
        frozenset(read.union(*(each.read for each in inner))),
        (*imported, *(name for each in inner for name in each.imported)),
    )


def _only_adds(steps: list[dis.Instruction]) -> bool:
    """Whether these are `x.append(...)`, `x[key] += ...` or `x += 1`."""
    if len(steps) < 4:
        return False
    variable, second, third, fourth = steps
    if second.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return second.argval in _ADDS
    if third.opname == fourth.opname == "COPY":
        return second.opname.startswith("LOAD_")
    return third.argrepr == "+=" and fourth.opname.startswith("STORE_") and fourth.argval == variable.argval


def _shown(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))
