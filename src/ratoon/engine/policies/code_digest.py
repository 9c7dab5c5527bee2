"""A digest of what a cached node does: its code, and the values that the code can reach, as they are now.

The rule is plain. The app's own functions and classes are followed, values that can be stored count by their
content, and a library's functions count by their names. Anything else, such as a client, cannot be seen into.
"""

import dis
import inspect
import io
import logging
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from operator import attrgetter, itemgetter
from string import Template
from types import (
    BuiltinMethodType,
    CodeType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any, NamedTuple, get_args, get_origin

from ratoon.engine.bytecode import instructions_of
from ratoon.errors import RatoonError
from ratoon.values.codec import SCALARS, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.packing import pack

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ADDS = frozenset({"append", "appendleft", "extend", "add", "update", "insert", "discard", "clear"})
_DEEPEST = 100
_SAID_BY_REPR = (GenericAlias, UnionType, EllipsisType, range, slice, complex, attrgetter, itemgetter)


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
            return None if value in (os.getenv, os.path.expandvars) else self._of_function(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            if by_name := self._of_library(value, type(value.__self__).__module__):
                return by_name
            return [getattr(value, "__func__", value.__qualname__), _Named("self", value.__self__)]
        if isinstance(value, partial):
            return [value.func, _Named("an argument of a partial", [value.args, value.keywords])]
        if isinstance(value, ModuleType):  # It is handed on whole, so any of its variables may be read.
            return None if self._is_app(value) else [value.__name__]
        if isinstance(value, type):
            return self._of_class(value)
        if hasattr(type(value), "_cache_parts"):
            return [type(value), *value._cache_parts()]
        with suppress(RatoonError):
            return [type(value), fingerprint(encode(value))]
        if type(value) in (dict, MappingProxyType):
            return [part for key, item in value.items() for part in (key, _Named(str(key), item))]
        if type(value) in (list, tuple):
            return [type(value), *value]
        return self._of_known_kind(value)

    def _of_known_kind(self, value: Any) -> list[Any] | None:
        module = type(value).__module__
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if type(value) is Template:
            return [value.template]
        if isinstance(value, logging.Logger | logging.LoggerAdapter):
            return []
        if isinstance(value, io.IOBase) and value in (sys.stdout, sys.stderr):
            return []
        if module.startswith("typing") or isinstance(value, _SAID_BY_REPR):
            return _of_annotation(value)
        if module == "pydantic.type_adapter":
            return [*_of_annotation(value._type), _shown(value._config)]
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
        if module.get("__name__") == "functools" and hasattr(function, "registry"):  # singledispatch
            return [function.registry]
        variables = {name: module[name] for name in _reading(code).names if name in module} if is_app else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                variables[name] = cell.cell_contents
        defaults = _Named("a default", [function.__defaults__, function.__kwdefaults__])
        attributes = [_Named(f"{function.__name__}.{name}", each) for name, each in vars(function).items() if is_app]
        reached = self._reached(code, variables, module.get("__package__") or "")
        return [code, defaults, function.__doc__, *attributes, *_of_annotations(function), *reached]

    def _reached(self, code: CodeType, variables: dict[str, Any], package: str) -> Iterator[Any]:
        names, read, imported, whole = _reading(code)
        homes = [package.rsplit(".", up)[0] for up in range(package.count(".") + 1)]  # An import may be relative.
        meant = [f"{home}.{name}".strip(".") for name in imported for home in ("", *homes)]
        found = [_Named(name, sys.modules[name]) for name in meant if name in sys.modules]
        for name, value in variables.items():
            if name in read or not isinstance(value, (*_CONTAINERS, int, float)):
                found.append(_Named(name, value))
        followed: set[ModuleType] = set()
        for name, value in found:
            yield value.__name__ if isinstance(value, ModuleType) and name not in whole else _Named(name, value)
            if isinstance(value, ModuleType) and value not in followed:
                followed.add(value)
                found += [_Named(f"{name}.{each}", vars(value)[each]) for each in names if each in vars(value)]

    def _of_class(self, cls: type) -> list[Any]:
        if not self._is_app(sys.modules.get(cls.__module__)):
            return [cls.__module__, cls.__qualname__]
        parts: list[Any] = [cls.__qualname__, *cls.__bases__, *_of_fields(cls)]
        for name, member in vars(cls).items():
            if isinstance(member, property | cached_property | staticmethod | classmethod):
                member = next(getattr(member, each) for each in ("fget", "func", "__func__") if hasattr(member, each))
            is_written = isinstance(member, FunctionType) and self._is_written(member, f"{cls.__name__}.{name}")
            is_slot = type(member).__name__.endswith(("_descriptor", "_tuplegetter"))
            is_machinery = name.startswith(("__", "_abc_", "model_config")) or name[0] == name[-1] == "_"
            if is_written or not (is_slot or is_machinery or type(member) is cls):
                parts.append(_Named(f"{cls.__name__}.{name}", member))
        return parts

    def _is_written(self, method: FunctionType, name: str) -> bool:
        """Whether the app wrote it, unlike the `__init__` of a dataclass."""
        if getattr(inspect.unwrap(method), "__code__", method.__code__).co_qualname.endswith(name):
            return True
        is_generated = method.__code__.co_filename.startswith("<") or "__annotate" in name
        return not is_generated and self._is_app(sys.modules.get(method.__globals__.get("__name__", "")))

    def _is_app(self, module: ModuleType | None) -> bool:
        package = module.__name__.partition(".")[0] if module else self._app
        if package == self._app or module is None:
            return True
        is_installed = (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
        return not (is_installed or package == "ratoon" or package in sys.stdlib_module_names)


def _of_fields(cls: type) -> Iterator[Any]:
    """What a class declares and does not keep as a plain attribute."""
    if issubclass(cls, Enum):
        yield {name: member.value for name, member in cls.__members__.items()}
    if (fields := getattr(cls, "__pydantic_fields__", None)) is None:
        yield from _of_annotations(cls)
        fields = getattr(cls, "__dataclass_fields__", {})
    else:
        yield _shown([fields, getattr(cls, "model_config", None)])
        for field in fields.values():
            yield from (part for each in (field.annotation, *field.metadata) for part in _of_annotation(each))
    for name, field in fields.items():
        for default in (field.default, field.default_factory):
            if type(default).__name__ not in ("_MISSING_TYPE", "PydanticUndefinedType", "FieldInfo"):
                yield _Named(f"the default of {cls.__name__}.{name}", default)


def _of_annotations(owner: Any) -> list[Any]:
    try:
        annotations = getattr(owner, "__annotations__", {})
    except NameError:  # Python 3.14 works them out here, and one may name what only a type checker imports.
        return []
    return [part for name, each in annotations.items() for part in (name, *_of_annotation(each))]


def _of_annotation(hint: Any) -> list[Any]:
    """Its text, and the classes and validators in it."""
    if isinstance(hint, type):
        return [hint]
    inner = [each for each in (get_origin(hint), getattr(hint, "func", None)) if isinstance(each, type | FunctionType)]
    return [_shown(hint), *inner, *(part for each in get_args(hint) for part in _of_annotation(each))]


class _Reading(NamedTuple):
    names: tuple[str, ...]
    """Every global and attribute that the code names."""
    read: frozenset[str]
    """The variables that it does more with than add to. A list of calls, or a count, does not decide a result."""
    imported: tuple[str, ...]
    whole: frozenset[str]
    """What it takes as a whole: of `shop.settings.RATE` just that, and neither module."""


@lru_cache(4096)
def _reading(code: CodeType) -> _Reading:
    steps = instructions_of(code)
    inner = [_reading(each) for each in code.co_consts if isinstance(each, CodeType)]
    loads = [at for at, step in enumerate(steps) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")]
    read = {steps[at].argval for at in loads if not _only_adds(steps[at : at + 4])}
    whole = {_dotted(steps, at) for at in loads}
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return _Reading(
        tuple(dict.fromkeys([*code.co_names, *(name for each in inner for name in each.names)])),
        frozenset(read.union(*(each.read for each in inner))),
        (*imported, *(name for each in inner for name in each.imported)),
        frozenset(whole.union(*(each.whole for each in inner))),
    )


def _dotted(steps: list[dis.Instruction], at: int) -> str:
    name: str = steps[at].argval
    while steps[at := at + 1].opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        name += f".{steps[at].argval}"
    return name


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
