"""`ratoon mcp`, as the mcp package's own client sees the real command."""

import asyncio
import os
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters, types

pytestmark = pytest.mark.preloaded("mcp.server.mcpserver", "typer", "ratoon")

APP = """
import os, subprocess, sys
from typing import Literal
from pydantic import BaseModel
from ratoon import Workflow, node

print("noise at import")

class Line(BaseModel):
    price: int

class Order(BaseModel):
    lines: list[Line]

class Delivery(BaseModel):
    speed: Literal["slow", "fast"]
    note: str | None = None

def total(node_input: Order):
    print("noise", end="", flush=True)
    subprocess.run([sys.executable, "-c", "import sys; sys.stdin.read(); print('noise', end='')"])
    with open("totals", "a") as file:
        file.write("x")
    return sum(line.price for line in node_input.lines)

@node(rerun_on_resume=True)
async def approve(ctx, node_input):
    return {"paid": node_input if await ctx.ask("Pay?", payload=node_input, response_schema=bool) else 0}

@node(rerun_on_resume=True)
async def survey(ctx):
    return [await ctx.ask("How?", response_schema=Delivery), await ctx.ask("Which?", response_schema=list[int])]

@node(rerun_on_resume=True)
async def refund(ctx):
    return await ctx.ask("Is it fraud?", response_schema=bool, to="managers")

def fragile():
    if not os.path.exists("paper"):
        raise ValueError("out of paper")
    return "printed \\ud800"

pay = Workflow("pay", [("START", total, approve)], description="Pays an order.")
ship = Workflow("ship", [("START", survey)])
printing = Workflow("printing", [("START", fragile)])
refunding = Workflow("refunding", [("START", refund)])
"""
ORDER = {"input": {"lines": [{"price": 3}, {"price": 4}]}}
BOTH_PROTOCOLS = pytest.mark.parametrize("mode", ["auto", "legacy"])


def without(*modules):
    return ["-c", f"import sys; sys.modules.update(dict.fromkeys({modules})); from ratoon.cli import main; main()"]


@pytest.fixture
def session(tmp_path):
    """Starts the command, where the server's extra cannot be imported, and gives `talk` a client of it."""
    (tmp_path / "app.py").write_text(APP)
    arguments = [*without("fastapi", "ag_ui", "procrastinate"), "mcp", "app.py", "--store", "threads.db"]

    async def run(talk, **options):
        faults = []

        async def heard(message):
            if isinstance(message, Exception):
                faults.append(message)

        kept = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}  # It drops the rest.
        command = StdioServerParameters(command=sys.executable, args=arguments, cwd=tmp_path, env=kept)
        async with Client(command, message_handler=heard, read_timeout_seconds=60, **options) as client:
            result = await talk(client)
        assert faults == []
        return result

    return lambda talk, **options: asyncio.run(run(talk, **options))


def filling(forms, *replies):
    left = iter(replies)

    async def fill(context, params):
        forms.append(params)
        content = next(left)
        return types.ElicitResult(action="accept" if content else "decline", content=content)

    return fill


