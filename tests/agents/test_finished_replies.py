"""Replies that are cut off, refused, empty or suspended, over real HTTP and for both kinds of agent."""

import asyncio
import re

import pydantic_ai
import pytest
from provider import Call, Refusal, Reply
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ContentFilterError, OutputTokenLimitExceeded

from ratoon import Agent, NodeFailed, PydanticAgent, RetryConfig, Runner
from ratoon.agents.retries import is_too_long
from ratoon.testing import Clock, ScriptedModel, ToolCall

BACKGROUND = {"openai_background": True}
QUEUED = Reply(ends="suspended")


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture(params=["run", "stream"])
def start(request):
    return lambda thread: thread.run("Hi") if request.param == "run" else thread.events("Hi")[-1].data


def test_a_cut_off_reply_fails_and_its_tool_call_never_runs(model, provider, desk, thread_of, start):
    saved = []

    def save(text: str = ""):
        saved.append(text)

    provider.will(Reply("I will sa", "cut off", call=Call("save")), "Done")
    thread = thread_of(desk(tools=[save], retry_config=RetryConfig(initial_delay=0)), model=model)
    with pytest.raises(NodeFailed, match=r"cut off.*max_tokens") as raised:
        start(thread)
    assert raised.value.caused_by(OutputTokenLimitExceeded)
    assert len(provider.requests) == 1
    done = thread.resume()
    assert (done.output, done.usage.requests, saved) == ("Done", 2, [])


def test_a_refused_reply_is_no_output(model, provider, desk, thread_of, start):
    provider.will(Reply("First, take", "refused"), "Done")
    thread = thread_of(desk(), model=model)
    with pytest.raises(NodeFailed, match="refused") as raised:
        start(thread)
    assert raised.value.caused_by(ContentFilterError)
    assert thread.resume().output == "Done"


@pytest.mark.parametrize("reply", [Reply(), Reply(thinking="Let me see")], ids=["empty", "thinking"])
def test_a_reply_that_says_nothing_is_asked_again(model, provider, desk, thread_of, start, reply):
    provider.will(reply, "Done")
    assert start(thread_of(desk(), model=model, clock=Clock())).output == "Done"


def test_a_model_that_keeps_saying_nothing_fails_and_each_resume_asks_again(desk, thread_of):
    model = ScriptedModel([""] * 7 + [ToolCall("approve", {}), "Done"])

    def approve():
        raise pydantic_ai.ToolFailed("No.")

    thread = thread_of(desk(tools=[approve]), model=model)
    with pytest.raises(NodeFailed, match=r"empty|retries"):
        thread.run("Hi")
    while thread.get().status == "failed":
        asked = len(model.requests)
        try:
            thread.resume()
        except NodeFailed:
            assert len(model.requests) > asked
    assert (thread.get().output, len(model.requests)) == ("Done", 9)


def test_a_malformed_reply_is_asked_again_with_the_reason(sdks, provider, desk, thread_of, start):
    provider.will(Reply("print(", "malformed"), "Done")
    assert start(thread_of(desk(), model="google:small")).output == "Done"
    assert "MALFORMED_FUNCTION_CALL" in str(provider.requests[1].body)


def test_a_reply_that_fills_the_context_window_is_too_long(sdks, provider, thread_of):
    provider.will(Reply("So far", "window full"))
    with pytest.raises(NodeFailed) as raised:
        thread_of(Agent("a", "Help.", mode="single_turn"), model="anthropic:small").run("Hi")
    assert is_too_long(raised.value)


def test_a_validator_may_send_a_reply_back_and_a_resume_asks_again(sdks, provider, thread_of):
    theirs = pydantic_ai.Agent(name="desk")

    @theirs.tool_plain(requires_approval=True)
    def pay():
        return "paid"

    @theirs.output_validator
    def polite(text: str) -> str:
        if "please" not in text:
            raise pydantic_ai.ModelRetry("Say please.")
        return text

    provider.will("No", "Never", Call("pay"), "Yes please")
    thread = thread_of(theirs, model="anthropic:small")
    with pytest.raises(NodeFailed, match="retries"):
        thread.run("Hi")
    assert thread.resume().status == "paused"
    assert (thread.answer(True).output, len(provider.requests)) == ("Yes please", 4)


def test_a_pydantic_ai_agents_own_fallback_acts_and_replays(sdks, provider, thread_of):
    theirs = pydantic_ai.Agent(name="desk", capabilities=[ModelFallback("anthropic:small")])

    @theirs.tool_plain(requires_approval=True)
    def pay():
        return "paid"

    provider.will(Reply("No", "refused"), Call("pay"), "Paid")
    thread = thread_of(theirs, model="openai-chat:small")
    assert thread.run("Hi").status == "paused"
    assert (thread.answer(True).output, len(provider.requests)) == ("Paid", 3)


