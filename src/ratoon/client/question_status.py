"""What has become of a question, for a client that was shown it some time ago."""

from dataclasses import dataclass
from typing import Any, Literal

from ratoon.engine.loading import LoadedThread
from ratoon.ledger.mail import answers_in
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.results import Question
from ratoon.values.json.outward import readable


@dataclass(frozen=True, slots=True)
class QuestionStatus:
    question: Question
    status: Literal["open", "answered", "expired", "cancelled", "replaced"]
    previous: Question | None
    """The question that it replaces, if it was asked anew."""
    answer: Any = None
    by: str | None = None
    at: float | None = None
    """When it was answered, cancelled or replaced, in seconds since the epoch."""


def question_status(loaded: LoadedThread, call: Recorded, now: float, *, plain: bool) -> QuestionStatus:
    """An answer counts from when it is in the mail."""
    question, old = call.question(plain=plain), call.replaces
    previous = old.question(plain=plain) if old and old.asked else None
    if call.output is not None and not call.steering:
        by, at = call.answered[1:] if call.answered else (None, call.ended_at)
        return QuestionStatus(question, "answered", previous, readable(call.output, plain=plain), by, at)
    if call.output is not None or call.failure:
        return QuestionStatus(question, "expired", previous)
    if call.id not in loaded.turn.open:
        if new := next((each for each in loaded.history.calls.values() if each.replaces is call), None):
            return QuestionStatus(question, "replaced", previous, at=new.started_at)
        return QuestionStatus(question, "cancelled", previous, at=_cancelled_at(call))
    if (posted := answers_in(loaded.mail).get(call.id)) and posted.value is not None:
        return QuestionStatus(question, "answered", previous, readable(posted.value, plain=plain), posted.by, posted.at)
    is_late = posted is not None or (question.deadline is not None and question.deadline.timestamp() <= now)
    return QuestionStatus(question, "expired" if is_late else "open", previous)


def _cancelled_at(call: Recorded) -> float | None:
    """A question that has no record of its own end went with the nearest call above it that has."""
    while call.ended_at is None and call.parent:
        call = call.parent
    return call.ended_at
