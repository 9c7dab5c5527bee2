"""What users do not see of their own threads: the app's memory and prompts, failures' texts, and others' questions.

The text of an exception may hold a query, an address or another user's data, so it goes with the traceback.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ratoon.errors import (
    InvalidAnswer,
    LimitExceeded,
    NodeNotFound,
    RatoonError,
    ThreadBusy,
    ThreadExists,
    ThreadNotFound,
    UsageError,
)
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.recorded import MODEL_REQUEST
from ratoon.ledger.results import Question, RunResult
from ratoon.ledger.tree import CallError, CallTree

T = TypeVar("T")
APP_MEMORY = "app:"
_WHERE_IT_FAILED = re.compile(r"\S+ raised \w+")
_ABOUT_THE_REQUEST = (UsageError, InvalidAnswer, NodeNotFound, LimitExceeded, ThreadExists)


def redacted(value: T, may_answer: Callable[[str | None], bool]) -> T:
    """`may_answer` is given the role that a question is addressed to."""
    match value:
        case Question() if may_answer(value.to):
            # How it differs is told with the values of the earlier question, or of state.
            return replace(value, changed=value.changed and "It was asked anew.")
        case Question():
            return replace(value, message=None, payload=None, schema=None, changed=None)
        case RunResult():
            questions = [redacted(each, may_answer) for each in value.questions]
            return replace(value, state=_own(value.state), questions=questions, error=failure_for_users(value.error))
        case StreamEvent(kind="state"):
            return replace(value, data=_own(value.data))
        case StreamEvent(kind="output"):
            return replace(value, data=_without_prompt(value.name, value.data))
        case StreamEvent(kind="failed"):
            return replace(value, data=value.data | {"message": value.data["error_type"]})
        case StreamEvent(kind="question" | "result"):
            return replace(value, data=redacted(value.data, may_answer))
        case CallTree():
            is_hidden = value.question is not None and not may_answer(value.question.to)
            return replace(
                value,
                input=None if is_hidden else value.input,
                output=None if is_hidden else _without_prompt(value.name, value.output),
                writes=[write for write in value.writes if not write.key.startswith(APP_MEMORY)],
                error=_without_text(value.error),
                attempt_log=[replace(each, error=_without_text(each.error)) for each in value.attempt_log],
                arguments=None,  # A subgraph may know the app's memory by another name.
                state=None,
                question=redacted(value.question, may_answer),
                children=[redacted(each, may_answer) for each in value.children],
            )
    return value


def _without_text(error: CallError | None) -> CallError | None:
    return error and replace(error, message="", traceback="")


def worded(error: RatoonError) -> str:
    """The text of a refusal. Others than those about the request itself may name the store, or quote a thread."""
    if isinstance(error, _ABOUT_THE_REQUEST):
        return str(error)
    if isinstance(error, ThreadNotFound):
        return "There is no such thread."
    if isinstance(error, ThreadBusy):
        return "The thread is busy, unfinished, or at another turn. Read it, and then wait, answer or cancel."
    return "The server could not read or store this. An admin can see why."


def _without_prompt(name: str | None, output: Any) -> Any:
    """What was sent to a model has the instruction, with `app:` keys filled in, and whatever a hook has added."""
    is_reply = name == MODEL_REQUEST and isinstance(output, dict) and output.keys() >= {"reply", "sent"}
    return output | {"sent": []} if is_reply else output


def _own(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith(APP_MEMORY)}


def failure_for_users(text: str | None) -> str | None:
    if text is None:
        return None
    return found[0] if (found := _WHERE_IT_FAILED.match(text)) else "An error ended the turn. An admin can see it."
