"""Runs `before_model` and `after_model` around one request."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import InstructionPart, ModelMessage, ModelRequest, ModelResponse, TextPart, ThinkingPart
from pydantic_ai.models import ModelRequestParameters

from ratoon.agents.hooks import Hook, PendingRequest, call_hook, start_review
from ratoon.engine.context import Context, call_of
from ratoon.errors import UsageError


@dataclass(slots=True)
class Outgoing:
    """What one request sends."""

    messages: list[ModelMessage]
    settings: dict[str, Any]
    parameters: ModelRequestParameters
    withheld: frozenset[str] = frozenset()
    """The tools that a hook took out."""
    sound: int = 0
    """How many of the first messages are known to be sendable."""

    @property
    def instruction(self) -> str | None:
        if self.parameters.instruction_parts is not None:
            return instruction_in(self.parameters)
        return getattr(self.messages[-1], "instructions", None)


def instruction_in(parameters: ModelRequestParameters) -> str | None:
    return "\n\n".join(part.content for part in parameters.instruction_parts or ()) or None


async def before_model(hooks: tuple[Hook, ...], ctx: Context, given: Outgoing) -> Outgoing | ModelResponse:
    """What to send, or the reply that stands in for the model's."""
    instruction, parameters = given.instruction, given.parameters
    request = PendingRequest(given.messages, instruction, deepcopy(parameters.function_tools), deepcopy(given.settings))
    for hook in hooks:
        if isinstance(returned := await call_hook(hook, ctx, request), PendingRequest):
            request = returned
        elif returned is not None:
            return _as_reply(returned, ModelResponse([]), "before_model", ctx)
    messages = list(request.messages)
    if not messages or not all(isinstance(each, ModelRequest | ModelResponse) for each in messages):
        raise UsageError(f"before_model of {ctx.node_path} must leave one or more of pydantic-ai's messages.")
    if request.instruction != instruction:
        parts = [InstructionPart(content=request.instruction)] if request.instruction else []
        parameters = replace(parameters, instruction_parts=parts)
        for index, message in enumerate(messages):
            if isinstance(message, ModelRequest) and message.instructions:  # Some models read it from there.
                messages[index] = replace(message, instructions=request.instruction)
    withheld = {tool.name for tool in parameters.function_tools} - {tool.name for tool in request.tools}
    parameters = replace(parameters, function_tools=list(request.tools))
    return Outgoing(messages, dict(request.settings), parameters, frozenset(withheld))


async def after_model(hooks: tuple[Hook, ...], ctx: Context, reply: ModelResponse) -> ModelResponse:
    said, reply = reply, deepcopy(reply)  # A stand-in for a model may give the same object again.
    ctx = start_review(call_of(ctx))
    for hook in hooks:
        if (returned := await call_hook(hook, ctx, reply)) is not None:
            reply = _as_reply(returned, reply, "after_model", ctx)
    if reply.parts == said.parts:
        return reply
    # Details such as log probabilities spell out the old text, and the ids would fetch it from the provider again.
    parts = list(reply.parts)
    for index, part in enumerate(parts):
        if isinstance(part, TextPart) and reply.text != said.text:
            parts[index] = TextPart(part.content)
        elif isinstance(part, ThinkingPart) and part not in said.parts:  # Nor would its signature fit any more.
            parts[index] = ThinkingPart(part.content)
    return replace(reply, parts=parts, provider_details=None, provider_response_id=None, history_digest=None)


def _as_reply(returned: object, like: ModelResponse, hook: str, ctx: Context) -> ModelResponse:
    if isinstance(returned, ModelResponse):
        return returned
    if isinstance(returned, str):
        return replace(like, parts=[TextPart(returned)], finish_reason="stop")
    raise UsageError(
        f"{hook} of {ctx.node_path} returned a {type(returned).__name__}. Return text or a ModelResponse to stand in "
        "for the model's reply, or None to go on."
    )
