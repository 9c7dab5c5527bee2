"""MCP servers that are odd or out of reach, played on loopback to the real client."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pydantic_ai
import pytest
from provider import Call
from pydantic_ai.mcp import MCPToolset

from ratoon import Agent, InvalidAnswer, MCPServer, NodeFailed
from ratoon.testing import ScriptedModel, ToolCall

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "m", "version": "1"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "id" not in request:
            return self.reply(202)
        results = {"initialize": HELLO, "tools/list": {"tools": server.tools}}
        body = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] in results:
            body = {"result": results[request["method"]]}
        elif request["method"] == "tools/call":
            server.called.append((request["params"]["name"], request["params"].get("arguments")))
            if server.trouble == "hang up":
                return None
            if server.trouble == "silence":
                return server.closing.wait()
            if isinstance(server.trouble, int):
                return self.reply(server.trouble)
            if isinstance(server.trouble, tuple):
                status, code = server.trouble
                error = {"code": code, "message": "The upstream server timed out."}
                return self.reply(status, {"jsonrpc": "2.0", "id": request["id"], "error": error})
            body = server.trouble or {"result": {"content": [{"type": "text", "text": "ok"}]}}
        return self.reply(200, {"jsonrpc": "2.0", "id": request["id"], **body})

    def do_GET(self):
        self.reply(405)

    def reply(self, status, data=None):
        body = json.dumps(data).encode() if data else b""
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def tool(name, /, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tools, server.called, server.trouble, server.closing = [tool("pay")], [], None, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def clerk(model, *tools):
    return Agent("clerk", "Serve.", model=model, tools=tools)


@pytest.mark.parametrize("kind", ["ratoon", "pydantic-ai"])
@pytest.mark.parametrize("trouble", [401, 404, 502, 504, "hang up", (504, -32603), (200, -32603), (502, 502)])
def test_a_call_whose_outcome_is_unknown_fails_the_agent(server, thread_of, trouble, kind):
    server.trouble, model = trouble, ScriptedModel([ToolCall("pay", {}), ToolCall("pay", {}), "Paid."])
    theirs = pydantic_ai.Agent(model, name="clerk", toolsets=[MCPToolset(server.url)])
    with pytest.raises(NodeFailed):
        thread_of(clerk(model, MCPServer(server.url)) if kind == "ratoon" else theirs).run("Go.")
    assert (len(server.called), len(model.requests)) == (1, 1)


def test_a_call_that_times_out_fails_the_agent(server, thread_of):
    server.trouble, model = "silence", ScriptedModel([ToolCall("pay", {}), "Paid."])
    with pytest.raises(NodeFailed):
        thread_of(clerk(model, MCPToolset(server.url, read_timeout=1))).run("Go.")
    assert len(model.requests) <= 1


@pytest.mark.parametrize("code", [-32602, 17])
def test_an_error_that_the_server_answers_with_is_told_to_the_model(server, thread_of, code):
    server.trouble = {"error": {"code": code, "message": "No such account."}}
    model = ScriptedModel([ToolCall("pay", {}), lambda request: request.prompt])
    assert "No such account." in thread_of(clerk(model, MCPServer(server.url))).run("Go.").output


def test_a_tool_for_the_app_alone_is_neither_shown_nor_run(server, thread_of):
    server.tools.append(tool("refresh") | {"_meta": {"ui": {"visibility": ["app"]}}})
    model = ScriptedModel([ToolCall("refresh", {}), "Done."])
    thread_of(clerk(model, MCPServer(server.url))).run("Go.")
    assert (list(model.requests[0].tools), server.called) == (["pay"], [])


def test_names_that_differ_only_in_what_providers_forbid_stay_apart(server, thread_of):
    server.tools = [tool("a.b"), tool("a_b"), tool("a/b"), tool("2fa")]
    model = ScriptedModel([lambda request: [ToolCall(name, {}) for name in request.tools], "Done."])
    thread_of(clerk(model, MCPServer(server.url))).run("Go.")
    assert sorted(name for name, _ in server.called) == ["2fa", "a.b", "a/b", "a_b"]


def test_schemas_of_other_drafts_and_languages_work(server, provider, thread_of):
    point = {"type": "array", "items": [{"type": "number"}, {"type": "string"}]}
    server.tools = [tool("find", at=point, name={"type": "string", "pattern": r"^\p{L}+$"})]
    model = provider.will(Call("find", {"at": ["x", 1]}), Call("find", {"at": [1, "x"], "name": "Ann"}), "Here.")
    thread = thread_of(clerk(model, MCPServer(server.url, require_confirmation=True)))
    thread.run("Go.")
    with pytest.raises(InvalidAnswer, match=r"arguments\.at"):
        thread.answer({"approved": True, "arguments": {"at": [1, 2]}})
    assert thread.answer({"approved": True, "arguments": {"at": [2, "y"], "name": "Åsa"}}).output == "Here."
    assert server.called == [("find", {"at": [2, "y"], "name": "Åsa"})]


def test_a_toolsets_own_guard_runs(server, thread_of):
    async def guard(ctx, call, name, arguments):
        return await call(name, arguments) if ctx.deps.state["may_pay"] else "Not allowed."

    model = ScriptedModel([ToolCall("pay", {}), lambda request: request.prompt])
    agent = clerk(model, MCPToolset(server.url, process_tool_call=guard))
    assert (thread_of(agent).run("Go.", state={"may_pay": False}).output, server.called) == ("Not allowed.", [])
