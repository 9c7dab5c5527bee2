"""The messages that an agent shows its model, kept safe from a model that changes them in place.

pydantic-ai's messages can be changed, and copying them all for each request would cost more than the request. So the
same objects are lent each time. Beside each of their dicts and lists lies a shallow copy, which is quick to compare.
"""

from collections.abc import Iterable
from copy import deepcopy
from datetime import datetime, timedelta
from itertools import pairwise
from operator import is_
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.usage import RequestUsage

_UNWATCHED = frozenset({str, bytes, int, float, bool, datetime, timedelta, RequestUsage})
"""What cannot change, and a reply's usage, which no provider is sent."""


class Transcript:
    """Owns its messages. One that was changed since it was last lent gives way to a copy of how it was."""

    def __init__(self) -> None:
        self._messages: list[ModelMessage] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._bounds = [0]
        """Where the containers of each message begin and end."""

    def __len__(self) -> int:
        return len(self._messages)

    def extend(self, messages: Iterable[ModelMessage]) -> None:
        for message in messages:
            self._messages.append(message)
            self._watch(message)

    def lend(self) -> list[ModelMessage]:
        if not _are_equal(self._containers, self._copies):
            self._restore()
        return self._messages.copy()

    def begins(self, messages: list[ModelMessage]) -> bool:
        """Whether those begin with all of its own, unchanged since they were lent."""
        is_same = len(messages) >= len(self) and all(map(is_, messages, self._messages))
        return is_same and _are_equal(self._containers, self._copies)

    def _watch(self, message: ModelMessage) -> None:
        found: list[Any] = [message]
        for value in found:
            container = value if isinstance(value, list | dict) else getattr(value, "__dict__", None)
            if isinstance(container, list | dict):
                self._containers.append(container)
                self._copies.append(container.copy())
                inside = container.values() if isinstance(container, dict) else container
                found += [each for each in inside if each is not None and type(each) not in _UNWATCHED]
        self._bounds.append(len(self._containers))

    def _restore(self) -> None:
        """The changed ones stay as they are, since a model may have kept them to show what it was sent."""
        messages, containers, copies, bounds = self._messages, self._containers, self._copies, self._bounds
        self._messages, self._containers, self._copies, self._bounds = [], [], [], [0]
        for message, (begin, end) in zip(messages, pairwise(bounds), strict=True):
            own, before = containers[begin:end], copies[begin:end]
            if _are_equal(own, before):
                self._messages.append(message)
                self._containers += own
                self._copies += before
                self._bounds.append(len(self._containers))
            else:
                changed = [each.copy() for each in own]
                _fill(own, before)
                self.extend([deepcopy(message)])
                _fill(own, changed)


def _are_equal(containers: list[Any], copies: list[Any]) -> bool:
    try:
        return containers == copies
    except Exception:  # Something that cannot be compared was put in, such as an array.
        return False


def _fill(containers: list[Any], contents: list[Any]) -> None:
    for container, content in zip(containers, contents, strict=True):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(content)
