"""How the tool calls of a pydantic-ai agent are recorded."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import WrapperToolset

from ratoon.agents.approvals import Approvals, before_the_rules
from ratoon.agents.confirmation import arguments_after
from ratoon.agents.content import as_content
from ratoon.agents.deps import DepsWatch
from ratoon.agents.finished_work import Work, stored_result, work_on_record
from ratoon.agents.their_tools import takes_context, validate
from ratoon.agents.tool_calls import with_edit
from ratoon.agents.tool_runs import ToolRun, current_run
from ratoon.agents.tools import tool_runnable
from ratoon.agents.unknown_outcomes import failing_if_unknown
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import hold_back_tool
from ratoon.engine.outcome import Outcome
from ratoon.engine.results import Event, NodeOutput, RequestInput
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode, runnable_of
from ratoon.values.codec import decode
from ratoon.values.json.outward import has_fields, jsonable

TOOL_RETURN = TypeAdapter(ToolReturn)
_SIGNALS: dict[str, type[Exception]] = {
    cls.__name__: cls for cls in (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)
}
"""Exceptions that are a tool's way of answering. They are recorded as its result, and raised again from that."""


@dataclass
class RecordedTools(WrapperToolset[Any]):
    agent: Context
    approvals: Approvals
    watch: DepsWatch

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, Any]:
        tools = await super().get_tools(ctx)
        self.approvals.tools.update(tools)
        return tools

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        # A tool that calls another would wait for its own turn.
        is_inner = (outer := current_run.get()) is not None and outer.runs is self.approvals.runs
        try:
            return await self._answer(name, tool_args, ctx, tool, is_inner)
        except Exception:
            if not is_inner:  # pydantic-ai would cancel the reply's other calls, which may have acted already.
                await self.approvals.runs.all_ended()
            raise

    async def _answer(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any, is_inner: bool
    ) -> Any:
        # As the model sent them: validation may add defaults that differ each time, such as a new id.
        calls = [part for part in ctx.messages[-1].parts if isinstance(part, ToolCallPart)] if ctx.messages else []
        sent = next((part.args_as_dict() for part in calls if part.tool_call_id == ctx.tool_call_id), tool_args)
        called = (takes_context(self.approvals.tools.get(part.tool_name)) for part in calls)
        in_order = ctx.deps is self.agent and (takes_context(tool) or self.approvals.runs.all_take_turns(called))
        with ToolRun(self.approvals.runs, name, ctx.tool_call_id, in_order=in_order, alone=is_inner) as run:
            admitted = await self.approvals.admit(run, sent)
            if admitted.complaint is not None:
                raise ToolFailed(admitted.complaint)
            if admitted.stand_in is not None:
                return _by_class_rules(admitted.stand_in)
            decision = self.approvals.decision_on(ctx.tool_call_id)
            arguments = arguments_after(decision, admitted.arguments)
            ctx = replace(ctx, tool_call_approved=self.approvals.is_approved(name, arguments, ctx))
            recorded = await self._recorded(run, arguments, tool_args if arguments == sent else None, ctx, tool)
        if call_of(self.agent).execution.on_divergence == "fail":
            self.watch.note(name, recorded)
        if "raised" in recorded:
            detail = recorded["with"]
            raise _SIGNALS[recorded["raised"]](with_edit(detail, decision) if isinstance(detail, str) else detail)
        returned = TOOL_RETURN.validate_python(recorded["returned"])
        if decision and decision.arguments is not None:
            returned = replace(returned, return_value=with_edit(as_content(returned.return_value), decision))
        return returned if recorded["whole"] else returned.return_value

    async def _recorded(
        self, run: ToolRun, arguments: dict[str, Any], validated: dict[str, Any] | None, ctx: RunContext[Any], tool: Any
    ) -> dict[str, Any]:
        """`validated` is None if a hook or a person has changed the arguments since pydantic-ai checked them."""

        async def call(own: Context) -> Any:
            running = call_of(own)
            # The search for an undo has to get to the tool's steps.
            is_search = running.execution.is_aside and running.execution.settings.dry_run
            if not is_search and (work := work_on_record(running)):
                result = await run.reviewed_again(running, arguments, work)
            else:
                result = await result_of(own)
                if not run.runs.hooks.after_tool:
                    return result
                scope = running.open_scope()
                rest = Outcome(writes=scope.writes(), read=[*scope.keys_read()])
                work = Work(stored_result(running, result), rest)
                result = await run.reviewed(running, arguments, work, result)
            running.open_scope().read_by_child(work.rest.read, running.cells)
            return result

        async def result_of(own: Context) -> Any:
            theirs = replace(ctx, deps=own) if ctx.deps is self.agent else ctx
            checked = await validate(tool, arguments, theirs) if validated is None else validated
            theirs = await before_the_rules(call_of(own), self.wrapped, theirs)
            with failing_if_unknown():
                result = await self.wrapped.call_tool(run.name, checked, theirs, tool)
            if isinstance(result, NodeOutput | Event | RequestInput):
                raise UsageError(
                    f"The tool {run.name!r} returned a {type(result).__name__}, but a pydantic-ai agent's tool cannot "
                    "steer the graph. Give the tool to ratoon's Agent, or route in a node after this agent. To write "
                    "state or ask, use `ctx.deps` with deps_type=Context."
                )
            return result

        node = runnable_of(_ToolCall(run.name, call, self.watch))
        try:
            outcome = await run.run(node, [arguments, ctx.tool_call_id, ctx.tool_call_approved], reviews_itself=True)
        except Exception as error:
            run.note_failure(error)
            raise
        recorded: dict[str, Any] = decode(outcome.output)
        return recorded


class _ToolCall(BaseNode[dict[str, Any]]):
    def __init__(self, name: str, call: Callable[[Context], Awaitable[Any]], watch: DepsWatch) -> None:
        super().__init__(re.sub(r"[^\w.-]", "_", name))
        self._call, self._watch = call, watch

    def _as_runnable(self) -> Runnable:
        return replace(tool_runnable(super()._as_runnable()), waits_for_lanes=False)

    async def run(self, ctx: Context, node_input: Any) -> dict[str, Any]:
        self._watch.check()
        await hold_back_tool(call_of(ctx))
        before = self._watch.digests()
        return await self._result(ctx) | self._watch.changes_since(before)

    async def _result(self, ctx: Context) -> dict[str, Any]:
        try:
            result = await self._call(ctx)
        except tuple(_SIGNALS.values()) as signal:
            kind = next(name for name, cls in _SIGNALS.items() if isinstance(signal, cls))
            return {"raised": kind, "with": getattr(signal, "message", None) or getattr(signal, "metadata", None)}
        whole = isinstance(result, ToolReturn)
        given = result if whole else ToolReturn(result)
        shown = replace(given, return_value=_by_class_rules(given.return_value))
        return {"returned": TOOL_RETURN.dump_python(shown, mode="json", fallback=jsonable), "whole": whole}


def _by_class_rules(value: Any) -> Any:
    """The app's objects as JSON. pydantic-ai's own, such as images, stay for it to send as files."""
    if isinstance(value, dict):
        return {key: _by_class_rules(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_by_class_rules, value))
    is_theirs = any(base.__module__.startswith("pydantic_ai.") for base in type(value).__mro__)
    return jsonable(value) if has_fields(value) and not is_theirs else value
