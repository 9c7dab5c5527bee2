"""A thread as a chat shows it: what was said and done in each turn, in the order in which it happened."""

import json
from collections.abc import Iterator
from contextlib import suppress
from time import time
from typing import Any

from ratoon.agents.members import TRANSFER
from ratoon.client.question_status import question_status
from ratoon.engine.loading import LoadedThread
from ratoon.ledger.conversation import is_tool_call
from ratoon.ledger.failures import error_of
from ratoon.ledger.mail import queued_in
from ratoon.ledger.recorded import MODEL_REQUEST, Recorded, Turn
from ratoon.ledger.tree import CallStatus, call_statuses
from ratoon.ledger.veils import is_veiled
from ratoon.server.access import Access
from ratoon.server.addressed import shown_status
from ratoon.server.exchange import rounds_of, tool_use
from ratoon.server.redaction import failure_for_users
from ratoon.values.codec import NONE
from ratoon.values.json.outward import jsonable, readable

Item = dict[str, Any]


def chat_of(access: Access, loaded: LoadedThread) -> dict[str, Any]:
    plain = loaded.thread.workflow not in access.service.runners
    turns = [_TurnReader(access, loaded, turn, plain).shown() for turn in loaded.history.turns]
    queued = [jsonable(readable(item.input, plain=plain)) for _, item in queued_in(loaded.mail)]
    return {"turns": turns, "queued": queued, "seq": loaded.history.seq}


class _TurnReader:
    def __init__(self, access: Access, loaded: LoadedThread, turn: Turn, plain: bool) -> None:
        self._access, self._loaded, self._turn, self._plain = access, loaded, turn, plain
        self._statuses: dict[Recorded, CallStatus] = call_statuses(turn)

    def shown(self) -> dict[str, Any]:
        turn = self._turn
        items = [item for agent in turn.chats if not is_veiled(agent) for item in self._of_agent(agent)]
        items += [item for call in self._statuses for item in self._of_any(call)]
        items.sort(key=lambda item: item["seq"])
        output = self._value(turn.root.output) if turn.root and turn.status == "completed" else None
        if turn.root and output is not None and not any(_says(item, output) for item in items):
            items.append(_item("message", turn.root.end, turn.root, value=output))
        error = str(error_of(turn.failure)) if turn.failure and turn.status in ("failed", "cancelled") else None
        return {
            "number": turn.number,
            "started_at": turn.started_at,
            "status": turn.status,
            "input": self._value(turn.start.input),
            "items": items,
            "usage": jsonable(turn.total),
            "error": error if self._access.is_admin else failure_for_users(error),
        }

    def _value(self, blob: bytes | None) -> Any:
        return jsonable(readable(blob or NONE, plain=self._plain))

    def _of_any(self, call: Recorded) -> Iterator[Item]:
        if call.asked:
            found = question_status(self._loaded, call, time(), plain=self._plain)
            may_answer = self._access.may_answer(call.asked.to)
            yield _item(
                "question", call.id, call, asked=jsonable(shown_status(self._access, found)), is_yours=may_answer
            )
        for seq, event in call.events:
            if event.kind == "message":
                yield _item("message", seq, call, value=self._value(event.data))

    def _of_agent(self, agent: Recorded) -> Iterator[Item]:
        requests = [each for each in agent.children if each.name == MODEL_REQUEST and not is_tool_call(each)]
        voids = [seq for seq, event in agent.events if event.kind == "void"]
        finished = [each for each in requests if each.output is not None]
        voided = {max((each.id for each in finished if each.end < seq), default=0) for seq in voids}
        for request in finished:
            if request.id not in voided and not request.abandoned:
                parts = readable(request.output or NONE, plain=True)["reply"]["parts"]
                text, thinking = (_said_in(parts, kind) for kind in ("text", "thinking"))
                if text or thinking:
                    yield _item("reply", request.id, agent, text=text, thinking=thinking, status="completed")
        if requests and (last := requests[-1]).output is None and agent.output is None:
            noted_at, text = agent.streamed if agent.streamed[0] > last.id else (last.id, "")
            status = self._statuses[last]
            if text or status == "running":
                yield _item("reply", last.id, agent, text=text, thinking="", status=status, noted_at=noted_at)
        yield from (self._of_tool(agent, each) for each in agent.children if is_tool_call(each) and not each.built_in)
        yield from self._not_run(agent, voided)

    def _not_run(self, agent: Recorded, voided: set[int]) -> Iterator[Item]:
        """The tool calls that have no record of their own, since the agent or its before_tool stopped them."""
        history, is_admin = self._loaded.history, self._access.is_admin
        for each in rounds_of(history, agent.children, self._statuses, plain=self._plain, is_admin=is_admin):
            if each["call"] in voided:
                continue
            for name, times in each["not_run"].items():
                yield _item("refusal", each["call"], agent, name=name, times=times, reason=None)
            for tool in (tool for tool in each["tools"] if tool["by_hook"]):
                if tool["error"] is None:
                    yield _item("tool", tool["call"], agent, **tool)
                else:
                    reason = tool["error"] if is_admin else None  # It is written for the model, not for a customer.
                    yield _item("refusal", tool["call"], agent, name=tool["name"], times=1, reason=reason)

    def _of_tool(self, agent: Recorded, tool: Recorded) -> Item:
        history, status = self._loaded.history, self._statuses[tool]
        used = tool_use(history, tool, status, plain=self._plain, is_admin=self._access.is_admin)
        if tool.name == TRANSFER and used["status"] == "completed" and isinstance(used["arguments"], dict):
            return _item("handoff", tool.id, agent, to=used["arguments"].get("agent_name"))
        return _item("tool", tool.id, agent, **used)


def _item(kind: str, seq: int, by: Recorded, **more: Any) -> Item:
    return {"kind": kind, "seq": seq, "by": by.name, "path": by.path, **more}


def _said_in(parts: list[dict[str, Any]], kind: str) -> str:
    return "".join(part["content"] for part in parts if part["part_kind"] == kind)


def _says(item: Item, output: Any) -> bool:
    said: Any = item.get("text", item.get("value"))
    with suppress(TypeError, ValueError, RecursionError):
        return bool(said == output or json.loads(said) == output)
    return False
