"""One request to a model, as a child of its agent.

Its input is only its number. The agent's own identity covers the prompt, and all that follows comes from
recorded replies and tool results. So no timestamp or id can make a replay diverge, an edited instruction
does not strand a paused thread, and a record holds the reply without the conversation before it.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast

from opentelemetry.trace import get_current_span
from pydantic_ai import direct
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    SystemPromptPart,
    TextPart,
    TextPartDelta,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters

from ratoon.agents.hooks import Hooks
from ratoon.agents.keys import hiding, keys_in
from ratoon.agents.retries import REQUEST, RequestRetries
from ratoon.engine.call import Call
from ratoon.engine.context import Context, call_of
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.runnable import Runnable
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.results import Usage
from ratoon.values.codec import encode

current_request: ContextVar[tuple[str, int] | None] = ContextVar("current_request", default=None)
"""The idempotency key and attempt of the request that a model is answering."""
_FIRST = encode(1)


class Requests:
    """The requests of one call of an agent."""

    def __init__(self, ctx: Context, retry_config: RetryConfig | None, hooks: Hooks) -> None:
        self.hooks = hooks
        self.ctx, self.retries, self.count = ctx, RequestRetries.like(retry_config), 0
        self.may_stream = True
        self.streamed_text = ""
        """What listeners have been sent of the reply to the unfinished request."""

    async def send(
        self,
        model: Model,
        messages: Callable[[], list[ModelMessage]],
        settings: Any,
        parameters: ModelRequestParameters,
        check: Callable[[ModelResponse], None] | None = None,
    ) -> ModelResponse:
        """Each attempt calls `messages`. `check` may refuse a reply before it is recorded, so a resume asks again."""
        self.count += 1
        options = {"model_settings": {"max_retries": 0, **(settings or {})}, "model_request_parameters": parameters}
        request = _Request(self, model, messages, options, check)
        recorded = await self.ctx.run_node(cast(Any, request.runnable()), self.count)
        self.streamed_text = ""
        (reply,) = ModelMessagesTypeAdapter.validate_python([recorded["reply"]])
        assert isinstance(reply, ModelResponse)
        return reply

    def records_after_reply(self) -> list[Recorded]:
        """What an earlier run of the agent did about the latest reply: its tool calls and questions."""
        record, number = call_of(self.ctx).record, encode(self.count)
        found, follows = [], False
        for child in record.children if record else ():
            if child.name == REQUEST:
                follows = child.start.input == number
            elif follows:
                found.append(child)
        return found


class _Request:
    def __init__(
        self,
        requests: Requests,
        model: Model,
        messages: Callable[[], list[ModelMessage]],
        options: dict[str, Any],
        check: Callable[[ModelResponse], None] | None,
    ) -> None:
        self._requests, self._model, self._messages = requests, model, messages
        self._options, self._check = options, check

    def runnable(self) -> Runnable:
        """Not by way of a node, whose options take longer to check than a request takes to record."""
        return Runnable(
            REQUEST, self._run, has_context=True, retry=self._requests.retries._delay_after, span=self._span
        )

    def _span(self) -> tuple[str, dict[str, Any]]:
        name, provider = self._model.model_name, self._model.system
        return f"chat {name}", {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": name,
        }

    async def _run(self, call: Call) -> dict[str, Any]:
        ctx, messages = Context(call), self._messages()
        self._requests.streamed_text = ""
        sent = _new_text(messages[-1], call.spec.input == _FIRST)
        current_request.set((call.key, ctx.attempt_count))
        with hiding(_keys_of(self._model, self._options["model_settings"])):
            async with self._model:  # Closes its connections, unless the agent holds it open.
                reply = await self._reply(messages)
        ctx.record_usage(Usage(1, reply.usage.input_tokens, reply.usage.output_tokens), reply.model_name)
        if ctx.is_traced:
            get_current_span().set_attributes(_traced(reply))
        if self._check:
            self._check(reply)
        if reply.provider_url or reply.failed_attempts is not None:  # Either could hold a key.
            reply = replace(reply, provider_url=None, failed_attempts=None)
        return {
            "reply": ModelMessagesTypeAdapter.dump_python([reply], mode="json", exclude_none=True)[0],
            "sent": sent,
        }

    async def _reply(self, messages: list[ModelMessage]) -> ModelResponse:
        agent = self._requests.ctx
        if agent.has_listener and self._requests.may_stream and _can_stream(self._model):
            return await self._streamed(agent, messages)
        reply = await direct.model_request(self._model, messages, instrument=False, **self._options)
        if reply.text:
            agent.emit_token(reply.text)
        return reply

    async def _streamed(self, agent: Context, messages: list[ModelMessage]) -> ModelResponse:
        async with direct.model_request_stream(self._model, messages, instrument=False, **self._options) as stream:
            async for event in stream:
                match event:
                    case (
                        PartStartEvent(part=TextPart(content=text))
                        | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                    ) if text:
                        self._requests.streamed_text += text
                        agent.emit_token(text)
            reply = stream.get()
        # A stream that is closed early can look like a short reply. Some servers never say that they have
        # finished, though, so the next attempt does not stream.
        said_done = {"finish_reason", "refusal"} & (reply.provider_details or {}).keys()
        is_checked = type(stream).__module__.startswith(_SAY_WHEN_DONE)
        if (reply.state != "complete" and reply.state != "suspended") or (is_checked and not said_done):
            self._requests.may_stream = False
            raise ModelConnectionError(self._model.model_name, "The stream ended before the reply was complete.")
        return reply


_SAY_WHEN_DONE = tuple(
    f"pydantic_ai.models.{name}" for name in ("openai", "anthropic", "google", "ollama", "openrouter")
)


def _can_stream(model: Any) -> bool:
    while hasattr(model, "wrapped"):
        model = model.wrapped
    if models := getattr(model, "models", None):
        return all(map(_can_stream, models))
    return type(model).request_stream is not Model.request_stream and getattr(model, "stream_function", ...) is not None


def _traced(reply: ModelResponse) -> dict[str, Any]:
    attributes = {
        "gen_ai.usage.input_tokens": reply.usage.input_tokens,
        "gen_ai.usage.output_tokens": reply.usage.output_tokens,
        "gen_ai.response.model": reply.model_name,
        "gen_ai.response.id": reply.provider_response_id,
        "gen_ai.response.finish_reasons": reply.finish_reason and [reply.finish_reason],
    }
    return {key: value for key, value in attributes.items() if value is not None}


def _new_text(message: ModelMessage, is_first: bool) -> list[str]:
    """For people: what this request added, other than the results of tools, which have their own records."""
    if not isinstance(message, ModelRequest):
        return []
    said = [part.content for part in message.parts if isinstance(part, SystemPromptPart | UserPromptPart)]
    return [text for text in [message.instructions if is_first else None, *said] if isinstance(text, str)]


def _keys_of(model: Any, settings: dict[str, Any]) -> Iterator[str]:
    while hasattr(model, "wrapped"):
        model = model.wrapped
    for each in getattr(model, "models", ()):
        yield from _keys_of(each, settings)
    client = getattr(model, "client", None)
    client = getattr(client, "_api_client", client)  # Google's
    yield from keys_in(
        str(getattr(client, "base_url", "")),
        {name: getattr(client, name, None) for name in ("api_key", "auth_token")},
        getattr(client, "default_query", None),
        getattr(client, "_custom_headers", None),
        (model.settings or {}).get("extra_headers"),
        settings.get("extra_headers"),
    )
