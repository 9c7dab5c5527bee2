"""`ratoon eval` and `ratoon export`."""

import json
import signal

import pytest
from preloading import AGENTS

pytestmark = pytest.mark.preloaded(*AGENTS, "pydantic_evals.online", "ratoon.testing.evaluation")

APP = """
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_evals.evaluators import Contains, LLMJudge, ToolCorrectness

def note(line):
    with open("log", "a") as log:
        print(line, file=log)

def refund(dollars: int):
    note("refund")
    return "Refunded."

async def answer(messages, info):
    prompt = messages[0].parts[-1].content
    if len(messages) == 1:
        note("request")
        return ModelResponse([ToolCallPart("refund", {"dollars": int(os.environ.get("DOLLARS", 40))})])
    if prompt == os.environ.get("HANG"):
        print("hanging", file=sys.stderr, flush=True)
        await asyncio.Event().wait()
    note("request")
    return ModelResponse([TextPart(f"{info.instructions} {prompt}")])

async def judge(messages, info):
    note("judge")
    verdict = {"reason": "[red]Fine\\x1b[2J", "pass": True, "score": 1}
    return ModelResponse([ToolCallPart(info.output_tools[0].name, verdict)])

desk = Agent("desk", os.environ.get("SAYS", "Sorry."), model=FunctionModel(answer), tools=[refund])
evaluators = [Contains("Sorry"), LLMJudge("Polite.", model=FunctionModel(judge)), ToolCorrectness(["refund"])]
"""


@pytest.fixture
def log(ratoon):
    ratoon.app(APP)
    ratoon("run", "app.py", "second", "--thread", "b", "--json")
    ratoon("run", "app.py", "[bold]first\x1b[31m", "--thread", "a", "--label", "kind=odd", "--json")
    (path := ratoon.folder / "log").write_text("")
    return lambda: path.read_text().split()


def test_old_stands_beside_new_and_a_dropped_score_or_a_stop_exits_1(ratoon, log):
    shown = ratoon("eval", "app.py", "--label", "kind=odd")
    assert "Contains: 1 -> 1 (1 turn)" in shown.stdout and "1/1 ✓ a" in shown.stderr
    assert shown.stdout.count("Sorry. [bold]first\\u001b[31m") == 2 and "[red]Fine\\u001b[2J" in shown.stdout
    assert "\x1b" not in shown.stdout and log().count("judge") == 1

    ratoon.env["SAYS"] = "No."
    report = ratoon.json("eval", "app.py", code=1)
    means = [(each["name"], each["old"], each["new"]) for each in report["scores"]]
    assert means == [("Contains", 1, 0), ("LLMJudge", 1, 1), ("ToolCorrectness", 1, 1)]
    (turn,) = report["threads"][1]["turns"]
    assert (turn["old"]["output"], turn["new"]["output"]) == ("Sorry. second", "No. second")

    ratoon.env["DOLLARS"] = "400"
    stopped = ratoon("eval", "app.py", "b", code=1).stdout
    assert 'no record for {"dollars": 400}. To let it really run, add --live refund' in stopped and "1 lost" in stopped
    assert "refund" not in log() and not list(ratoon.folder.glob(".ratoon/eval*"))
    ratoon.app("mine = [lambda ctx: 1 / 0]", "checks.py")
    assert "ZeroDivisionError" in ratoon("eval", "app.py", "b", "--evaluators", "checks.py:mine", code=1).stdout
    assert "no such threads" in ratoon("eval", "app.py", "--label", "kind=od", code=2).stderr


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_requests_that_were_paid_for_survive_an_interruption(ratoon, log, stop, code):
    ratoon.env |= {"SAYS": "Sorry!", "HANG": "second"}
    running = ratoon.start("eval", "app.py", "--concurrency", "1")
    assert any("hanging" in each for each in running.stderr)
    running.send_signal(stop)
    assert running.wait(30) == code
    assert log() == ["request", "request", "judge", "judge", "request"]
    del ratoon.env["HANG"]
    report = ratoon.json("eval", "app.py")
    assert log()[5:] == ["request", "judge", "judge"]
    assert [each["turns"][0]["new"]["usage"]["requests"] for each in report["threads"]] == [2, 2]


def test_an_exported_thread_is_a_test(ratoon, log):
    printed = ratoon("export", "a").stdout
    assert "the store itself" in ratoon("export", "a", "-o", ".ratoon/ratoon.db", code=2).stderr
    ratoon("export", "a", "-o", "a.json")
    assert json.loads(printed) == json.loads((ratoon.folder / "a.json").read_bytes()) and "\x1b" not in printed
    ratoon.app("from ratoon.testing import check_export\n" + APP + "check_export(desk, 'a.json')", "check.py")
    ratoon("graph", "check.py")
    ratoon.env["SAYS"] = "No."
    assert "-Sorry.\n  +No." in ratoon("graph", "check.py", code=2).stderr
    assert log() == []


def test_an_agent_that_came_from_the_cache_is_reported_as_not_tried(ratoon):
    ratoon.app("""
import os
from ratoon import Agent, CachePolicy
from ratoon.testing import ScriptedModel

model = ScriptedModel([lambda request: request.instruction] * 2)
desk = Agent("desk", os.environ.get("SAYS", "Sorry."), model=model, cache=CachePolicy(key="shared"))
flow = Workflow("flow", [("START", desk)])
""")
    for thread in ("first", "second"):
        ratoon("run", "app.py", "Hi.", "--thread", thread)
    ratoon.env["SAYS"] = "No."
    shown = ratoon("eval", "app.py").stdout
    assert shown.count("add --fresh desk") == 1 and "1 with another output, 1 not tried in full" in shown
    [tried] = json.loads(ratoon("eval", "app.py", "second", "--fresh", "desk", "--json").stdout)["threads"]
    assert (tried["untried"], tried["turns"][0]["new"]["output"]) == ([], "No.")
