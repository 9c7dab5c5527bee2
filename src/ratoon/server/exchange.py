"""One call of an agent as an exchange with its model: each request, and what became of the tool calls in its reply."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ratoon.ledger.conversation import is_tool_call
from ratoon.ledger.history import History
from ratoon.ledger.recorded import BEFORE_TOOL, MODEL_REQUEST, Recorded
from ratoon.ledger.resets import every_child
from ratoon.ledger.tree import CallStatus, call_statuses, turn_of
from ratoon.ledger.veils import is_veiled
from ratoon.values.codec import NONE
from ratoon.values.json.outward import jsonable, readable


def exchange_of(history: History, agent: Recorded, *, plain: bool, is_admin: bool) -> list[dict[str, Any]]:
    statuses = call_statuses(turn_of(history, agent))
    rounds = rounds_of(history, every_child(agent), statuses, plain=plain, is_admin=is_admin)
    if rounds and rounds[0]["sent"] is None:
        rounds[0]["input"] = jsonable(readable(history.input_of(agent), plain=plain))
    return rounds


def rounds_of(
    history: History, children: Iterable[Recorded], statuses: dict[Recorded, CallStatus], *, plain: bool, is_admin: bool
) -> list[dict[str, Any]]:
    rounds: list[dict[str, Any]] = []
    for child in children:
        if is_veiled(child):
            return []
        if child.name == MODEL_REQUEST and not is_tool_call(child):
            if rounds:
                rounds[-1]["not_run"] = _not_run(rounds[-1])
            rounds.append(_request(child, statuses[child], is_admin))
        elif rounds and child.name == BEFORE_TOOL:
            rounds[-1]["tools"] += _stopped_by_hook(child, statuses[child], plain)
        elif rounds and is_tool_call(child) and not child.built_in:
            used = tool_use(history, child, statuses[child], plain=plain, is_admin=is_admin)
            rounds[-1]["tools"].append({"call": child.id, **used, "by_hook": False})
    return rounds


def tool_use(history: History, tool: Recorded, status: CallStatus, *, plain: bool, is_admin: bool) -> dict[str, Any]:
    output = tool.undo_call.start.input if tool.undo_call else tool.output
    arguments, result = (jsonable(readable(blob or NONE, plain=plain)) for blob in (history.input_of(tool), output))
    error = tool.failure and (tool.failure.message if is_admin else tool.failure.error_type)
    match arguments, result:  # A pydantic-ai tool's come with more.
        case [dict(), str(), *_], {"returned": {"return_value": result}}:
            pass
        case [dict(), str(), *_], {"raised": str(), "with": told}:
            result, status, error = None, "failed", told if isinstance(told, str) else "It waited for an answer."
    arguments = arguments[0] if isinstance(arguments, list) and arguments else arguments
    return {"name": tool.name, "arguments": arguments, "result": result, "status": status, "error": error}


def _request(call: Recorded, status: CallStatus, is_admin: bool) -> dict[str, Any]:
    sent: Any
    reply: Any
    match readable(call.output or NONE, plain=True):
        case {"sent": list(sent), "reply": {"parts": list()} as reply}:
            pass
        case _:  # The name is not reserved, so a user's node may have it too.
            sent = reply = None
    error = (failure := call.failure) and failure.error_type + (f": {failure.message}" if is_admin else "")
    shown = {"sent": jsonable(sent), "input": None, "reply": jsonable(reply), "error": error}
    return {"call": call.id, "status": status, **shown, "tools": [], "not_run": {}}


def _stopped_by_hook(hook: Recorded, status: CallStatus, plain: bool) -> list[dict[str, Any]]:
    match readable(hook.start.input or NONE, plain=plain), readable(hook.output or NONE, plain=plain):
        case [_, _, str(name), arguments], dict(said) if "complaint" in said or "stand_in" in said:
            told = {"result": jsonable(said.get("stand_in")), "error": said.get("complaint"), "by_hook": True}
            return [{"call": hook.id, "name": name, "arguments": jsonable(arguments), "status": status, **told}]
    return []


def _not_run(request: dict[str, Any]) -> dict[str, int]:
    """By name, how many of a reply's calls the agent passed over, as it does for an unknown tool or unfit arguments."""
    parts = request["reply"]["parts"] if request["reply"] else ()
    asked = Counter(part["tool_name"] for part in parts if part["part_kind"] == "tool-call")
    made = Counter(tool["name"] for tool in request["tools"])
    # A tool that a model knows by another name is on both sides, and then names prove nothing.
    return {} if made - asked else dict(asked - made)
