"""Model requests are retried in one place: at the request. Neither the provider's SDK nor the agent adds to it."""

from dataclasses import asdict

from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import NodeFailed, RatoonError
from ratoon.ledger.recorded import MODEL_REQUEST

_LONGEST_RETRY_AFTER = 600
_PASSING = ("ModelRateLimitError", "ModelUnavailableError", "ModelServerError", "ModelConnectionError")
_ALSO_PASSING = ("ModelRequestTimeout", "ModelEmptyResponseError")
_TOO_LONG = ("maximum context length", "exceeds the context window", "prompt is too long", "number of tokens allowed")
"""The providers' own words, which a gateway may pass on without the error's type that pydantic-ai goes by."""


class RequestRetries(RetryConfig):
    """Waits as long as the provider asks, and leaves alone what the provider would only refuse again."""

    @classmethod
    def like(cls, given: RetryConfig | None) -> "RequestRetries":
        return cls(**asdict(given)) if given else cls(exceptions=())

    def _delay_after(self, attempt: int, error: RatoonError) -> float | None:
        delay, asked = super()._delay_after(attempt, error), retry_after(error.__cause__)
        return delay if delay is None or asked is None else max(delay, asked)

    def _covers(self, error: RatoonError) -> bool:
        if isinstance(error, NodeFailed) and is_too_long(error):
            return False
        if self.exceptions:
            return super()._covers(error)
        if (passing := is_passing(error.__cause__)) is not None:
            return passing
        return self.exceptions is None and super()._covers(error)


class AgentRetries(RetryConfig):
    """The agent as a whole is retried for its tools' failures and its timeout."""

    def _covers(self, error: RatoonError) -> bool:
        at_request = isinstance(error, NodeFailed) and error.path.rpartition("/")[2].startswith(MODEL_REQUEST + "@")
        return not at_request and super()._covers(error)


def is_passing(error: BaseException | None) -> bool | None:
    """Whether a provider's error may pass. None if it is not a provider's."""
    if isinstance(error, BaseExceptionGroup):  # Every model of a FallbackModel failed.
        return any(map(is_passing, error.exceptions))
    kinds = {cls.__name__ for cls in type(error).__mro__}
    if not kinds.isdisjoint(("OutputTokenLimitExceeded", "ContentFilterError")):
        return False
    if "ModelAPIError" not in kinds:
        return None
    if "ModelQuotaExceededError" in kinds:
        return False
    status = getattr(error, "status_code", 0)
    return status in (408, 409, 429) or status >= 500 or not kinds.isdisjoint((*_PASSING, *_ALSO_PASSING))


def retry_after(error: BaseException | None) -> float | None:
    """The seconds that the provider asks for. Of a FallbackModel's, the first model to be free again will do."""
    if isinstance(error, BaseExceptionGroup):
        return min((asked for asked in map(retry_after, error.exceptions) if asked is not None), default=None)
    asked = getattr(error, "retry_after", None)
    return min(asked, _LONGEST_RETRY_AFTER) if isinstance(asked, int | float) else None


def is_rate_limit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_rate_limit, error.exceptions))
    is_named = any(cls.__name__ == "ModelRateLimitError" for cls in type(error).__mro__)
    return is_named or (getattr(error, "status_code", 0) == 429 and bool(is_passing(error)))


def is_too_long(error: NodeFailed) -> bool:
    """Whether the provider said that the model's context window is exceeded. A replayed failure says so too."""
    kinds = {name.rpartition(":")[2] for name in error.lineage}
    is_rejected = "ModelRequestRejectedError" in kinds
    return "ModelContextWindowExceededError" in kinds or (is_rejected and any(map(error.message.count, _TOO_LONG)))
