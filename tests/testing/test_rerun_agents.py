"""Agents in a rerun, and in an exported thread."""

import asyncio
import json
import re
import runpy
import sys
from base64 import b64encode
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pydantic_ai
import pytest
from pydantic import BaseModel, Field, SecretStr
from pydantic_ai import ToolFailed

from ratoon import Agent, FunctionTool, MCPServer, NodeFailed, PydanticAgent, UsageError, Workflow, node
from ratoon.stores.in_memory import MemoryStore
from ratoon.testing import Difference, ExportDiffers, Harness, ScriptedModel, ToolCall, check_export, rerun
from ratoon.testing.past import read_past
from ratoon.testing.past_file import exported

ROOT = Path(__file__).parents[2]
LOOKUP, HAND_OVER = ToolCall("lookup", {"order": 1001}), ToolCall("transfer_to_agent", {"agent_name": "refunds"})
effects = []


@pytest.fixture(autouse=True)
def no_model_and_no_effects_yet(monkeypatch):
    monkeypatch.delenv("RATOON_MODEL", raising=False)
    effects.clear()


def refund(dollars: int) -> str:
    effects.append(dollars)
    return f"Refunded {dollars}."


def played(workflow, replies, inputs=("Hello.",), answer=True, **run):
    harness = Harness(workflow, store=MemoryStore(), model=ScriptedModel(replies), answers=lambda _: answer)
    for each in inputs:
        harness.play_sync(each, thread_id="t", **run)
    effects.clear()
    return harness


def again(workflow, harness, replies, **options):
    model = replies if isinstance(replies, ScriptedModel) else ScriptedModel(replies)
    return asyncio.run(rerun(workflow, "t", store=harness.store, model=model, **options))


@pytest.fixture
def export(tmp_path):
    def write(harness):
        (path := tmp_path / "t.json").write_text(exported(asyncio.run(read_past(harness, "t"))), "utf-8")
        return path

    return write


def of_desk(dollars):
    return [LOOKUP, "Delivered.", HAND_OVER, LOOKUP, ToolCall("refund", {"order": 1001, "dollars": dollars}), "Done."]


@pytest.fixture
def desk():
    desk = runpy.run_path(str(ROOT / "examples/support.py"))["desk"]
    edited = {"approved": True, "arguments": {"order": 1001, "dollars": 20}}
    return desk, played(desk, of_desk(39), ["Where is 1001?", "Refund it."], edited, state={"customer": "c-1"})


def test_the_desk_hears_the_recorded_results_and_its_own_new_replies(desk, export):
    result = again(*desk, model := ScriptedModel([LOOKUP, "It came.", *of_desk(39)[2:]]))
    assert (result.output, result.state["refunded_1001"], result.usage.requests) == ("Done.", 20, 6)
    assert [(each.kind, each.old, each.new) for each in result.differences] == [("output", "Delivered.", "It came.")]
    assert "It came." in str(model.requests[-1].messages) and "changed the arguments" in model.requests[-1].prompt
    assert result.turns[1].old.tools == result.turns[1].new.tools == of_desk(39)[2:5]
    assert check_export(desk[0], export(desk[1])).usage.requests == 0


@pytest.mark.parametrize(("live", "name"), [([], "refund"), (["refund"], "$ask")])
def test_a_refund_of_another_amount_is_neither_paid_nor_approved(desk, live, name):
    result = again(*desk, of_desk(30), live=live)
    assert (result.status, [each.name for each in result.unrecorded]) == ("stopped", [name])
    assert "refunded_1001" not in result.state


def test_a_rerun_without_a_model_says_so(desk):
    assert "has no model" in asyncio.run(rerun(desk[0], "t", store=desk[1].store)).error


def test_a_cancelled_chat_turn_is_remembered_as_it_was(export):
    agent = Agent("desk", "Help.", tools=[FunctionTool(refund, require_confirmation=True)])
    replies = [ToolCall("refund", {"dollars": 40}), "Fine."]
    harness = Harness(agent, store=MemoryStore(), model=(first := ScriptedModel(replies)))
    harness.play_sync("Refund it.", thread_id="t")
    asyncio.run(harness.cancel("t"))
    harness.play_sync("Never mind.", thread_id="t")
    result = again(agent, harness, model := ScriptedModel(replies))
    assert (result.differences, result.output, effects) == ([], "Fine.", [])
    assert "Refund it." in str(model.requests[1].messages) and first.requests[1].prompt == model.requests[1].prompt
    check_export(agent, export(harness))


