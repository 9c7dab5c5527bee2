"""What a past call received, and when it ran. Each node returns what it was given, so the truth is its output."""

import asyncio
import json
import operator
import subprocess
import sys
from typing import Annotated

import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel, Field, SecretStr

from ratoon import Agent, Context, JoinNode, NodeFailed, RetryConfig, Runner, SubgraphNode, Workflow, node
from ratoon.server import User, create_app
from ratoon.testing import ScriptedModel, ToolCall


class State(BaseModel):
    topic: str = "none"
    log: Annotated[list[str], operator.add] = []
    key: str = Field("hidden-default", exclude=True)
    password: SecretStr = SecretStr("hidden-password")


def step(name, **writes):
    def body(ctx: Context, topic: str, log: list[str]):
        ctx.state.update({"log": [name], **writes})
        return {"topic": topic, "log": log}

    return node(body, name=name)


def reads_secrets(key: str, password: SecretStr):
    return len(key)


def renamed(token: str):
    return len(token)


@node(rerun_on_resume=True)
async def caller(ctx: Context):
    await ctx.run_node(step("early"))
    ctx.state["topic"] = "the caller's"
    await ctx.run_node(step("child"))
    ctx.state["topic"] = "later"


@node(parallel_worker=True)
def each(node_input: int, topic: str):
    return {"topic": topic}


flow = Workflow(
    "flow",
    [
        (
            "START",
            step("first", key="hidden-write"),
            (step("left", topic="left"), Workflow("inner", [("START", step("a"), step("b"))])),
            JoinNode(name="join"),
            step("joined"),
            node(lambda: [1, 2], name="items"),
            each,
            reads_secrets,
            SubgraphNode(Workflow("sub", [("START", renamed)]), inputs={"key": "token"}),
            caller,
        )
    ],
    state_schema=State,
    interrupt_before=["joined"],
)


@pytest.fixture
def serve(tmp_path):
    def who(request):
        return User(name, is_admin=name == "root") if (name := request.headers.get("x-user")) else None

    def serve(workflow):
        app = create_app([workflow], store=tmp_path / "db", authenticate=who)
        return TestClient(app, base_url="http://localhost", headers={"x-user": "root"})

    return serve


def run_flow(store, topic):
    runner = Runner(flow, store=store)
    paused = runner.run_sync(thread_id="t", state={"topic": topic}, user="ann")
    runner.resume_sync("t", {paused.questions[0].id: True}, state={"log": ["answer"]})


def calls_of(http, turn=1, **options):
    listed = http.get(f"/api/threads/t/calls?turn={turn}").json()["calls"]
    return [http.get(f"/api/threads/t/calls/{call['id']}", **options).json() for call in listed]


@pytest.mark.parametrize("turn", [1, 2])
def test_a_call_is_shown_with_what_it_really_received(serve, tmp_path, turn):
    run_flow(tmp_path / "db", "one")
    run_flow(tmp_path / "db", "two")
    with serve(flow) as http:
        calls = calls_of(http, turn)
        everything = json.dumps([calls, http.get(f"/api/threads/t/history?turn={turn}").json()])
        as_user = calls_of(http, turn, headers={"x-user": "ann"})
    declared = [c for c in calls if c["arguments"] and isinstance(c["output"], dict)]
    assert sorted(c["name"] for c in declared) == ["a", "b", "each", "each", "first", "joined", "left"]
    assert [c["arguments"] for c in declared] == [c["output"] for c in declared]
    early, child = (next(c for c in calls if c["name"] == name) for name in ("early", "child"))
    assert child["arguments"] is None
    assert child["state"]["values"].items() >= child["output"].items()
    assert "topic" in early["state"]["unknown"]
    assert "hidden-" not in everything
    assert {(c["arguments"], c["state"]) for c in as_user} == {(None, None)}


def test_show_has_the_state_at_a_call_and_with_the_app_its_arguments(tmp_path):
    run_flow(store := tmp_path / "db", "one")

    def show(*words):
        command = [sys.executable, "-m", "ratoon", "show", "t", "--store", str(store), *words]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "hidden-" not in shown
        return shown

    assert 'topic = "one"' in show("--call", "first@1")
    alone = show("--call", "joined@1")
    assert 'topic = "left"' in alone
    assert "log is not known" in alone
    call = json.loads(show("--call", "joined@1", "--json", "--app", f"{__file__}:flow"))["root"]
    assert call["arguments"] == call["output"]


def test_a_runners_history_has_the_arguments(tmp_path):
    run_flow(tmp_path / "db", "one")
    first = asyncio.run(Runner(flow, store=tmp_path / "db").history("t")).children[0]
    assert first.arguments == first.output == {"topic": "one", "log": []}


def test_a_step_that_after_tool_hides_has_no_state_and_no_exchange(serve):
    @node(rerun_on_resume=True)
    async def find(ctx: Context):
        return await ctx.run_node(Agent("inner", model=ScriptedModel(["card 4111"])), "Look.")

    desk = Agent("desk", model=ScriptedModel([ToolCall("find"), "Done."]), tools=[find], after_tool=lambda *_: "****")
    with serve(desk) as http:
        http.post("/api/threads?wait=60", json={"thread_id": "t", "input": "Go."})
        ids = [call["id"] for call in http.get("/api/threads/t/calls").json()["calls"]]
        exchanges = "".join(http.get(f"/api/threads/t/calls/{each}/exchange").text for each in ids)
        assert [call["state"] for call in calls_of(http) if call["is_veiled"]] == [None, None]
    assert "****" in exchanges
    assert "card 4111" not in exchanges


def test_a_user_sees_each_attempt_without_its_text(serve):
    @node(retry_config=RetryConfig(max_attempts=2, initial_delay=0), on_error=lambda: 0)
    def flaky():
        raise OSError("host vault")

    with serve(flaky) as http:
        http.post("/api/threads?wait=60", json={"thread_id": "t", "user": "ann"})
        [for_admin], [for_user] = calls_of(http), calls_of(http, headers={"x-user": "ann"})
    assert [each["is_on_error"] for each in for_admin["attempt_log"]] == [False, False, True]
    assert all("vault" in each["error"]["traceback"] for each in for_admin["attempt_log"][:2])
    assert len(for_user["attempt_log"]) == 3
    assert "vault" not in json.dumps(for_user)


def test_seconds_leave_out_the_time_before_a_resume_and_before_a_fork(monkeypatch):
    now, fails = [1000.0], [True]
    for module in ("stores.journal", "client.fork", "engine.thread_state"):
        monkeypatch.setattr(f"ratoon.{module}.time", lambda: now[0])

    async def work():
        now[0] += 2
        if fails and fails.pop():
            raise OSError("down")

    async def main():
        runner = Runner(Workflow("w", [("START", work)]), store="memory")
        with pytest.raises(NodeFailed):
            await runner.run(thread_id="t")
        now[0] += 420
        await runner.resume("t")
        now[0] += 420
        await runner.fork("t", at="w@1/work@1", new_thread_id="f")
        now[0] += 420
        await runner.resume("f")
        return await runner.history("t"), await runner.history("f")

    retried, fork = asyncio.run(main())
    assert [(each.started_at, each.seconds) for each in retried.children[0].attempt_log] == [(1000, 2), (1422, 2)]
    assert [(each.started_at, each.seconds) for each in fork.children[0].attempt_log] == [(2264, 2)]
    assert (retried.seconds, fork.seconds) == (4, 2)
