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
from ratoon.agents.deps import DepsWatch
from ratoon.agents.tools import tool_runnable
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import hold_back_tool
from ratoon.engine.runnable import Runnable
from ratoon.nodes.base import BaseNode
from ratoon.values.json.outward import has_fields, jsonable

_RETURN = TypeAdapter(ToolReturn)
_SIGNALS: dict[str, type[Exception]] = {
    cls.__name__: cls for cls in (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)
}
"""Exceptions that are a tool's way of answering. They are recorded as its result, and raised again from that."""


@dataclass
class RecordedTools(WrapperToolset[Any]):
    agent: Context
    approvals: Approvals
    watch: DepsWatch

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        async def call(own: Context) -> Any:
            tools_own = replace(ctx, deps=own) if ctx.deps is self.agent else ctx
            tools_own = await before_the_rules(call_of(own), self.wrapped, tools_own)
            return await self.wrapped.call_tool(name, tool_args, tools_own, tool)

        # As the model sent them: validation may add defaults that differ each time, such as a new id.
        sent = [part for part in ctx.messages[-1].parts if isinstance(part, ToolCallPart)] if ctx.messages else []
        arguments = next((part.args_as_dict() for part in sent if part.tool_call_id == ctx.tool_call_id), tool_args)
        ctx = replace(ctx, tool_call_approved=self.approvals.is_approved(name, arguments, ctx))
        given = [arguments, ctx.tool_call_id, ctx.tool_call_approved]
        recorded = await self.agent.run_node(_ToolCall(name, call, self.watch), given, use_sub_branch=True)
        if call_of(self.agent).execution.on_divergence == "fail":
            self.watch.note(name, recorded)
        if "raised" in recorded:
            raise _SIGNALS[recorded["raised"]](recorded["with"])
        returned = _RETURN.validate_python(recorded["returned"])
        return returned if recorded["whole"] else returned.return_value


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
        return {"returned": _RETURN.dump_python(shown, mode="json", fallback=jsonable), "whole": whole}


def _by_class_rules(value: Any) -> Any:
    """The app's objects as JSON. pydantic-ai's own, such as images, stay for it to send as files."""
    if isinstance(value, dict):
        return {key: _by_class_rules(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_by_class_rules, value))
    is_theirs = any(base.__module__.startswith("pydantic_ai.") for base in type(value).__mro__)
    return jsonable(value) if has_fields(value) and not is_theirs else value
