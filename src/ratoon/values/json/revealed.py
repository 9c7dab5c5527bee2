"""An object as JSON that holds all of it, hidden or not. It is for a type in this process to read, and never leaves."""

from collections import deque
from typing import Any

from ratoon.values.json.outward import fields_of, has_fields, is_secret, json_key, jsonable


def revealed(value: Any, *, by_alias: bool) -> Any:
    """With `by_alias`, under the keys that its class reads."""
    if is_secret(type(value)):
        value = value.get_secret_value()
    if getattr(value, "__pydantic_root_model__", False):
        return revealed(value.root, by_alias=by_alias)
    if has_fields(value):
        rules = getattr(type(value), "__pydantic_fields__", {}) if by_alias else {}
        value = {_read_as(rules.get(name)) or name: item for name, item in fields_of(value).items()}
    if isinstance(value, dict):
        return {json_key(key): revealed(item, by_alias=by_alias) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [revealed(item, by_alias=by_alias) for item in value]
    return jsonable(value)


def _read_as(field: Any) -> str | None:
    alias = getattr(field, "validation_alias", None)
    return next((each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)), None)
