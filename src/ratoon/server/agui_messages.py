"""The messages that an AG-UI client holds, and the events that change them.

The protocol can only append to a message. Tokens may be void (their request is retried) or missed (they are not
stored), so a copy is kept here, from which a snapshot puts the client's list right.
"""

from collections.abc import Iterable, Iterator
from uuid import uuid4

from ag_ui import core as ag

from ratoon.server.texts import sendable


class Transcript:
    def __init__(self, earlier: Iterable[ag.Message]) -> None:
        self._messages = list(earlier)
        self._drafts: dict[str, tuple[ag.AssistantMessage, list[str]]] = {}
        """The open message of each speaker, by path, with its pieces."""

    def draft(self, speaker: str) -> str:
        return "".join(self._drafts[speaker][1]) if speaker in self._drafts else ""

    def add(self, speaker: str, name: str | None, text: str) -> Iterator[ag.BaseEvent]:
        if not text:
            return
        if speaker not in self._drafts:
            self._messages.append(message := ag.AssistantMessage(id=str(uuid4()), name=name))
            self._drafts[speaker] = message, []
            yield ag.TextMessageStartEvent(message_id=message.id, role="assistant", name=name)
        message, pieces = self._drafts[speaker]
        pieces.append(text)
        yield ag.TextMessageContentEvent(message_id=message.id, delta=text)

    def end(self, speaker: str, name: str | None, text: str) -> Iterator[ag.BaseEvent]:
        """Makes `text` the whole of the speaker's message, whatever was streamed. With none, the message goes."""
        if is_right := text.startswith(streamed := self.draft(speaker)):
            yield from self.add(speaker, name, text[len(streamed) :])
        if speaker not in self._drafts:
            return
        message, _ = self._drafts.pop(speaker)
        message.content = text
        yield ag.TextMessageEndEvent(message_id=message.id)
        if not text:
            self._messages.remove(message)
        if not is_right:
            for other, pieces in self._drafts.values():
                other.content = "".join(pieces)
            messages = sendable([each.model_dump() for each in self._messages])
            yield ag.MessagesSnapshotEvent(messages=messages)

    def close(self) -> Iterator[ag.BaseEvent]:
        for speaker in list(self._drafts):
            yield from self.end(speaker, None, self.draft(speaker))

    def call(self, call_id: str, name: str, arguments: str) -> Iterator[ag.BaseEvent]:
        call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=arguments))
        self._messages.append(message := ag.AssistantMessage(id=str(uuid4()), tool_calls=[call]))
        yield ag.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=message.id)
        yield ag.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call_id)

    def result(self, call_id: str, text: str) -> ag.BaseEvent:
        self._messages.append(message := ag.ToolMessage(id=str(uuid4()), tool_call_id=call_id, content=text))
        return ag.ToolCallResultEvent(message_id=message.id, tool_call_id=call_id, content=text, role="tool")
