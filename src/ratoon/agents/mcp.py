"""The tools of an MCP server."""

import os
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from ratoon.agents.confirmation import checked_role
from ratoon.agents.keys import keys_in
from ratoon.agents.models import needs_extra, per_loop
from ratoon.agents.tools import BaseTool
from ratoon.engine.context import Context
from ratoon.errors import UsageError, near_misses

_SECONDS_TO_START = 120
"""A command such as `npx` may download its server first."""


class MCPServer:
    """In an agent's `tools`, it stands for all of the server's::

        MCPServer("https://example.com/mcp", headers={"Authorization": "Bearer ..."})
        MCPServer(["python", "server.py"], require_confirmation=["delete_file"])

    A list is a command that speaks MCP on its standard streams. `server` may also be a pydantic-ai
    toolset. `prefix` goes before each tool's name, and `require_confirmation` is for all tools or those named.
    `to` is the role that may answer its questions.
    """

    def __init__(
        self,
        server: Any,
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        require_confirmation: bool | Collection[str] = False,
        to: str | None = None,
    ) -> None:
        is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        is_command = isinstance(server, list | tuple) and len(server) > 0
        if not (is_url or is_command or is_toolset(server)):
            raise UsageError(f'MCPServer takes a URL or a command such as ["python", "server.py"], not {server!r}.')
        if (headers and not is_url) or (env and not is_command):
            raise UsageError("An MCPServer takes headers= with a URL, and env= with a command.")
        if isinstance(require_confirmation, str):
            raise UsageError(f"require_confirmation is a bool or a list of names: [{require_confirmation!r}].")
        if checked_role("MCPServer", to) and not (require_confirmation or is_toolset(server)):
            raise UsageError(f"The MCPServer has to={to!r}, but asks nobody. Add `require_confirmation=True`.")
        self._to = to
        self._server, self._headers, self._env = server, headers, env
        self._prefix, self._confirmed = prefix, require_confirmation
        self._keys = list(keys_in(server if is_url else "", headers, env))

    @asynccontextmanager
    async def _tools(self, ctx: Context, model: Any) -> AsyncIterator[Sequence[BaseTool]]:
        """Agents that run at the same time share one connection, and the last to leave closes it."""
        from ratoon.agents.toolsets import opened

        async with opened(per_loop(self, self._toolset), ctx, model, self._prefix, self._keys) as tools:
            names = [tool.their_name for tool in tools]
            confirmed = (names if self._confirmed else ()) if isinstance(self._confirmed, bool) else self._confirmed
            if unknown := [name for name in confirmed if name not in names]:
                raise UsageError(f"The MCP server has no tool {unknown[0]!r}. {near_misses(unknown[0], names)}")
            for tool in tools:
                tool.require_confirmation = tool.require_confirmation or tool.their_name in confirmed
                tool.to = self._to
            yield tools

    def _toolset(self) -> Any:
        from pydantic_ai import FunctionToolset, Tool

        if is_toolset(self._server):
            return FunctionToolset([self._server]) if isinstance(self._server, Tool) else self._server
        with needs_extra("mcp", "An MCP server"):
            from fastmcp.client.transports import StdioTransport
            from pydantic_ai.mcp import MCPToolset
        if isinstance(self._server, str):
            return MCPToolset(self._server, headers=dict(self._headers or {}) or None, init_timeout=_SECONDS_TO_START)
        command, *arguments = map(os.fspath, self._server)
        transport = StdioTransport(command, arguments, env=dict(self._env or {}) or None, keep_alive=False)
        return MCPToolset(transport, init_timeout=_SECONDS_TO_START)


def is_toolset(given: object) -> bool:
    """Whether an `MCPServer` can stand for it: its tools are listed only once the agent runs."""
    theirs = sys.modules.get("pydantic_ai")
    return isinstance(given, (MCPServer, getattr(theirs, "AbstractToolset", ()), getattr(theirs, "Tool", ())))
