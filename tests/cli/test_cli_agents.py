import os
import pty
import select

import pytest
from preloading import AGENTS

pytestmark = pytest.mark.preloaded(*AGENTS)

ASKS = """
@node(rerun_on_resume=True)
async def root_agent(ctx):
    await ctx.ask("Go on?", response_schema=bool)
    return ctx.model
"""
DESK = """
from ratoon.testing import ScriptedModel, ToolCall
def find(order: int):
    return "in transit"
lookup = Workflow("lookup", [("START", find)])
expert = Agent("expert", "Advise.")
model = ScriptedModel([ToolCall("lookup", {"order": 7}), "It ships \\x1b[2Jtoday."])
desk = Agent("desk", "Be brief.", model=model, tools=[lookup, expert])
"""


def test_the_model_reaches_the_run_and_the_printed_command_keeps_it(ratoon):
    ratoon.app(ASKS)
    paused = ratoon("run", "app.py", "--model", "http://127.0.0.1:1/v1#small", code=3)
    assert ratoon.paste(paused.stdout).stdout == "http://127.0.0.1:1/v1#small\n"


@pytest.mark.parametrize("address", ["http://me:hunter2@127.0.0.1:1/v1", "http://127.0.0.1:1/v1?key=hunter2"])
def test_an_address_with_credentials_is_not_printed(ratoon, address):
    ratoon.app(ASKS)
    paused = ratoon("run", "app.py", "--model", address, code=3)
    assert "--model MODEL" in paused.stdout and "hunter2" not in paused.stdout + paused.stderr


def test_a_files_only_top_agent_runs_and_its_requests_are_shown_readably(ratoon):
    ratoon.app(DESK)
    usage = ratoon.json("run", "app.py", "Where is 7?", "--thread", "t")["usage"]
    total = usage["input_tokens"] + usage["output_tokens"]
    shown = ratoon("show", "t").stdout
    assert f"2 requests, {total} tokens ({usage['input_tokens']} in, " in shown and shown.count(" out)") == 3
    assert 'calls  {"lookup": {"order": 7}}' in shown and 'reply  "It ships \\u001b[2Jtoday."' in shown
    assert not any(noise in shown for noise in ("timestamp", "part_kind", "Be brief.", "\x1b"))
    one = ratoon("show", "t", "--call", "model_request@1").stdout
    assert "Be brief." in one and "Where is 7?" in one and "timestamp" not in one
    assert ratoon.json("show", "t")["usage"] == usage
    assert [row.split()[-1] for row in ratoon("ls").stdout.splitlines()] == ["TOKENS", str(total)]


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ("yes", "Paid 90."),
        ('{"approved": true, "arguments": {"dollars": 20}}', "Paid 20."),
        ('{"approved": false, "reason": "Too late."}', "Too late."),
    ],
)
def test_a_confirmation_can_be_edited_or_refused_with_a_reason(ratoon, answer, told):
    ratoon.app("""
        from pydantic_ai import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel
        def pay(dollars: int):
            return f"Paid {dollars}."
        def reply(messages, info):
            said = TextPart(messages[-1].parts[-1].content)
            return ModelResponse([said if len(messages) > 1 else ToolCallPart("pay", {"dollars": 90})])
        desk = Agent("desk", model=FunctionModel(reply), tools=[FunctionTool(pay, require_confirmation=True)])
    """)
    [question] = ratoon.json("run", "app.py", "Pay me.", "--thread", "t", code=3)["questions"]
    unfit = '{"approved": true, "arguments": {"dollars": "all"}}'
    assert "dollars" in ratoon("answer", "t", f"{question['id']}={unfit}", code=2).stderr
    assert told in ratoon("resume", "app.py", "t", "--answer", f"{question['id']}={answer}").stdout


def test_several_top_agents_must_be_told_apart(ratoon):
    ratoon.app('a, b = Agent("a", "A."), Agent("b", "B.")')
    assert "app.py:a, app.py:b" in ratoon("run", "app.py", code=2).stderr


def test_a_terminal_shows_reasoning_and_then_tokens_before_the_reply_is_complete(ratoon):
    ratoon.app("""
        from pydantic_ai.models.function import DeltaThinkingPart, FunctionModel
        async def pieces(messages, info):
            yield {0: DeltaThinkingPart(content="A tale?")}
            while not os.path.exists("thought"):
                await asyncio.sleep(0.02)
            yield "Once\\n"
            yield "upon"
            while not os.path.exists("seen"):
                await asyncio.sleep(0.02)
            yield " a time"
        teller = Agent("teller", "Tell.", model=FunctionModel(stream_function=pieces))
    """)
    ours, theirs = pty.openpty()
    process = ratoon.start("run", "app.py", stderr=theirs)
    os.close(theirs)
    seen = b""
    for text, sign in ((b"thinks: A tale?", "thought"), (b"  Once upon", "seen")):
        while text not in seen:
            assert select.select([ours], [], [], 60)[0]
            seen += os.read(ours, 4096)
        (ratoon.folder / sign).touch()
    assert process.communicate()[0] == "Once\nupon a time\n"
    os.close(ours)


def test_a_confirmation_takes_yes_or_edited_arguments(ratoon):
    ratoon.app("""
from ratoon import FunctionTool
root_agent = FunctionTool(lambda amount: amount, True, name="pay")
""")
    paused = ratoon("run", "app.py", '{"amount": 90}', code=3)
    assert "takes yes or no" in paused.stdout and ratoon.paste(paused.stdout).stdout == "90\n"
    (question,) = ratoon.json("run", "app.py", '{"amount": 90}', "--thread", "t", code=3)["questions"]
    edit = question["id"] + '={"approved": true, "arguments": {"amount": 25}}'
    assert ratoon("resume", "app.py", "t", "--answer", edit).stdout == "25\n"


def test_show_has_the_cost_of_each_request_the_turn_and_the_thread(ratoon):
    ratoon.app("""
from ratoon.testing import ScriptedModel
desk = Agent("desk", "Help.", model=ScriptedModel(["Hello."], model_name="gpt-4o"))
""")
    for _ in range(2):
        ratoon("run", "app.py", "Hi", "--thread", "t")
    shown, data = ratoon("show", "t").stdout, ratoon.json("show", "t")
    assert (shown.count("out), $0.0"), shown.count(" with the turns before")) == (2, 1)
    assert data["thread_usage"]["by_model"]["gpt-4o"]["cost"] > data["usage"]["cost"] > 0