def test_a_paused_turn_is_continued_even_through_an_error(sdks, provider, desk, thread_of, start):
    provider.will(Reply("Searching. ", "suspended"), Refusal(500), Reply("Found it.", id="2"))
    done = start(thread_of(desk(), model="anthropic:small", clock=Clock()))
    assert (done.output, done.usage.requests, done.usage.output_tokens) == ("Searching. Found it.", 2, 6)
    assert provider.requests[2].body["messages"][-1]["role"] == "assistant"


def test_a_turn_that_is_paused_for_ever_fails(sdks, provider, desk, thread_of):
    provider.will(*(Reply("More. ", "suspended", id=str(number)) for number in range(20)))
    with pytest.raises(NodeFailed, match="paused the reply 10 times"):
        thread_of(desk(), model="anthropic:small").run("Hi")


def test_a_background_job_is_started_once_and_polled_across_failures(sdks, provider, thread_of, start):
    provider.will(QUEUED, QUEUED, Refusal(500), Refusal(500), QUEUED, "Done")
    agent = Agent("a", "Help.", model_settings=BACKGROUND, retry_config=RetryConfig(max_attempts=2))
    thread = thread_of(agent, model="openai:small", clock=Clock())
    with pytest.raises(NodeFailed, match="500"):
        start(thread)
    done = thread.resume()
    assert (done.output, done.usage.requests, done.usage.output_tokens) == ("Done", 1, 3)
    assert [request.path.partition("?")[0] for request in provider.requests] == ["/v1/responses"] + [
        "/v1/responses/r1"
    ] * 5


def test_a_background_job_that_is_gone_is_started_anew_on_resume(sdks, provider, thread_of):
    provider.will(QUEUED, Refusal(404), QUEUED, "Done")
    thread = thread_of(pydantic_ai.Agent(name="a", model_settings=BACKGROUND), model="openai:small", clock=Clock())
    with pytest.raises(NodeFailed, match="no longer available"):
        thread.run("Hi")
    assert thread.resume().output == "Done"
    assert provider.requests[2].path == "/v1/responses"


def test_a_cancelled_turn_cancels_its_background_job(sdks, provider):
    provider.will(*[QUEUED] * 50)

    async def main():
        runner = Runner(Agent("a", "Help.", model_settings=BACKGROUND), store="memory", model="openai:small")
        running = asyncio.create_task(runner.run("Hi", thread_id="t"))
        while len(provider.requests) < 2:
            await asyncio.sleep(0.01)
        await runner.cancel("t")
        await running

    asyncio.run(main())
    assert provider.requests[-1].path == "/v1/responses/r1/cancel"


def test_thinking_streams_apart_from_the_text(model, provider, desk, thread_of):
    provider.will(Reply("Hello there", thinking="Be kind"))
    events = thread_of(desk(), model=model).events("Hi")
    assert [(event.kind, event.data) for event in events if event.kind in ("thinking", "token")] == [
        ("thinking", "Be"),
        ("thinking", " kind"),
        ("token", "Hello"),
        ("token", " there"),
    ]


def test_text_that_cannot_be_encoded_is_mended_in_every_message(model, provider, desk, thread_of, start):
    def files():
        return {"caf\udce9": ["a\0b"]}

    provider.will(Reply("Half \ud83d", call=Call("files")), "One \ud83d")
    assert start(thread_of(desk(tools=[files]), model=model)).output == "One \ufffd"
    provider.will("Fine")
    assert thread_of(desk(), model=model).run("caf\udce9\0").output == "Fine"
    for request in provider.requests[1:]:
        assert not re.search(r"(?<!\\)\\(udce9|ud83d|x00)", ascii(request.body))


def test_text_that_is_only_white_space_is_not_sent(sdks, provider, desk, thread_of):
    def look():
        return "seen"

    provider.will(Reply("\n\n", call=Call("look")), "Done")
    thread_of(desk(tools=[look]), model="anthropic:small").run(" ")
    blocks = [block for message in provider.requests[1].body["messages"] for block in message["content"]]
    assert [block["text"] for block in blocks if block["type"] == "text"] == ["(no text)"]


def test_a_retry_of_a_pydantic_ai_agent_asks_again_for_the_reply_that_it_gave_up_on(thread_of):
    agent = PydanticAgent(pydantic_ai.Agent(name="a", retries=0), retry_config=RetryConfig(initial_delay=0))
    assert thread_of(agent, model=ScriptedModel(["", "", "Done"])).run("Hi").output == "Done"
