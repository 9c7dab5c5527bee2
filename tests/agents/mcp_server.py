"""A real MCP server. `mcp_server.py LOG` speaks on its standard streams; with `http` it prints its port and serves."""

import os
import socket
import sys
import time

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, TextContent

server = MCPServer("shop", log_level="CRITICAL")


def note(line):
    with open(sys.argv[1], "a") as log:
        print(line, file=log)


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    note(f"add {a} {b}")
    return a + b


@server.tool()
def delete(name: str) -> str:
    note(f"delete {name}")
    return f"{name} is gone"


@server.tool()
def broken() -> str:
    raise ToolError("The shelf is empty.")


@server.tool()
def stock() -> dict[str, list[int]]:
    return {"pears": [1, 2]}


@server.tool()
def photo():
    return ["A pear.", Image(data=b"\x89PNG" + bytes(range(256)), format="png")]


@server.tool()
def annotated() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="For the model.")], _meta={"app": "private"})


@server.tool()
def whoami(ctx: Context) -> str:
    return os.environ.get("SHOP_USER") or ctx.request_context.request.headers["x-user"]


@server.tool()
async def hang() -> str:
    note("hang")
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    note(f"pid {os.getpid()}")
    time.sleep(float(os.environ.get("SHOP_DELAY", "0")))
    if sys.argv[2:] == ["http"]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
    else:
        server.run()
