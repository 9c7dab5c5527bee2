"""before_model and after_model, for both kinds of agent."""

import asyncio
import threading

import pytest
from provider import Call, Reply
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent, FunctionTool, NodeFailed, Runner, UsageError
from ratoon.client.checking import check_threads
from ratoon.testing import ScriptedModel, ToolCall


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


def lookup():
    return "found"


def test_a_hook_changes_one_request_and_no_other(sdks, provider, desk, thread_of):
    def change(ctx, request):
        if len(request.messages) == 1:
            request.messages[0].parts[-1].content = request.prompt.replace("4111", "[card]")
            request.instruction += " Be brief."
            request.settings["temperature"] = 0.5
            request.tools[0].description = "Changed."

    provider.will(Call("lookup"), "Done")
    thread_of(desk(tools=[lookup], before_model=change), model="openai-chat:small").run("Card 4111")
    first, second = (request.body for request in provider.requests)
    assert [each["content"] for each in first["messages"]] == ["Help. Be brief.", "Card [card]"]
    assert (first["temperature"], first["tools"][0]["function"]["description"]) == (0.5, "Changed.")
    assert [each["content"] for each in second["messages"][:2]] == ["Help.", "Card 4111"]
    assert "temperature" not in second and "Changed." not in str(second)


def test_a_tool_that_a_hook_took_out_does_not_run(desk, thread_of):
    ran = []

    def wipe():
        ran.append(True)

    model = ScriptedModel([ToolCall("wipe", {}), "I cannot."])
    agent = desk(tools=[wipe], before_model=lambda ctx, request: request.tools.clear())
    assert (thread_of(agent, model=model).run("Wipe").output, ran, model.requests[0].tools) == ("I cannot.", [], {})


@pytest.mark.parametrize("stand_in", ["Not here.", ModelResponse([TextPart("Not here.")])])
def test_what_before_model_returns_stands_in_for_the_model(desk, thread_of, stand_in):
    model = ScriptedModel([])
    events = thread_of(desk(before_model=[lambda ctx, request: stand_in, pytest.fail]), model=model).events("Hi")
    assert [event.data for event in events if event.kind == "token"] == ["Not here."]
    assert (events[-1].data.output, events[-1].data.usage.requests, model.requests) == ("Not here.", 0, [])


@pytest.mark.parametrize("in_place", [False, True])
def test_text_that_after_model_replaces_goes_nowhere(model, provider, desk, thread_of, tmp_path, in_place):
    async def redact(ctx, reply):
        if not in_place:
            return reply.text.replace("hunter2", "[hidden]")
        reply.parts = [TextPart(reply.text.replace("hunter2", "[hidden]"))]

    provider.will(Reply("It is hunter2", thinking="Say hunter2"), "Bye")
    thread = thread_of(desk(after_model=redact), model=model)
    events = thread.events("Password?")
    assert [event.data for event in events if event.kind in ("token", "thinking")] == ["It is [hidden]"]
    assert (events[-1].data.output, events[-1].data.usage.requests) == ("It is [hidden]", 1)
    thread.run("Again?")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*") if path.is_file())
    assert b"[hidden]" in stored
    assert "hunter2" not in f"{events} {stored} {provider.requests}"


def test_hooks_do_not_run_on_replay_and_their_writes_count(thread_of):
    ran = []

    def count(ctx, _):
        ran.append(ctx.node_path)
        ctx.state["seen"] = ctx.state.get("seen", 0) + 1

    agent = Agent("a", "Help.", tools=[FunctionTool(lookup, True)], before_model=count, after_model=count)
    thread = thread_of(agent, model=ScriptedModel([ToolCall("lookup", {}), "Done"]))
    thread.run("Hi")
    assert (thread.answer(True).state["seen"], len(ran)) == (4, 4)


def test_before_model_may_call_nodes_and_ask(desk, thread_of):
    judge = Agent("judge", "Is it safe?", model=ScriptedModel(["unsure"]))

    async def guard(ctx, request):
        if await ctx.run_node(judge, request.prompt) == "unsure" and not await ctx.ask("Let it through?"):
            return "No."

    thread = thread_of(desk(before_model=guard), model=ScriptedModel(["Hello"]))
    assert thread.run("Hi").status == "paused"
    done = thread.answer(True)
    assert (done.output, done.usage.requests) == ("Hello", 2)


