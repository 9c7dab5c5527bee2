"""What a guard keeps from the model stays away from it, and a guard spoils no summary."""

from contextlib import nullcontext

import pytest
from chatting import Chatting, texts
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart

from ratoon import Agent, History, NodeFailed
from ratoon.testing import ScriptedModel, ToolCall

STORY = " It is a long story." * 25


def card():
    return "4111"


def summarising(request):
    if request.prompt.startswith("Summarise"):
        return "The user is Ann." if "Ann" in str(request.messages) else "Nothing."
    return ToolCall("card") if request.prompt.startswith("Card") else "Fine."


def long_chat(agent, path):
    return Chatting(agent, ScriptedModel([summarising] * 20), path)


def test_a_guard_of_the_topic_and_one_of_the_replies_leave_the_summary_alone(desk, tmp_path):
    def on_topic(ctx, request):
        return None if "order" in request.prompt else "Only orders, please."

    def no_names(ctx, reply):
        return "I cannot say that." if "Ann" in reply.text else None

    chat = long_chat(desk(before_model=on_topic, after_model=no_names, history=History(200)), tmp_path)
    chat.say(f"I am Ann, with an order.{STORY}")
    chat.say(f"My order.{STORY}")
    assert texts(chat.model.requests[-1])[0].endswith("\nThe user is Ann.")


@pytest.mark.parametrize("raises", [False, True])
def test_a_guard_that_answers_everything_for_a_while_costs_no_history(desk, raises, tmp_path):
    def closed(ctx, request):
        if ctx.state["is_closed"] and raises:
            raise PermissionError("Closed.")
        return "We are closed." if ctx.state["is_closed"] else None

    chat = long_chat(desk(before_model=closed, history=History(200)), tmp_path)
    chat.say(f"I am Ann.{STORY}", state={"is_closed": False})
    with pytest.raises(NodeFailed, match="Closed") if raises else nullcontext():
        assert chat.say(f"Hello?{STORY}", state={"is_closed": True}).output == "We are closed."
    chat.cancel()
    chat.say(f"Who am I?{STORY}", state={"is_closed": False})
    assert texts(chat.model.requests[-1])[0].endswith("\nThe user is Ann.")


def test_a_chat_that_is_too_long_goes_on_though_a_guard_declines_its_summary(tmp_path):
    def needs_tools(ctx, request):
        return None if request.tools else "No."

    model = ScriptedModel(["Fine.", ModelContextWindowExceededError("narrow", "Too long."), "Again."])
    chat = Chatting(Agent("desk", tools=[card], before_model=needs_tools), model, tmp_path)
    chat.say(STORY * 4)
    assert chat.say("More").output == "Again."
    assert texts(model.requests[-1])[0].endswith("is left out here.]")


def test_a_hook_that_hides_the_results_of_tools_hides_them_from_the_summary(desk, tmp_path):
    def hide(ctx, request):
        for part in (part for message in request.messages for part in message.parts):
            if isinstance(part, ToolReturnPart):
                part.content = "[hidden]"

    chat = long_chat(desk(tools=[card], before_model=hide, history=History(200)), tmp_path)
    chat.say(f"Card?{STORY}")
    chat.say(STORY)
    assert "card gave: [hidden]" in texts(chat.model.requests[2])[0]
    assert "4111" not in str(list(map(texts, chat.model.requests)))


@pytest.mark.parametrize("raises", [False, True])
def test_a_result_that_a_guard_kept_from_the_model_never_reaches_it(desk, raises, tmp_path):
    def guard(ctx, request):
        has_card = "4111" in str(request.messages[-1].parts[-1].content)
        if has_card and raises:
            raise PermissionError("A card number.")
        return "I cannot show that." if has_card else None

    chat = long_chat(desk(tools=[card], before_model=guard), tmp_path)
    with pytest.raises(NodeFailed) if raises else nullcontext():
        chat.say("Card?")
    chat.cancel()
    chat.say("Why not?")
    assert texts(chat.model.requests[-1])[:2] == ["Card?", "[The call was made. Its result is left out here.]"]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_message_that_waits_for_review_reaches_the_model_only_if_it_is_allowed(desk, is_allowed, tmp_path):
    async def review(ctx, request):
        if "4111" in request.prompt:
            await ctx.ask("Send it?")

    chat = long_chat(desk(before_model=review), tmp_path)
    paused = chat.say("It is 4111")
    chat.resume({paused.questions[0].id: True}) if is_allowed else chat.cancel()
    chat.say("Well?")
    assert ("It is 4111" in texts(chat.model.requests[-1])) == is_allowed


def test_a_message_whose_turn_failed_before_the_guard_saw_it_does_not_get_round_it(tmp_path):
    def guard(ctx, request):
        return "No card numbers." if "4111" in request.prompt else None

    model = ScriptedModel(["Fine.", ValueError("The model is down."), *[summarising] * 3])
    chat = Chatting(Agent("desk", before_model=guard, history=History(200)), model, tmp_path)
    chat.say(STORY)
    with pytest.raises(NodeFailed, match="down"):
        chat.say(f"4111{STORY}")
    chat.cancel()
    chat.say("Well?")
    assert "4111" not in str(list(map(texts, model.requests)))


def test_a_message_that_the_guard_let_through_is_remembered(desk, tmp_path):
    hooks = {"before_model": lambda *_: None, "after_model": lambda *_: ModelResponse([TextPart("Checked.")])}
    chat = Chatting(desk(**hooks), ScriptedModel(["One.", ValueError(), "Three."]), tmp_path)
    chat.say("First")
    with pytest.raises(NodeFailed):
        chat.say("Second")
    chat.cancel()
    chat.say("Third")
    assert texts(chat.model.requests[-1])[::2] == ["First", "Second", "Third"]


def test_a_hook_can_transfer_without_the_model_and_the_specialist_gets_the_message(tmp_path):
    def by_keyword(ctx, request):
        return ModelResponse([ToolCallPart("transfer_to_agent", {"agent_name": "billing"})])

    chat = long_chat(Agent("triage", before_model=by_keyword, sub_agents=[Agent("billing")]), tmp_path)
    chat.say("Refund me")
    chat.say("Now")
    assert [texts(request)[0] for request in chat.model.requests] == ["Refund me"] * 2
    assert "transferred to billing" in texts(chat.model.requests[-1])[1]
