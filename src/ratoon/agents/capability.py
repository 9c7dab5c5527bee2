"""How a pydantic-ai agent's own loop is recorded: its model and its toolset are wrapped for the run.

pydantic-ai's `durable_exec` hook must be given when an agent is built, and these can be added to any agent.
A tool that waits for a person simply stays suspended, so pydantic-ai sees no error and cancels no sibling.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydantic_ai
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import AbstractToolset

from ratoon.agents.adopted_tools import RecordedTools
from ratoon.agents.agent import ModelNode
from ratoon.agents.approvals import Approvals, marking_allowed
from ratoon.agents.content import as_content
from ratoon.agents.conversation import Viewer
from ratoon.agents.deps import DepsWatch
from ratoon.agents.dialogue import Dialogue
from ratoon.agents.hooks import Hooks
from ratoon.agents.models import model_for
from ratoon.agents.openings import open_chat
from ratoon.agents.requests import Requests
from ratoon.agents.sizes import as_words
from ratoon.engine.context import Context, is_context
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import NodeFailed

_FALLS_BACK_ON: tuple[Any, ...] = (
    exceptions.OutputTokenLimitExceeded,
    exceptions.ContentFilterError,
    exceptions.ModelContextWindowExceededError,
    exceptions.ModelRateLimitError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelAPIError,
)
"""A failed request is shown to the agent as one of these, alike on replay, so that its own ModelFallback can act."""


async def run_recorded(
    agent: Any,
    name: str,
    deps: Any,
    retry_config: RetryConfig | None,
    ctx: Context,
    node_input: Any,
    node: ModelNode[Any],
    hooks: Hooks,
    to: str | None,
) -> Any:
    pydantic_ai.BANNER_ENABLED = False  # The banner also starts a version check over the network.
    prompt = None if node_input is None else as_content(node_input)
    requests, watch = Requests(ctx, retry_config, hooks), DepsWatch(node, deps)
    viewer = Viewer(frozenset([name]), has_tools=True) if node._chats(ctx) else None
    if viewer:
        await open_chat(ctx, prompt or "", hooks)
    if is_context(agent.deps_type):
        deps = ctx
    elif deps is None and agent.deps_type not in (object, type(None)):
        deps = ctx.deps  # These are the whole app's, and any node may change them, so they are not watched.
    with Dialogue(requests, viewer, node.history, prompt or "") as dialogue:
        async with model_for(agent.model, ctx) as model, _failing_as_its_request():
            result = await agent.run(
                prompt,
                model=model,
                deps=deps,
                capabilities=[_Recording(requests, Approvals(requests, to), watch, dialogue)],
                infer_name=False,
            )
        watch.check()
        if viewer:
            dialogue.finish(as_words(as_content(result.output)), _working(result.new_messages()))
    return result.output


def _working(messages: list[ModelMessage]) -> list[ModelMessage]:
    """What came between the prompt and the last reply."""
    replies = [at for at, message in enumerate(messages) if isinstance(message, ModelResponse)]
    between = messages[replies[0] : replies[-1]] if replies else []
    return [each if isinstance(each, ModelResponse) else ModelRequest(parts=each.parts) for each in between]


@asynccontextmanager
async def _failing_as_its_request() -> AsyncGenerator[None]:
    try:
        yield
    except (*_FALLS_BACK_ON, exceptions.FallbackExceptionGroup) as error:
        last = error.exceptions[-1] if isinstance(error, BaseExceptionGroup) else error
        if isinstance(failed := last.__cause__, NodeFailed):
            raise failed from failed.__cause__
        raise


@dataclass
class _Recording(AbstractCapability[Any]):
    requests: Requests
    approvals: Approvals
    watch: DepsWatch
    dialogue: Dialogue

    def get_wrapper_model(self, model: Model) -> Model:
        return _RecordedModel(model, self.dialogue, self.requests)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return RecordedTools(marking_allowed(toolset), self.requests.ctx, self.approvals, self.watch)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        agent, results = self.requests.ctx, DeferredToolResults()

        async def approve(call: ToolCallPart) -> None:
            results.approvals[call.tool_call_id] = await self.approvals.approve(call)

        async def supply(call: ToolCallPart) -> None:
            message = f"What is the result of the tool {call.tool_name}?"
            results.calls[call.tool_call_id] = await agent.ask(
                message, payload=call.args_as_dict(), to=self.approvals.to
            )

        await asyncio.gather(*map(approve, requests.approvals), *map(supply, requests.calls))
        return results


def _is_an_answer(reply: ModelResponse, parameters: ModelRequestParameters) -> bool:
    """Whether it calls no tool but that for the output."""
    outputs = {tool.name for tool in parameters.output_tools}
    return all(call.tool_name in outputs for call in reply.tool_calls)


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, dialogue: Dialogue, requests: Requests) -> None:
        super().__init__(wrapped)
        self._dialogue, self._requests = dialogue, requests

    async def request(
        self, messages: list[ModelMessage], model_settings: Any, model_request_parameters: ModelRequestParameters
    ) -> ModelResponse:
        if self._requests.last_reply and _is_an_answer(self._requests.last_reply, model_request_parameters):
            self._requests.send_back()  # Or the agent would not ask again.
        lent = partial(deepcopy, messages) if self._dialogue.hooks.before_model else messages.copy
        try:
            return await self._dialogue.send(
                self.wrapped, lent, model_settings, model_request_parameters, is_judged_later=True
            )
        except NodeFailed as failed:
            if kind := next((cls for cls in _FALLS_BACK_ON if failed.caused_by(cls)), None):
                is_providers = issubclass(kind, exceptions.ModelAPIError)
                raise kind(*[self.model_name] * is_providers, failed.message) from failed
            raise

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
