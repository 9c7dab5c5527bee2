"""An agent's body: ask the model, run the tools that it calls, and ask again until it has an answer."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Protocol, cast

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

from ratoon.agents.content import as_content, as_text_apart
from ratoon.agents.conversation import Viewer
from ratoon.agents.dialogue import Dialogue
from ratoon.agents.entries import with_fit_name, with_fit_names
from ratoon.agents.finishing import complaint
from ratoon.agents.history import History
from ratoon.agents.hooks import Hooks, call_hook
from ratoon.agents.mcp import MCPServer
from ratoon.agents.members import TRANSFER, Member, Team
from ratoon.agents.models import model_for
from ratoon.agents.openings import open_chat
from ratoon.agents.prompts import filled
from ratoon.agents.replies import Expected
from ratoon.agents.requests import Requests
from ratoon.agents.sizes import as_words
from ratoon.agents.team import Stint, Transfer, lead, stint_of
from ratoon.agents.tool_calls import ToolCalls, told
from ratoon.agents.tools import BaseTool, tools_by_name
from ratoon.agents.transcript import Transcript
from ratoon.engine.context import Context
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import LimitExceeded, UsageError
from ratoon.values.conversion import Unfit

REPAIRS = 2
"""How often a reply that does not fit is sent back."""
_Prompt = str | list[UserContent] | None
"""None if the agent takes the turn over from another."""


class AgentSettings(Member, Protocol):
    """What the loop needs of an `Agent`."""

    instruction: Any
    model: Any
    output_schema: Any
    history: History
    _hooks: Hooks
    _servers: list[MCPServer]
    model_settings: dict[str, Any]
    retry_config: RetryConfig | None

    def _chats(self, ctx: Context) -> bool: ...
    def _ends_with_text(self, ctx: Context) -> bool: ...


async def converse(agent: AgentSettings, ctx: Context, node_input: Any) -> Any:
    if (stint := stint_of(ctx)) or not agent.sub_agents:
        return await _speak(agent, ctx, node_input, stint)
    return await lead(Team(agent), ctx, node_input, partial(_speak, agent, ctx, node_input))


async def _speak(agent: AgentSettings, ctx: Context, node_input: Any, stint: Stint | None) -> Any:
    files: list[UserContent] = []
    instruction = await _instruction(agent, ctx, files)
    prompt = None if node_input is None else as_content(node_input)
    said = prompt
    if not prompt and not (stint and stint.takes_over):
        prompt, instruction, said = instruction, "", ""  # Users can read the conversation, so it stays out of that.
        if not prompt:
            raise UsageError(f"{ctx.node_path} has neither an input nor an instruction, so it has nothing to send.")
    if files:
        prompt = [*([prompt] if isinstance(prompt, str) else prompt or ()), *files]
    if chats := bool(stint) or agent._chats(ctx):
        await open_chat(ctx, said, agent._hooks)
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(model_for(agent.model, ctx))
        served = [
            tool for server in agent._servers for tool in await stack.enter_async_context(server._tools(ctx, model))
        ]
        transfers = [Transfer(stint.team, ctx, agent.name)] if stint else []
        tools = tools_by_name(agent.name, [*agent.tools.values(), *served, *transfers])
        exchange = _Exchange(agent, ctx, model, tools, instruction or None)
        names = stint.team.names if stint else frozenset([agent.name])
        return await exchange.run(prompt, said, Viewer(names, bool(tools)) if chats else None)


async def _instruction(agent: AgentSettings, ctx: Context, files: list[UserContent]) -> str:
    if isinstance(agent.instruction, str):
        return filled(agent.instruction, ctx.state, ctx.node_path, partial(as_text_apart, files))
    if not isinstance(text := await call_hook(agent.instruction, ctx), str | None):
        raise UsageError(f"The instruction of {ctx.node_path} returned a {type(text).__name__}. Return text or None.")
    return text or ""


class _Exchange:
    def __init__(
        self, agent: AgentSettings, ctx: Context, model: Model, tools: dict[str, BaseTool], instruction: str | None
    ) -> None:
        self._agent, self._ctx, self._model, self._tools, self._instruction = agent, ctx, model, tools, instruction
        self._expected = Expected(agent.output_schema, ctx.node_path)
        self._requests = Requests(ctx, agent.retry_config, agent._hooks, agent._ends_with_text(ctx))
        self._tool_calls = ToolCalls(ctx, tools, agent._hooks, self._expected.is_final)
        self._parameters = self._expected.parameters(model, self._tool_calls.definitions(), instruction)
        self._repairs = 0
        self._handed_to: str | None = None

    async def run(self, prompt: _Prompt, said: _Prompt, viewer: Viewer | None) -> Any:
        """`prompt` is sent, and `said` is kept in the conversation."""
        transcript = Transcript()
        with Dialogue(self._requests, viewer, self._agent.history, said) as self._dialogue:
            output, text = await self._answer(transcript, [UserPromptPart(prompt)] if prompt else [])
            if viewer:
                self._dialogue.finish(text, transcript.lend()[bool(prompt) :], self._handed_to)
        return output

    async def _answer(self, transcript: Transcript, parts: Sequence[ModelRequestPart]) -> tuple[Any, str | None]:
        """The output, and the same as text. The last reply is not added to the transcript."""
        while True:
            reply = await self._ask(transcript, parts)
            if self._calls_tools(reply):
                transcript.extend([with_fit_names(reply)])
                parts = list(map(with_fit_name, await self._tool_calls.run(reply.tool_calls)))
                if self._tool_calls.has_ended:
                    transcript.extend([ModelRequest(parts=parts)])
                    return (output := self._tool_calls.output), "" if output is None else as_words(as_content(output))
                if isinstance(transfer := self._tools.get(TRANSFER), Transfer) and (to := transfer.made(self._ctx)):
                    transcript.extend([ModelRequest(parts=parts)])
                    self._handed_to = to
                    return None, None
                continue
            try:
                return self._expected.output(reply)
            except Unfit as error:
                transcript.extend([reply])
                self._requests.send_back()
                self._repairs += 1
                refusals: list[ModelRequestPart] = [told(call, complaint(error)) for call in reply.tool_calls]
                parts = refusals or [UserPromptPart(complaint(error))]

    async def _ask(self, transcript: Transcript, parts: Sequence[ModelRequestPart]) -> ModelResponse:
        agent = self._agent
        if self._requests.count >= agent.max_requests:
            raise LimitExceeded(
                f"{self._ctx.node_path} has no answer after max_requests={agent.max_requests} requests. "
                "If the model is not going round in circles, raise Agent(max_requests=) and resume."
            )
        transcript.extend([ModelRequest(parts=parts)] if parts else [])

        def messages() -> list[ModelMessage]:
            lent = transcript.lend()
            if parts:
                lent[-1] = ModelRequest(parts=cast(Any, lent[-1].parts), instructions=self._instruction)
            return lent

        check = self._insist if self._repairs >= REPAIRS else None
        return await self._dialogue.send(self._model, messages, agent.model_settings, self._parameters, check)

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
