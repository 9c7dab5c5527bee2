"""How much of a long chat a model is sent."""

from dataclasses import dataclass

from ratoon.engine.policies.retry import check_count
from ratoon.errors import UsageError


@dataclass(frozen=True)
class History:
    """Once an agent's messages exceed `max_tokens`, its older turns give way to a summary::

        Agent("desk", history=History(max_tokens=20_000))

    Without `max_tokens` that happens when they near the model's context window, or the provider says that they exceed
    it. With `summarise=False` older turns are left out instead. The stored conversation stays whole.
    """

    max_tokens: int | None = None
    summarise: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        if not isinstance(self.summarise, bool):
            raise UsageError(f"summarise is True or False, not {self.summarise!r}.")
