"""What a request for a turn brings along, checked."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ratoon.errors import UsageError
from ratoon.ledger.records import Tags
from ratoon.values.fingerprint import brief

IfBusy: TypeAlias = Literal["refuse", "queue", "interrupt"]
Expect: TypeAlias = Literal["new", "existing"]
_LONGEST_ID, _MOST_LABELS, _HIGHEST_PRIORITY = 500, 64, 1000


class Input(NamedTuple):
    blob: bytes
    state: Mapping[str, Any]
    request_id: str | None = None
    later: bool = False
    """Whether the turn is only recorded, for another to run."""
    user: str | None = None
    labels: Mapping[str, str] = {}
    priority: int | None = None
    if_busy: IfBusy = "refuse"
    expect: Expect | None = None

    def tags_after(self, before: Tags) -> Tags:
        """A label stays until a later turn gives it another value."""
        if self.user is None and not self.labels and self.priority is None:
            return before
        priority = before.priority if self.priority is None else self.priority
        return Tags(before.user or self.user, checked_labels({**before.labels, **self.labels}), priority)

    def check(self) -> None:
        if self.request_id is not None:
            checked_id("request id", self.request_id)
        if self.user is not None:
            checked_id("user", self.user)
        if self.if_busy not in ("refuse", "queue", "interrupt"):
            raise UsageError(f"if_busy is 'refuse', 'queue' or 'interrupt', not {brief(self.if_busy)}.")
        if self.priority is not None and not (type(self.priority) is int and abs(self.priority) <= _HIGHEST_PRIORITY):
            raise UsageError(
                f"priority is an int from -{_HIGHEST_PRIORITY} to {_HIGHEST_PRIORITY}, not {brief(self.priority)}."
            )


def checked_id(what: str, given: Any) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= _LONGEST_ID:
        raise UsageError(f"A {what} is text of 1 to {_LONGEST_ID} characters, not {brief(given)}.")
    return given


def checked_mapping(option: str, given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        key = "question.id" if option == "answers" else "key"
        raise UsageError(f"{option} is a dict, not {brief(given)}. Write `{{{key}: value}}`.")
    return given or {}


def checked_labels(given: Any) -> dict[str, str]:
    if len(labels := checked_mapping("labels", given)) > _MOST_LABELS:
        raise UsageError(f"A thread has at most {_MOST_LABELS} labels, not {len(labels):,}.")
    return {checked_id("label's name", k): checked_id(f"value of the label {k!r}", v) for k, v in labels.items()}
