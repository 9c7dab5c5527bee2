"""A chat goes on when it outgrows the model."""

import json

import pydantic_ai
import pytest
from chatting import Chatting, texts
from provider import Call, Refusal
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent, Context, FunctionTool, History, NodeFailed, PydanticAgent, Runner, UsageError
from ratoon.testing import ScriptedModel, ToolCall


class Narrow(FunctionModel):
    """Looks each message up, and refuses a request of more than 6,000 characters."""

    def __init__(self, window=None):
        super().__init__(self.answer, profile={"context_window": window})
        self.asked, self.summarised, self.refused = [], [], 0

    async def answer(self, messages, info):
        if sum(map(len, said := texts(messages))) > 6000:
            self.refused += 1
            raise ModelContextWindowExceededError("narrow", "Too long.")
        if said[-1].startswith("Summarise"):
            self.summarised.append(said)
            assert "max_tokens" not in info.model_settings
            return ModelResponse([TextPart("The user is Ann." if "Ann" in str(said) else "Nothing.")])
        self.asked.append(said)
        if isinstance(messages[-1].parts[-1], ToolReturnPart):
            return ModelResponse([TextPart("Found.")])
        return ModelResponse([ToolCallPart("lookup", {"what": said[-1][:8]})])


def lookup(what: str) -> str:
    return f"first {'x' * 50_000} last" if what == "all" else "y" * 300


def talk(chat, turns=40):
    async def all_of(runner):
        for number in range(turns):
            await runner.run(f"{'I am Ann' if number == 0 else number} {'z' * 100}", thread_id="t")

    chat.do(all_of)


@pytest.mark.parametrize("is_theirs", [False, True])
@pytest.mark.parametrize(("window", "history"), [(1500, None), (None, None), (None, History(max_tokens=1000))])
def test_older_turns_give_way_to_a_summary_that_later_turns_reuse(window, history, is_theirs, tmp_path):
    agent = Agent("desk", "Help.", tools=[lookup], history=history, model_settings={"max_tokens": 5})
    if is_theirs:
        agent = PydanticAgent(pydantic_ai.Agent(name="desk", tools=[lookup]), history=history)
    chat = Chatting(agent, model := Narrow(window), tmp_path)
    talk(chat)
    chat.say("Who am I?")
    assert "The user is Ann." in model.asked[-1][0]
    assert 2 <= len(model.summarised) <= 10
    assert sum("I am Ann" in str(each) for each in model.summarised) == 1
    assert bool(model.refused) == (not window and not history)
    assert (len(chat.messages()), chat.messages()[0].content[:8]) == (82, "I am Ann")


@pytest.mark.parametrize("max_tokens", [1000, None])
def test_older_turns_can_be_dropped_instead(max_tokens, tmp_path):
    chat = Chatting(Agent("desk", tools=[lookup], history=History(max_tokens, summarise=False)), Narrow(), tmp_path)
    talk(chat)
    assert (chat.model.summarised, len(chat.messages())) == ([], 80)
    assert 20 < int(chat.model.asked[-1][0].split()[0]) < 39


def test_a_summary_is_not_streamed_but_is_counted(tmp_path):
    chat = Chatting(Agent("desk", tools=[lookup]), Narrow(), tmp_path)
    talk(chat, 8)
    chat.root = Agent("desk", tools=[lookup], history=History(max_tokens=400))

    async def listen(runner):
        return [event async for event in runner.stream("More", thread_id="t")]

    events = chat.do(listen)
    assert [event.data for event in events if event.kind == "token"] == ["Found."]
    assert (events[-1].data.usage.requests, len(chat.model.summarised)) == (3, 1)


@pytest.mark.parametrize(("before", "after"), [(400, None), (None, 400), (400, 200)])
def test_a_paused_turn_goes_on_though_the_limit_has_changed(before, after, tmp_path):
    async def asking(ctx: Context, what: str):
        return await ctx.ask("Sure?")

    def agent(max_tokens):
        return Agent("desk", tools=[FunctionTool(asking, name="lookup")], history=History(max_tokens))

    chat = Chatting(Agent("desk", tools=[lookup]), model := Narrow(), tmp_path)
    talk(chat, 8)
    chat.root = agent(before)
    paused = chat.say("More")
    chat.root = agent(after)
    assert chat.resume({paused.questions[0].id: "yes"}).output == "Found."
    assert len(model.asked) == 18
    assert sum("I am Ann" in str(each) for each in model.summarised) == 1


@pytest.mark.parametrize("mode", ["chat", "single_turn"])
def test_a_huge_result_of_a_tool_is_clipped(mode, tmp_path):
    chat = Chatting(Agent("desk", tools=[lookup], mode=mode), model := Narrow(), tmp_path)
    chat.say("I am Ann")
    assert chat.say("all").output == "Found."
    result = model.asked[-1][-1]
    assert (result[:5], result[-4:], "characters are left out" in result) == ("first", "last", True)
    assert chat.say("More").output == "Found."


def test_a_huge_message_fails_only_its_own_turn(tmp_path):
    chat = Chatting(Agent("desk", tools=[lookup]), model := Narrow(), tmp_path)
    chat.say("I am Ann")
    with pytest.raises(NodeFailed, match="Too long"):
        chat.say("w" * 50_000)
    chat.cancel()
    assert chat.say("Who am I?").output == "Found."
    assert "The user is Ann." in model.asked[-1][0]


def test_each_member_of_a_team_goes_on_from_the_same_summary():
    def answer(request):
        if request.prompt.startswith("Summarise"):
            return "The user is Ann."
        return ToolCall("transfer_to_agent", {"agent_name": "billing"}) if request.prompt == "Bill" else "Fine."

    billing = Agent("billing", "Bill.", history=History(200))
    model = ScriptedModel([answer] * 20)
    runner = Runner(Agent("triage", "Sort.", sub_agents=[billing]), store="memory", model=model)
    for text in ("z" * 500, "z" * 500, "Bill", "More"):
        runner.run_sync(text, thread_id="t")
    summary, _, message, *_ = texts(model.requests[-1])
    assert (summary[-16:], message, model.requests[-1].instruction) == ("The user is Ann.", "Bill", "Bill.")


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"summarise": "yes"}])
def test_unfit_limits_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        History(**options)


TOO_LONG = {
    "openai-chat": "This model's maximum context length is 1000 tokens.",
    "openai": "Your input exceeds the context window of this model.",
    "anthropic": "prompt is too long: 3000 tokens > 1000 maximum",
    "google": "The input token count (3000) exceeds the maximum number of tokens allowed (1000).",
}


def test_a_team_goes_on_when_a_gateway_says_in_words_alone_that_the_chat_is_too_long(model, provider, tmp_path):
    def answer(request):
        if len(body := json.dumps(request.body)) > 6000:
            return Refusal(400, message=TOO_LONG[model.partition(":")[0]])
        return "The user is Ann." if "Summarise" in body and "Ann" in body else "Fine."

    provider.will(Call("transfer_to_agent", {"agent_name": "billing"}), *[answer] * 10)
    chat = Chatting(Agent("triage", sub_agents=[Agent("billing")]), model, tmp_path)
    assert [chat.say(name + "z" * 2000).output for name in ("Ann", "", "")] == ["Fine."] * 3
    assert "The user is Ann." in json.dumps(provider.requests[-1].body)
