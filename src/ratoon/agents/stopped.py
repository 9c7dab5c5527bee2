"""The messages of an agent that was stopped, from what its records said. Every tool call among them has a result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_ai.messages import ModelMessage, ModelRequest, ToolCallPart, ToolReturnPart

from ratoon.agents.adopted_tools import TOOL_RETURN
from ratoon.agents.confirmation import Decision
from ratoon.agents.content import as_content
from ratoon.agents.sending import read_reply
from ratoon.agents.tool_calls import with_edit
from ratoon.errors import UnsupportedValue
from ratoon.values.codec import decode
from ratoon.values.json.outward import readable

_NOT_RUN = "The turn was stopped, and this call did not run."
_NOT_ALLOWED = "The turn was stopped while this call waited for a person's answer."
HELD = "[The call was made. Its result is left out here.]"
_UNKNOWN = "The turn was stopped before this call finished. It may or may not have taken effect."


class _Run(NamedTuple):
    """The record of a tool call."""

    name: str
    given: bytes
    output: bytes | None
    refusal: str | None
    awaits_leave: bool
    answer: Any
    has_acted: bool = False
    """Whether the tool had finished, though `after_tool` had not."""


def messages_until_stop(rounds: Sequence[Any]) -> Iterator[ModelMessage]:
    for stored, runs in rounds:
        reply = read_reply(stored)
        if calls := reply.tool_calls:
            found = _paired(calls, [_Run(*each) for each in runs])
            yield reply
            yield ModelRequest(parts=[_result(call, found.get(at)) for at, call in enumerate(calls)])


def _paired(calls: Sequence[ToolCallPart], runs: list[_Run]) -> dict[int, _Run]:
    """By the call's place. A call whose arguments were unfit has no record, so order alone does not tell."""
    tests: list[Callable[[ToolCallPart, _Run, Any], bool]] = [
        lambda call, run, given: isinstance(given, list) and given[1:2] == [call.tool_call_id],
        lambda call, run, given: run.name == call.tool_name and given == call.args_as_dict(),
        lambda call, run, given: run.name == call.tool_name,
        lambda call, run, given: given == call.args_as_dict(),
    ]
    found: dict[int, _Run] = {}
    # A call of a pydantic-ai agent has a second record once it is approved.
    by_call = {(given[1] if isinstance(given := _given(run), list) else at): run for at, run in enumerate(runs)}
    left = [(run, _given(run)) for run in by_call.values()]
    for fits in tests:
        for at, call in enumerate(calls):
            if at not in found and (pair := next((each for each in left if fits(call, *each)), None)):
                found[at] = left.pop(left.index(pair))[0]
    return found


def _given(run: _Run) -> Any:
    return decode(run.given, plain=True)


def _result(call: ToolCallPart, run: _Run | None) -> ToolReturnPart:
    told = _NOT_RUN if run is None else run.refusal or (_NOT_ALLOWED if run.awaits_leave else _UNKNOWN)
    is_edited = run and isinstance(run.answer, dict) and run.answer.get("approved") is True
    decision = Decision.of(run.answer, _given(run)) if run and is_edited else None
    if run and run.refusal:
        told = with_edit(told, decision)
    elif run and run.has_acted:
        return ToolReturnPart(call.tool_name, with_edit(HELD, decision), call.tool_call_id)
    if run and run.output is not None:
        output = readable(run.output)
        if isinstance(_given(run), list) and "raised" in output:
            told = output["with"] if isinstance(output["with"], str) else _NOT_ALLOWED
        else:
            content: Any = "The call finished, but its result cannot be read."
            with suppress(UnsupportedValue):
                content = as_content(_returned(output) if isinstance(_given(run), list) else output)
            return ToolReturnPart(call.tool_name, with_edit(content, decision), call.tool_call_id)
    return ToolReturnPart(call.tool_name, as_content(told), call.tool_call_id, outcome="failed")


def _returned(output: dict[str, Any]) -> Any:
    return TOOL_RETURN.validate_python(output["returned"]).return_value
