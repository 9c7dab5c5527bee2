"""Tool calls that a careless server passes on. None may run wrongly, or leave a chat that cannot be sent."""

import pytest
from provider import Call, Refusal
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from ratoon import NodeFailed


@pytest.mark.parametrize("call_id", ["same", "", None, "a\0"])
def test_each_call_of_a_reply_gets_an_id_of_its_own(desk, thread_of, call_id):
    paid, sent = [], []

    def pay(amount: int):
        paid.append(amount)
        return f"Paid {amount}"

    def respond(messages, info):
        sent.append(messages)
        if len(sent) == 1:
            return ModelResponse([ToolCallPart("pay", {"amount": amount}, call_id) for amount in (1, 2)])
        if len(sent) == 2:
            raise ValueError("Down")
        return ModelResponse([TextPart("Done")])

    thread = thread_of(desk(tools=[pay]), model=FunctionModel(respond))
    with pytest.raises(NodeFailed, match="Down"):
        thread.run("Hi")
    assert (thread.resume().output, thread.run("Thanks").output, sorted(paid)) == ("Done", "Done", [1, 2])
    for messages in sent[1:]:
        ids = [call.tool_call_id for call in messages[1].parts]
        assert all(each and each.isprintable() for each in ids)
        results = {part.tool_call_id: part.content for part in messages[2].parts}
        assert [results[each] for each in ids] == ["Paid 1", "Paid 2"]


@pytest.mark.parametrize("arguments", [[1], [], 3])
def test_arguments_that_are_no_object_are_sent_back(sdks, provider, desk, thread_of, arguments):
    def pay(amount: int = 0):
        raise AssertionError

    provider.will(Call("pay", arguments), "Sorry", "Fine")
    thread = thread_of(desk(tools=[pay]), model="anthropic:small")
    assert (thread.run("Hi").output, thread.run("Again").output) == ("Sorry", "Fine")


@pytest.mark.parametrize(("name", "fit"), [("multi_tool_use.parallel", "multi_tool_use_parallel"), ("", "_")])
def test_a_made_up_name_that_providers_forbid_is_not_sent_back(sdks, provider, desk, thread_of, name, fit):
    def look():
        return "seen"

    provider.will(Call(name), Refusal(400), "Done")
    thread = thread_of(desk(tools=[look]), model="openai-chat:small")
    with pytest.raises(NodeFailed, match="Refused"):
        thread.run("Hi")
    assert thread.resume().output == "Done"
    for request in provider.requests[1:]:
        assert request.body["messages"][-2]["tool_calls"][0]["function"]["name"] == fit
