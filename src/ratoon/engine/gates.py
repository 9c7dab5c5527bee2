"""Lets a replaying parent's lanes past the locks and semaphores that they wait for.

`as_completed` starts its tasks in a random order. So the lanes that hold a semaphore may have new calls, which are
held back, while those whose calls are on record wait behind them. Only by letting these in can a replay tell that
from a changed input.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ratoon.asyncio_internals import Task, waiter_of

_OWED = "_ratoon_releases_owed"


class Gates:
    """Owns the lanes that one attempt has let in."""

    def __init__(self) -> None:
        self._guests: dict[Task, Any] = {}

    def let_in(self, waiting: Sequence[tuple[Task, Any]]) -> None:
        """As many again as before, so that few get in if few are needed."""
        for lane, gate in waiting[: len(self._guests) + 1]:
            if (waiter := waiter_of(lane)) and not waiter.done():
                _owe(gate, 1)
                self._guests[lane] = gate
                waiter.set_result(True)

    async def wait_for_turn(self, lane: Task, set_waiting: Callable[[bool], None]) -> None:
        """Before a guest's call really runs, so that the semaphore's limit holds for calls."""
        if (gate := self._guests.pop(lane, None)) and _OWED in vars(gate):
            _owe(gate, -1)
            set_waiting(True)
            try:
                await gate.acquire()
            except asyncio.CancelledError:
                _owe(gate, 1)
                raise
            set_waiting(False)


def _owe(gate: Any, more: int) -> None:
    """The gate swallows one `release` for each lane that got in without its turn."""
    if owed := vars(gate).get(_OWED, 0) + more:
        vars(gate).update({_OWED: owed, "release": lambda: _owe(gate, -1)})
    else:
        del vars(gate)[_OWED], gate.release
