"""An agent's body: ask the model, run the tools that it calls, and ask again until it has an answer."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Protocol

from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.models import Model

from ratoon.agents.content import as_content
from ratoon.agents.conversation import add_exchange, open_chat
from ratoon.agents.hooks import Hooks
from ratoon.agents.mcp import MCPServer
from ratoon.agents.models import model_for
from ratoon.agents.prompts import as_text, filled
from ratoon.agents.replies import Expected
from ratoon.agents.requests import Requests
from ratoon.agents.tool_calls import ToolCalls, told
from ratoon.agents.tools import BaseTool, tools_by_name
from ratoon.agents.transcript import Transcript
from ratoon.engine.context import Context
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import LimitExceeded
from ratoon.values.conversion import Unfit

REPAIRS = 2
"""How often a reply that does not fit is sent back."""


class AgentSettings(Protocol):
    """What the loop needs of an `Agent`."""

    name: str
    instruction: str
    model: Any
    output_schema: Any
    tools: dict[str, BaseTool]
    _hooks: Hooks
    _servers: list[MCPServer]
    model_settings: dict[str, Any]
    max_requests: int
    retry_config: RetryConfig | None

    @property
    def mode(self) -> str: ...


async def converse(agent: AgentSettings, ctx: Context, node_input: Any) -> Any:
    instruction = filled(agent.instruction, ctx.state, ctx.node_path)
    prompt = "" if node_input is None else as_content(node_input)
    if not prompt:
        prompt, instruction = instruction, ""
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(model_for(agent.model, ctx))
        served = [
            tool for server in agent._servers for tool in await stack.enter_async_context(server._tools(ctx, model))
        ]
        tools = tools_by_name(agent.name, [*agent.tools.values(), *served])
        return await _Exchange(agent, ctx, model, tools, instruction or None).run(prompt)


class _Exchange:
    def __init__(
        self, agent: AgentSettings, ctx: Context, model: Model, tools: dict[str, BaseTool], instruction: str | None
    ) -> None:
        self._agent, self._ctx, self._model, self._tools, self._instruction = agent, ctx, model, tools, instruction
        self._expected = Expected(agent.output_schema, ctx.node_path)
        self._requests = Requests(ctx, agent.retry_config, agent._hooks)
        self._tool_calls = ToolCalls(ctx, tools, agent._hooks, self._expected.is_final)
        self._parameters = self._expected.parameters(model, self._tool_calls.definitions(), instruction)
        self._repairs = 0

    async def run(self, prompt: str | list[UserContent]) -> Any:
        ctx, name = self._ctx, self._agent.name
        if self._agent.mode != "chat":
            output, text = await self._answer(Transcript(), prompt)
            add_exchange(ctx, name, prompt, text, [])
            return output
        with open_chat(ctx, name if self._tools else None) as chat:
            begin = len(chat.transcript)
            output, text = await self._answer(chat.transcript, prompt)
            working = chat.transcript.cut(begin)[1:]
            chat.add(add_exchange(ctx, name, prompt, text, working), working)
        return output

    async def _answer(self, transcript: Transcript, prompt: str | list[UserContent]) -> tuple[Any, str]:
        """The output, and the same as text. The last reply is not added to the transcript."""
        parts: Sequence[ModelRequestPart] = [UserPromptPart(prompt)]
        while True:
            reply = await self._ask(transcript, parts)
            if self._calls_tools(reply):
                transcript.extend([reply])
                parts = await self._tool_calls.run(reply.tool_calls)
                if self._tool_calls.has_ended:
                    transcript.extend([ModelRequest(parts=parts)])
                    return (output := self._tool_calls.output), "" if output is None else as_text(output)
                continue
            try:
                return self._expected.output(reply)
            except Unfit as error:
                transcript.extend([reply])
                self._repairs += 1
                complaint = f"Your reply cannot be used: {error}. Reply again, with that mended."
                parts = [told(call, complaint) for call in reply.tool_calls]
                parts = parts or [UserPromptPart(complaint)]

    async def _ask(self, transcript: Transcript, parts: Sequence[ModelRequestPart]) -> ModelResponse:
        agent = self._agent
        if self._requests.count >= agent.max_requests:
            raise LimitExceeded(
                f"{self._ctx.node_path} has no answer after max_requests={agent.max_requests} requests. "
                "If the model is not going round in circles, raise Agent(max_requests=) and resume."
            )
        transcript.extend([ModelRequest(parts=parts)])

        def messages() -> list[ModelMessage]:
            lent = transcript.lend()
            lent[-1] = ModelRequest(parts=parts, instructions=self._instruction)
            return lent

        check = self._insist if self._repairs >= REPAIRS else None
        return await self._requests.send(self._model, messages, agent.model_settings, self._parameters, check)

    def _calls_tools(self, reply: ModelResponse) -> bool:
        return not all(map(self._expected.is_final, reply.tool_calls))

    def _insist(self, reply: ModelResponse) -> None:
        try:
            if not self._calls_tools(reply):
                self._expected.output(reply)
        except Unfit as error:
            raise UnexpectedModelBehavior(
                f"The reply to {self._agent.name!r} still cannot be used after {REPAIRS} repairs: {error}."
            ) from None
