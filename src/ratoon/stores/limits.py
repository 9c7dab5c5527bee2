"""Nodes' limits across all the processes of one PostgreSQL database.

procrastinate's locks cannot do this: they admit one job at a time, and a job is a whole thread, not one call.

A process never says "take" or "give back". It makes its rows equal to what its calls hold and wait for now. So a lost
reply, a cancelled call or a restart of the server is put right by the next look. The rows of a process whose lease
has run out count for nothing.
"""

import asyncio
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from ratoon.errors import StoreError
from ratoon.stores.connections import Connection, Connections
from ratoon.stores.database import named_statements
from ratoon.stores.limit_places import Place, grant

_SQL = named_statements("postgres.sql")
_SOONEST, _LATEST, _WHILE_HELD = 0.01, 0.1, 1.0
"""Seconds between looks: after a change, when calls have waited long, and when none waits."""


class SharedLimits:
    """Owns this process's places, and the thread that keeps them on record while there are any."""

    def __init__(self, connections: Connections, lease: float) -> None:
        self._connections = connections
        self._begin = _SQL["begin_limits"].format(seconds=lease, wait=lease / 5)
        self._lock, self._changed = threading.RLock(), threading.Event()
        self._owner = ""
        self._held: dict[int, Place] = {}
        self._waiting: dict[tuple[int, Sequence[int]], dict[Place, asyncio.Future[None]]] = {}
        """By node and by the places above. Only the first of each kind go on record, however wide a fan-out is."""
        self._thread: threading.Thread | None = None

    def reserve_start(self, node: int, count: int, period: float, within: float) -> float:
        """The seconds until the rate allows a start. If that is `within` so many, the start is the caller's."""
        reserve = _SQL["reserve_start"].format(node=node, count=count, period=period, within=within)

        def work(connection: Connection) -> float:
            results = connection.execute(f"{self._begin}; {reserve}; COMMIT")
            while not results.description:
                results.nextset()
            return float(results.fetchall()[0][0])

        return self._connections.use(work)

    async def take(self, owner: str, node: int, most: int, above: tuple[int, ...]) -> Place:
        place, granted = Place(secrets.randbits(63), node, most, above), asyncio.get_running_loop().create_future()
        with self._lock:
            self._owner = owner
            self._waiting.setdefault((node, above), {})[place] = granted
            self._look_now()
        try:
            await granted
        except BaseException:
            self.give_back(place)
            raise
        return place

    def give_back(self, place: Place) -> None:
        with self._lock:
            if self._held.pop(place.id, None) or self._end_wait(place):
                self._look_now()

    def close(self) -> None:
        """Lets the last change be written, so that it does not open the connections again."""
        if thread := self._thread:
            thread.join(1.0)

    def _look_now(self) -> None:
        self._changed.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._keep_on_record, name="ratoon-limits", daemon=True)
            self._thread.start()

    def _end_wait(self, place: Place) -> "asyncio.Future[None] | None":
        granted = (alike := self._waiting.get(kind := (place.node, place.above), {})).pop(place, None)
        if not alike:
            self._waiting.pop(kind, None)
        return granted

    def _keep_on_record(self) -> None:
        pause = _SOONEST
        while True:
            with self._lock:
                self._changed.clear()
                first = (place for alike in self._waiting.values() for place in islice(alike, next(iter(alike)).most))
                own = {place.id: place for place in (*self._held.values(), *first)}
            try:
                granted = self._connections.use(partial(self._look, own))
            except StoreError as error:
                self._fail_waits(error)
                self._changed.wait(_WHILE_HELD)
                continue
            with self._lock:
                for each in granted:
                    if future := self._end_wait(place := own[each.id]):
                        place.is_held, place.lender, self._held[place.id] = True, each.lender, place
                        self._tell(place, future, None)
                if not (own or self._changed.is_set()):
                    self._thread = None
                    return
                pause = (_SOONEST if granted else min(pause * 1.2, _LATEST)) if self._waiting else _WHILE_HELD
            if self._changed.wait(pause):
                pause = _SOONEST

    def _look(self, own: dict[int, Place], connection: Connection) -> list[Place]:
        found = connection.execute(f"{self._begin}; {_SQL['places'].format(owner=self._owner)}")
        while found.nextset():
            pass
        rows = found.fetchall()
        recorded = {row[1]: row[5] for row in rows if row[0]}
        # Copies, since nothing is granted until this has committed.
        places = [replace(own[row[1]]) if row[0] else Place(*row[1:]) for row in rows if not row[0] or row[1] in own]
        places += [replace(place) for place in own.values() if place.id not in recorded]
        granted = grant(places, set(own))
        if gone := [*recorded.keys() - own.keys()]:
            connection.execute(_SQL["drop_places"], [gone])
        if changed := [place for place in places if place.id in own and recorded.get(place.id) != place.is_held]:
            connection.cursor().executemany(_SQL["put_place"], list(map(self._row, changed)))
        connection.execute("COMMIT")
        return granted

    def _row(self, place: Place) -> tuple[Any, ...]:
        return self._owner, place.id, place.node, place.most, list(place.above), place.is_held, place.lender

    def _fail_waits(self, error: StoreError) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            for alike in waiting.values():
                for place, future in alike.items():
                    self._tell(place, future, StoreError(str(error)))

    def _tell(self, place: Place, future: "asyncio.Future[None]", error: StoreError | None) -> None:
        def settle() -> None:
            if not future.done():
                future.set_exception(error) if error else future.set_result(None)

        with suppress(RuntimeError):
            future.get_loop().call_soon_threadsafe(settle)
            return
        self.give_back(place)  # Its loop has closed.
