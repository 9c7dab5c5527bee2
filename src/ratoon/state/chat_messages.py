"""LangGraph's `add_messages` as a reducer.

The trap: it gives a random id to each message that has none, and with `format=` it drops every id. A total is added up
anew whenever a thread is loaded, so a `RemoveMessage` on record would name a message that is not there.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import sha256
from itertools import count
from typing import Any


@dataclass(frozen=True)
class AddMessages:
    """Makes each missing id from the message itself, so that it is the same in any branch and at any load."""

    reducer: Callable[..., Any]
    """`add_messages`, or a function that calls it."""

    def __call__(self, total: Any, increment: Any) -> Any:
        taken = {_id_of(each) for each in (*_listed(total), *_listed(increment))} - {None}
        if isinstance(self.reducer, partial) and self.reducer.keywords.get("format"):
            added = [part for each in _listed(increment) for part in self._formatted(each)]
            taken |= {each.id for each in added if each.id}
            merged = self.reducer(total, added, format=None)
        else:
            merged = self.reducer(total, increment)
        for message in merged if isinstance(merged, list) else ():
            if hasattr(message, "content") and _id_of(message) not in taken:
                message.id = next(name for name in _ids_for(message) if name not in taken)
                taken.add(message.id)
        return merged

    def _formatted(self, message: Any) -> list[Any]:
        """One message may become several, as when it holds the results of tools."""
        if getattr(message, "type", None) == "remove":
            return [message]
        name, parts = _id_of(message), self.reducer([], [copy(message)])
        for number, part in enumerate(parts):
            part.id = f"{name}-{number}" if name and number else name
        return list(parts)


def _listed(messages: Any) -> list[Any]:
    return messages if isinstance(messages, list) else [messages]


def _id_of(message: Any) -> str | None:
    name = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return None if name is None else str(name)


def _ids_for(message: Any) -> Iterator[str]:
    said = [getattr(message, part, None) for part in ("type", "content", "name", "tool_calls", "tool_call_id")]
    stem = sha256(ascii(said).encode()).hexdigest()[:24]
    return (f"{stem}-{number}" for number in count())


def holds_changes(written: Any, changed: Any, total: Any) -> bool:
    """Whether a write has all that was changed in place in a copy of the total. No write implies a removal."""
    if not (isinstance(changed, list) and isinstance(total, list)):
        return False
    before, given = {_id_of(each): each for each in total}, {id(each) for each in _listed(written)}
    kept = [name for name in map(_id_of, changed) if name in before]
    return kept == list(before) and all(id(each) in given or before.get(_id_of(each)) == each for each in changed)


_wrapped = lru_cache(64)(AddMessages)
"""Two schemas that name the same reducer must have the same object."""


def is_add_messages(reducer: Any) -> bool:
    """Itself, and not a function that calls it and may do more."""
    reducer = reducer.reducer if isinstance(reducer, AddMessages) else reducer
    return getattr(getattr(reducer, "func", reducer), "__module__", None) == "langgraph.graph.message"


def with_lasting_ids(reducer: Any) -> Any:
    names = getattr(getattr(reducer, "__code__", None), "co_names", ())
    return _wrapped(reducer) if is_add_messages(reducer) or "add_messages" in names else reducer
