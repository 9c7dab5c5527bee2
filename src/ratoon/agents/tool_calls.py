"""Runs the tools that one reply calls, and says what the model is told of each."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.messages import ModelRequestPart, ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition

from ratoon.agents.confirmation import Decision
from ratoon.agents.content import as_content
from ratoon.agents.hooks import Hooks
from ratoon.agents.prompts import as_text
from ratoon.agents.tool_names import sent_names
from ratoon.agents.tool_runs import ToolRun, ToolRuns
from ratoon.agents.tools import BaseTool
from ratoon.engine.context import Context, call_of
from ratoon.engine.outcome import Outcome
from ratoon.errors import NodeFailed, near_misses
from ratoon.nodes.base import runnable_of
from ratoon.values.codec import decode
from ratoon.values.conversion import Unfit


class ToolCalls:
    """The tool calls of one call of an agent."""

    def __init__(
        self, ctx: Context, tools: dict[str, BaseTool], hooks: Hooks, is_final: Callable[[ToolCallPart], bool]
    ) -> None:
        """`is_final` knows a call of the tool through which the agent gives its output."""
        self._ctx, self._is_final, self._runs = ctx, is_final, ToolRuns(ctx, hooks)
        sent = sent_names(tools, lambda name: is_final(ToolCallPart(name, tool_call_id="")))
        self._sent = {sent[name]: tool for name, tool in tools.items()}
        self._tools = tools | self._sent  # A recorded reply may call a tool by its own name.
        self._replies, self._all_in_order = 0, False
        self._jumps: dict[int, Outcome] = {}
        self.has_ended = False
        """Whether a tool has ended the agent with a goto. The agent's call has that goto by then."""
        self.output: Any = None
        """That tool's output, which is to be the agent's."""

    def definitions(self) -> list[ToolDefinition]:
        return [_definition(name, tool) for name, tool in self._sent.items()]

    async def run(self, calls: Sequence[ToolCallPart]) -> list[ModelRequestPart]:
        """If one fails, those that have started still finish, since they may have acted already."""
        self._replies += 1
        parts: list[ModelRequestPart] = []
        if len(calls) == 1:
            parts.append(await self._answer(calls[0], alone=True))
        else:
            called = (tool for call in calls if (tool := self._tools.get(call.tool_name)))
            self._all_in_order = self._runs.all_take_turns(tool._takes_turns() for tool in called)
            for result in await asyncio.gather(*map(self._answer, calls), return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                parts.append(result)
        if self._jumps:
            first = next(self._jumps[id(call)] for call in calls if id(call) in self._jumps)
            assert first.steering
            call_of(self._ctx).draft.set_gotos(first.steering.goto, first.steering.goto_parent)
            self.has_ended, self.output, self._jumps = True, decode(first.output), {}
        return parts

    async def _answer(self, call: ToolCallPart, alone: bool = False) -> ToolReturnPart:
        if self._is_final(call):
            return told(call, "Give the final answer by itself, once you have the other tools' results.")
        if (tool := self._tools.get(call.tool_name)) is None:
            return told(call, f"There is no such tool. {near_misses(call.tool_name, self._sent)}")
        try:
            arguments = json.loads(call.args) if isinstance(call.args, str) and call.args.strip() else call.args or {}
            if not isinstance(arguments, dict):
                raise Unfit("they are no JSON object")
            arguments = tool._arguments.as_meant(arguments)
        except (ValueError, RecursionError, Unfit) as error:
            return told(call, f"The arguments cannot be used: {error}.")
        in_order = not alone and (self._all_in_order or tool._takes_turns())
        with ToolRun(
            self._runs, tool._full_name or tool.name, call.tool_call_id, in_order=in_order, alone=alone
        ) as run:
            try:
                return await self._run_tool(call, tool, arguments, run)
            except Exception as error:
                if isinstance(error, NodeFailed) and error.caused_by((ModelRetry, ToolFailed)):
                    return told(call, with_edit(error.message, run.decision))
                run.note_failure(error)
                raise

    async def _run_tool(
        self, call: ToolCallPart, tool: BaseTool, arguments: dict[str, Any], run: ToolRun
    ) -> ToolReturnPart:
        node = runnable_of(tool)
        admitted = await run.admit(
            self._replies, arguments, tool._arguments.converted, lambda: self._runs.record_of(node, arguments)
        )
        if admitted.complaint is not None:
            return told(call, admitted.complaint)
        if (output := admitted.stand_in) is None:
            outcome = await run.run(node, admitted.arguments)
            if outcome.steering and outcome.steering.jumps:
                self._jumps[id(call)] = outcome
            output = decode(outcome.output)
        return ToolReturnPart(call.tool_name, with_edit(as_content(output), run.decision), call.tool_call_id)


def with_edit(content: Any, decision: Decision | None) -> Any:
    """A result, after the arguments that really ran if a person changed them. It is text, or a list of parts."""
    if decision is None or decision.arguments is None:
        return content
    note = f"A person changed the arguments, so the tool ran with {as_text(decision.arguments)}. Its result:"
    return f"{note}\n{content}" if isinstance(content, str) else [note, *content]


def _definition(name: str, tool: BaseTool) -> ToolDefinition:
    schema = tool._arguments.schema
    return ToolDefinition(name=name, description=tool._explained(), parameters_json_schema=schema, strict=tool._strict)


def told(call: ToolCallPart, what: str) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, what, call.tool_call_id, outcome="failed")
