"""The tools of a pydantic-ai toolset as ratoon's. An MCP server's are among them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic_ai import RunContext, RunUsage, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from ratoon.agents.approvals import as_approved, before_the_rules, marking_allowed
from ratoon.agents.arguments import Arguments
from ratoon.agents.confirmation import arguments_after, is_confirmation, is_question
from ratoon.agents.keys import hiding
from ratoon.agents.their_tools import arguments_of, takes_context, tool_takes_deps, toolset_takes_deps, validate
from ratoon.agents.tool_names import plain_name
from ratoon.agents.tool_runs import current_run
from ratoon.agents.tools import BaseTool, refusal
from ratoon.agents.unknown_outcomes import failing_if_unknown
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import hold_back_tool


@asynccontextmanager
async def opened(
    toolset: AbstractToolset[Any], ctx: Context, model: Model, prefix: str, keys: Sequence[str]
) -> AsyncIterator[list["ToolOfToolset"]]:
    """`keys` are kept out of errors."""
    theirs = RunContext(deps=ctx.deps if toolset_takes_deps(toolset) else ctx, model=model, usage=RunUsage())
    async with AsyncExitStack() as stack:
        with hiding(keys):
            toolset = await toolset.for_run(theirs)
            await stack.enter_async_context(toolset)
            toolset = marking_allowed(await toolset.for_run_step(theirs))
            listed = await toolset.get_tools(theirs)
        yield [ToolOfToolset(toolset, name, tool, theirs, prefix, keys) for name, tool in listed.items()]


class ToolOfToolset(BaseTool):
    def __init__(
        self,
        toolset: AbstractToolset[Any],
        name: str,
        tool: ToolsetTool[Any],
        theirs: RunContext[Any],
        prefix: str,
        keys: Sequence[str],
    ) -> None:
        described = tool.tool_def
        super().__init__(
            plain_name(prefix + name),
            described.description,
            require_confirmation=described.kind == "unapproved",
            parallel=not (described.sequential or takes_context(tool)),
        )
        self._toolset, self._tool, self._theirs, self._keys = toolset, tool, theirs, keys
        self.their_name, self._full_name, self._strict = name, prefix + name, described.strict

    @cached_property
    def _arguments(self) -> Arguments:
        return arguments_of(self._tool)

    async def run(self, ctx: Context, node_input: Any) -> Any:
        """A toolset says by an exception that it needs approval. It is not asked again once it has said so."""
        call, run, arguments = call_of(ctx), current_run.get(), node_input or {}
        deps = ctx.deps if tool_takes_deps(self._tool, not isinstance(self._theirs.deps, Context)) else ctx
        theirs = replace(self._theirs, deps=deps, tool_name=self.their_name, tool_call_id=run.call_id if run else None)
        earlier = call.record.children if call.record else ()
        has_asked = any(is_confirmation(each, self.name) for each in earlier)
        theirs = await before_the_rules(call, self._toolset, theirs)
        if not has_asked and (earlier or not self.require_confirmation):
            try:
                return await self._result(ctx, arguments, theirs)
            except ApprovalRequired:
                pass
        decision = await self._confirm(call, arguments)
        if not decision.approved:
            return refusal(decision)
        return await self._result(ctx, arguments_after(decision, arguments), as_approved(theirs))

    async def _result(self, ctx: Context, arguments: dict[str, Any], theirs: RunContext[Any]) -> Any:
        call, question = call_of(ctx), f"What is the result of the tool {self.name}?"
        is_deferred = call.record and any(is_question(each, question) for each in call.record.children)
        if not is_deferred and self._tool.tool_def.kind != "external":
            await hold_back_tool(call)
            try:
                with hiding(self._keys), failing_if_unknown():
                    validated = await validate(self._tool, arguments, theirs)
                    return _for_model(await self._toolset.call_tool(self.their_name, validated, theirs, self._tool))
            except CallDeferred:
                pass
        return await ctx.ask(question, payload=arguments, to=self.to)


def _for_model(result: Any) -> Any:
    """The metadata of a `ToolReturn` is not for models."""
    if not isinstance(result, ToolReturn):
        return result
    value, more = result.return_value, result.content
    if not more:
        return value
    return [*(value if isinstance(value, list) else [value]), *([more] if isinstance(more, str) else more)]
