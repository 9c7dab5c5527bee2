"""A thread's conversation, for people."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ratoon.engine.chats import filling_of
from ratoon.engine.loading import LoadedThread
from ratoon.ledger.conversation import Entry, gaps_in, with_conversation, with_gaps_filled
from ratoon.ledger.writes import MESSAGES
from ratoon.stores.committer import Committer
from ratoon.values.codec import decode, put_together


@dataclass(frozen=True)
class ChatMessage:
    """What the user or an agent said. `agent` names the one that spoke, or that the user spoke to."""

    role: Literal["user", "assistant"]
    agent: str
    content: str
    files: list[Any] = field(default_factory=list)
    """pydantic-ai's `BinaryContent` and URL types."""
    branch: str | None = None
    cut_off: bool = False
    """Whether the agent was stopped before it had finished this reply."""


async def messages_of(committer: Committer, loaded: LoadedThread) -> list[ChatMessage]:
    saved = loaded.snapshot.content().get(MESSAGES) if loaded.snapshot else None
    entries = decode(put_together(saved)) if saved else []
    for turn in loaded.history.turns:
        for write in (*turn.writes, *with_conversation(turn, turn.written())):
            entries += decode(write.blob) if write.key == MESSAGES else []
    for gap in gaps_in(entries):  # The next agent that chats will fill it in the same way.
        entries.append((await filling_of(committer, gap)).stored())
    return [message for _, entry in with_gaps_filled(entries) for message in _said_in(Entry(*entry))]


def _said_in(entry: Entry) -> Iterator[ChatMessage]:
    if entry.prompt and isinstance(entry.prompt, str):
        yield ChatMessage("user", entry.agent, entry.prompt, [], entry.branch)
    elif entry.prompt:
        from ratoon.values.attachments import content_in

        parts = content_in(entry.prompt)
        text = "\n".join(part for part in parts if isinstance(part, str))
        yield ChatMessage("user", entry.agent, text, [each for each in parts if type(each) is not str], entry.branch)
    if entry.reply is not None:
        yield ChatMessage("assistant", entry.agent, entry.reply, [], entry.branch, "stopped" in entry.notes)
