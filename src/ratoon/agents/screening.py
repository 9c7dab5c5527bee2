"""Keeps track of what a chat's `before_model` hooks have not let through, so that no later turn sends it either.

A guard mostly looks at the latest message alone. The marks are on record, since the turn may stop at any point.
"""

from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelResponse

from ratoon.agents.requests import Requests
from ratoon.engine.context import call_of
from ratoon.ledger.records import Chatted
from ratoon.values.codec import NONE


class Screening:
    """Owns the marks of one call of an agent: "unsent" for the user's message, "held" for the latest tool results."""

    def __init__(self, requests: Requests) -> None:
        self._call, hooks = call_of(requests.ctx), requests.hooks
        self._has_hooks, self._has_passed = bool(hooks.before_model), False
        self._marks = frozenset(["unsent"] if self._has_hooks else ())  # As `open_chat` has just recorded.
        if (record := self._call.record) and record.prompt is not None:
            self._marks = record.marks
        if self._has_hooks:
            requests.hooks = replace(hooks, before_model=(*hooks.before_model, self.let_through))

    @property
    def notes(self) -> dict[str, Any]:
        return dict.fromkeys(sorted(self._marks), True)

    def let_through(self, *_: object) -> None:
        """It is also the last hook, which runs only if no other has answered or raised."""
        self._has_passed = True
        if self._marks:
            self._marks = frozenset()
            self._call.execution.journal.append(Chatted(self._call.id, "sent", NONE))

    def end_request(self, reply: ModelResponse | None) -> None:
        """`reply` is None if it has failed. One from the record has passed no hook, but names its model."""
        if reply and reply.model_name is not None:
            self.let_through()
        elif not self._has_passed:
            self._hold()
        self._has_passed = False

    def _hold(self) -> None:
        if self._has_hooks and "held" not in self._marks:
            self._marks |= {"held"}
            self._call.execution.journal.append(Chatted(self._call.id, "held", NONE))
