"""What a run gives back."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic

from typing_extensions import TypeVar

from ratoon.ledger.records import Status

T = TypeVar("T", covariant=True, default=Any)


@dataclass(frozen=True, slots=True)
class Question:
    """A pause for outside input. Answer it with `runner.resume(thread_id, {question.id: value})`."""

    id: str
    path: str
    """The path of the node that asks."""
    message: str | None
    payload: Any
    schema: dict[str, Any] | None
    """The JSON Schema that an answer must fit, if there is one."""
    changed: str | None = None
    """If this replaces an earlier question, what is different now."""
    deadline: datetime | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    """What model requests cost."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
        )


@dataclass(frozen=True)
class RunResult(Generic[T]):
    """Where a thread's latest turn stands."""

    thread_id: str
    status: Status
    output: T = None  # type: ignore[assignment]
    """None unless the turn has completed."""
    state: dict[str, Any] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    usage: Usage = Usage()
    """The sum over the turn, across its pauses."""
    error: str | None = None
    """Why it failed, if it did."""
    wake_at: datetime | None = None
    """For a paused thread, its next deadline. A resume from then on takes it further."""


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(min(seconds, _LAST_MOMENT), UTC)


_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
