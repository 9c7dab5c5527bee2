"""One request to a model, as a child of its agent.

Its input is only its number. The agent's own identity covers the prompt, and all that follows comes from
recorded replies and tool results. So no timestamp or id can make a replay diverge, an edited instruction
does not strand a paused thread, and a record holds the reply without the conversation before it.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, SystemPromptPart, TextPart, UserPromptPart
from pydantic_ai.models import Model, ModelRequestParameters

from ratoon.agents.finishing import UnusableReply, check_finished, complaint
from ratoon.agents.hooks import Hooks
from ratoon.agents.model_hooks import Outgoing, after_model, before_model
from ratoon.agents.renaming import as_sent, renamed
from ratoon.agents.retries import RequestRetries
from ratoon.agents.sendable import mended, with_sound_calls
from ratoon.agents.sending import Sender, read_reply, stored_reply
from ratoon.agents.streaming import Streamer, said_in
from ratoon.agents.tracing import request_span, trace_reply
from ratoon.agents.transcript import Transcript
from ratoon.engine.call import Call
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import DryRun
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.runnable import Runnable
from ratoon.errors import NodeFailed, RatoonError
from ratoon.ledger.recorded import MODEL_REQUEST, Recorded
from ratoon.values.codec import decode, encode

current_request: ContextVar[tuple[str, int] | None] = ContextVar("current_request", default=None)
"""The idempotency key and attempt of the request that a model is answering."""
AroundSending = Callable[[Call, Model, Outgoing, Callable[[], Awaitable[ModelResponse]]], Awaitable[ModelResponse]]
around_sending: ContextVar[AroundSending | None] = ContextVar("around_sending", default=None)
"""For a rerun, what stands between the hooks and the provider. Its last argument sends the request."""
_FIRST = encode(1)
_MOST_ASKED_AGAIN = 2


class Requests:
    """The requests of one call of an agent."""

    def __init__(
        self, ctx: Context, retry_config: RetryConfig | None, hooks: Hooks, ends_with_text: bool = False
    ) -> None:
        """`ends_with_text` says that nothing acts on a reply without tool calls before the agent's call has ended."""
        self.hooks, self.ends_with_text = hooks, ends_with_text
        self.ctx, self.retries, self.count = ctx, RequestRetries.like(retry_config), 0
        self.streamer = Streamer(ctx)
        self._latest: int | list[int] = 0
        """The input of the latest request."""
        self._rejected: set[bytes | None] | None = None
        self.last_reply: ModelResponse | None = None
        self._sent_back: ModelResponse | None = None

    def send_back(self) -> None:
        """Says that the latest reply is not used. Listeners are told with the next request, so not on replay."""
        self._sent_back = self.last_reply

    def void_earlier_text(self, request: Call) -> None:
        reply, self._sent_back = self._sent_back, None
        if reply and not request.record and (reply.text or reply.thinking):
            self.streamer.void(said_in(reply, TextPart))
        self.streamer.take_back(request.id)

    async def send(
        self,
        model: Model,
        messages: Callable[[], list[ModelMessage]],
        settings: Any,
        parameters: ModelRequestParameters,
        check: Callable[[ModelResponse], None] | None = None,
        *,
        is_quiet: bool = False,
        is_judged_later: bool = False,
        earlier: Transcript | None = None,
    ) -> ModelResponse:
        """Returns a finished reply. Each attempt calls `messages`, and a hook may change what that gives.

        `check` may refuse a reply before it is recorded, so a resume asks again. Listeners hear nothing of a quiet
        request. A reply that is judged later, by pydantic-ai's loop, may be empty. The messages begin with those of
        `earlier`, which are known to be sendable.
        """
        self.count += 1
        options = _Options(
            messages, {"max_retries": 0, **(settings or {})}, parameters, check, is_quiet, is_judged_later, earlier
        )
        self._latest, repeats = self.count, 0
        while True:
            recorded = await self.ctx.run_node(cast(Any, _Request(self, model, options).runnable()), self._latest)
            self.streamer.start_over()
            self.last_reply, self._sent_back = (reply := read_reply(recorded["reply"])), None
            if not (is_judged_later and self._was_rejected()):
                return reply
            self.send_back()
            repeats += 1
            self._latest = [self.count, repeats]

    def records_after_reply(self) -> list[Recorded]:
        """What an earlier run of the agent did about the latest reply: its tool calls and questions."""
        record, latest = call_of(self.ctx).record, encode(self._latest)
        found, follows = [], False
        for child in record.children if record else ():
            if child.name == MODEL_REQUEST:
                follows = child.start.input == latest
            elif follows:
                found.append(child)
        return found

    def _was_rejected(self) -> bool:
        """Whether an earlier run of the agent failed on the latest reply. Replaying it would only fail again."""
        if (record := call_of(self.ctx).record) is None:
            return False
        if self._rejected is None:
            made = [child.start.input or b"" for child in record.children if child.name == MODEL_REQUEST]
            self._rejected = {before for before, after in pairwise(made) if isinstance(decode(after), list)}
            failure, last = record.failure, record.children[-1] if record.children else None
            if not failure and record.retries and last and last.id < record.started_over:
                failure = record.retries[-1][1]
            is_own = failure and failure.path == record.path and NodeFailed(*failure).caused_by(UnexpectedModelBehavior)
            if is_own and last and last.name == MODEL_REQUEST and last.output is not None:
                self._rejected.add(last.start.input)
        return encode(self._latest) in self._rejected


