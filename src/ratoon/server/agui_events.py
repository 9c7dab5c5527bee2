"""A turn's events as those of one AG-UI run.

A pause ends a run but not the turn, so the turn is always read from its start. What the client has heard is only
taken note of, which is how a tool call gets its result in a later run than the one that announced it.
"""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

from ag_ui import core as ag

from ratoon.agents.members import TRANSFER
from ratoon.client.runner import Runner
from ratoon.client.shown_state import shown_state
from ratoon.ledger.events import LIVE, StreamEvent
from ratoon.ledger.recorded import BEFORE_TOOL, MODEL_REQUEST, SHORTEN
from ratoon.ledger.results import Question, RunResult
from ratoon.server.access import Access
from ratoon.server.texts import sendable, text_of


class EventTranslator:
    """Owns what the client has been told in this run: its state, open steps and tool calls."""

    def __init__(self, access: Access, runner: Runner, asked: ag.RunAgentInput, heard: int) -> None:
        self._access, self._service, self._runner = access, access.service, runner
        self._asked, self._heard = asked, heard
        self._reduced = self._service.keys_with_reducers(runner.workflow.name)
        self._chat = Transcript(asked.messages)
        self._state: dict[str, Any] = {}
        self._steps: dict[str, None] = {}
        self._names: dict[str, str | None] = {}
        self._agents: dict[str, set[str]] = {}
        """The paths that a model has replied to, each with the names of the tools that its last reply called."""
        self._tools: dict[str, int] = {}
        """By path, the seq of each tool's start."""
        self._awaited: dict[str, str] = {}
        """By path, the ids of the tool calls that have no result yet."""
        self._said: list[Any] = []

    async def events(self, turn: int | str) -> AsyncIterator[ag.BaseEvent]:
        thread = await self._runner.info(self._asked.thread_id)
        self._state = self._access.redacted(await self._runner.get(thread.thread_id)).state
        yield self._snapshot(self._state)
        async for whole in self._service.events_of(thread.thread_id, turn):
            event = self._access.redacted(whole)
            is_new = event.seq > self._heard or event.kind in (*LIVE, "result")
            for each in self._told(event, is_new):
                yield each
            if (call_id := self._tool_call(event)) and is_new:
                given = await self._service.call_input(thread, self._tools[event.path])
                arguments = given[0] if isinstance(given, list) else given  # A pydantic-ai tool's come with more.
                for each in self._chat.call(call_id, event.name or "", text_of(arguments)):
                    yield each

    def _tool_call(self, event: StreamEvent) -> str | None:
        """The id of the tool call that this begins. A model's own ids need not be unique in a thread."""
        if event.kind == "started" and self._is_tool(event):
            self._tools[event.path] = event.seq
        if event.kind in ("started", "resumed") and event.path in self._tools and event.path not in self._awaited:
            return self._awaited.setdefault(event.path, f"call-{event.seq}")
        return None

    def _is_tool(self, event: StreamEvent) -> bool:
        """An agent's other children are its requests, hooks, summaries, and the agents that it has handed over to."""
        called = self._agents.get(_parent(event))
        if called is None or event.name in (MODEL_REQUEST, BEFORE_TOOL, SHORTEN):
            return False
        return TRANSFER not in called or event.name in called

    def _told(self, event: StreamEvent, is_new: bool) -> Iterator[ag.BaseEvent]:
        path, reply = event.path, _reply(event, "text")
        if reply is not None and self._names.get(_parent(event)) == SHORTEN:
            reply = None
        has_ended = event.kind == "output" or (event.kind == "failed" and not event.data["retry"])
        call_id = self._awaited.pop(path, None) if has_ended else None
        if event.kind == "started":
            self._names[path] = event.name
        if reply is not None:
            parts = event.data["reply"]["parts"]
            self._agents[_parent(event)] = {part["tool_name"] for part in parts if part["part_kind"] == "tool-call"}
            self._note(reply)
        if not is_new:
            return
        match event.kind:
            case "token":
                yield from self._chat.add(path, event.name, text_of(event.data))
            case "void":
                yield from self._chat.take_back(path, text_of(event.data))
            case "thinking":
                yield from self._chat.think(path, text_of(event.data))
            case "output" if reply is not None:
                self._chat.keep_reasoning(_parent(event))
                yield from self._chat.end_thought(_parent(event), _reply(event, "thinking") or "")
                yield from self._chat.end(_parent(event), self._names[_parent(event)], reply)
            case "output":
                self._note(self._chat.draft(path))
                yield from self._chat.end(path, event.name, self._chat.draft(path))
            case "failed" | "resumed":
                yield from self._chat.end(_parent(event) if event.name == MODEL_REQUEST else path, None, "")
            case "message":
                yield from self._say(event.name, event.data)
            case "custom":
                yield ag.CustomEvent(name=text_of(event.name), value=sendable(event.data))
            case "state" if path.count("/") <= 1:  # Deeper writes may be a subgraph's own.
                if written := {k: v for k, v in event.data.items() if k not in self._reduced}:
                    self._state = self._state | written
                    yield self._snapshot(self._state)
            case "result":
                yield from self._ending(event.data)
        if call_id:
            yield self._chat.result(call_id, _tool_result(event))
        if event.kind in ("started", "resumed") and event.name != MODEL_REQUEST and path not in self._steps:
            self._steps[path] = None
            yield ag.StepStartedEvent(step_name=text_of(path))
        elif has_ended and path in self._steps:
            del self._steps[path]
            yield ag.StepFinishedEvent(step_name=text_of(path))

    def _snapshot(self, state: dict[str, Any]) -> ag.BaseEvent:
        return ag.StateSnapshotEvent(snapshot=sendable(shown_state(self._runner.workflow, state)))

    def _note(self, text: str) -> None:
        self._said.append(text)
        with suppress(ValueError, RecursionError):
            self._said.append(json.loads(text))

    def _say(self, name: str | None, value: Any) -> Iterator[ag.BaseEvent]:
        self._note(text := text_of(value))
        return self._chat.end("", name, text)

    def _ending(self, result: RunResult) -> Iterator[ag.BaseEvent]:
        yield from self._chat.close()
        output = sendable(result.output) if result.status == "completed" else None
        if output is not None and output not in self._said:
            yield from self._say(self._runner.workflow.name, output)
        yield from (ag.StepFinishedEvent(step_name=text_of(path)) for path in reversed(self._steps))
        yield self._snapshot(result.state)
        if result.status == "failed":
            yield ag.RunErrorEvent(message=text_of(result.error), code="Failed")
            return
        outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome()
        # A client sends nothing more until it has dealt with every interrupt, so others' questions must not be any.
        own = [each for each in result.questions if self._access.may_answer(each.to)]
        more = {
            "queued": result.queued,
            "waits_for": sorted({each.to or "" for each in result.questions if not self._access.may_answer(each.to)}),
        }
        if result.status == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif own:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=[self._interrupt(each) for each in own])
        yield ag.RunFinishedEvent(
            thread_id=text_of(result.thread_id),
            run_id=text_of(self._asked.run_id),
            result=output,
            outcome=outcome,
            metadata={"status": result.status} | {key: value for key, value in more.items() if value},
        )

    def _interrupt(self, question: Question) -> ag.Interrupt:
        call_id = self._awaited.get(question.path)
        return ag.Interrupt(
            id=question.id,
            reason="tool_call" if call_id else "input_required",
            message=sendable(question.message),
            tool_call_id=call_id,
            response_schema=sendable(question.schema),
            expires_at=sendable(question.deadline),
            metadata=sendable({"path": question.path, "payload": question.payload, "changed": question.changed}),
        )


