"""LangGraph's `add_messages` as a reducer.

The trap: it gives a random id to each message that has none. A total is added up anew whenever a thread is loaded, so
the ids would change, and a `RemoveMessage` on record would name a message that is not there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from importlib import import_module
from itertools import count
from typing import Any


@dataclass(frozen=True)
class AddMessages:
    """Makes each missing id from the message itself, so that it is the same in any branch and at any load."""

    reducer: Callable[[Any, Any], Any]

    def __call__(self, total: Any, increment: Any) -> Any:
        given = increment if isinstance(increment, list) else [increment]
        messages = import_module("langchain_core.messages").convert_to_messages(given)
        taken = {_id_of(each) for each in (*total, *given)}
        for source, message in zip(given, messages, strict=True):
            if _id_of(source) is None:
                stem = sha256(ascii((message.type, message.content)).encode()).hexdigest()[:24]
                message.id = next(name for number in count() if (name := f"{stem}-{number}") not in taken)
                taken.add(message.id)
        return self.reducer(total, messages)


def _id_of(message: Any) -> Any:
    return message.get("id") if isinstance(message, dict) else getattr(message, "id", None)


_wrapped = lru_cache(64)(AddMessages)
"""Two schemas that name the same reducer must have the same object."""


def with_lasting_ids(reducer: Any) -> Any:
    is_theirs = getattr(getattr(reducer, "func", reducer), "__module__", None) == "langgraph.graph.message"
    return _wrapped(reducer) if is_theirs else reducer
