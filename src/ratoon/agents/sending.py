"""The exchange with a provider for one reply. It takes several requests if the provider suspends the reply."""

import asyncio
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import direct
from pydantic_ai.exceptions import (
    ModelConnectionError,
    ModelContextWindowExceededError,
    ModelHTTPError,
    UnexpectedModelBehavior,
)
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequestAttempt, ModelResponse
from pydantic_ai.models import Model

from ratoon.agents.file_names import with_documents_named
from ratoon.agents.finishing import joined
from ratoon.agents.keys import hiding, keys_of
from ratoon.agents.model_hooks import Outgoing
from ratoon.agents.models import members_of
from ratoon.agents.pacing import pace_of
from ratoon.agents.retries import is_passing
from ratoon.agents.sendable import mended, sendable
from ratoon.agents.spending import record_spent, within_budget
from ratoon.agents.streaming import Streamer
from ratoon.engine.call import Call
from ratoon.ledger.records import JobChanged
from ratoon.nodes.base import policies_of
from ratoon.values.codec import decode, encode

_MOST_PIECES = 10
_SECONDS_TO_CANCEL = 3


def stored_reply(reply: ModelResponse) -> Any:
    if reply.provider_url or reply.failed_attempts is not None:  # Either could hold a key.
        reply = replace(reply, provider_url=None, failed_attempts=None)
    return ModelMessagesTypeAdapter.dump_python([reply], mode="json", exclude_none=True)[0]


def read_reply(stored: Any) -> ModelResponse:
    (reply,) = ModelMessagesTypeAdapter.validate_python([stored])
    assert isinstance(reply, ModelResponse)
    return reply


