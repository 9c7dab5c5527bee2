"""When a failed node is tried again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

from ratoon.engine.clock import Span
from ratoon.errors import NodeFailed, NodeTimeoutError, RatoonError, UsageError


@dataclass(frozen=True)
class RetryConfig:
    """Tries a node up to `max_attempts` times in all.

    The wait starts at `initial_delay` and grows by `backoff_factor` up to `max_delay`. `jitter`
    moves each wait by up to that share of it, either way. `exceptions` limits retries to those classes,
    or names of classes. Timeouts are retried; ratoon's other errors would only happen again, and are not.
    """

    max_attempts: int = 5
    initial_delay: Span = 1
    max_delay: Span = 60
    backoff_factor: float = 2
    jitter: float = 1
    exceptions: Sequence[type[BaseException] | str] | None = None

    def __post_init__(self) -> None:
        check_count("max_attempts", self.max_attempts)
        for option in ("initial_delay", "max_delay", "backoff_factor", "jitter"):
            if option.endswith("delay") and isinstance(span := getattr(self, option), timedelta):
                object.__setattr__(self, option, span.total_seconds())
            if not isinstance(value := getattr(self, option), int | float) or not value >= 0:
                raise UsageError(f"{option} is a number that is not negative, not {value!r}.")
        if self.exceptions is not None and not (
            isinstance(self.exceptions, list | tuple | set) and all(map(_names_exception, self.exceptions))
        ):
            raise UsageError(f"exceptions is a list of exception classes or their names, not {self.exceptions!r}.")

    def _delay_after(self, attempt: int, error: RatoonError) -> float | None:
        """Seconds until the next attempt, or None if there is to be none."""
        if attempt >= self.max_attempts or not self._covers(error):
            return None
        first, longest = cast("tuple[float, float]", (self.initial_delay, self.max_delay))
        try:
            delay = min(first * float(self.backoff_factor) ** (attempt - 1), longest)
        except OverflowError:
            delay = longest if first else 0
        return random.uniform(max(0, delay * (1 - self.jitter)), min(longest, delay * (1 + self.jitter)))

    def _covers(self, error: RatoonError) -> bool:
        if not isinstance(error, NodeFailed | NodeTimeoutError):
            return False
        if self.exceptions is None:
            return True
        lineage = error.lineage if isinstance(error, NodeFailed) else ()
        names = {cls.__name__ for cls in type(error).__mro__}
        names.update(name.rpartition(":")[2].rpartition(".")[2] for name in lineage)
        return any(
            wanted in names
            if isinstance(wanted, str)
            else isinstance(error, wanted) or (isinstance(error, NodeFailed) and error.caused_by(wanted))
            for wanted in self.exceptions
        )


def _names_exception(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, type) and issubclass(given, BaseException))


def check_count(option: str, value: object, *, optional: bool = False) -> None:
    if not (optional and value is None) and (type(value) is not int or value < 1):
        raise UsageError(f"{option} is a whole number from 1 up, not {value!r}.")
