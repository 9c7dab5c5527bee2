"""What a run gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Generic

from typing_extensions import TypeVar

from ratoon.ledger.records import Spent, Status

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
    to: str | None = None
    """The role that it is addressed to. Without one, it is for the thread's user."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What model requests cost."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input tokens that the provider read from its cache."""
    reasoning_tokens: int = 0
    """Those of the output tokens that the model spent on thinking."""
    cost: float | None = None
    """In US dollars. None if the price of any request is unknown."""
    by_model: "dict[str, Usage]" = field(default_factory=dict, compare=False, repr=False)
    """The same for each model, by the name that its provider gave in the reply."""

    def __post_init__(self) -> None:
        if self.cost is None and not self:
            object.__setattr__(self, "cost", 0.0)

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __bool__(self) -> bool:
        return bool(self.requests or self.input_tokens or self.output_tokens or self.cost)

    def __add__(self, other: "Usage") -> "Usage":
        if not (self and other):
            return self or other
        by_model = dict(self.by_model)
        for model, usage in other.by_model.items():
            by_model[model] = by_model[model] + usage if model in by_model else usage
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            # Rounded, so that ten times 0.1 reaches a budget of 1.
            None if self.cost is None or other.cost is None else round(self.cost + other.cost, 12),
            by_model,
        )


NO_USAGE = Usage()


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.6f}".rstrip("0").ljust(5, "0")


def usage_in(record: Spent) -> Usage:
    figures = (*record[1:4], *record[5:])
    return Usage(*figures, {record.model or "unknown": Usage(*figures)})


def spent_records(call: int, usage: Usage, model: str | None) -> list[Spent]:
    """One for each model. `model` is for a usage that names none."""
    parts: dict[Any, Usage] = usage.by_model if usage.by_model and not model else {model: usage}
    rows = {name: stored_usage(each) for name, each in parts.items() if each}
    return [Spent._make((call, *row[:3], name, *row[3:6])) for name, row in rows.items()]


def stored_usage(usage: Usage) -> tuple[Any, ...]:
    if not usage:
        return ()
    by_model = {model: stored_usage(each) for model, each in usage.by_model.items()}
    tokens = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens
    return usage.requests, *tokens, usage.cost, by_model


def read_usage(stored: Sequence[Any]) -> Usage:
    """Format 1 has only the first three figures."""
    if not stored:
        return NO_USAGE
    by_model = {model: read_usage(each) for model, each in stored[6].items()} if len(stored) > 6 else {}
    return replace(Usage(*stored[:6]), by_model=by_model)


@dataclass(frozen=True)
class RunResult(Generic[T]):
    """Where a thread's latest turn stands."""

    thread_id: str
    status: Status
    output: T = None  # type: ignore[assignment]
    """None unless the turn has completed."""
    state: dict[str, Any] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    usage: Usage = NO_USAGE
    """The sum over the turn, across its pauses."""
    error: str | None = None
    """Why it failed, if it did."""
    wake_at: datetime | None = None
    """For a paused thread, its next deadline. A resume from then on takes it further."""
    thread_usage: Usage = NO_USAGE
    """The sum over this turn and all before it."""
    queued: int = 0
    """How many inputs wait to become turns."""


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(min(seconds, _LAST_MOMENT), UTC)


_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
