"""Agents with the tools of a real MCP server."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from provider import Call

from ratoon import Agent, MCPServer, NodeFailed, UsageError, node

pytestmark = pytest.mark.preloaded("mcp.server.mcpserver", "uvicorn")

SERVER = Path(__file__).with_name("mcp_server.py")


class Shop:
    def __init__(self, log, url=None):
        self.log, self.address = log, url or [sys.executable, SERVER, log]

    @property
    def calls(self):
        return [line for line in self.log.read_text().splitlines() if not line.startswith("pid")]

    @property
    def pids(self):
        return [int(line[4:]) for line in self.log.read_text().splitlines() if line.startswith("pid")]

    def assert_gone(self):
        assert self.pids
        for pid in self.pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture(scope="module")
def http_server(tmp_path_factory):
    log = tmp_path_factory.mktemp("mcp") / "log"
    with subprocess.Popen([sys.executable, SERVER, log, "http"], stdout=subprocess.PIPE) as process:
        yield Shop(log, f"http://127.0.0.1:{int(process.stdout.readline())}/mcp")
        process.kill()


@pytest.fixture
def http(http_server):
    http_server.log.write_text("")
    return http_server


@pytest.fixture
def stdio(tmp_path):
    return Shop(tmp_path / "log")


@pytest.fixture(params=["stdio", "http"])
def shop(request):
    return request.getfixturevalue(request.param)


def clerk(model, address, **options):
    return Agent("clerk", "Serve.", model=model, tools=[MCPServer(address, **options)])


def told(provider):
    return [message["content"] for message in provider.requests[-1].body["messages"] if message["role"] == "tool"]


def test_a_pause_for_confirmation_repeats_no_call(shop, provider, thread_of):
    model = provider.will(Call("add", {"a": 2, "b": 3}), Call("delete", {"name": "x"}), "Done.")
    thread = thread_of(clerk(model, shop.address, require_confirmation=["delete"]))
    assert thread.run("Go.").status == "paused"
    assert shop.calls == ["add 2 3"]
    assert thread.answer(True).output == "Done."
    assert shop.calls == ["add 2 3", "delete x"]
    assert told(provider) == ["5", "x is gone"]
    assert len(provider.requests) == 3


def test_a_refused_tool_does_not_run_and_the_model_is_told(http, provider, thread_of):
    model = provider.will(Call("delete", {"name": "x"}), "Kept.")
    thread = thread_of(clerk(model, http.address, require_confirmation=True))
    thread.run("Go.")
    assert thread.answer(False).output == "Kept."
    assert http.calls == []
    assert "refused" in told(provider)[0]


def test_a_mistyped_name_to_confirm_is_an_error(http, provider, thread_of):
    with pytest.raises(UsageError, match=r"'delet'.*delete"):
        thread_of(clerk(provider.will(), http.address, require_confirmation=["delet"])).run("Go.")


def test_the_model_sees_prefixed_names_with_descriptions_and_schemas(http, provider, thread_of):
    thread_of(clerk(provider.will(Call("shop_add", {"a": 1, "b": 1}), "Two."), http.address, prefix="shop_")).run("Go.")
    tools = {each["function"]["name"]: each["function"] for each in provider.requests[0].body["tools"]}
    assert tools["shop_add"]["description"] == "Adds two numbers."
    assert tools["shop_add"]["parameters"]["required"] == ["a", "b"]
    assert told(provider) == ["2"]


def test_errors_of_a_tool_are_told_to_the_model(http, provider, thread_of):
    model = provider.will(Call("broken"), Call("add", {"a": "many"}), "Sorry.")
    assert thread_of(clerk(model, http.address)).run("Go.").output == "Sorry."
    assert "The shelf is empty." in told(provider)[0]
    assert "arguments cannot be used" in told(provider)[1]


def test_results_that_are_not_text_reach_the_model_alike_after_a_pause(http, provider, thread_of):
    model = provider.will(Call("stock"), Call("annotated"), Call("photo"), Call("delete", {"name": "x"}), "Done.")
    thread = thread_of(clerk(model, http.address, require_confirmation=["delete"]))
    thread.run("Go.")
    thread.answer(True)
    stock, annotated, photo, _ = told(provider)
    assert json.loads(stock) == {"pears": [1, 2]}
    assert annotated == "For the model."
    assert "A pear." in photo and len(photo) < 200
    assert "data:image/png;base64," in json.dumps(provider.requests[-1].body["messages"])
    live, replayed = (request.body["messages"] for request in provider.requests[-2:])
    assert replayed[: len(live)] == live


def test_headers_and_env_reach_the_server(http, stdio, provider, thread_of):
    for address, options in (
        (http.address, {"headers": {"x-user": "u1"}}),
        (stdio.address, {"env": {"SHOP_USER": "u1"}}),
    ):
        thread_of(clerk(provider.will(Call("whoami"), "Hi."), address, **options)).run("Go.")
        assert told(provider) == ["u1"]


def test_concurrent_agents_share_one_process_and_leave_none(stdio, provider, thread_of):
    def reply(request):
        last = request.body["messages"][-1]
        return last["content"] if last["role"] == "tool" else Call("add", {"a": int(last["content"]), "b": 10})

    agent = clerk(provider.will(*[reply] * 8), stdio.address)

    @node(rerun_on_resume=True)
    async def crowd(ctx):
        return await asyncio.gather(*(ctx.run_node(agent, number) for number in range(4)))

    assert thread_of(crowd).run().output == ["10", "11", "12", "13"]
    assert len(stdio.pids) == 1
    stdio.assert_gone()


def test_no_process_is_left_by_a_pause(stdio, provider, thread_of):
    model = provider.will(Call("delete", {"name": "x"}))

    async def pause(runner):
        assert (await runner.run("Go.")).status == "paused"
        stdio.assert_gone()

    thread_of(clerk(model, stdio.address, require_confirmation=True)).with_runner(pause)


def test_no_process_is_left_by_a_run_that_is_cancelled_in_a_tool(stdio, provider, thread_of):
    async def cancel(runner):
        running = asyncio.create_task(runner.run("Go."))
        while not (stdio.log.exists() and stdio.calls):
            await asyncio.sleep(0.02)
        running.cancel()
        await asyncio.wait([running])
        stdio.assert_gone()

    thread_of(clerk(provider.will(Call("hang")), stdio.address)).with_runner(cancel)


def test_a_server_that_dies_fails_the_call_instead_of_answering_it(stdio, provider, thread_of):
    with pytest.raises(NodeFailed, match="crash@1"):
        thread_of(clerk(provider.will(Call("crash"), "Carried on."), stdio.address)).run("Go.")


def test_a_command_that_does_not_exist_is_named(provider, thread_of, tmp_path):
    with pytest.raises(NodeFailed, match="no-such-server"):
        thread_of(clerk(provider.will(), [tmp_path / "no-such-server"])).run("Go.")


def test_keys_of_a_server_that_refuses_stay_out_of_the_ledger(provider, thread_of, tmp_path):
    address = f"http://{provider.host}/mcp?key=in-the-query"
    with pytest.raises(NodeFailed):
        thread_of(clerk(provider.will(), address, headers={"Authorization": "Bearer in-the-header"})).run("Go.")
    assert provider.requests
    assert b"in-the-" not in b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*") if path.is_file())


def test_a_server_may_take_long_to_start(stdio, provider, thread_of):
    model = provider.will(Call("add", {"a": 1, "b": 1}), "Two.")
    assert thread_of(clerk(model, stdio.address, env={"SHOP_DELAY": "5.5"})).run("Go.").output == "Two."
