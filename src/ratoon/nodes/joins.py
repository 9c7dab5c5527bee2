"""Joins."""

from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.clock import Span, seconds
from ratoon.engine.policies.retry import check_count
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode


class JoinNode(BaseNode[dict[str, Any]]):
    """Waits for every branch that can still reach it, merges their state, and outputs `{predecessor: output}`.

    It goes on sooner once `quorum` branches have arrived, or `timeout` after the first. Branches that lead
    nowhere else are then cancelled.
    """

    has_context = False

    def __init__(self, name: str, *, quorum: int | None = None, timeout: Span | None = None) -> None:
        super().__init__(name)
        check_count("quorum", quorum, optional=True)
        self.quorum = quorum
        self.patience = None if timeout is None else seconds(timeout, f"The timeout of {name!r}")
        if self.patience is not None and self.patience <= 0:
            raise UsageError(f"The timeout of {name!r} is above 0, not {timeout!r}.")

    async def start(self, call: Call) -> None:
        call.output = call.input