@dataclass(slots=True)
class _Options:
    messages: Callable[[], list[ModelMessage]]
    settings: dict[str, Any]
    parameters: ModelRequestParameters
    check: Callable[[ModelResponse], None] | None
    is_quiet: bool
    is_judged_later: bool
    earlier: Transcript | None


class _Request:
    """Owns what one attempt leaves to the next."""

    def __init__(self, requests: Requests, model: Model, options: _Options) -> None:
        self._requests, self._model, self._options = requests, model, options
        is_live = not (options.is_quiet or requests.hooks.after_model)
        self._sender = Sender(call_of(requests.ctx), model, requests.streamer if is_live else None)
        self._problems: list[str] = []

    def runnable(self) -> Runnable:
        """Not by way of a node, whose options take longer to check than a request takes to record."""
        hooks = self._requests.hooks
        return Runnable(
            MODEL_REQUEST,
            self._run,
            has_context=True,
            rerun_on_resume=bool(hooks.before_model or hooks.after_model),
            waits_for_lanes=False,
            retry=self._delay_after,
            span=partial(request_span, self._model),
        )

    def _delay_after(self, attempt: int, error: RatoonError) -> float | None:
        if isinstance(cause := error.__cause__, UnusableReply) and len(self._problems) < _MOST_ASKED_AGAIN:
            self._problems.append(cause.problem)
            return 0
        return self._requests.retries._delay_after(attempt - len(self._problems), error)

    async def _run(self, call: Call) -> dict[str, Any]:
        ctx, options, hooks = Context(call), self._options, self._requests.hooks
        if isinstance(dry_run := call.execution.settings.dry_run, DryRun):
            await dry_run.hold_back(call)  # It gets this far if a hook has children on record.
        self._requests.void_earlier_text(call)
        current_request.set((call.key, ctx.attempt_count))
        given = Outgoing(options.messages(), options.settings, options.parameters, sound=len(options.earlier or ()))
        outgoing = await before_model(hooks.before_model, ctx, given) if hooks.before_model else given
        if isinstance(outgoing, ModelResponse):
            reply, sent = outgoing, []
        else:
            if outgoing is not given and options.earlier and options.earlier.begins(outgoing.messages):
                outgoing.sound = given.sound
            self._add_complaint(outgoing)
            sent = new_text(outgoing, call)
            reply = await self._finished_reply(ctx, outgoing)
            if hooks.after_model:
                reply = await after_model(hooks.after_model, ctx, reply)
        reply = mended(reply, nul="\0")
        if options.check:
            options.check(reply)
        if not options.is_quiet:
            self._requests.streamer.send_rest(call.id, reply)
        if self._requests.ends_with_text and not (options.is_quiet or reply.tool_calls):
            call.spec = replace(call.spec, ends_turn=True)  # It shares the commit of the agent's own result.
        return {"reply": stored_reply(reply), "sent": mended(sent)}

    def _add_complaint(self, outgoing: Outgoing) -> None:
        """The same request would often get the same reply."""
        if self._problems and isinstance(last := outgoing.messages[-1], ModelRequest):
            told = replace(last, parts=[*last.parts, UserPromptPart(complaint(self._problems[-1]))])
            outgoing.messages = [*outgoing.messages[:-1], told]

    async def _finished_reply(self, ctx: Context, outgoing: Outgoing) -> ModelResponse:
        # ratoon's own loop has chosen names that providers accept.
        sent, own_names = as_sent(outgoing, self._model) if self._options.is_judged_later else (outgoing, {})
        send = partial(self._sender.whole_reply, call := call_of(ctx), sent)
        reply = await (around(call, self._model, sent, send) if (around := around_sending.get()) else send())
        reply = with_sound_calls(reply)
        if own_names:
            reply = renamed(reply, own_names)
        if ctx.is_traced:
            trace_reply(reply)
        check_finished(reply, self._model, outgoing.settings, may_be_empty=self._options.is_judged_later)
        if withheld := outgoing.withheld and outgoing.withheld & {call.tool_name for call in reply.tool_calls}:
            raise UnusableReply(f"the tool {min(withheld)} is not on offer", "A before_model hook took it out.")
        return reply


def new_text(outgoing: Outgoing, request: Call) -> list[str]:
    """For people: what this request added, other than the results of tools, which have their own records."""
    if not isinstance(message := outgoing.messages[-1], ModelRequest):
        return []
    said = [part.content for part in message.parts if isinstance(part, SystemPromptPart | UserPromptPart)]
    instruction = outgoing.instruction if request.spec.input == _FIRST else None
    return [text for text in [instruction, *said] if isinstance(text, str)]
