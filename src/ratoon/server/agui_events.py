"""A turn's events as those of one AG-UI run.

A pause ends a run but not the turn, so the turn is always read from its start. What the client has heard is only
taken note of, which is how a tool call gets its result in a later run than the one that announced it.
"""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, cast

from ag_ui import core as ag

from ratoon.agents.retries import REQUEST
from ratoon.client.runner import Runner
from ratoon.client.shown_state import shown_state
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.records import CallStarted, from_row
from ratoon.ledger.results import Question, RunResult
from ratoon.server.agui_messages import Transcript
from ratoon.server.texts import sendable, text_of
from ratoon.values.codec import NONE
from ratoon.values.json.outward import readable


class Telling:
    def __init__(self, runner: Runner, asked: ag.RunAgentInput, heard: int) -> None:
        self._runner, self._asked, self._heard = runner, asked, heard
        self._chat = Transcript(asked.messages)
        self._state: dict[str, Any] = {}
        self._steps: dict[str, None] = {}
        self._names: dict[str, str | None] = {}
        self._agents: set[str] = set()
        """The paths that a model has replied to. Their other children are tools."""
        self._tools: dict[str, int] = {}
        """By path, the seq of each tool's start."""
        self._awaited: dict[str, str] = {}
        """By path, the ids of the tool calls that have no result yet."""
        self._said: list[Any] = []

    async def events(self) -> AsyncIterator[ag.BaseEvent]:
        thread = await self._runner.info(self._asked.thread_id)
        self._state = (await self._runner.get(thread.thread_id)).state
        yield self._snapshot(self._state)
        async for event in self._runner.events(thread.thread_id, after=thread.head.turn - 1):
            is_new = event.seq > self._heard or event.kind in ("token", "result")
            for each in self._told(event, is_new):
                yield each
            if (call_id := self._tool_call(event)) and is_new:
                records = await self._runner._committer.read(
                    self._runner.store.read, thread.key, self._tools[event.path] - 1
                )
                given = readable(cast(CallStarted, from_row(records[0])).input or NONE)
                arguments = given[0] if isinstance(given, list) else given  # A pydantic-ai tool's come with more.
                for each in self._chat.call(call_id, event.name or "", text_of(arguments)):
                    yield each

    def _tool_call(self, event: StreamEvent) -> str | None:
        """The id of the tool call that this begins. A model's own ids need not be unique in a thread."""
        if event.kind == "started" and event.name != REQUEST and _parent(event) in self._agents:
            self._tools[event.path] = event.seq
        if event.kind in ("started", "resumed") and event.path in self._tools and event.path not in self._awaited:
            return self._awaited.setdefault(event.path, f"call-{event.seq}")
        return None

    def _told(self, event: StreamEvent, is_new: bool) -> Iterator[ag.BaseEvent]:
        path, reply = event.path, _reply(event)
        has_ended = event.kind == "output" or (event.kind == "failed" and not event.data["retry"])
        call_id = self._awaited.pop(path, None) if has_ended else None
        if event.kind == "started":
            self._names[path] = event.name
        if reply is not None:
            self._agents.add(_parent(event))
            self._note(reply)
        if not is_new:
            return
        match event.kind:
            case "token":
                yield from self._chat.add(path, event.name, text_of(event.data))
            case "output" if reply is not None:
                yield from self._chat.end(_parent(event), self._names[_parent(event)], reply)
            case "output":
                self._note(self._chat.draft(path))
                yield from self._chat.end(path, event.name, self._chat.draft(path))
            case "failed" | "resumed":
                yield from self._chat.end(_parent(event) if event.name == REQUEST else path, None, "")
            case "message":
                yield from self._say(event.name, event.data)
            case "custom":
                yield ag.CustomEvent(name=text_of(event.name), value=sendable(event.data))
            case "state" if path.count("/") <= 1:  # Deeper writes may be a subgraph's own.
                fields = self._runner._program.schema.fields
                if written := {k: v for k, v in event.data.items() if k not in fields or not fields[k].reducer}:
                    self._state = self._state | written
                    yield self._snapshot(self._state)
            case "result":
                yield from self._ending(event.data)
        if call_id:
            yield self._chat.result(call_id, _tool_result(event))
        if event.kind in ("started", "resumed") and event.name != REQUEST and path not in self._steps:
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
        if result.status == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif result.questions:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=[self._interrupt(each) for each in result.questions])
        yield ag.RunFinishedEvent(
            thread_id=text_of(result.thread_id),
            run_id=text_of(self._asked.run_id),
            result=output,
            outcome=outcome,
            metadata={"status": result.status},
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


def _reply(event: StreamEvent) -> str | None:
    """The text of a model's reply, if that is what this is."""
    match event.kind, event.data:
        case "output", {"reply": {"kind": "response", "parts": list(parts)}} if event.name == REQUEST:
            return text_of("".join(part["content"] for part in parts if part["part_kind"] == "text"))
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
