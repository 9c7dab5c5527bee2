"""The thread's messages. They are state under a key of ratoon's own, so they flow, merge and replay as state does.

An agent adds one entry when it finishes. One that fails or is cancelled adds none, so a history never ends
in a tool call without its result.
"""

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    UserPromptPart,
)

from ratoon.engine.context import Context
from ratoon.ledger.writes import MESSAGES


def earlier_messages(ctx: Context, agent: str | None) -> list[ModelMessage]:
    """Those on this branch and its ancestors. Tool calls are shown only to the agent that made them."""
    messages: list[ModelMessage] = []
    for branch, speaker, prompt, reply, working in ctx.state.get(MESSAGES, ()):
        if ctx.is_within(branch):
            messages.append(ModelRequest(parts=[UserPromptPart(prompt)]))
            if working and speaker == agent:
                messages += ModelMessagesTypeAdapter.validate_json(working)
            messages.append(ModelResponse(parts=[TextPart(reply or "(no reply)")]))
    return messages


def add_exchange(ctx: Context, agent: str, prompt: str, reply: str, working: list[ModelMessage]) -> None:
    """`working` is what came between the prompt and the reply."""
    between = ModelMessagesTypeAdapter.dump_json(working, exclude_none=True) if working else None
    ctx.state[MESSAGES] = [[ctx.branch, agent, prompt, reply, between]]
