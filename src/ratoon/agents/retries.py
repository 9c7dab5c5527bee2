"""Model requests are retried in one place: at the request. Neither the provider's SDK nor the agent adds to it."""

from dataclasses import asdict

from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import NodeFailed, RatoonError

REQUEST = "model_request"
_LONGEST_RETRY_AFTER = 600
_PASSING = ("ModelRateLimitError", "ModelUnavailableError", "ModelServerError", "ModelConnectionError")
_ALSO_PASSING = ("ModelRequestTimeout", "ModelEmptyResponseError")


class RequestRetries(RetryConfig):
    """Waits as long as the provider asks, and leaves alone what the provider would only refuse again."""

    @classmethod
    def like(cls, given: RetryConfig | None) -> "RequestRetries":
        return cls(**asdict(given)) if given else cls(exceptions=())

    def _delay_after(self, attempt: int, error: RatoonError) -> float | None:
        delay, asked = super()._delay_after(attempt, error), getattr(error.__cause__, "retry_after", None)
        return delay if delay is None or asked is None else max(delay, min(asked, _LONGEST_RETRY_AFTER))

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
        at_request = isinstance(error, NodeFailed) and error.path.rpartition("/")[2].startswith(REQUEST + "@")
        return not at_request and super()._covers(error)


def is_passing(error: BaseException | None) -> bool | None:
    """Whether a provider's error may pass. None if it is not a provider's."""
    if isinstance(error, BaseExceptionGroup):  # Every model of a FallbackModel failed.
        return any(map(is_passing, error.exceptions))
    kinds = {cls.__name__ for cls in type(error).__mro__}
    if "ModelAPIError" not in kinds:
        return None
    if "ModelQuotaExceededError" in kinds:
        return False
    status = getattr(error, "status_code", 0)
    return status in (408, 409, 429) or status >= 500 or not kinds.isdisjoint((*_PASSING, *_ALSO_PASSING))


def is_too_long(error: NodeFailed) -> bool:
    """Whether the provider said that the model's context window is exceeded. A replayed failure says so too."""
    return any(name.endswith(":ModelContextWindowExceededError") for name in error.lineage)
