"""A tool's JSON Schema in the form that can be checked here. It may be of any draft, and meant for another language."""

import json
import re
from functools import lru_cache
from typing import Any

_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})
_DATA = frozenset({"const", "default", "enum", "examples"})
_OWN_DIALECT = frozenset({"$schema", "$id"})


def checkable(schema: dict[str, Any], at: str = "#") -> dict[str, Any]:
    """As draft 2020-12, to stand at that place of a larger schema. What cannot be checked is left to the tool."""
    rewritten: dict[str, Any] = _rewritten(schema, at)
    return rewritten if _is_valid(json.dumps(rewritten, default=str)) else {"type": "object"}


@lru_cache(256)
def _is_valid(schema: str) -> bool:
    """The check is slow, and a handoff's or a server's tool is made anew for each call of its agent."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(json.loads(schema))
    except SchemaError:
        return False
    return True


def _rewritten(schema: Any, at: str) -> Any:
    if isinstance(schema, list):
        return [_rewritten(each, at) for each in schema]
    if not isinstance(schema, dict):
        return schema
    is_tuple = isinstance(schema.get("items"), list)
    new: dict[str, Any] = {}
    for word, value in schema.items():
        if word in _OWN_DIALECT or (word in ("pattern", "oneOf", "not", "if") and _has_foreign_pattern({word: value})):
            continue  # Under those three, to leave out only the pattern could refuse what fits.
        if is_tuple:
            word = {"items": "prefixItems", "additionalItems": "items"}.get(word, word)
        if word == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            new[word] = at + value[1:]
        elif word in _BY_NAME and isinstance(value, dict):
            new[word] = {name: _rewritten(each, at) for name, each in value.items()}
        else:
            new[word] = value if word in _DATA else _rewritten(value, at)
    return new


def _has_foreign_pattern(schema: Any) -> bool:
    """Whether Python's `re` cannot read one of its patterns."""
    if isinstance(schema, dict) and isinstance(pattern := schema.get("pattern"), str):
        try:
            re.compile(pattern)
        except re.error:
            return True
    inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    return any(map(_has_foreign_pattern, inner))
