"""What an agent needs to play an exported thread with no model and no network."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn

from ratoon.agents.agent import Agent, for_one_item
from ratoon.agents.mcp import MCPServer, is_toolset
from ratoon.agents.members import TRANSFER
from ratoon.agents.model_hooks import Outgoing
from ratoon.agents.requests import around_sending, new_text
from ratoon.agents.sendable import mended
from ratoon.agents.tools import BaseTool
from ratoon.engine.call import Call
from ratoon.engine.outcome import Outcome
from ratoon.engine.runnable import Runnable
from ratoon.ledger.recorded import BEFORE_TOOL
from ratoon.nodes.base import policies_of, runnable_of
from ratoon.testing.past import PastCall
from ratoon.values.codec import decode


class _NotSent(Exception):
    def __init__(self, outgoing: Outgoing) -> None:
        self.outgoing = outgoing


async def prompt_of(request: Call, go_on: Callable[[], Awaitable[Outcome]]) -> list[str] | Outcome:
    """Runs a model request up to where it would be sent, and returns the text that it adds to the conversation."""

    async def refuse(call: Call, model: Any, outgoing: Outgoing, send: Any) -> NoReturn:
        raise _NotSent(outgoing)

    token = around_sending.set(refuse)
    try:
        return await go_on()
    except _NotSent as stopped:
        return list(mended(new_text(stopped.outgoing, request)))
    finally:
        around_sending.reset(token)


def without_servers(node: Runnable, record: PastCall | None) -> Runnable:
    """An agent lists an MCP server's tools as it starts. This one is given the names of those that it called."""
    agent = node.source
    if not isinstance(agent, Agent) or not any(map(_is_elsewhere, agent._servers)):
        return node
    if policies_of(agent).parallel_worker and node.start is runnable_of(agent).start:
        return node  # Its items come by here too.
    calls = record.children if record else ()
    names = {each.name for each in calls if each.is_tool}
    names |= {decode(each.input, plain=True)[0] for each in calls if each.name == BEFORE_TOOL}
    served = {name: BaseTool(name, parameters={"type": "object"}) for name in sorted(names - {TRANSFER})}
    copy = for_one_item(agent, _servers=[], tools=served | agent.tools)
    return replace(node, start=runnable_of(copy).start)


def _is_elsewhere(server: MCPServer) -> bool:
    inner = server._server
    while hasattr(inner, "wrapped"):
        inner = inner.wrapped
    return not is_toolset(inner) or type(inner).__module__ == "pydantic_ai.mcp"
