"""Passes a reply's text and thinking to whoever listens, piece by piece where the model can stream."""

import asyncio
from typing import Any, cast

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

from ratoon.agents.finished_work import is_under_review
from ratoon.agents.models import judges_replies, members_of, setting_of
from ratoon.agents.sendable import mended
from ratoon.engine.context import Context, call_of, emit_live
from ratoon.ledger.events import LiveKind
from ratoon.ledger.records import Chatted, Emitted
from ratoon.values.codec import encode

_SAY_WHEN_DONE = tuple(
    f"pydantic_ai.models.{name}" for name in ("openai", "anthropic", "google", "ollama", "openrouter")
)
_SOONEST_NOTE, _LATEST_NOTE = 0.1, 5.0
"""Each note of the streamed text holds all of it, so they come further apart as a reply goes on."""


class Streamer:
    """Owns what one agent's listeners have heard of its unfinished request."""

    def __init__(self, agent: Context) -> None:
        self._agent, self._call, self._may_stream = agent, call_of(agent), True
        self._is_veiled = is_under_review.get()
        self._heard: dict[LiveKind, list[str]] = {"thinking": [], "token": []}
        self._is_noting, self._has_taken_back, self._noted = False, False, ""
        self._timer: asyncio.TimerHandle | None = None
        self._began: float | None = None

    @property
    def _has_listener(self) -> bool:
        return self._agent.has_listener and not self._is_veiled

    def start_over(self) -> None:
        """For the next reply. What has been heard stands."""
        self._heard, self._noted, self._began = {"thinking": [], "token": []}, "", None

    def take_back(self, request: int) -> None:
        """Voids what has been heard of that request's reply, here or before a resume."""
        seq, noted = self._call.record.streamed if self._call.record else (0, "")
        if seq > request and self._is_noting and not self._has_taken_back:
            self._noted = self._noted or noted
        self._has_taken_back = True
        if self._noted or any(self._heard.values()):  # Like the pieces themselves, this is not stored.
            emit_live(self._agent, cast(Any, "void"), "".join(self._heard["token"]) or self._noted)
        if self._noted:
            self._call.execution.journal.append(Chatted(self._call.id, "streamed", encode("")))
        self.start_over()

    def give_up(self) -> None:
        """The agent has failed or timed out. Unless a conversation keeps the text so far, that does not count."""
        call, text = self._call, "".join(self._heard["token"])
        if any(self._heard.values()) and not self._is_noting and call.state in ("running", "timed_out"):
            call.execution.send_token(call.path, call.start.branch, call.node.name, text, cast(Any, "void"))

    def void(self, text: str) -> None:
        """For a finished reply. It is stored, since a follower also learns of that from its request's output."""
        if not (self._is_veiled or self._call.stopped):
            self._call.execution.journal.append(Emitted(self._call.id, "void", None, encode(text)))

    def start_noting(self) -> None:
        """From now on the text goes on record as it is streamed, for a conversation to keep if the agent is stopped."""
        self._is_noting = True
        self._call.execution.ended.add_done_callback(self.stop_noting)  # The call may hear of a cancel too late.

    def stop_noting(self, _: object = None) -> None:
        if self._is_noting:
            self._call.execution.ended.remove_done_callback(self.stop_noting)
            self._note()
            self._is_noting = False

    def _note(self) -> None:
        self._stop_timer()
        if (text := "".join(self._heard["token"])) != self._noted and text:
            self._noted = text
            self._call.execution.journal.append(Chatted(self._call.id, "streamed", encode(text)))

    def _note_soon(self) -> None:
        loop = self._call.execution.loop
        self._began = loop.time() if self._began is None else self._began
        self._timer = loop.call_later(
            min(max((loop.time() - self._began) / 4, _SOONEST_NOTE), _LATEST_NOTE), self._note
        )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def can_stream(self, model: Model, settings: dict[str, Any]) -> bool:
        if not (self._has_listener and self._may_stream) or judges_replies(model):
            return False
        # A background job is on record before it is waited for, so it is polled.
        return all(map(_streams, members_of(model))) and not setting_of(model, settings, "openai_background")

    async def pass_on(self, stream: StreamedResponse) -> bool:
        """Returns whether the stream was whole."""
        try:
            async for event in stream:
                self._pass_on(event)
        finally:
            self._stop_timer()
        # A stream that is closed early can look like a short reply. Some servers never say that they have
        # finished, though, so the next attempt does not stream.
        reply = stream.get()
        said_done = {"finish_reason", "refusal", "block_reason"} & (reply.provider_details or {}).keys()
        is_checked = type(stream).__module__.startswith(_SAY_WHEN_DONE)
        self._may_stream = reply.state == "suspended" or (
            reply.state == "complete" and bool(said_done or not is_checked)
        )
        return self._may_stream

    def _pass_on(self, event: object) -> None:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(text)):
                self._send("token", text)
                if self._is_noting and not self._timer:
                    self._note_soon()
            case (
                PartStartEvent(part=ThinkingPart(content=thought))
                | PartDeltaEvent(delta=ThinkingPartDelta(content_delta=thought))
            ):
                self._send("thinking", thought)

    def send_rest(self, request: int, reply: ModelResponse) -> None:
        """Sends what was not streamed: all of a reply that came whole, or that a hook held back."""
        if not self._has_listener:
            return
        whole: dict[LiveKind, str] = {"thinking": said_in(reply, ThinkingPart), "token": said_in(reply, TextPart)}
        if not whole["token"].startswith(mended("".join(self._heard["token"]), nul="\0")):  # Another model took over.
            self.take_back(request)
        for kind, pieces in self._heard.items():
            if whole[kind].startswith(heard := "".join(pieces)):
                self._send(kind, whole[kind][len(heard) :])

    def _send(self, kind: LiveKind, text: str | None) -> None:
        if text:
            self._heard[kind].append(text)
            emit_live(self._agent, kind, text)


def said_in(reply: ModelResponse, kind: type[TextPart | ThinkingPart]) -> str:
    return "".join(part.content for part in reply.parts if isinstance(part, kind))


def _streams(model: Model) -> bool:
    return type(model).request_stream is not Model.request_stream and getattr(model, "stream_function", ...) is not None
