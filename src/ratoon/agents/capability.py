"""How a pydantic-ai agent's own loop is recorded: its model and its toolset are wrapped for the run.

pydantic-ai's `durable_exec` hook must be given when an agent is built, and these can be added to any agent.
A tool that waits for a person simply stays suspended, so pydantic-ai sees no error and cancels no sibling.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import pydantic_ai
from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset

from ratoon.agents.approvals import Approvals, before_the_rules, marking_allowed
from ratoon.agents.conversation import add_exchange
from ratoon.agents.deps import DepsWatch
from ratoon.agents.hooks import Hooks
from ratoon.agents.models import model_for
from ratoon.agents.prompts import as_text
from ratoon.agents.requests import Requests
from ratoon.agents.tools import tool_runnable
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import hold_back_tool
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.runnable import Runnable
from ratoon.nodes.base import BaseNode
from ratoon.values.json.outward import has_fields, jsonable

_RETURN = TypeAdapter(ToolReturn)
_SIGNALS: dict[str, type[Exception]] = {
    cls.__name__: cls for cls in (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)
}
"""Exceptions that are a tool's way of answering. They are recorded as its result, and raised again from that."""


async def run_recorded(
    agent: Any, name: str, deps: Any, retry_config: RetryConfig | None, ctx: Context, node_input: Any, node: object
) -> Any:
    pydantic_ai.BANNER_ENABLED = False  # The banner also starts a version check over the network.
    prompt = None if node_input is None else as_text(node_input)
    requests, watch = Requests(ctx, retry_config, Hooks()), DepsWatch(node, deps)
    async with model_for(agent.model, ctx) as model:
        result = await agent.run(
            prompt,
            model=model,
            deps=ctx if agent.deps_type is Context else deps,
            capabilities=[_Recording(requests, Approvals(requests), watch)],
            infer_name=False,
        )
    watch.check()
    if prompt:
        add_exchange(ctx, name, prompt, as_text(result.output), [])
    return result.output


@dataclass
class _Recording(AbstractCapability[Any]):
    requests: Requests
    approvals: Approvals
    watch: DepsWatch

    def get_wrapper_model(self, model: Model) -> Model:
        return _RecordedModel(model, self.requests)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _RecordedTools(marking_allowed(toolset), self.requests.ctx, self.approvals, self.watch)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        agent, results = self.requests.ctx, DeferredToolResults()

        async def approve(call: ToolCallPart) -> None:
            results.approvals[call.tool_call_id] = await self.approvals.approve(call)

        async def supply(call: ToolCallPart) -> None:
            message = f"What is the result of the tool {call.tool_name}?"
            results.calls[call.tool_call_id] = await agent.ask(message, payload=call.args_as_dict())

        await asyncio.gather(*map(approve, requests.approvals), *map(supply, requests.calls))
        return results


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, requests: Requests) -> None:
        super().__init__(wrapped)
        self._requests = requests

    async def request(
        self, messages: list[ModelMessage], model_settings: Any, model_request_parameters: ModelRequestParameters
    ) -> ModelResponse:
        return await self._requests.send(self.wrapped, messages.copy, model_settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: Any,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        reply = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(reply, model_request_parameters=model_request_parameters, replay_events=True)


@dataclass
class _RecordedTools(WrapperToolset[Any]):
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
