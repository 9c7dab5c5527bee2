"""LangChain's messages in state. LangGraph is no dependency, so its reducer's rules are written out here."""

import uuid
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage, convert_to_messages

from ratoon import Event, UsageError


def add_messages(left, right):
    by_id = {message.id: message for message in left}
    for message in convert_to_messages(right if isinstance(right, list) else [right]):
        message.id = message.id or str(uuid.uuid4())
        if isinstance(message, RemoveMessage):
            del by_id[message.id]
        else:
            by_id[message.id] = message
    return list(by_id.values())


add_messages.__module__ = "langgraph.graph.message"


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]


@pytest.mark.parametrize(
    "said", [lambda text: [{"role": "user", "content": text}], lambda text: ("user", text), HumanMessage]
)
def test_messages_in_any_form_can_be_removed_in_later_turns(chain, said):
    def reply(messages):
        return Event(state={"messages": [AIMessage(messages[-1].content.upper())]})

    def trim(messages):
        return Event(state={"messages": [RemoveMessage(id=each.id) for each in messages[:-3]]})

    thread = chain(reply, trim, state_schema=Chat)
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
