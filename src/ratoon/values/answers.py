"""What an answer must fit, recorded with the question so that it can be checked before any node runs.

A JSON Schema is kept for forms and for tools that lack the app's code. It knows nothing of a model's own
validators, so the Python type is kept too, as a tree of class names.
"""

import re
import typing
from functools import lru_cache, reduce
from operator import or_
from types import UnionType
from typing import Any, get_args, get_origin

from ratoon.errors import UnsupportedValue, UsageError
from ratoon.values.classes.labels import find_class, remember
from ratoon.values.codec import NONE, decode, encode
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.core_schemas import Node, computed_keys, keys_of, object_in
from ratoon.values.json.incoming import with_secrets
from ratoon.values.json.outward import jsonable, objects_in, or_why_not, revealed

_SIMPLE = {bool: "boolean", int: "integer", float: "number", str: "string"}


def expectation(response_schema: Any, path: str, payload: Any = None) -> tuple[bytes, bytes]:
    """The encoded JSON Schema and type of a question. A payload of that type fits the schema as it is shown."""
    if response_schema is None:
        return NONE, NONE
    try:
        if isinstance(response_schema, dict):
            _validator_class(response_schema).check_schema(response_schema)
            return encode(response_schema), NONE
        if isinstance(response_schema, type) and response_schema in _SIMPLE:
            schema = {"type": _SIMPLE[response_schema]}
        else:
            schema = _answer_schema(response_schema, payload)
        return encode(schema), encode(_described(response_schema))
    except Exception as error:
        raise UsageError(
            f"The response_schema at {path} is neither a JSON Schema nor a type that has one: "
            f"{str(error).splitlines()[0]}"
        ) from error


def converter(hint: Any) -> Converter:
    return _cached_converter(hint) if isinstance(hint, type) else Converter(hint)


_cached_converter = lru_cache(256)(Converter)


def checked(value: Any, schema: bytes, described: bytes, payload: Any = None) -> Any:
    """The answer, converted to the question's type if that is loaded. Raises `Unfit`.

    It may be the payload as that was shown, so what was hidden there and has not been replaced is put back.
    """
    if schema == NONE:
        return with_secrets(value, payload)
    try:
        tree = decode(described)
        hint = None if tree is None else _rebuilt(tree)
    except UnsupportedValue:
        hint = None
    if hint is None:
        check_json(jsonable(value), decode(schema))
        return with_secrets(value, payload) if described == NONE else value
    convert = converter(hint)
    value = value if type(value) is hint else convert.returned(value, payload)
    if _has_lost_detail(tree):
        try:  # The schema describes what the type reads or, if the payload is of that type, what it writes.
            check_json(convert.adapter.dump_python(value, mode="json", by_alias=True, warnings=False), decode(schema))
        except (Unfit, ValueError):
            check_json(revealed(value, by_alias=True), decode(schema), quote=not convert.incoming.hides)
    return value


def _validator_class(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(schema, default=Draft202012Validator)


def check_json(value: Any, schema: dict[str, Any], *, quote: bool = True) -> None:
    """Raises `Unfit`, which quotes the value unless told not to, or the schema has a field that is never shown."""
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
        may_quote = quote and "'writeOnly': True" not in repr(schema)
        message = (error.message if may_quote else error.message.replace(repr(error.instance), "the value", 1))[:300]
        raise Unfit(f"{where}: {message}" if where else message)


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


def _answer_schema(hint: Any, payload: Any) -> dict[str, Any]:
    """pydantic describes what classes read. The payload may be sent back, so its classes are described as shown."""
    from pydantic.json_schema import GenerateJsonSchema

    objects = list(objects_in(payload))

    class AsShown(GenerateJsonSchema):
        def model_schema(self, schema: Any) -> dict[str, Any]:
            return _as_shown(super().model_schema(schema), schema, objects)

        def dataclass_schema(self, schema: Any) -> dict[str, Any]:
            return _as_shown(super().dataclass_schema(schema), schema, objects)

    return converter(hint).adapter.json_schema(schema_generator=AsShown)


def _as_shown(described: dict[str, Any], node: Node, objects: list[Any]) -> dict[str, Any]:
    instances = [each for each in objects if node["cls"] in type(each).__mro__]
    if not instances or "properties" not in described or (inner := object_in(node)) is None:
        return described
    properties, required = {}, []
    shown = [each for each in map(or_why_not, instances) if isinstance(each, dict)]
    for key in keys_of(inner):
        read_as = next((path[0] for path in key.inward if len(path) == 1), key.name)
        if (field := described["properties"].get(read_as)) is None:
            continue
        values = [each[key.outward] for each in shown if key.outward in each]
        if values and (key.has_own_serializer or "$ref" not in repr(field)):
            field = _admitting(field, values)
        properties[key.outward] = field | {"writeOnly": True} if key.is_excluded else field
        if read_as in described.get("required", ()) and len(values) == len(shown) and not key.is_excluded:
            required.append(key.outward)
    rest = {word: value for word, value in described.items() if word != "required"}
    if described.get("additionalProperties") is False and (computed := computed_keys(inner)):
        # Not among the properties, each of which a form would ask for.
        rest["patternProperties"] = {f"^{re.escape(key)}$": {"readOnly": True} for key in computed}
    return rest | {"properties": properties} | ({"required": required} if required else {})


def _admitting(field: dict[str, Any], shown: list[Any]) -> dict[str, Any]:
    """A serializer or a setting may have written what the field's schema does not allow, such as a mask."""
    from jsonschema import Draft202012Validator

    distinct = {repr(value): value for value in shown}.values()
    validator = None if "$ref" in repr(field) else Draft202012Validator(field)
    unfit = [value for value in distinct if not (validator and validator.is_valid(value))]
    if not unfit:
        return field
    is_text = field.get("type") == "string" and all(isinstance(value, str) for value in unfit)
    return {"anyOf": [field, {"enum": unfit}]} | ({"type": "string"} if is_text else {})  # So a form takes text.
