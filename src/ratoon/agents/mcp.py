"""The tools of an MCP server."""

import os
import re
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from ratoon.agents.models import needs_extra, per_loop
from ratoon.agents.tools import BaseTool
from ratoon.core.errors import UsageError, near_misses
from ratoon.runtime.context import Context


class MCPServer:
    """In an agent's `tools`, it stands for all of the server's::

        MCPServer("https://example.com/mcp", headers={"Authorization": "Bearer ..."})
        MCPServer(["python", "server.py"], require_confirmation=["delete_file"])

    A list is a command that speaks MCP on its standard streams. `server` may also be a pydantic-ai
    `MCPToolset`. `prefix` goes before each tool's name, and `require_confirmation` is for all tools or those named.
    """

    def __init__(
        self,
        server: Any,
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        require_confirmation: bool | Collection[str] = False,
    ) -> None:
        is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        is_command = isinstance(server, list | tuple) and len(server) > 0
        if not (is_url or is_command or is_mcp(server)):
            raise UsageError(f'MCPServer takes a URL or a command such as ["python", "server.py"], not {server!r}.')
        if (headers and not is_url) or (env and not is_command):
            raise UsageError("An MCPServer takes headers= with a URL, and env= with a command.")
        if isinstance(require_confirmation, str):
            raise UsageError(f"require_confirmation is a bool or a list of names: [{require_confirmation!r}].")
        self._server, self._headers, self._env = server, headers, env
        self._prefix, self._confirmed = prefix, require_confirmation

    @asynccontextmanager
    async def tools(self) -> AsyncIterator[Sequence[BaseTool]]:
        """Agents that run at the same time share one connection, and the last to leave closes it."""
        toolset = per_loop(self, self._toolset)
        async with toolset:
            listed = await toolset.list_tools()
            names = [each.name for each in listed]
            confirmed = (names if self._confirmed else ()) if isinstance(self._confirmed, bool) else self._confirmed
            if unknown := [name for name in confirmed if name not in names]:
                raise UsageError(f"The MCP server has no tool {unknown[0]!r}. {near_misses(unknown[0], names)}")
            yield [_MCPTool(toolset, each, self._prefix, each.name in confirmed) for each in listed]

    def _toolset(self) -> Any:
        if is_mcp(self._server):
            return self._server
        with needs_extra("mcp", "An MCP server"):
            from fastmcp.client.transports import StdioTransport
            from pydantic_ai.mcp import MCPToolset
        if isinstance(self._server, str):
            return MCPToolset(self._server, headers=dict(self._headers) if self._headers else None)
        command, *arguments = map(os.fspath, self._server)
        return MCPToolset(StdioTransport(command, arguments, env=dict(self._env or {}) or None, keep_alive=False))


class _MCPTool(BaseTool):
    def __init__(self, toolset: Any, listed: Any, prefix: str, confirmed: bool) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)[:64]
        schema = listed.model_dump(by_alias=True)["inputSchema"]
        super().__init__(name, listed.description, parameters=schema, require_confirmation=confirmed)
        self._toolset, self._remote_name = toolset, listed.name

    async def call(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        return await self._toolset.direct_call_tool(self._remote_name, arguments)


def is_mcp(given: object) -> bool:
    return isinstance(given, (MCPServer, getattr(sys.modules.get("pydantic_ai.mcp"), "MCPToolset", ())))
