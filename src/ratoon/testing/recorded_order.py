"""Hands out recorded results in the order in which they first came, so that a race has the same winner."""

import asyncio
from heapq import heappop, heappush
from itertools import count

from ratoon.stores.journal import Journal

_QUIET_TURNS = 10
"""Turns of the event loop without a new record, after which no call is taken to be on its way."""


class RecordedOrder:
    """Owns the calls that have their result at hand, and wait for their turn to return it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = count()
        self._task: asyncio.Task[None] | None = None

    async def reach(self, place: float, journal: Journal) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heappush(self._waiting, (place, next(self._numbers), turn))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._release(journal))
        await turn

    async def _release(self, journal: Journal) -> None:
        seq, quiet = journal.seq, 0
        while self._waiting:
            await asyncio.sleep(0)
            seq, quiet = journal.seq, quiet + 1 if journal.seq == seq else 0
            if self._waiting[0][2].cancelled():
                heappop(self._waiting)
            elif quiet >= _QUIET_TURNS:
                heappop(self._waiting)[2].set_result(None)
                quiet = 0
