"""What an answer must fit, recorded with the question so that it can be checked before any node runs.

A JSON Schema is kept for forms and for tools that lack the app's code. It knows nothing of a model's own
validators, so the Python type is kept too, as a tree of class names.
"""

import typing
from functools import lru_cache, reduce
from operator import or_
from types import UnionType
from typing import Any, get_args, get_origin

from ratoon.core.classes import find_class, remember
from ratoon.core.conversion import Converter, Unfit
from ratoon.core.errors import UnsupportedValue, UsageError
from ratoon.core.plain import jsonable
from ratoon.core.values import NONE, decode, encode

_SIMPLE = {bool: "boolean", int: "integer", float: "number", str: "string"}


def expectation(response_schema: Any, path: str) -> tuple[bytes, bytes]:
    """The encoded JSON Schema and type of a question."""
    if response_schema is None:
        return NONE, NONE
    try:
        if isinstance(response_schema, dict):
            _validator_class(response_schema).check_schema(response_schema)
            return encode(response_schema), NONE
        if isinstance(response_schema, type) and response_schema in _SIMPLE:
            schema = {"type": _SIMPLE[response_schema]}
        else:
            schema = converter(response_schema).adapter.json_schema()
        return encode(schema), encode(_described(response_schema))
    except Exception as error:
        raise UsageError(
            f"The response_schema at {path} is neither a JSON Schema nor a type that has one: "
            f"{str(error).splitlines()[0]}"
        ) from error


def converter(hint: Any) -> Converter:
    return _cached_converter(hint) if isinstance(hint, type) else Converter(hint)


_cached_converter = lru_cache(256)(Converter)


def checked(value: Any, schema: bytes, described: bytes) -> Any:
    """The answer, converted to the question's type if that is loaded. Raises `Unfit`."""
    if schema == NONE:
        return value
    try:
        tree = decode(described)
        hint = None if tree is None else _rebuilt(tree)
    except UnsupportedValue:
        hint = None
    if hint is None:
        check_json(jsonable(value), decode(schema))
        return value
    convert = converter(hint)
    value = convert(value)
    if _has_lost_detail(tree):
        check_json(convert.adapter.dump_python(value, mode="json", by_alias=True), decode(schema))
    return value


def _validator_class(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, default=Draft202012Validator)


def check_json(value: Any, schema: dict[str, Any]) -> None:
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # With a registry of its own, jsonschema does not fetch a $ref over the network.
    validator = _validator_class(schema)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(value))
    except Unresolvable as missing:
        raise Unfit(f"the question's schema refers to {missing.ref!r}, which is not part of it") from None
    if error is not None:
        where = ".".join(map(str, error.absolute_path))
        raise Unfit(f"{where}: {error.message[:300]}" if where else error.message[:300])


def _described(hint: Any) -> list[Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is typing.Literal:
        return ["literal", *arguments]
    if origin in (typing.Union, UnionType):
        return ["union", *map(_described, arguments)]
    if origin is typing.Annotated:
        return ["annotated", _described(arguments[0])]
    if hint is Ellipsis:
        return ["..."]
    if isinstance(cls := origin or hint, type):
        return ["class", remember(cls), *map(_described, arguments)]
    return ["annotated", _described(Any)]


def _has_lost_detail(tree: list[Any]) -> bool:
    return tree[0] == "annotated" or any(_has_lost_detail(part) for part in tree[1:] if type(part) is list)


def _rebuilt(tree: list[Any]) -> Any:
    match tree:
        case ["literal", *values]:
            return typing.Literal[tuple(values)]
        case ["union", *options]:
            return reduce(or_, map(_rebuilt, options))
        case ["annotated", inner]:
            return _rebuilt(inner)
        case ["class", name, *arguments]:
            cls: Any = find_class(name)
            return cls[tuple(map(_rebuilt, arguments))] if arguments else cls
    return Ellipsis
