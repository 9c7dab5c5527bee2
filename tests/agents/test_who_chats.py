"""Which agents take part in the conversation, and what each is sent."""

import asyncio

import pydantic_ai
import pytest
from chatting import Chatting, texts

from ratoon import Agent, CachePolicy, Context, Event, Runner, Threads, UsageError, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall


def router():
    return Event(route="help")


@pytest.mark.parametrize("first", [Agent("redact", "Remove cards."), pydantic_ai.Agent(name="redact")])
def test_a_single_turn_agent_leaves_nothing_in_the_conversation(first, tmp_path):
    model = ScriptedModel(["[CARD]", "Noted.", "Well?", "Yes."])
    chat = Chatting(Workflow("w", [("START", first, Agent("desk", "Help.", mode="chat"))]), model, tmp_path)
    chat.say("4111")
    chat.say("Hm?")
    assert list(map(texts, model.requests[2:])) == [["Hm?"], ["[CARD]", "Noted.", "Well?"]]


@pytest.mark.parametrize(("mode", "seen"), [(None, ["I am Ann", "Hello.", "Who?"]), ("single_turn", ["Who?"])])
def test_a_root_agent_chats_unless_it_is_told_not_to(mode, seen, tmp_path):
    chat = Chatting(Agent("friend", mode=mode), ScriptedModel(["Hello.", "Ann."]), tmp_path)
    chat.say("I am Ann")
    chat.say("Who?")
    assert (texts(chat.model.requests[1]), chat.model.requests[1].instruction) == (seen, None)


def test_a_pydantic_ai_root_remembers_its_tools_and_keeps_its_system_prompt_first(tmp_path):
    theirs = pydantic_ai.Agent(name="desk", system_prompt="Be kind.")
    theirs.tool_plain(name="stock")(lambda: "3 left")
    chat = Chatting(theirs, ScriptedModel([ToolCall("stock"), "Three.", "Yes."]), tmp_path)
    chat.say("How many?")
    chat.say("Sure?")
    assert texts(chat.model.requests[2]) == ["Be kind.", "How many?", "3 left", "Three.", "Sure?"]


def test_the_conversation_says_who_spoke_also_without_the_app_and_during_a_pause(tmp_path):
    async def ask(ctx: Context):
        return await ctx.ask("Sure?")

    chat = Chatting(Agent("desk", tools=[ask]), ScriptedModel([*["Hello."] * 12, ToolCall("ask")]), tmp_path)
    for text in [*["Hi"] * 12, "Do it"]:
        chat.say(text)
    said = [(each.role, each.agent, each.content) for each in asyncio.run(Threads(chat.path).messages("t"))]
    assert said == [*[("user", "desk", "Hi"), ("assistant", "desk", "Hello.")] * 12, ("user", "desk", "Do it")]


@pytest.mark.parametrize("reply", [" \n", "caf\udce9"])
def test_no_reply_makes_the_next_turn_unsendable(reply, tmp_path):
    calls = [ToolCall("no.such tool", {"file": "caf\udce9"}), ToolCall("lambda")]
    chat = Chatting(Agent("desk", tools=[lambda: "\udce9"]), ScriptedModel([calls, reply, "Fine.", "Fine."]), tmp_path)
    chat.say("Hi")
    chat.say("Again")
    messages = chat.model.requests[-1].messages
    assert all(text.encode().strip() for text in texts(messages))
    assert [part.tool_name for part in messages[1].parts] == ["no_such_tool", "lambda"]


@pytest.mark.parametrize(
    "desk",
    [Agent("desk", "Help."), pydantic_ai.Agent(name="desk"), Workflow("inner", [("START", Agent("desk", "Help."))])],
    ids=["ours", "theirs", "subgraph"],
)
def test_an_agent_behind_a_router_gets_the_nearest_value(desk, tmp_path):
    def shout(node_input):
        return node_input.upper()

    chat = Chatting(Workflow("w", [("START", shout, router, {"help": desk})]), ScriptedModel(["Soon."]), tmp_path)
    chat.say("where?")
    assert chat.model.requests[0].prompt == "WHERE?"