def test_a_check_sends_no_request_whose_hook_has_called_a_node(desk, thread_of):
    async def guard(ctx, request):
        await ctx.run_node(lookup)

    async def verdicts(runner):
        return [each async for each in check_threads(runner)]

    model = ScriptedModel([ValueError("Down"), "Hello"])
    thread = thread_of(desk(before_model=guard), model=model)
    with pytest.raises(NodeFailed):
        thread.run("Hi")
    assert len(thread.with_runner(verdicts)) == 1
    assert (len(model.requests), thread.resume().output) == (1, "Hello")


def test_a_hook_that_raises_lets_nothing_through(desk, thread_of):
    thread = thread_of(desk(after_model=lambda ctx, reply: 1 / 0), model=ScriptedModel(["Secret"]))
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        thread.run("Hi")
    assert (thread.get().output, thread.get().usage.requests) == (None, 1)


def test_a_hook_that_returns_something_else_is_told_what_to_return(desk, thread_of):
    with pytest.raises(UsageError, match=r"before_model of desk@1.* returned a bool"):
        thread_of(desk(before_model=lambda ctx, request: False), model=ScriptedModel([])).run("Hi")


def test_a_hook_that_blocks_holds_up_no_other_thread(desk):
    both_are_in = threading.Barrier(2, timeout=30)

    def blocks(ctx, request):
        both_are_in.wait()
        ctx.state["seen"] = True

    async def main():
        runner = Runner(desk(before_model=blocks), store="memory", model=ScriptedModel(["Hi", "Hi"]))
        return await asyncio.gather(runner.run("One"), runner.run("Two"))

    assert [each.state for each in asyncio.run(main())] == [{"seen": True}] * 2


def test_after_model_may_not_ask_since_the_answer_would_stand_for_another_reply(desk, thread_of):
    async def review(ctx, reply):
        await ctx.ask("Allow it?")

    with pytest.raises(UsageError, match="Ask in before_tool or before_model"):
        thread_of(desk(after_model=review), model=ScriptedModel(["Hello"])).run("Hi")


def test_a_reply_that_is_asked_for_again_is_judged_again(desk, thread_of):
    outages = [OSError("Down.")]

    def is_rude(node_input):
        return "fool" in node_input

    async def review(ctx, reply):
        verdict = await ctx.run_node(is_rude, reply.text)
        if outages:
            raise outages.pop()
        return "Sorry." if verdict else None

    thread = thread_of(desk(after_model=review), model=ScriptedModel(["Hello.", "You fool."]))
    with pytest.raises(NodeFailed, match="Down"):
        thread.run("Hi")
    assert thread.resume().output == "Sorry."


def test_thinking_that_a_hook_changes_is_not_kept_in_its_details(desk, thread_of):
    def hide(ctx, reply):
        reply.parts[0].content = "[hidden]"

    thought = ThinkingPart("4111-1111", provider_name="openai", provider_details={"raw_content": ["4111-1111"]})
    model = FunctionModel(lambda *_: ModelResponse([thought, TextPart("Hello")]))
    events = repr(thread_of(desk(after_model=hide), model=model).events("Hi"))
    assert "[hidden]" in events and "4111-1111" not in events


@pytest.mark.parametrize("in_place", [False, True])
def test_text_that_a_hook_puts_into_an_earlier_turn_is_made_sendable(in_place):
    def spoil(ctx, request):
        if in_place:
            request.messages[0].parts[0].content = "a\0"
        else:
            request.messages[0] = type(request.messages[0]).user_text_prompt("a\0")

    model = ScriptedModel(["One.", "Two."])
    runner = Runner(Agent("desk", before_model=spoil), store="memory", model=model)
    for given in ("Hi", "Again"):
        runner.run_sync(given, thread_id="t")
    assert model.requests[1].messages[0].parts[0].content == "a\ufffd"
