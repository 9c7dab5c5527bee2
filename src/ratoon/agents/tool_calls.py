"""Runs the tools that one reply calls, and says what the model is told of each."""

import asyncio
import json
from collections.abc import Callable, Sequence

from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.messages import ModelRequestPart, ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition

from ratoon.agents.hooks import Hooks
from ratoon.agents.prompts import as_text
from ratoon.agents.tools import BaseTool
from ratoon.engine.context import Context
from ratoon.errors import NodeFailed, near_misses
from ratoon.values.conversion import Unfit


class ToolCalls:
    """The tool calls of one call of an agent."""

    def __init__(
        self, ctx: Context, tools: dict[str, BaseTool], hooks: Hooks, is_final: Callable[[ToolCallPart], bool]
    ) -> None:
        """`is_final` knows a call of the tool through which the agent gives its output."""
        self._ctx, self._tools, self._hooks, self._is_final = ctx, tools, hooks, is_final
        self.finished: list[ToolReturnPart] = []
        """The results of the latest reply's calls that have finished so far."""

    def definitions(self) -> list[ToolDefinition]:
        return [_definition(tool) for tool in self._tools.values()]

    async def run(self, calls: Sequence[ToolCallPart]) -> list[ModelRequestPart]:
        """All at once. If one fails the others still finish, since they may have acted already."""
        self.finished = []
        if len(calls) == 1:
            return [await self._finish(calls[0])]
        parts: list[ModelRequestPart] = []
        for result in await asyncio.gather(*map(self._finish, calls), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            parts.append(result)
        return parts

    async def _finish(self, call: ToolCallPart) -> ToolReturnPart:
        part = await self._run_tool(call)
        self.finished.append(part)
        return part

    async def _run_tool(self, call: ToolCallPart) -> ToolReturnPart:
        if self._is_final(call):
            return told(call, "Give the final answer by itself, once you have the other tools' results.")
        if (tool := self._tools.get(call.tool_name)) is None:
            return told(call, f"There is no such tool. {near_misses(call.tool_name, self._tools)}")
        try:
            arguments = json.loads(call.args) if isinstance(call.args, str) and call.args.strip() else call.args or {}
            if not isinstance(arguments, dict):
                raise Unfit("they are no JSON object")
            arguments = tool._arguments.as_meant(arguments)
        except (ValueError, RecursionError, Unfit) as error:
            return told(call, f"The arguments cannot be used: {error}.")
        try:
            output = await self._ctx.run_node(tool, arguments, use_sub_branch=True)
        except NodeFailed as error:
            if not error.caused_by((ModelRetry, ToolFailed)):
                raise
            return told(call, error.message)
        return ToolReturnPart(call.tool_name, as_text(output), call.tool_call_id)


def _definition(tool: BaseTool) -> ToolDefinition:
    return ToolDefinition(name=tool.name, description=tool._explained(), parameters_json_schema=tool._arguments.schema)


def told(call: ToolCallPart, what: str) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, what, call.tool_call_id, outcome="failed")