def test_an_agent_with_a_placeholder_takes_nothing_from_upstream(tmp_path):
    flow = Workflow("w", [("START", router, {"help": Agent("poet", "Write on {topic}.")})])
    chat = Chatting(flow, ScriptedModel(["A line."]), tmp_path)
    chat.say("secret", state={"topic": "cane"})
    assert texts(chat.model.requests[0]) == ["Write on cane."]


@pytest.mark.parametrize("desk", [Agent("desk", "Help."), Workflow("inner", [("START", Agent("desk", "Help."))])])
def test_a_cache_tells_apart_the_values_from_upstream(desk):
    flow = Workflow("w", [("START", router, {"help": node(desk, cache=CachePolicy(key="all"))})])
    runner = Runner(flow, store="memory", model=ScriptedModel(["one", "two"]))
    assert [runner.run_sync(text).output for text in "aba"] == ["one", "two", "one"]


def test_the_value_upstream_outlasts_many_rounds_without_one(tmp_path):
    @node(rerun_on_resume=True)
    async def wait(ctx: Context):
        return Event(route=await ctx.ask("Again?"))

    flow = Workflow("w", [("START", wait), (wait, {"again": wait, "help": Agent("desk", "Help.")})])
    chat = Chatting(flow, ScriptedModel(["Soon."]), tmp_path)
    result = chat.say("Where?")
    for answer in [*["again"] * 15, "help"]:
        result = chat.resume({result.questions[0].id: answer})
    assert chat.model.requests[0].prompt == "Where?"


def plain(ctx):
    return f"Serve {ctx.state['who']} {{literally}}."


async def awaited(ctx):
    return plain(ctx)


@pytest.mark.parametrize("instruction", [plain, awaited])
def test_an_instruction_may_be_a_function(instruction, tmp_path):
    chat = Chatting(Agent("desk", instruction), ScriptedModel(["Hello."]), tmp_path)
    chat.say("Hi", state={"who": "Ann"})
    assert chat.model.requests[0].instruction == "Serve Ann {literally}."


@pytest.mark.parametrize(("instruction", "error"), [("", "nothing to send"), (lambda ctx: 7, "returned a int")])
def test_an_agent_needs_something_to_send(instruction, error):
    with pytest.raises(UsageError, match=error):
        Runner(Agent("desk", instruction), store="memory", model=ScriptedModel([])).run_sync()


@pytest.mark.parametrize("nothing", [None, ""])
def test_an_instruction_that_stands_in_for_the_message_is_not_shown_as_the_users(nothing, tmp_path):
    chat = Chatting(Agent("desk", "Greet. Never offer over 20%."), ScriptedModel(["Hello.", "No."]), tmp_path)
    chat.say(nothing)
    chat.say("30%?")
    assert [each.content for each in chat.messages()] == ["Hello.", "30%?", "No."]
    assert texts(chat.model.requests[1]) == ["(no message)", "Hello.", "30%?"]


@pytest.mark.parametrize("message", [None, "And this?"])
def test_a_file_that_fills_a_placeholder_is_sent_as_a_file_and_once(message, tmp_path):
    photo = pydantic_ai.BinaryContent(b"\x89PNG" * 100, media_type="image/png", identifier="door")
    chat = Chatting(Agent("desk", "Describe {photo}"), ScriptedModel(["A door.", "Red."]), tmp_path)
    chat.say(message, state={"photo": photo})
    chat.say("Which colour?")
    first, second = chat.model.requests
    (sent,) = texts(first)
    assert (sent[:2], sent[2].data) == ([message or "Describe See file door.", "This is file door:"], photo.data)
    assert second.instruction == "Describe See file door."
    assert [type(each) for each in texts(second)] == [str, str, list]
