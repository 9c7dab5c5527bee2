"""The JSON Schema of an answer that may be the question's payload, sent back as it was shown.

pydantic's schema describes what a class reads. For the classes in the payload, this one describes what they write.
"""

import re
from collections import defaultdict, deque
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ratoon.values.json.core_schemas import Node, computed_keys, keys_of, object_in
from ratoon.values.json.outward import fields_of, has_fields, or_why_not


def answer_schema(adapter: TypeAdapter[Any], payload: Any) -> dict[str, Any]:
    instances = _instances(payload)

    class AsShown(GenerateJsonSchema):
        def model_schema(self, schema: Any) -> dict[str, Any]:
            return _as_shown(super().model_schema(schema), schema, instances[schema["cls"]])

        def dataclass_schema(self, schema: Any) -> dict[str, Any]:
            return _as_shown(super().dataclass_schema(schema), schema, instances[schema["cls"]])

    return adapter.json_schema(schema_generator=AsShown)


def _instances(payload: Any) -> dict[type, list[Any]]:
    found, queue = defaultdict(list), [payload]
    for value in queue:
        if has_fields(value):
            for cls in type(value).__mro__:
                found[cls].append(value)
            queue += fields_of(value).values()
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            queue += value.values() if isinstance(value, dict) else value
    return found


def _as_shown(described: dict[str, Any], node: Node, instances: list[Any]) -> dict[str, Any]:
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
