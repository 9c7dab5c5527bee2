"""LangChain's messages in state. LangGraph is no dependency, so its reducer's rules are written out here."""

import uuid
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage, convert_to_messages

from ratoon import Event, RequestInput, UsageError, node


def add_messages(left, right, format=None):
    by_id = {message.id: message for message in left}
    for message in convert_to_messages(right if isinstance(right, list) else [right]):
        message.id = message.id or str(uuid.uuid4())
        if isinstance(message, RemoveMessage):
            del by_id[message.id]
        else:
            by_id[message.id] = message
    return [each.model_copy(update={"id": None}) if format else each for each in by_id.values()]


add_messages.__module__ = "langgraph.graph.message"


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]


class Formatted(TypedDict):
    messages: Annotated[list, partial(add_messages, format="langchain-openai")]


class Short(TypedDict):
    messages: Annotated[list, lambda left, right: add_messages(left, right)[-10:]]


@pytest.mark.parametrize("schema", [Chat, Formatted, Short])
@pytest.mark.parametrize(
    "said", [lambda text: [{"role": "user", "content": text}], lambda text: ("user", text), HumanMessage]
)
def test_messages_in_any_form_can_be_removed_in_later_turns(chain, said, schema):
    def reply(messages):
        return Event(state={"messages": [AIMessage(messages[-1].content.upper())]})

    def trim(messages):
        return Event(state={"messages": [RemoveMessage(id=each.id) for each in messages[:-3]]})

    thread = chain(reply, trim, state_schema=schema)
    for text in "aaab":
        result = thread.run(state={"messages": said(text)})
    assert [(each.type, each.content) for each in result.state["messages"]] == [
        ("ai", "A"),
        ("human", "b"),
        ("ai", "B"),
    ]
    assert thread.get().state == result.state


def test_a_dict_where_only_a_message_fits_names_the_parameter(chain):
    def read(node_input: list[AnyMessage]):
        return node_input

    with pytest.raises(UsageError, match="'node_input'"):
        chain(read).run([{"role": "user", "content": "Hello"}])


def test_a_message_that_a_node_makes_again_after_a_pause_is_the_same_message(chain):
    calls = []

    def model(node_input, messages):
        calls.append(len(messages))

    @node(rerun_on_resume=True)
    async def talk(ctx):
        ctx.state["messages"] = [AIMessage("May I?")]
        await ctx.run_node(model, [HumanMessage("Go on.")])
        await ctx.ask("Send this?", payload=AIMessage("Dear all"))
        return "sent" if ctx.resume_inputs else RequestInput("Sure?")

    thread = chain(talk, state_schema=Chat)
    thread.run()
    thread.answer(True)
    result = thread.answer(True)
    assert (result.output, [each.content for each in result.state["messages"]], calls) == ("sent", ["May I?"], [1])


def test_messages_may_be_changed_in_place_if_they_are_written(chain):
    def edit(messages):
        messages[-1].content += "!"
        return Event(state={"messages": [messages[-1]]})

    def append(messages):
        messages.append(AIMessage("Hi"))
        return Event(state={"messages": messages})

    def drop(messages):
        messages.pop()
        return Event(state={"messages": messages})

    said = {"messages": [("user", "Hello")]}
    result = chain(edit, append, state_schema=Chat).run(state=said)
    assert [each.content for each in result.state["messages"]] == ["Hello!", "Hi"]
    with pytest.raises(UsageError, match="in place"):
        chain(drop, state_schema=Chat).run(state=said)
