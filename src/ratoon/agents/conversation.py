"""The thread's messages. They are state under a key of ratoon's own, so they flow, merge and replay as state does.

An agent adds one entry when it finishes. One that fails or is cancelled adds none, so a history never ends
in a tool call without its result.

Decoding every entry for every turn would cost more than the turn, so recent chats are kept decoded. State stays the
truth: a kept chat is used only if its entries are still the first ones there.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    UserPromptPart,
)

from ratoon.agents.transcript import Transcript
from ratoon.engine.context import Context, call_of
from ratoon.ledger.writes import MESSAGES

_MOST_KEPT_BYTES = 64_000_000
_BYTES_PER_MESSAGE = 2_000
"""About what a decoded message takes besides its text."""

_Key: TypeAlias = tuple[str, str | None, str | None]
"""The thread, the branch, and the agent whose tool calls are shown."""


class Chat:
    """Some entries, and their messages as one agent sees them."""

    def __init__(self, agent: str | None) -> None:
        self.transcript, self.size, self._agent = Transcript(), _BYTES_PER_MESSAGE, agent
        self.entries: list[Any] = []

    def add(self, entry: list[Any], decoded: list[ModelMessage] | None = None) -> None:
        """`decoded` is what came between the entry's prompt and reply, if that is at hand."""
        _, speaker, prompt, reply, working = entry
        messages: list[ModelMessage] = [ModelRequest(parts=[UserPromptPart(prompt)])]
        if working and speaker == self._agent:
            messages += decoded or ModelMessagesTypeAdapter.validate_json(working)
        messages.append(ModelResponse(parts=[TextPart(reply or "(no reply)")]))
        self.transcript.extend(messages)
        self.entries.append(entry)
        self.size += len(prompt) + len(reply) + 2 * len(working or "") + len(messages) * _BYTES_PER_MESSAGE


class _RecentChats:
    """Owns the chats that no agent is using. One that is taken has a single user until it is put back."""

    def __init__(self) -> None:
        self._chats: OrderedDict[_Key, Chat] = OrderedDict()
        self._size = 0

    def take(self, key: _Key) -> Chat | None:
        if chat := self._chats.pop(key, None):
            self._size -= chat.size
        return chat

    def put_back(self, key: _Key, chat: Chat) -> None:
        self.take(key)
        self._chats[key] = chat
        self._size += chat.size
        while self._size > _MOST_KEPT_BYTES:
            self.take(next(iter(self._chats)))


# A committer is one store on one event loop. So its chats need no lock, and they go when it does.
_recent: "WeakKeyDictionary[object, _RecentChats]" = WeakKeyDictionary()


@contextmanager
def open_chat(ctx: Context, agent: str | None) -> Iterator[Chat]:
    """The entries on this branch and its ancestors. Tool calls are shown only to the agent that made them.

    The block cuts off what it adds to the transcript. If it fails, a model may still be at work on the messages,
    so they are not kept.
    """
    execution, entries = call_of(ctx).execution, _visible_entries(ctx)
    recent, key = _recent.setdefault(execution.committer, _RecentChats()), (execution.thread_id, ctx.branch, agent)
    chat = recent.take(key)
    if chat is None or chat.entries != entries[: len(chat.entries)]:
        chat = Chat(agent)
    for entry in entries[len(chat.entries) :]:
        chat.add(entry)
    yield chat
    recent.put_back(key, chat)


def _visible_entries(ctx: Context) -> list[Any]:
    """State's own, not copies, so nothing may change them."""
    cell = call_of(ctx).open_scope().cell(MESSAGES) if MESSAGES in ctx.state else None
    entries = cell.value if cell else []
    visible = {branch for branch in {entry[0] for entry in entries} if ctx.is_within(branch)}
    return [entry for entry in entries if entry[0] in visible]


def add_exchange(ctx: Context, agent: str, prompt: Any, reply: str, working: list[ModelMessage]) -> list[Any]:
    """`working` is what came between the prompt and the reply. Returns the entry."""
    between = ModelMessagesTypeAdapter.dump_json(working, exclude_none=True) if working else None
    entry = [ctx.branch, agent, prompt, reply, between]
    ctx.state[MESSAGES] = [entry]
    return entry
