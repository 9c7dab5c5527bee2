"""Only a finished reply counts. This says what is wrong with any other, and joins the pieces of a suspended one."""

from dataclasses import replace
from typing import Any

from pydantic_ai.exceptions import (
    ContentFilterError,
    ModelContextWindowExceededError,
    OutputTokenLimitExceeded,
    UnexpectedModelBehavior,
)
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart
from pydantic_ai.models import Model

from ratoon.agents.models import setting_of


class UnusableReply(UnexpectedModelBehavior):
    """A reply that may well be better if the model is told, and asked again."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"The model's reply cannot be used: {problem}. {advice}")
        self.problem = problem


def complaint(problem: object) -> str:
    return f"Your reply cannot be used: {problem}. Reply again, with that mended."


def check_finished(reply: ModelResponse, model: Model, settings: dict[str, Any], *, may_be_empty: bool) -> None:
    details = reply.provider_details or {}
    reason = details.get("finish_reason") or details.get("block_reason") or reply.finish_reason
    if reason == "model_context_window_exceeded":
        raise ModelContextWindowExceededError(
            reply.model_name or "", "The reply was cut off, since it filled the model's context window. Send less."
        )
    if reply.finish_reason == "length":
        most = setting_of(model, settings, "max_tokens")
        limit = f"max_tokens={most}" if most else "the provider's default max_tokens"
        raise OutputTokenLimitExceeded(
            f"The model's reply was cut off at {limit}. Raise it with model_settings={{'max_tokens': ...}}, and resume."
        )
    if reply.finish_reason == "content_filter" or details.get("refusal"):
        said = f" It said: {details['refusal']}" if details.get("refusal") else ""
        raise ContentFilterError(
            f"The model refused, or the provider's content filter stopped it ({reason}). Change the instruction or "
            f"the input, or give another model.{said}"
        )
    # Google ends a reply that it gave up on with a reason that pydantic-ai has no word for.
    if reply.finish_reason == "error" or reason == "OTHER" or reply.state != "complete":
        raise UnusableReply(f"it is malformed or broken off ({reason})", "Resume to ask again, or give another model.")
    if not may_be_empty and all(map(_says_nothing, reply.parts)):
        if reply.thinking is None:
            raise UnusableReply("it is empty", "Resume to ask again, or change the instruction.")
        raise UnusableReply("it has only thinking", "Raise max_tokens or lower thinking in model_settings, and resume.")


def _says_nothing(part: object) -> bool:
    return isinstance(part, ThinkingPart) or (isinstance(part, TextPart) and not part.content.strip())


def joined(suspended: ModelResponse | None, new: ModelResponse) -> ModelResponse:
    """A poll gives the whole reply again, and so does a fallback that started over. Any other piece goes on."""
    if suspended is None:
        return new
    marks = (new.metadata or {}).get("__pydantic_ai__", {})
    if marks.pop("replace_previous_response", False) or suspended.model_name != new.model_name:
        return new
    details = {**(suspended.provider_details or {}), **(new.provider_details or {})}
    if (suspended.provider_details or {}).get("background"):
        return replace(new, provider_details=details)
    parts, usage = [*suspended.parts, *new.parts], suspended.usage + new.usage
    return replace(new, parts=parts, usage=usage, provider_details=details)
