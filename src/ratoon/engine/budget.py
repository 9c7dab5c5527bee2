"""What a thread may spend on models."""

from dataclasses import dataclass
from decimal import Decimal

from ratoon.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """For `Runner(budget=)`. Once a thread has reached a limit, over all its turns, it sends no further request.

    `cost` is in US dollars, and `tokens` counts input and output. The run raises `LimitExceeded`, and a resume with
    a larger budget goes on.
    """

    cost: float | None = None
    tokens: int | None = None
    requests: int | None = None

    def __post_init__(self) -> None:
        if isinstance(given := self.cost, Decimal):
            object.__setattr__(self, "cost", float(given))
        for name, limit in vars(self).items():
            kinds, wanted = ((int, float), "an amount of dollars") if name == "cost" else ((int,), "a whole number")
            if limit is not None and not (type(limit) in kinds and limit >= 0):
                raise UsageError(f"Budget({name}=) is {wanted} from 0 up, not {limit!r}.")
