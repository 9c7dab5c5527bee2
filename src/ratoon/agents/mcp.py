"""The tools of an MCP server."""

import os
import re
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from ratoon.agents.keys import hiding, keys_in
from ratoon.agents.models import needs_extra, per_loop
from ratoon.agents.tools import BaseTool
from ratoon.engine.context import Context
from ratoon.errors import UsageError, near_misses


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
        self._keys = list(keys_in(server if is_url else "", headers, env))

    @asynccontextmanager
    async def _tools(self) -> AsyncIterator[Sequence[BaseTool]]:
        """Agents that run at the same time share one connection, and the last to leave closes it."""
        toolset = per_loop(self, self._toolset)
        async with AsyncExitStack() as stack:
            with hiding(self._keys):
                await stack.enter_async_context(toolset)
                listed = await toolset.list_tools()
            names = [each.name for each in listed]
            confirmed = (names if self._confirmed else ()) if isinstance(self._confirmed, bool) else self._confirmed
            if unknown := [name for name in confirmed if name not in names]:
                raise UsageError(f"The MCP server has no tool {unknown[0]!r}. {near_misses(unknown[0], names)}")
            yield [_MCPTool(toolset, each, self._prefix, each.name in confirmed, self._keys) for each in listed]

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
    def __init__(self, toolset: Any, listed: Any, prefix: str, confirmed: bool, keys: list[str]) -> None:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)[:64]
        schema = listed.model_dump(by_alias=True)["inputSchema"]
        super().__init__(name, listed.description, parameters=schema, require_confirmation=confirmed)
        self._toolset, self._remote_name, self._keys = toolset, listed.name, keys

    async def call(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
        from pydantic_ai.exceptions import ModelRetry

        with hiding(self._keys):
            try:
                return _for_model(await self._toolset.direct_call_tool(self._remote_name, arguments))
            except ModelRetry as error:
                # The tool may have acted. A model that is told it failed would call it again, or go on without it.
                if isinstance(error.__cause__, ConnectionClosedError | RequestTimeoutError):
                    raise ConnectionError(f"The MCP server did not answer: {error}") from error.__cause__
                raise


def _for_model(result: Any) -> Any:
    """A tool's result is sent as text, where a file's bytes would cost many tokens and say nothing."""
    from pydantic_ai.messages import BinaryContent, ToolReturn

    if isinstance(result, ToolReturn):  # The rest is metadata that the server keeps from models.
        return _for_model(result.return_value)
    if isinstance(result, BinaryContent):
        return f"({result.media_type}, {len(result.data)} bytes, not shown)"
    return list(map(_for_model, result)) if isinstance(result, list) else result


def is_mcp(given: object) -> bool:
    return isinstance(given, (MCPServer, getattr(sys.modules.get("pydantic_ai.mcp"), "MCPToolset", ())))
