"""A digest of what a node does, as far as that can be seen: its code, and the values that it was set up with."""

from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType
from typing import Any

from ratoon.core.classes import class_name
from ratoon.core.errors import RatoonError
from ratoon.core.fingerprint import fingerprint
from ratoon.core.values import SCALARS, encode, pack


def code_digest(node: object) -> bytes:
    return sha256(pack(_described(node, set()))).digest()


def _described(value: Any, seen: set[int]) -> Any:
    if type(value) in SCALARS:
        return value
    if id(value) in seen or len(seen) > 60:
        return None
    seen = seen | {id(value)}
    if isinstance(value, CodeType):  # Without line numbers, so that an edit further up the file changes nothing.
        return [value.co_code, value.co_names, _each(value.co_consts, seen)]
    if isinstance(value, FunctionType):
        return _each([value.__code__, value.__defaults__, value.__kwdefaults__, *_used_by(value)], seen)
    if isinstance(value, MethodType):
        return _each([value.__func__, value.__self__], seen)
    if isinstance(value, partial):
        return _each([value.func, value.args, value.keywords], seen)
    if isinstance(value, type):
        fields = {key: repr(field) for key, field in getattr(value, "__pydantic_fields__", {}).items()}
        return [class_name(value).rpartition(":")[2], fields]
    if callable(parts := getattr(value, "cache_parts", None)):
        return _each([type(value), *parts()], seen)
    if type(value) in (list, tuple):
        return _each(value, seen)
    if type(value) is dict:
        return [_each(pair, seen) for pair in value.items()]
    try:
        return fingerprint(encode(value))
    except RatoonError:
        pass
    # A client or the like. Its plain settings count, and what it holds besides is of this process alone.
    settings = {key: item for key, item in getattr(value, "__dict__", {}).items() if type(item) in SCALARS}
    call = getattr(type(value), "__call__", None)  # noqa: B004
    shown = str(value) if type(value).__module__ in ("typing", "types") else None
    return _each([type(value), shown, settings, call if isinstance(call, FunctionType) else None], seen)


def _each(values: Any, seen: set[int]) -> list[Any]:
    return [_described(value, seen) for value in values]


def _used_by(function: FunctionType) -> list[Any]:
    """Its closure, and the plain constants and the functions of its own module that it names."""
    used = []
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # The variable is not set yet.
            continue
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for value in (function.__globals__[name] for name in code.co_names if name in function.__globals__):
            is_neighbour = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
            if is_neighbour or type(value) in SCALARS or type(value) is tuple:
                used.append(value)
    return used