def _parent(event: StreamEvent) -> str:
    return event.path.rpartition("/")[0]


def _reply(event: StreamEvent, kind: str) -> str | None:
    """The text or the thinking of a model's reply, if that is what this is."""
    match event.kind, event.data:
        case "output", {"reply": {"kind": "response", "parts": list(parts)}} if event.name == MODEL_REQUEST:
            return text_of("".join(part["content"] for part in parts if part["part_kind"] == kind))
    return None


def _tool_result(event: StreamEvent) -> str:
    match event.kind, event.data:
        case (
            ("failed", {"message": shown})
            | (_, {"returned": {"return_value": shown}, "whole": bool()})
            | (_, {"raised": str(), "with": shown})
        ):
            return text_of(shown)
    return text_of(event.data)


class Transcript:
    """Owns a copy of the messages that the client holds.

    The protocol can only append to a message. Tokens may be void (their request is retried) or missed (they are not
    stored), and then a snapshot of this copy puts the client's list right.
    """

    def __init__(self, earlier: Iterable[ag.Message]) -> None:
        self._messages = list(earlier)
        self._drafts: dict[str, tuple[ag.AssistantMessage, list[str]]] = {}
        """The open message of each speaker, by path, with its pieces."""
        self._thoughts: dict[str, tuple[ag.ReasoningMessage, list[str]]] = {}
        """Likewise its open reasoning, which ends when it begins to speak."""
        self._reasoned: dict[str, list[ag.ReasoningMessage]] = {}
        """All the reasoning of each speaker's unfinished reply."""
        self._latest: dict[str, ag.AssistantMessage] = {}
        """Each speaker's finished message, until it begins another."""
        self._latest_reasoning: dict[str, list[ag.ReasoningMessage]] = {}
        """That of its last reply, whether or not it was finished."""

    def draft(self, speaker: str) -> str:
        return "".join(self._drafts[speaker][1]) if speaker in self._drafts else ""

    def add(self, speaker: str, name: str | None, text: str) -> Iterator[ag.BaseEvent]:
        if not text:
            return
        yield from self._close_thought(speaker)
        if speaker not in self._drafts:
            self._messages.append(message := ag.AssistantMessage(id=str(uuid4()), name=name))
            self._drafts[speaker] = message, []
            self._latest.pop(speaker, None)
            self.keep_reasoning(speaker)
            yield ag.TextMessageStartEvent(message_id=message.id, role="assistant", name=name)
        message, pieces = self._drafts[speaker]
        pieces.append(text)
        yield ag.TextMessageContentEvent(message_id=message.id, delta=text)

    def end(self, speaker: str, name: str | None, text: str) -> Iterator[ag.BaseEvent]:
        """Makes `text` the whole of the speaker's message, whatever was streamed. With none, the message goes."""
        yield from self._close_thought(speaker)
        if is_right := text.startswith(streamed := self.draft(speaker)):
            yield from self.add(speaker, name, text[len(streamed) :])
        if reasoned := self._reasoned.pop(speaker, None):
            self._latest_reasoning[speaker] = reasoned
        if speaker not in self._drafts:
            return
        message, _ = self._drafts.pop(speaker)
        message.content = text
        yield ag.TextMessageEndEvent(message_id=message.id)
        if text:
            self._latest[speaker] = message
        else:
            self._messages.remove(message)
        if not is_right:
            yield self._snapshot()

    def take_back(self, speaker: str, text: str) -> Iterator[ag.BaseEvent]:
        """Removes the speaker's latest reply, whether or not it was finished."""
        yield from self.end(speaker, None, "")
        for each in (reasoned := self._latest_reasoning.pop(speaker, [])):
            each.content = ""  # A client keeps its own reasoning if a snapshot has none.
        if (message := self._latest.pop(speaker, None)) and message.content == text:
            self._messages.remove(message)
        if message or reasoned:
            yield self._snapshot()

    def keep_reasoning(self, speaker: str) -> None:
        """It has gone on to another reply, so no void can be about the one before."""
        self._latest_reasoning.pop(speaker, None)

    def think(self, speaker: str, text: str) -> Iterator[ag.BaseEvent]:
        if not text:
            return
        if speaker not in self._thoughts:
            self._messages.append(message := ag.ReasoningMessage(id=str(uuid4()), content=""))
            self._reasoned.setdefault(speaker, []).append(message)
            self._thoughts[speaker] = message, []
            yield ag.ReasoningStartEvent(message_id=message.id)
            yield ag.ReasoningMessageStartEvent(message_id=message.id)
        message, pieces = self._thoughts[speaker]
        pieces.append(text)
        yield ag.ReasoningMessageContentEvent(message_id=message.id, delta=text)

    def end_thought(self, speaker: str, text: str) -> Iterator[ag.BaseEvent]:
        """Makes `text` the whole reasoning of the speaker's reply, whatever was streamed."""
        yield from self._close_thought(speaker)
        told = self._reasoned.get(speaker, [])
        if text.startswith(streamed := "".join(each.content for each in told)):
            yield from self.think(speaker, text[len(streamed) :])
            yield from self._close_thought(speaker)
        elif text:
            told[0].content = text
            for each in told[1:]:
                self._messages.remove(each)
            yield self._snapshot()

    def _close_thought(self, speaker: str) -> Iterator[ag.BaseEvent]:
        if speaker in self._thoughts:
            message, pieces = self._thoughts.pop(speaker)
            message.content = "".join(pieces)
            yield ag.ReasoningMessageEndEvent(message_id=message.id)
            yield ag.ReasoningEndEvent(message_id=message.id)

    def _snapshot(self) -> ag.BaseEvent:
        for drafts in (self._drafts, self._thoughts):
            for message, pieces in drafts.values():
                message.content = "".join(pieces)
        return ag.MessagesSnapshotEvent(messages=sendable([each.model_dump() for each in self._messages]))

    def close(self) -> Iterator[ag.BaseEvent]:
        for speaker in [*self._drafts, *self._thoughts]:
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