class Sender:
    """Owns a reply that is suspended, so that a retry goes on from there."""

    def __init__(self, agent: Call, model: Model, streamer: Streamer | None) -> None:
        self._model, self._streamer = model, streamer
        self._throttle = policies_of(agent.node.source).throttle if agent.node.paces_requests else None
        self._suspended: ModelResponse | None = None
        self._has_read_record = False

    async def whole_reply(self, call: Call, outgoing: Outgoing) -> ModelResponse:
        model, messages, parameters = self._model, sendable(outgoing.messages, outgoing.sound), outgoing.parameters
        messages = with_documents_named(messages, model)
        if (parts := mended(parameters.instruction_parts)) is not parameters.instruction_parts:
            parameters = replace(parameters, instruction_parts=parts)
        options = {"model_settings": outgoing.settings, "model_request_parameters": parameters, "instrument": False}
        keys = tuple(keys_of(model, outgoing.settings))
        self._suspended = self._suspended or self._job_on_record(call)
        with hiding(keys):
            async with model:  # Closes its connections, unless the agent holds it open.
                for _ in range(_MOST_PIECES):
                    if self._suspended and model.continuation_delay(self._suspended) is not None:
                        piece = await self._polled(call, self._suspended, messages, options)
                    else:
                        so_far = [*messages, mended(self._suspended)] if self._suspended else messages
                        piece = await self._piece(call, so_far, options, keys)
                    reply = joined(self._suspended, piece)
                    self._suspended = reply if reply.state == "suspended" else None
                    if self._suspended is None:
                        return reply
        self._suspended = None
        raise UnexpectedModelBehavior(
            f"The provider paused the reply {_MOST_PIECES} times and has not finished it. Limit the uses of the "
            "provider's own tools, such as web search, and resume."
        )

    async def _piece(
        self, call: Call, messages: list[ModelMessage], options: dict[str, Any], keys: tuple[str, ...]
    ) -> ModelResponse:
        """One request, once the thread's budget, the agent's rate and the provider's own allow it."""
        model, budget = self._model, call.execution.settings.budget
        pace = pace_of(model, keys, call.execution.clock)
        async with within_budget(call, budget, model) if budget else nullcontext():
            await (self._throttle.pace(pace.wait) if self._throttle else pace.wait())
            try:
                with pace.watching():
                    piece = await self._requested(call, messages, options)
            except Exception as error:
                _record_rejected(call, getattr(error, "attempts", None))
                _advise(error, model)
                if isinstance(error, BaseExceptionGroup) and not is_passing(error):
                    _raise_if_too_long(error)
                raise
            _record_rejected(call, piece.failed_attempts)
            if piece.state == "suspended" and model.continuation_delay(piece) is not None:
                self._suspended = piece
                await _note_job(call, piece)
                return await self._polled(call, piece, messages, options)
            record_spent(call, piece)
            return piece

    async def _requested(self, call: Call, messages: list[ModelMessage], options: dict[str, Any]) -> ModelResponse:
        model, streamer = self._model, self._streamer
        if not (streamer and streamer.can_stream(model, options["model_settings"])):
            return await direct.model_request(model, messages, **options)
        async with direct.model_request_stream(model, messages, **options) as stream:
            try:
                if await streamer.pass_on(stream):
                    return stream.get()
                raise ModelConnectionError(model.model_name, "The stream ended before the reply was complete.")
            except Exception:
                if (cut := stream.get()).usage.total_tokens:
                    record_spent(call, cut)
                raise

    async def _polled(
        self, call: Call, job: ModelResponse, messages: list[ModelMessage], options: dict[str, Any]
    ) -> ModelResponse:
        model, execution = self._model, call.execution
        try:
            while job.state == "suspended" and (delay := model.continuation_delay(job)) is not None:
                await execution.clock._back_off(execution.clock.now() + delay)
                polled = joined(job, await direct.model_request(model, [*messages, job], **options))
                if polled.provider_response_id != job.provider_response_id:  # A fallback has started over.
                    await _note_job(call, polled)
                job = self._suspended = polled
        except asyncio.CancelledError:
            if not execution.halted or execution.mailbox.cancel:  # Otherwise a resume will want it.
                with suppress(Exception):
                    await asyncio.wait_for(model.cancel_suspended_response(job), _SECONDS_TO_CANCEL)
            raise
        except Exception as error:
            if isinstance(error, BaseExceptionGroup) or not is_passing(error):  # A fallback cancels the job itself.
                self._suspended = None
                await _note_job(call, None)
            raise
        self._suspended = None
        record_spent(call, job)
        await _note_job(call, None)
        return job

    def _job_on_record(self, call: Call) -> ModelResponse | None:
        """Only for this process's first attempt: later ones know better than the record that was loaded."""
        is_first, self._has_read_record = not self._has_read_record, True
        if not (is_first and call.record and call.record.job):
            return None
        job = read_reply(decode(call.record.job))
        return job if self._model.continuation_delay(job) is not None else None


async def _note_job(call: Call, job: ModelResponse | None) -> None:
    """Without its text, which a hook has yet to see."""
    stored = encode(stored_reply(replace(job, parts=[]))) if job else None
    if not call.execution.halted:
        call.execution.journal.append(JobChanged(call.id, stored))
        await call.execution.journal.commit()


def _record_rejected(call: Call, attempts: Iterable[Any] | None) -> None:
    """A reply that a FallbackModel passed over has been paid for too."""
    for each in attempts if isinstance(attempts, list | tuple) else ():
        if isinstance(each, ModelRequestAttempt) and each.usage:
            reply = ModelResponse([], usage=each.usage, model_name=each.model_name, provider_name=each.provider_name)
            record_spent(call, reply)


def _raise_if_too_long(group: BaseExceptionGroup[Any]) -> None:
    """Every model of a FallbackModel has failed. A shorter request could help, and only the class can say so."""
    for error in group.exceptions:
        if isinstance(error, ModelContextWindowExceededError):
            raise error from None


def _advise(error: Exception, model: Model) -> None:
    first = members_of(model)[0]
    is_elsewhere = type(first).__name__ == "OpenAIResponsesModel" and "openai.com" not in (first.base_url or "")
    if isinstance(error, ModelHTTPError) and error.status_code in (404, 405, 501) and is_elsewhere:
        error.message += f". If this server has only chat completions, write 'openai-chat:{first.model_name}'."
        error.args = (error.message,)
