"""A chat on another queue is recorded in a thread of its own. If it is stopped, its caller's conversation has a gap.

No code of the caller need run at a cancel. So the gap only names that thread, and the next agent that chats fills it.
"""

from typing import Any

from ratoon.agents.agent import ModelNode
from ratoon.agents.nesting import nodes_and_tools_in
from ratoon.engine.call import Call
from ratoon.engine.chats import note_chat
from ratoon.nodes.base import BaseNode


def note_chat_elsewhere(call: Call, node: BaseNode[Any], thread_id: str) -> None:
    """For the stand-in of a queued node, if an agent in that chats."""
    agents = (each for each in nodes_and_tools_in(node) if isinstance(each, ModelNode))
    if any(each._chats_if(is_root=each is node and "/" not in call.path) for each in agents):
        note_chat(call, {"elsewhere": thread_id})