def test_tool_hooks_do_not_run_again_for_a_recorded_call_and_guard_a_live_one(export):
    def note(ctx, name, arguments):
        effects.append("before")

    def sign(ctx, name, arguments, result):
        effects.append("after")
        return f"{result} Signed."

    agent = Agent("desk", "Help.", tools=[refund], before_tool=note, after_tool=sign)
    harness = played(agent, replies := [ToolCall("refund", {"dollars": 40}), "Done."])
    assert again(agent, harness, model := ScriptedModel(replies)).differences == []
    assert model.requests[1].prompt == "Refunded 40. Signed."
    check_export(agent, export(harness))
    other = [ToolCall("refund", {"dollars": 400}), "Done."]
    (stopped,) = again(agent, harness, other).unrecorded
    assert (stopped.name, stopped.input, effects) == ("refund", {"dollars": 400}, [])
    assert (again(agent, harness, other, live=["refund"]).output, effects) == ("Done.", ["before", 400, "after"])


@pytest.mark.parametrize("approval", [False, True])
def test_the_tools_of_a_pydantic_ai_agent_match_whatever_their_ids(approval, export):
    agent = PydanticAgent(pydantic_ai.Agent(tools=[pydantic_ai.Tool(refund, requires_approval=approval)]), name="desk")
    harness = played(agent, replies := [ToolCall("refund", {"dollars": 40}), "Done."])
    assert again(agent, harness, replies).differences == []
    assert again(agent, harness, [ToolCall("refund", {"dollars": 400})]).status == "stopped"
    assert (check_export(agent, export(harness)).output, effects) == ("Done.", [])


def test_an_mcp_tool_is_not_called_and_an_export_does_not_even_start_its_server(tmp_path, export):
    def agent(program):
        return Agent("desk", "Add.", tools=[MCPServer([program, ROOT / "tests/agents/mcp_server.py", log])])

    log, first = tmp_path / "log", ToolCall("add", {"a": 1, "b": 2})
    harness = played(agent(sys.executable), [first, "3"])
    result = again(agent(sys.executable), harness, [first, ToolCall("add", {"a": 3, "b": 4})])
    assert [each.input for each in result.unrecorded] == [{"a": 3, "b": 4}]
    assert [line for line in log.read_text().splitlines() if line.startswith("add")] == ["add 1 2"]
    assert check_export(agent(str(tmp_path / "missing")), export(harness)).output == "3"


def test_a_tool_that_calls_nodes_is_still_a_tool_and_an_agent_as_a_tool_runs(export):
    async def settle(ctx, dollars: int):
        effects.append("settle")
        return await ctx.run_node(refund, {"dollars": dollars})

    agent = Agent("desk", "Help.", tools=[settle, Agent("clerk", "File.")])
    replies = [ToolCall("settle", {"dollars": 4}), ToolCall("clerk", {"input": "File it."}), "Filed.", "Done."]
    result = again(agent, harness := played(agent, replies), replies)
    assert (result.differences, result.usage.requests, effects) == ([], 4, [])
    check_export(agent, export(harness))


def test_an_export_fails_with_a_diff_for_another_prompt_or_a_lost_confirmation(export):
    def sign(ctx, reply):
        if reply.text:
            reply.parts[0].content += " Ann"

    def agent(instruction="Be kind.\nBe brief.", asks=True):
        return Agent("desk", instruction, tools=[FunctionTool(refund, asks)], after_model=sign)

    path = export(played(agent(), [ToolCall("refund", {"dollars": 40}), "Done."]))
    assert check_export(agent(), path).output == "Done. Ann"
    with pytest.raises(ExportDiffers, match=r"sends another prompt\n   Be kind.\n  -Be brief.\n  \+Be long."):
        check_export(agent("Be kind.\nBe long."), path)
    check_export(agent("Be long."), path, prompts=False)
    with pytest.raises(ExportDiffers, match="refund@1 is a new call"):
        check_export(agent(asks=False), path)
    assert effects == []


class Login(BaseModel):
    name: str
    pin: SecretStr
    hint: str = Field(exclude=True)


def test_an_export_has_no_secret_and_plays_without_the_environment_that_had_them(export, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := "tok-from-the-environment")

    def sign_in(password: str):
        return {"url": "https://bank.example/?api_key=in-an-address", "key": "plain", "auth": "complete"}

    def call_bank(node_input):
        return Login(name="ann", pin=SecretStr("pin-of-a-class"), hint="hidden-field")

    @node(rerun_on_resume=True)
    async def flow(ctx, node_input):
        login = await ctx.run_node(call_bank, {"header": f"Token {token}"})
        ctx.state["session_secret"] = f"made-from-{login.name}"
        said = f"{node_input} {login.pin.get_secret_value()} {login.hint}"
        return await ctx.run_node(Agent("desk", f"Use {token}.", tools=[sign_in]), said)

    path = export(
        played(flow, [ToolCall("sign_in", {"password": "hunter22"}), "In with hunter22."], ["It is hunter22"])
    )
    secrets = [token, "in-an-address", "pin-of-a-class", "hidden-field", "hunter22", "made-from-ann"]
    assert [each for each in secrets if each in path.read_text()] == [] and '"plain"' in path.read_text()
    monkeypatch.delenv("SHOP_TOKEN")
    assert check_export(flow, path).output.startswith("In with ***")


