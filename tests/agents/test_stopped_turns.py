"""What the next turn knows of one that was stopped."""

import asyncio
import os
import subprocess
import sys
from contextlib import nullcontext

import pydantic_ai
import pytest
from chatting import Chatting, texts
from pydantic_ai import BinaryContent, ModelHTTPError
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from ratoon import Agent, Context, FunctionTool, NodeFailed, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall

CUT_OFF = "[This reply was cut off before it was finished.]"


def refund(amount: int = 5):
    return f"paid {amount}"


def email():
    raise OSError("The mail server is down.")


def desk(**options):
    return Agent("desk", "Help.", tools=[refund, email], mode="chat", **options)


def under_a_parent(agent, **options):
    @node(rerun_on_resume=True)
    async def parent(ctx: Context, node_input):
        return await ctx.run_node(agent, node_input, **options)

    return Workflow("w", [("START", parent)])


@pytest.mark.parametrize(
    "root",
    [desk(), under_a_parent(desk()), pydantic_ai.Agent(name="desk", tools=[refund, email])],
    ids=["root", "child", "theirs"],
)
def test_a_turn_that_failed_and_was_given_up_keeps_its_message_and_its_tools(root, tmp_path):
    calls = [ToolCall("refund", {"amount": "much"}), ToolCall("refund", {"amount": 7})]
    chat = Chatting(root, ScriptedModel([calls, ToolCall("email"), *["Yes."] * 12]), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say("Refund me")
    chat.cancel()
    for _ in range(12):
        chat.say("Was I?")
    message, unfit, paid, unknown, reply, *later = texts(chat.model.requests[-1])
    assert (message, paid, reply, len(later)) == ("Refund me", "paid 7", CUT_OFF, 23)
    assert "did not run" in unfit
    assert "may or may not" in unknown
    assert [each.cut_off for each in chat.messages()[:4]] == [False, True, False, False]


def test_a_turn_that_is_resumed_is_remembered_once_and_whole(tmp_path):
    chat = Chatting(desk(), ScriptedModel([ToolCall("refund"), ValueError(), "Done.", "Yes."]), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say("Refund me")
    chat.resume()
    chat.say("Was I?")
    assert texts(chat.model.requests[-1]) == ["Refund me", "paid 5", "Done.", "Was I?"]


@pytest.mark.parametrize("ending", ["cancel", "fail"])
@pytest.mark.parametrize("fans_out", [False, True])
def test_the_text_that_was_streamed_is_kept(ending, fans_out, tmp_path):
    async def pieces(messages, info):
        yield "Your order"
        yield " is in"
        if ending == "fail":
            raise ValueError("No more.")
        await asyncio.Event().wait()

    async def listen(runner):
        async for event in runner.stream("Where?", thread_id="t"):
            if event.data == " is in" and ending == "cancel":
                await runner.cancel("t")

    root = Workflow("w", [("START", desk()), ("START", refund)]) if fans_out else desk()
    chat = Chatting(root, FunctionModel(stream_function=pieces), tmp_path)
    if ending == "fail":
        with pytest.raises(NodeFailed):
            chat.do(listen)
    else:
        chat.do(listen)
    chat.cancel()
    chat.model = ScriptedModel(["Leeds."])
    chat.say("Go on")
    assert texts(chat.model.requests[0]) == ["Where?", f"Your order is in\n{CUT_OFF}", "Go on"]


KILLED = """
import asyncio, os, sys
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from ratoon import Agent, Runner
from ratoon.testing import ScriptedModel, ToolCall

def refund():
    return "paid 5"

async def pieces(messages, info):
    yield "It is"
    yield " paid"
    while "It is paid" not in repr(runner.store.read(runner.store.find("t").key, 0)):
        await asyncio.sleep(0.02)
    os._exit(9)

async def main():
    async for _ in runner.stream("Refund me", thread_id="t"):
        pass

model = {
    "at once": ScriptedModel([lambda request: os._exit(9)]),
    "after a tool": ScriptedModel([ToolCall("refund"), lambda request: os._exit(9)]),
    "while streaming": FunctionModel(stream_function=pieces),
}[sys.argv[2]]
runner = Runner(Agent("desk", "Help.", tools=[refund]), store=sys.argv[1], model=model)
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("when", "kept"),
    [("at once", [CUT_OFF]), ("after a tool", ["paid 5", CUT_OFF]), ("while streaming", [f"It is paid\n{CUT_OFF}"])],
)
def test_a_turn_that_was_killed_and_then_cancelled_is_remembered(tmp_path, when, kept):
    chat = Chatting(desk(), ScriptedModel(["Yes."]), tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED, os.fspath(chat.path), when], check=False, timeout=120)
    assert killed.returncode == 9
    chat.cancel()
    chat.say("Was I?")
    assert texts(chat.model.requests[0]) == ["Refund me", *kept, "Was I?"]


def test_a_tool_that_was_never_allowed_is_not_taken_for_done(tmp_path):
    agent = Agent("desk", tools=[FunctionTool(refund, require_confirmation=True)])
    chat = Chatting(agent, ScriptedModel([ToolCall("refund"), "No."]), tmp_path)
    chat.say("Refund me")
    chat.cancel()
    chat.say("Was I?")
    assert "waited for a person's answer" in texts(chat.model.requests[1])[1]


def test_a_stopped_turn_says_that_a_person_changed_the_arguments(tmp_path):
    agent = Agent("desk", tools=[FunctionTool(refund, require_confirmation=True)])
    chat = Chatting(agent, ScriptedModel([ToolCall("refund", {"amount": 90}), ValueError(), "Nine."]), tmp_path)
    question = chat.say("Refund me").questions[0]
    with pytest.raises(NodeFailed):
        chat.resume({question.id: {"approved": True, "arguments": {"amount": 9}}})
    chat.cancel()
    chat.say("How much?")
    assert 'ran with {"amount": 9}' in texts(chat.model.requests[-1])[1]


@pytest.mark.parametrize(("isolated", "seen"), [(False, ["Hi", "Hello.", "Again"]), (True, ["Again"])])
def test_a_reply_is_remembered_though_the_node_around_it_did_not_finish(isolated, seen, tmp_path):
    @node(rerun_on_resume=True)
    async def parent(ctx: Context, node_input):
        await ctx.run_node(desk(), node_input, isolated=isolated)
        await ctx.ask("Send it?")

    chat = Chatting(Workflow("w", [("START", parent)]), ScriptedModel(["Hello.", "Hello."]), tmp_path)
    chat.say("Hi")
    chat.cancel()
    chat.say("Again")
    assert texts(chat.model.requests[1]) == seen


def test_tools_that_ran_before_a_fallback_are_remembered(tmp_path):
    model = ScriptedModel([ToolCall("refund"), ToolCall("email"), "Yes."])
    chat = Chatting(desk(on_error=lambda: "Sorry."), model, tmp_path)
    assert chat.say("Refund me").output == "Sorry."
    chat.say("Was I?")
    assert texts(model.requests[-1])[:2] == ["Refund me", "paid 5"]


@pytest.mark.parametrize(
    ("given", "left"),
    [(["Look", BinaryContent(b"BAD", media_type="image/png")], "Look\n[A file is"), ("BAD", "[A message that")],
)
def test_a_message_that_the_provider_refuses_does_not_spoil_later_turns(given, left, tmp_path):
    def answer(request):
        return ModelHTTPError(400, "m", "Refused.") if "BAD" in str(texts(request)) else "Fine."

    chat = Chatting(desk(), ScriptedModel([answer] * 4), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say(given)
    chat.cancel()
    assert [chat.say("Hi").output for _ in range(2)] == ["Fine."] * 2
    assert texts(chat.model.requests[-1])[0].startswith(left)


@pytest.mark.parametrize("raises", [False, True])
def test_a_message_that_a_guard_kept_from_the_model_never_reaches_it(raises, tmp_path):
    def guard(ctx, request):
        if "4111" in request.prompt and raises:
            raise PermissionError("A card number.")
        return "Please send no card numbers." if "4111" in request.prompt else None

    chat = Chatting(desk(before_model=guard), ScriptedModel(["Fine."]), tmp_path)
    with pytest.raises(NodeFailed) if raises else nullcontext():
        chat.say("My card is 4111")
    chat.cancel()
    chat.say("Sorry")
    assert "4111" not in str(texts(chat.model.requests[0]))
    assert chat.messages()[0].content == "My card is 4111"


def test_a_stopped_turn_keeps_a_result_as_its_hook_left_it(tmp_path):
    hooks = {"before_tool": lambda ctx, name, arguments: None, "after_tool": lambda ctx, name, arguments, result: "***"}
    chat = Chatting(desk(**hooks), ScriptedModel([ToolCall("refund"), ValueError(), "Yes."]), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say("Refund me")
    chat.cancel()
    chat.say("Was I?")
    assert texts(chat.model.requests[-1]) == ["Refund me", "***", CUT_OFF, "Was I?"]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("the model", ["Refund me", "paid 5", f"It is\n{CUT_OFF}"]),
        ("after_tool", ["Refund me", "[The call was made. Its result is left out here.]", CUT_OFF]),
    ],
)
def test_a_turn_that_the_next_message_interrupts_is_remembered(thread_of, where, kept):
    stuck, sent = asyncio.Event(), []

    async def stick(here):
        if here == where:
            stuck.set()
            await asyncio.Event().wait()

    async def pieces(messages, info):
        sent.append(texts(messages))
        if len(sent) == 1:
            yield {0: DeltaToolCall("refund", "{}")}
        elif stuck.is_set():
            yield "Yes."
        else:
            yield "It is"
            await stick("the model")

    async def talk(runner):
        async def listen(said, **options):
            return [event async for event in runner.stream(said, thread_id=thread.id, **options)][-1].data.status

        first = asyncio.create_task(listen("Refund me"))
        await stuck.wait()
        assert (await listen("Was I?", if_busy="interrupt"), await first) == ("completed", "cancelled")

    thread = thread_of(desk(after_tool=lambda *_: stick("after_tool")), model=FunctionModel(stream_function=pieces))
    thread.with_runner(talk)
    assert sent[-1] == [*kept, "Was I?"]


def test_the_text_of_a_tools_exception_reaches_no_model_though_the_run_paused_on_it(tmp_path):
    agent = Agent("desk", tools=[email, FunctionTool(refund, True)])
    chat = Chatting(agent, ScriptedModel([[ToolCall("email"), ToolCall("refund")], "No."]), tmp_path)
    assert chat.say("Refund me").status == "paused"
    chat.say("Did you write?", if_busy="interrupt")
    assert texts(chat.model.requests[-1])[1].endswith("It may or may not have taken effect.")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_tool_that_came_after_an_undone_one_is_remembered_once(is_resumed, tmp_path):
    agent = Agent("desk", tools=[node(lambda: "held", name="hold", undo=lambda: None), refund])
    failing = [ToolCall("refund"), ValueError("The model is down.")]
    chat = Chatting(agent, ScriptedModel([ToolCall("hold"), *failing * (1 + is_resumed), "Yes."]), tmp_path)
    for step in [lambda: chat.say("Refund me"), chat.resume][: 1 + is_resumed]:
        with pytest.raises(NodeFailed):
            step()
    chat.say("Was I refunded?", if_busy="interrupt")
    not_run = "The turn was stopped, and this call did not run."
    assert texts(chat.model.requests[-1]) == ["Refund me", not_run, "paid 5", CUT_OFF, "Was I refunded?"]


@pytest.mark.parametrize("has_finished", [False, True])
def test_an_agent_that_came_after_an_undone_step_is_remembered(has_finished, tmp_path):
    hold = node(lambda node_input: node_input, name="hold", undo=lambda: None)
    agent = Agent("desk", tools=[FunctionTool(refund, not has_finished)], mode="chat")
    replies = [ToolCall("refund"), *["Paid."] * has_finished, "Yes."]
    chat = Chatting(Workflow("w", [("START", hold, agent)], interrupt_after=["desk"]), ScriptedModel(replies), tmp_path)
    chat.say("Refund me")
    chat.say("Was I refunded?", if_busy="interrupt")
    said = texts(chat.model.requests[-1])
    assert (said[0], "paid 5" in said) == ("Refund me", has_finished)
