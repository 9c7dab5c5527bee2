"""Getting an `output_schema` out of a model, whatever that model can do."""

import json
import re
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.messages import InstructionPart, ModelResponse, NativeToolCallPart, ToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from ratoon.agents.arguments import problems_of
from ratoon.agents.models import members_of
from ratoon.agents.tool_names import plain_name
from ratoon.errors import UsageError
from ratoon.values.answers import converter
from ratoon.values.conversion import Unfit
from ratoon.values.json.incoming import Masked

FINAL = "final_result"
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.S)


class Expected:
    """A reply that is text, or JSON that fits a type."""

    def __init__(self, output_schema: Any, path: str) -> None:
        self._adapter, self._schema, self._is_wrapped = None, {}, False
        if output_schema is None:
            return
        try:
            convert = converter(output_schema)
            self._adapter, self._incoming = convert.adapter, convert.incoming
            self._schema = self._adapter.json_schema()
        except Exception as error:
            raise UsageError(f"The output_schema of {path} has no JSON Schema: {error}") from None
        if self._schema.get("type") != "object":  # Providers take only objects.
            shared = {"$defs": self._schema.pop("$defs")} if "$defs" in self._schema else {}
            self._schema = {"type": "object", "properties": {"response": self._schema}, "required": ["response"]}
            self._schema, self._is_wrapped = self._schema | shared, True

    def parameters(self, model: Model, tools: list[ToolDefinition], instruction: str | None) -> ModelRequestParameters:
        # Without these parts, pydantic-ai works them out for each request from the whole history.
        parts = None if instruction is None else [InstructionPart(content=instruction)]
        plain = ModelRequestParameters(function_tools=tools, instruction_parts=parts)
        if self._adapter is None:
            return plain
        final = ToolDefinition(
            name=FINAL, description="Gives the final answer.", parameters_json_schema=self._schema, kind="output"
        )
        name = plain_name(self._schema.get("title") or FINAL)
        described, members = OutputObjectDefinition(self._schema, name), members_of(model)
        if any(map(_is_claude, members)) and _has_mapping(self._schema):
            # Its grammar allows only {} for a mapping, and while it thinks it cannot be made to call a tool.
            return replace(plain, output_mode="tool", output_tools=[final], allow_text_output=True)
        native = replace(plain, output_mode="native", output_object=described)
        # Few providers let a model call tools once its reply is held to a schema.
        if not tools and all(_takes(each, native) for each in members):
            return native
        if not all(each.profile.get("supports_tools", True) for each in members):
            return replace(native, output_mode="prompted")
        if tools and not any(map(_is_claude, members)):
            return replace(plain, output_mode="tool", output_tools=[final], allow_text_output=False)
        return replace(native, output_mode="auto", output_tools=[final])  # pydantic-ai chooses, for each model.

    def is_final(self, call: ToolCallPart) -> bool:
        return self._adapter is not None and call.tool_name == FINAL

    def output(self, reply: ModelResponse) -> tuple[Any, str]:
        """The output of a reply that calls no other tool, and the same as text. Raises `Unfit`."""
        text = reply.tool_calls[0].args_as_json_str() if reply.tool_calls else _final_text(reply)
        if reply.finish_reason == "content_filter":  # Format 1 recorded such replies, and the repairs after them.
            raise Unfit("the provider's content filter stopped it")
        if self._adapter is None:
            if not text and not reply.parts:
                raise Unfit("it is empty")
            return text, text
        if not text.lstrip().startswith(("{", "[")) and (fenced := _FENCED.search(text)):
            text = fenced[1]
        try:
            return self._adapter.validate_json(self._as_read(self._unwrapped(text))), text
        except Masked as error:
            raise Unfit(str(error)) from None
        except ValidationError as error:
            raise Unfit(problems_of(error)) from None

    def _as_read(self, text: str) -> str:
        """A model may repeat an object as it was shown, which is not always as its class reads it."""
        try:
            data = json.loads(text) if self._incoming.differs else None
        except (ValueError, RecursionError):
            return text
        return text if data is None or (read := self._incoming.read(data)) == data else json.dumps(read)

    def _unwrapped(self, text: str) -> str:
        try:
            data = json.loads(text) if self._is_wrapped else None
        except (ValueError, RecursionError):
            return text
        return json.dumps(data["response"]) if isinstance(data, dict) and list(data) == ["response"] else text


def _final_text(reply: ModelResponse) -> str:
    """What a model says before it uses one of its provider's own tools, such as a search, is not its answer."""
    used = [index for index, part in enumerate(reply.parts) if isinstance(part, NativeToolCallPart)]
    return (used and ModelResponse(reply.parts[used[-1] :]).text) or reply.text or ""


def _is_claude(model: Model) -> bool:
    return any(ability.startswith("anthropic_") for ability in model.profile)


def _takes(model: Model, native: ModelRequestParameters) -> bool:
    if not model.profile.get("supports_json_schema_output", False):
        return False
    try:
        if _is_claude(model):  # It refuses a schema that is recursive, or has too many optional fields.
            model.prepare_request(None, native)
    except (ModelAPIError, UserError, ValueError):
        return False
    return True


def _has_mapping(schema: Any) -> bool:
    """Whether some object in it has keys that it does not list."""
    if isinstance(schema, dict):
        is_open = schema.get("additionalProperties", "properties" not in schema) is not False
        return (schema.get("type") == "object" and is_open) or any(map(_has_mapping, schema.values()))
    return isinstance(schema, list) and any(map(_has_mapping, schema))