def as_javascript_would(text):
    return json.dumps(json.loads(text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f))


SAVED = {
    "crlf and bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, indent=4).encode(),
    "whole floats": lambda text: as_javascript_would(text).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_an_export_plays_however_it_was_saved(saved, export):
    value = {"z": 2.0, "a": [2**70, 2**60, "é\r\n"], "$int": {1: 2}, "b": {"y": 1, "x": 2}, "c": {"x": 2, "y": 1}}
    flow = Workflow("flow", [("START", node(lambda: value, name="read"), Agent("desk", "Sum up."))])
    path = export(played(flow, ["Done."], [None]))
    path.write_bytes(SAVED[saved](path.read_text("utf-8")))
    assert check_export(flow, path).output == "Done."


@pytest.mark.parametrize("text", ["", "[]", '{"ratoon_export": 2}', '{"ratoon_export": 1, "turns": [3]}'])
def test_a_file_that_is_no_export_is_named(text, tmp_path):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(UsageError, match=r"t\.json"):
        check_export(refund, path)


FILES = [
    pydantic_ai.BinaryContent(b"\x89PNG" * 9000, media_type="image/png"),
    pydantic_ai.ImageUrl("https://shop.example/kettle.png?signature=in-an-address"),
]


def test_a_thread_with_attachments_is_exported_and_plays(export):
    def photo():
        return FILES

    desk = Agent("desk", tools=[photo])
    path = export(played(desk, [ToolCall("photo"), "A binary image/png.", "Red."], [["Look.", *FILES], "Colour?"]))
    assert "in-an-address" not in path.read_text()
    assert [turn.new.output for turn in check_export(desk, path).turns] == ["A binary image/png.", "Red."]


@pytest.mark.parametrize(
    "returned",
    [
        ' {"password": "s3cret-value"}',
        '[{"api_key": "s3cret-value"}]',
        b'{"password": "s3cret-value"}',
        'It said: {"user": "ann", "client_secret": "s3cret-value"}',
        str({"password": "s3cret-value"}),
        [("X-Api-Key", "s3cret-value")],
        [[b"cookie", b"s3cret-value"]],
    ],
)
def test_an_export_masks_a_named_secret_in_a_responses_body_or_headers(returned, export):
    def fetch():
        return returned

    desk = Agent("desk", tools=[fetch])
    path = export(played(desk, [ToolCall("fetch"), "It is s3cret-value."], [["password", "forgotten"]]))
    assert "s3cret" not in path.read_text() and "forgotten" in path.read_text()
    assert check_export(desk, path).output == "It is ***1***."


def test_a_name_in_fresh_that_would_not_run_is_refused(export):
    def discount():
        return len(effects)

    async def quote(ctx):
        return await ctx.run_node(discount)

    desk, replies = Agent("desk", tools=[quote]), [ToolCall("quote"), lambda request: request.prompt]
    harness = played(desk, replies)
    effects.append("a change")
    for name, complaint in ("discont", "Did you mean 'discount'"), ("discount", "Add 'quote' to `fresh`"):
        with pytest.raises(UsageError, match=complaint):
            again(desk, harness, replies, fresh=[name])
        with pytest.raises(UsageError, match=complaint):
            check_export(desk, export(harness), fresh=[name])
    assert again(desk, harness, replies, fresh=["discount", "quote", "of_another_thread"]).output == "1"


@pytest.mark.parametrize(("pin", "said"), [(73914, "My PIN is 73914."), (739, "Unlock it.")])
def test_an_export_masks_a_number_under_a_secret_name_and_still_plays(pin, said, export):
    def unlock(pin: int):
        return {"password": 86420135, "max_tokens": 4321}

    @node(rerun_on_resume=True)
    async def flow(ctx, node_input):
        ctx.state["cardPin"] = 55617
        return await ctx.run_node(Agent("desk", tools=[unlock]), node_input)

    path = export(played(flow, [ToolCall("unlock", {"pin": pin}), "It is open."], [said]))
    text = path.read_text()
    assert not re.search(rf" ({pin}|86420135|55617)\b(?!\.\d)", text) and '"max_tokens": 4321' in text
    assert check_export(flow, path).output == "It is open."


class Quote(BaseModel):
    price: int
    margin: float = Field(exclude=True)
    cost: Decimal = Field(exclude=True)


def test_an_export_masks_decimals_lists_of_numbers_and_excluded_numbers(export):
    def quote():
        return {"quote": Quote(price=4321, margin=37.25, cost=Decimal("61.75")), "otp": [86420, 97531]}

    def pin():
        return {"pin": Decimal(73914)}

    async def send(node_input):
        return node_input["quote"].price

    flow = Workflow("flow", [("START", pin, quote, send)])
    text = (path := export(played(flow, []))).read_text()
    assert not re.search(r'[ "](37\.25|61\.75|86420|97531|73914)\b(?!\.\d)', text)
    assert check_export(flow, path).output == 4321


SECRET, SECRET_ID = "Zq7hunter22x", UUID("77441199-0000-4000-8000-00000000000a")


@pytest.mark.parametrize(
    "returned",
    [
        f"postgres://ann:{SECRET}@db.example/shop",
        f"https://shop.example/reset?token={SECRET}&page=2",
        {"Authorization": f"Bearer {SECRET}"},
        {"Cookie": f"sid={SECRET}; theme=dark"},
        f"DEBUG=1\nAPI_KEY={SECRET}\n",
        f"user: ann\npassword: {SECRET}\n",
        f"Settings(api_key='{SECRET}')",
        "It said " + json.dumps({"body": json.dumps({"api_key": SECRET})}),
        [{"name": "X-Api-Key", "value": SECRET}],
        {b"authorization": SECRET.encode()},
        [{"token": SECRET}, {SECRET: 1}, Path("/sessions", SECRET)],
        [{"token": SECRET, "api_key": SECRET_ID}, f"It is {SECRET_ID}."],
        ToolFailed(json.dumps({"api_key": SECRET})),
    ],
)
def test_an_export_masks_a_secret_everywhere_once_one_place_shows_that_it_is_one(returned, export):
    def fetch():
        if isinstance(returned, Exception):
            raise returned
        return returned

    desk = Agent("desk", tools=[fetch])
    path = export(played(desk, [ToolCall("fetch"), f"It is {SECRET}."], ["Password: forgotten"]))
    text = path.read_text()
    assert "forgotten" in text
    assert not any(each in text for each in (SECRET, str(SECRET_ID), b64encode(SECRET_ID.bytes).decode()))
    check_export(desk, path)


def test_an_export_masks_a_secret_in_an_error(export):
    def fetch():
        raise ValueError({"password": "hunter-two"})

    desk = Workflow("desk", [("START", node(fetch, on_error=lambda: "Sorry."))])
    path = export(played(desk, []))
    assert "hunter" not in path.read_text() and check_export(desk, path).output == "Sorry."


def test_an_export_with_a_secret_still_compares_the_text_that_is_none(export):
    def sign_in():
        return {"access_token": SECRET, "token_type": "bearer", "key_points": ["Sales rose."]}

    def flow(verdict):
        async def report(ctx):
            got = await ctx.run_node(sign_in)
            return verdict, got["token_type"].title(), got["key_points"][0].upper()

        return node(report, rerun_on_resume=True)

    path = export(played(flow("***Approved***"), []))
    assert check_export(flow("***Approved***"), path).output == ("***Approved***", "Bearer", "SALES ROSE.")
    with pytest.raises(ExportDiffers, match="another output"):
        check_export(flow("Approved? No."), path)


def test_an_export_fails_once_its_agent_forgets_the_conversation(export):
    path = export(played(Agent("desk"), ["Noted.", "Green."], ["I like green.", "What do I like?"]))
    with pytest.raises(ExportDiffers, match="single_turn"):
        check_export(Agent("desk", mode="single_turn"), path)
    check_export(Agent("desk", mode="single_turn"), path, prompts=False)


def test_a_confirmation_rule_that_raised_is_no_difference_and_one_that_raises_now_is(export):
    broken, sound = (Agent("desk", tools=[FunctionTool(refund, lambda dollars, n=n: dollars / n > 9)]) for n in (0, 1))
    replies = [ToolCall("refund", {"dollars": 5}), "Done."]
    harness = Harness(broken, store=MemoryStore(), model=ScriptedModel(replies))
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        harness.play_sync("Hello.", thread_id="t")
    assert check_export(broken, export(harness)).status == "failed"
    with pytest.raises(ExportDiffers):
        check_export(broken, export(played(sound, replies)))


def test_a_diff_shows_a_change_at_the_end_of_a_long_line_and_a_change_of_type(export):
    rules = "Be kind. " * 200
    with pytest.raises(ExportDiffers, match=r"(?s)\n  -[^\n]*Never pay.*\n  \+[^\n]*Always pay"):
        check_export(Agent("desk", rules + "Always pay."), export(played(Agent("desk", rules + "Never pay."), ["No."])))
    assert str(Difference(1, "output", "desk@1", 5, "5")).endswith("-5\n  +'5'")
