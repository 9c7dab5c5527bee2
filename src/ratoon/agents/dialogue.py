"""The requests of one call of an agent, each with as much of the conversation before it as the model can take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, SystemPromptPart
from pydantic_ai.models import Model, ModelRequestParameters

from ratoon.agents.conversation import Chat, Viewer, add_entry, keep_chat, take_chat
from ratoon.agents.entries import stored_working
from ratoon.agents.history import History
from ratoon.agents.model_hooks import instruction_in
from ratoon.agents.refusals import is_refusal, what_to_withhold
from ratoon.agents.requests import Requests
from ratoon.agents.retries import is_too_long
from ratoon.agents.screening import Screening
from ratoon.agents.sendable import mended
from ratoon.agents.sizes import SHORTEST_CLIP, tokens_in, tokens_of, with_results_clipped
from ratoon.agents.summaries import Cut, shorten
from ratoon.engine.child_calls import isolated_around
from ratoon.engine.context import call_of
from ratoon.errors import NodeFailed
from ratoon.ledger.conversation import Entry
from ratoon.ledger.recorded import SHORTEN, Recorded
from ratoon.values.attachments import stored_content
from ratoon.values.codec import NONE, decode

_OF_THE_WINDOW = 0.75
"""The rest is for the reply, and for what an estimate gets wrong."""
_NO_LIMIT = 2**40


class Dialogue:
    """Owns the call's view of the conversation. Without a `viewer` the agent does not chat, and that is empty.

    As a context manager it puts the streamed text on record, to be remembered if the call is stopped.
    """

    def __init__(self, requests: Requests, viewer: Viewer | None, history: History, prompt: Any) -> None:
        """`prompt` is None for an agent that takes the turn over from another."""
        self.hooks = requests.hooks
        self._requests, self._ctx, self._history = requests, requests.ctx, history
        self._call, self._prompt = call_of(requests.ctx), prompt and stored_content(prompt)
        self._chat = take_chat(self._ctx, viewer) if viewer else None
        self._refused_at: int | None = None
        """A size that the provider found too long."""
        self._clip_to = history.max_tokens
        self._to_withhold: Iterator[dict[int, int]] | None = None
        self._withheld: dict[int, int] = {}
        self._screening = Screening(requests) if viewer else None
        self._is_summary_declined = False

    def __enter__(self) -> Self:
        if self._chat and not self._call.stopped and not isolated_around(self._call):
            self._requests.streamer.start_noting()
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        if failed:
            self._requests.streamer.give_up()
        self._requests.streamer.stop_noting()

    def finish(self, reply: str | None, working: Sequence[ModelMessage], handed_to: str | None = None) -> None:
        """Adds the call to the conversation. `working` is what came between the prompt and the reply."""
        if chat := self._chat:
            notes: dict[str, Any] = {"to": handed_to} if handed_to else {}
            if screening := self._screening:
                if handed_to:  # A hook may do that without the model. The next member's own hooks take over.
                    screening.let_through()
                notes |= screening.notes
            if self._withheld:
                notes["withheld"] = [[*pair] for pair in self._withheld.items()]
            between = stored_working(working) if working else None
            entry = Entry(self._ctx.branch, self._call.node.name, self._prompt, reply, between, notes)
            add_entry(self._ctx, entry)
            chat.add(entry, working)
            keep_chat(self._ctx, chat)

    async def send(
        self,
        model: Model,
        own: Callable[[], list[ModelMessage]],
        settings: Any,
        parameters: ModelRequestParameters,
        check: Callable[[ModelResponse], None] | None = None,
        **options: bool,
    ) -> ModelResponse:
        """`own` gives this call's messages. The other arguments are those of `Requests.send`."""

        def messages() -> list[ModelMessage]:
            return self._messages(own(), parameters)

        while True:
            if self._chat and (cut := self._next_cut(self._chat, model, own, settings, parameters)):
                is_made = await shorten(self._requests, self.hooks, self._chat, cut, model, settings)
                self._is_summary_declined = not is_made
                self._chat = Chat(self._ctx, self._chat.viewer, self._withheld)
            past = self._chat.transcript if self._chat else None
            try:
                reply = await self._requests.send(model, messages, settings, parameters, check, earlier=past, **options)
            except NodeFailed as error:
                if self._can_send_less(error, own(), parameters):
                    continue
                if self._screening:
                    self._screening.end_request(None)
                raise
            if self._screening:
                self._screening.end_request(reply)
            return reply

    def _messages(self, own: list[ModelMessage], parameters: ModelRequestParameters) -> list[ModelMessage]:
        messages = self._chat.transcript.lend() if self._chat else []
        if messages and not own:
            messages[-1] = ModelRequest(parts=[*messages[-1].parts], instructions=instruction_in(parameters))
        elif messages and any(isinstance(part, SystemPromptPart) for part in own[0].parts):
            own = _with_system_prompts_first(messages, own)
        messages += own
        if self._clip_to and self._size(own) > self._clip_to:
            return with_results_clipped(messages, self._clip_to)
        return messages

    def _size(self, own: list[ModelMessage]) -> int:
        return (self._chat.tokens if self._chat else 0) + tokens_in(own)

    def _ahead(self) -> Recorded | None:
        """What an earlier run of this call did next."""
        replay = self._call.open_children().replay if self._call.record else None
        return next(replay.matcher.ahead(), None) if replay else None

    def _next_cut(
        self,
        chat: Chat,
        model: Model,
        own: Callable[[], list[ModelMessage]],
        settings: Any,
        parameters: ModelRequestParameters,
    ) -> Cut | None:
        if ahead := self._ahead():
            return Cut(*decode(ahead.start.input or NONE)) if ahead.name == SHORTEN else None
        if not chat.shown or (self._is_summary_declined and not self._refused_at):
            return None
        room = _room(model, settings, parameters)
        room = min(room, self._refused_at * 3 // 4) if self._refused_at else room
        limit = min(room, self._history.max_tokens or room)
        if limit == _NO_LIMIT or chat.tokens + (used := tokens_in(own())) <= limit:
            return None
        until = self._first_to_keep(chat, limit // 2 - used)  # Half, so that the next turns need no new summary.
        summary_tokens = max(limit // 8, SHORTEST_CLIP) if self._history.summarise else 0
        return None if until is None else Cut(until, summary_tokens, room, bool(self._refused_at))

    def _first_to_keep(self, chat: Chat, tokens: int) -> int | None:
        """The index of an entry that begins with a message of the user. None if there is nothing to leave out."""
        first = len(chat.entries) if self._prompt is not None else None
        for each in reversed(chat.shown):
            tokens -= each.tokens
            if first is not None and (tokens < 0 or each is chat.shown[0]):
                return first
            first = each.index if each.entry.prompt is not None else first
        return None

    def _can_send_less(self, error: NodeFailed, own: list[ModelMessage], parameters: ModelRequestParameters) -> bool:
        chat = self._chat
        if is_too_long(error):
            messages = self._messages(own, parameters)
            size = self._refused_at = tokens_in(messages)
            if chat and self._first_to_keep(chat, 0) is not None:
                return True
            self._clip_to = max(size // 2, 1)
            return tokens_in(self._messages(own, parameters)) < size * 0.9
        if not (chat and is_refusal(error)):
            return False
        self._to_withhold = self._to_withhold or what_to_withhold(chat)
        if (withheld := next(self._to_withhold, None)) is None:
            return False
        self._withheld, self._chat = withheld, Chat(self._ctx, chat.viewer, withheld)
        return True


def _room(model: Model, settings: Any, parameters: ModelRequestParameters) -> int:
    """The tokens that the model's context window has for messages."""
    if not (window := model.context_window):
        return _NO_LIMIT
    reply = {**(model.settings or {}), **(settings or {})}.get("max_tokens") or 0
    described = [[tool.description, tool.parameters_json_schema] for tool in parameters.function_tools]
    fixed = tokens_of([*described, *(part.content for part in parameters.instruction_parts or ())])
    return max(min(int(window * _OF_THE_WINDOW), window - reply) - fixed, window // 8)


def _with_system_prompts_first(earlier: list[Any], own: list[Any]) -> list[ModelMessage]:
    """Moves them from a pydantic-ai agent's first message to the first of the `earlier` ones."""
    system = [part for part in own[0].parts if isinstance(part, SystemPromptPart)]
    earlier[0] = replace(earlier[0], parts=[*mended(system), *earlier[0].parts])
    return [replace(own[0], parts=[part for part in own[0].parts if not isinstance(part, SystemPromptPart)]), *own[1:]]
