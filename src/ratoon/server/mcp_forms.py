"""A question as an MCP form. A form is one flat object of simple fields, so any other answer is typed as JSON."""

import json
from typing import Any

from ratoon.errors import InvalidAnswer
from ratoon.ledger.results import Question
from ratoon.server.texts import sendable, text_of

_ANSWER = "answer"
_KEPT = ("type", "title", "description", "default", "enum", "minimum", "maximum", "minLength", "maxLength")


class Form:
    def __init__(self, question: Question) -> None:
        self._id, schema = question.id, sendable(question.schema) or {"type": "string"}
        shown = [question.message or f"{question.path} needs an answer.", question.changed, question.payload]
        self.message = "\n\n".join(text_of(each) for each in shown if each is not None)
        fields = {name: _field(each, schema) for name, each in schema.get("properties", {}).items()}
        self._is_object, self._is_json = bool(fields) and all(fields.values()), False
        required = schema.get("required", [])
        if not self._is_object:
            self._is_json = (single := _field(schema, schema)) is None
            as_json = {"type": "string", "description": f"JSON that fits this schema: {text_of(schema)}"}
            fields, required = {_ANSWER: single or as_json}, [_ANSWER]
        self.schema: dict[str, Any] = {"type": "object", "properties": fields, "required": required}

    def answer(self, filled: dict[str, Any]) -> Any:
        if self._is_object:
            return filled
        if _ANSWER not in filled:
            raise InvalidAnswer(f"The form for the question {self._id} came back without its field {_ANSWER!r}.")
        try:
            return json.loads(filled[_ANSWER]) if self._is_json else filled[_ANSWER]
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidAnswer(f"The answer to {self._id} must be JSON: {error}.") from None


def _field(schema: Any, whole: dict[str, Any]) -> dict[str, Any] | None:
    """None if a form has no such field."""
    match schema:
        case {"anyOf": [dict(inner), {"type": "null"}], "default": None, **rest}:
            return _field(inner | rest, whole)
        case {"$ref": str(ref), **rest}:
            target = whole.get("$defs", {}).get(ref.removeprefix("#/$defs/"))
            return _field(target | rest, {}) if isinstance(target, dict) else None
        case {"type": "string" | "integer" | "number" | "boolean" as kind} if kind == "string" or "enum" not in schema:
            return {key: schema[key] for key in _KEPT if schema.get(key) is not None}
    return None
