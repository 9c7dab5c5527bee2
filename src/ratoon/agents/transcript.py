"""The messages that an agent shows its model, kept safe from a model that changes them in place.

pydantic-ai's messages can be changed, and copying them all for each request would cost more than the request. So the
same objects are lent each time. Beside each of their dicts and lists lies a shallow copy, which is quick to compare.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from pydantic_ai.messages import ModelMessage

_FIXED = frozenset({type(None), str, bytes, int, float, bool, datetime, timedelta})


class Transcript:
    """Owns its messages. Whatever was done to them since they were last lent is undone before they are lent again."""

    def __init__(self) -> None:
        self._messages: list[ModelMessage] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []

    def __len__(self) -> int:
        return len(self._messages)

    def extend(self, messages: Iterable[ModelMessage]) -> None:
        for message in messages:
            self._messages.append(message)
            self._watch(message)

    def lend(self) -> list[ModelMessage]:
        try:
            is_intact = self._containers == self._copies
        except Exception:  # Something that cannot be compared was put in, such as an array.
            is_intact = False
        if not is_intact:
            self._restore()
        return self._messages.copy()

    def _watch(self, message: ModelMessage) -> None:
        found: list[Any] = [message]
        for value in found:
            container = value if isinstance(value, list | dict) else getattr(value, "__dict__", None)
            if isinstance(container, list | dict):
                self._containers.append(container)
                self._copies.append(container.copy())
                inside = container.values() if isinstance(container, dict) else container
                found += [each for each in inside if each is not None and type(each) not in _FIXED]

    def _restore(self) -> None:
        for container, copy in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)
