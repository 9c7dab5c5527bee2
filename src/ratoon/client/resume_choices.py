"""How a turn can go on where a plain resume would only fail again."""

from typing import Literal, TypeAlias

from ratoon.engine.caught import records_to_retry
from ratoon.errors import ReplayDivergence
from ratoon.ledger.recorded import Turn

Choice: TypeAlias = Literal["reuse", "rerun", "failed"]
"""The first two are values of `on_divergence`, and the last is one of `retry`."""
_ON_DIVERGENCE: tuple[Choice, ...] = ("reuse", "rerun")


def resume_choices(turn: Turn, waits_for: str | None) -> list[Choice]:
    """A worker does not fail a thread whose replay diverges, but notes that it `waits_for` other code."""
    if waits_for:
        return _named_in(waits_for)
    if turn.status != "failed" or turn.failure is None:
        return []
    if turn.failure.error_type == ReplayDivergence.__name__ and not turn.failure.lineage:
        return _named_in(turn.failure.message)
    return ["failed"] if records_to_retry(turn) else []


def _named_in(divergence: str) -> list[Choice]:
    """Only the place that found it knows which of them can help."""
    return [each for each in _ON_DIVERGENCE if f'"{each}"' in divergence.partition("on_divergence=")[2]]
