"""A digest of what a node does, as far as that can be seen: its code, and the values that it was set up with."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ratoon.core.errors import RatoonError
from ratoon.core.fingerprint import fingerprint
from ratoon.core.values import SCALARS, encode, pack

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEEPEST = 60


def code_digest(node: object) -> bytes:
    """It errs towards a difference: that costs a second run, where a false likeness gives a wrong result."""
    known: dict[int, tuple[object, bytes]] = {}  # Holding each value keeps its id from being used again.

    def digest(value: Any, depth: int) -> bytes:
        if type(value) in SCALARS:
            return pack(value)
        if id(value) not in known and depth < _DEEPEST:
            known[id(value)] = value, b""  # What refers back to it adds nothing.
            known[id(value)] = value, sha256(pack([digest(part, depth + 1) for part in _parts(value)])).digest()
        return known.get(id(value), (None, b""))[1]

    return digest(node, 0)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, CodeType):  # Without line numbers, so that an edit further up the file changes nothing.
        return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__annotations__, *_used_by(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):
        return [value.__qualname__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        fields = getattr(value, "__pydantic_fields__", None) or getattr(value, "__annotations__", None)
        return [value.__qualname__, _shown(fields)]
    if hasattr(type(value), "cache_parts"):
        return [type(value), *value.cache_parts()]
    if type(value) in (list, tuple, dict):
        return [type(value), *(value.items() if type(value) is dict else value)]
    with suppress(RatoonError):
        return [fingerprint(encode(value))]
    # A client or the like. Its settings and its class's methods count, but not the other objects that it holds.
    held = getattr(value, "__dict__", {})
    settings = {key: item for key, item in held.items() if type(item) in SCALARS or _is_setting(key, item)}
    methods = [each for each in vars(type(value)).values() if isinstance(each, FunctionType)]
    return [type(value), _shown(value), settings, [method.__code__ for method in methods]]


def _is_setting(key: str, item: Any) -> bool:
    return key == "__wrapped__" or (key[0] != "_" and type(item) in (list, tuple, dict, set, frozenset))


def _shown(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))


def _used_by(function: FunctionType) -> Iterator[Any]:
    """Its closure, and what it names in its module. A function from another module is not followed further."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not set yet.
            yield cell.cell_contents
    codes, module = [function.__code__], function.__globals__
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for value in (module[name] for name in code.co_names if name in module):
            is_foreign = isinstance(value, FunctionType) and value.__globals__ is not module
            yield value.__code__ if is_foreign else value
