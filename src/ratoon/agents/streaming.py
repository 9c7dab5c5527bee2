"""Passes a reply's text and thinking to whoever listens, piece by piece where the model can stream."""

from typing import Any

from pydantic_ai.messages import (
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
)
from pydantic_ai.models import Model, StreamedResponse

from ratoon.agents.models import members_of, setting_of
from ratoon.engine.context import Context, emit_live
from ratoon.ledger.events import LiveKind

_SAY_WHEN_DONE = tuple(
    f"pydantic_ai.models.{name}" for name in ("openai", "anthropic", "google", "ollama", "openrouter")
)


class Streamer:
    """Owns what one agent's listeners have heard of its unfinished request."""

    def __init__(self, agent: Context) -> None:
        self._agent, self._may_stream = agent, True
        self.start_over()

    @property
    def text(self) -> str:
        return "".join(self._heard["token"])

    def start_over(self) -> None:
        self._heard: dict[LiveKind, list[str]] = {"thinking": [], "token": []}

    def can_stream(self, model: Model, settings: dict[str, Any]) -> bool:
        if not (self._agent.has_listener and self._may_stream):
            return False
        # A background job is on record before it is waited for, so it is polled.
        return all(map(_streams, members_of(model))) and not setting_of(model, settings, "openai_background")

    async def pass_on(self, stream: StreamedResponse) -> bool:
        """Returns whether the stream was whole."""
        async for event in stream:
            match event:
                case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(text)):
                    self._send("token", text)
                case (
                    PartStartEvent(part=ThinkingPart(content=thought))
                    | PartDeltaEvent(delta=ThinkingPartDelta(content_delta=thought))
                ):
                    self._send("thinking", thought)
        # A stream that is closed early can look like a short reply. Some servers never say that they have
        # finished, though, so the next attempt does not stream.
        reply = stream.get()
        said_done = {"finish_reason", "refusal", "block_reason"} & (reply.provider_details or {}).keys()
        is_checked = type(stream).__module__.startswith(_SAY_WHEN_DONE)
        self._may_stream = reply.state == "suspended" or (
            reply.state == "complete" and bool(said_done or not is_checked)
        )
        return self._may_stream

    def send_rest(self, reply: ModelResponse) -> None:
        """Sends what was not streamed: all of a reply that came whole, or that a hook held back."""
        if not self._agent.has_listener:
            return
        for kind, pieces in self._heard.items():
            cls = TextPart if kind == "token" else ThinkingPart
            whole, heard = "".join(part.content for part in reply.parts if isinstance(part, cls)), "".join(pieces)
            if whole.startswith(heard):
                self._send(kind, whole[len(heard) :])

    def _send(self, kind: LiveKind, text: str | None) -> None:
        if text:
            self._heard[kind].append(text)
            emit_live(self._agent, kind, text)


def _streams(model: Model) -> bool:
    return type(model).request_stream is not Model.request_stream and getattr(model, "stream_function", ...) is not None