def test_each_workflow_is_a_tool_that_checks_its_arguments(session):
    async def talk(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        calls = [
            ("pay", {"input": {"lines": 1}}),
            ("pay", ORDER | {"state": {}}),
            ("ratoon_get_thread", {"thread_id": "x"}),
        ]
        return tools, [await client.call_tool(*call) for call in calls]

    tools, refused = session(talk)
    assert list(tools)[:3] == ["pay", "ship", "printing"]
    schema = tools["pay"].input_schema
    assert (tools["pay"].description, schema["required"], list(schema["$defs"])) == (
        "Pays an order.",
        ["input"],
        ["Line"],
    )
    for result, cause in zip(refused, ["lines", "'state'", "no thread 'x'"], strict=True):
        assert result.is_error and cause in result.content[0].text


def test_a_question_is_answered_after_a_restart_and_no_work_is_repeated(session, tmp_path):
    paused = session(lambda client: client.call_tool("pay", ORDER)).structured_content
    (question,), thread = paused["questions"], {"thread_id": paused["thread_id"]}
    assert (paused["status"], question["message"], question["payload"]) == ("paused", "Pay?", 7)

    async def talk(client):
        assert (await client.call_tool("ratoon_get_thread", thread)).structured_content == paused
        assert (await client.call_tool("ratoon_answer", thread | {"answers": {question["id"]: "hm"}})).is_error
        return await client.call_tool("ratoon_answer", thread | {"answers": {question["id"]: True}})

    assert session(talk).structured_content == thread | {"status": "completed", "output": {"paid": 7}}
    assert (tmp_path / "totals").read_text() == "x"


@BOTH_PROTOCOLS
def test_a_client_that_shows_forms_is_asked_within_the_call(session, tmp_path, mode):
    async def talk(client):
        return [(await client.call_tool(*call)).structured_content["output"] for call in [("pay", ORDER), ("ship", {})]]

    fill = filling(forms := [], {"answer": True}, {"speed": "fast"}, {"answer": "[1, 2]"})
    assert session(talk, mode=mode, elicitation_callback=fill) == [
        {"paid": 7},
        [{"speed": "fast", "note": None}, [1, 2]],
    ]
    assert (forms[0].message, forms[0].requested_schema["properties"]) == ("Pay?\n\n7", {"answer": {"type": "boolean"}})
    assert list(forms[1].requested_schema["properties"]) == ["speed", "note"]
    assert (tmp_path / "totals").read_text() == "x"


@BOTH_PROTOCOLS
def test_a_form_that_is_declined_or_unfit_leaves_the_question_open(session, mode):
    async def talk(client):
        declined, unfit = [await client.call_tool("ship", {"thread_id": name}) for name in "ab"]
        return declined, unfit, await client.call_tool("ratoon_cancel", {"thread_id": "a"})

    results = session(talk, mode=mode, elicitation_callback=filling([], None, {"speed": "warp"}))
    seen = [(r.is_error, r.structured_content["status"], "questions" in r.structured_content) for r in results]
    assert seen == [(False, "paused", True), (True, "paused", True), (False, "cancelled", False)]


def test_a_failure_is_a_tool_error_that_names_the_thread_to_resume(session, tmp_path):
    async def talk(client):
        failed = await client.call_tool("printing", {"thread_id": "job"})
        (tmp_path / "paper").touch()
        return failed, await client.call_tool("ratoon_resume", {"thread_id": "job"})

    failed, done = session(talk)
    assert failed.is_error and "'job' failed" in failed.content[0].text and "out of paper" in failed.content[0].text
    assert done.structured_content["output"] == "printed ?"


def test_a_missing_extra_is_named():
    done = subprocess.run([sys.executable, *without("mcp"), "mcp", "app.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "ratoon[mcp]" in done.stderr


def test_a_bad_store_is_reported_while_the_client_still_waits(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-m", "ratoon", "mcp", "app.py", "--store", "app.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        assert server.wait(60) == 2
        assert "not a ratoon store" in server.stderr.read()


def test_a_question_for_a_role_is_neither_shown_nor_answered_and_an_input_can_wait_behind_it(session):
    forms = []

    async def talk(client):
        paused = (await client.call_tool("refunding", {"thread_id": "t"})).structured_content
        answers = {paused["questions"][0]["id"]: True}
        refused = await client.call_tool("ratoon_answer", {"thread_id": "t", "answers": answers})
        queued = await client.call_tool("refunding", {"thread_id": "t", "if_busy": "queue"})
        return paused, refused, queued.structured_content

    paused, refused, queued = session(talk, elicitation_callback=filling(forms))
    assert (forms, paused["questions"][0]["to"], paused["questions"][0]["message"]) == ([], "managers", None)
    assert refused.is_error and "managers" in refused.content[0].text
    assert (queued["status"], queued["queued"]) == ("paused", 1)
