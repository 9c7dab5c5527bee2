"""A node's limits across all threads of a process or, on PostgreSQL, of all processes.

Runs may be on several loops, so asyncio's locks won't do.
"""

import asyncio
import random
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from hashlib import sha256
from typing import TYPE_CHECKING, TypeAlias, cast

from ratoon.engine.call import Call
from ratoon.engine.clock import Span, seconds
from ratoon.engine.outcome import Outcome
from ratoon.engine.policies.retry import check_count
from ratoon.errors import StoreError, UsageError

if TYPE_CHECKING:
    from ratoon.stores.limit_places import Place
    from ratoon.stores.postgres import PostgresStore

Rate: TypeAlias = float | tuple[int, Span]
_SOON = 0.25
"""A shared rate's start is reserved no further ahead than this, so that a call that is cancelled wastes little."""
_SLACK, _MOST_SLACK = 0.05, 1.0
"""How much longer a model request counts, as a share of the period and in seconds. A provider counts it when it
arrives, and without this a request that was slow to get there would be counted with those of the next period."""
_limited: ContextVar[Call] = ContextVar("limited")
"""The innermost call with limits. An agent's requests find the store through it."""


class Slots:
    """A semaphore that serves in order, whichever loop asks."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self._queue: deque[asyncio.Future[Slots]] = deque()
        self._lock = threading.RLock()

    async def take(self, *others: "Slots") -> "Slots":
        """Takes one slot, here or from whichever of the others has one first, and says where."""
        waiter: asyncio.Future[Slots] = asyncio.get_running_loop().create_future()
        for slots in (*others, self):
            with slots._lock:
                if slots._free:
                    slots._free -= 1
                    waiter.cancel()
                    return slots
                slots._queue.append(waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # Otherwise `_hand_over` passes its turn on.
                waiter.result().give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self._queue:
                if not (waiter := self._queue.popleft()).done():
                    with suppress(RuntimeError):  # Its loop has closed.
                        waiter.get_loop().call_soon_threadsafe(self._hand_over, waiter)
                        return
            self._free += 1

    def _hand_over(self, waiter: "asyncio.Future[Slots]") -> None:
        if waiter.done():
            self.give_back()
        else:
            waiter.set_result(self)


class Throttle:
    """Owns one node's free slots and its latest starts."""

    def __init__(self, max_concurrency: int | None, rate_limit: Rate | None, known_as: Callable[[], object]) -> None:
        """`known_as` gives what is the same for this node in every process, and for no other node."""
        check_count("max_concurrency", max_concurrency, optional=True)
        self._most, self._known_as = max_concurrency, known_as
        self._slots = Slots(max_concurrency or sys.maxsize)
        self._count, self._period = _read(rate_limit)
        self._starts: deque[float] = deque(maxlen=self._count)
        self._gate = Slots(1)

    async def around(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        if call.execution.settings.dry_run:
            return await go_on()
        outer = call.enclosure
        permit: _Permit | _SharedPermit
        if self._most and call.execution.store.remote:
            permit = _SharedPermit(call, self._shared_name(), self._most, outer.permits)
        else:
            permit = _Permit(self._slots, outer.permits)
        call.watch(permit.on_waiting)
        with closing(permit), call.enclosed(outer._replace(permits=(*outer.permits, permit))), _as_limited(call):
            await permit()
            if not call.node.paces_requests:
                await self._pace(self._period)
            return await go_on()

    async def pace(self, provider: Callable[[], Awaitable[None]]) -> None:
        """Waits until a model request may be sent. Were the `provider`'s wait to follow, they would pile up there."""
        if not self._count:
            return await provider()
        await self._pace(self._period + min(self._period * _SLACK, _MOST_SLACK), provider)

    async def _pace(self, period: float, provider: Callable[[], Awaitable[None]] | None = None) -> None:
        """Only a call that does start uses up the rate, so a cancelled queue delays nobody."""
        if not self._count:
            return
        await self._gate.take()
        try:
            if (call := _limited.get(None)) and call.execution.store.remote:
                await self._pace_with_others(call, period)
            elif len(self._starts) == self._count:
                await asyncio.sleep(self._starts[0] + period - time.monotonic())
            if provider:
                await provider()
            self._starts.append(time.monotonic())
        finally:
            self._gate.give_back()

    async def _pace_with_others(self, call: Call, period: float) -> None:
        rate = self._shared_name(), self._count, period
        with _halting(call):
            while (
                wait := await call.execution.committer.read(_store_of(call).limits.reserve_start, *rate, _SOON)
            ) > _SOON:
                await asyncio.sleep(wait - _SOON * random.random())  # Or the same process would always be first.
        await asyncio.sleep(wait)

    def _shared_name(self) -> int:
        known = self._known_as(), self._most, self._count, float(self._period)
        return int.from_bytes(sha256(ascii(known).encode()).digest()[:7])


class _SharedPermit:
    """A `_Permit` for one of the places that all the processes of a store share."""

    def __init__(self, call: Call, node: int, most: int, above: Sequence[object]) -> None:
        self._node = node
        self._call, self._most, self._store, self._lock = call, most, _store_of(call), asyncio.Lock()
        self._above = [each for each in above if isinstance(each, _SharedPermit)]
        self._place: Place | None = None
        self._is_closed = False

    async def __call__(self) -> None:
        """Takes it."""
        async with self._lock:
            if not (self._place or self._is_closed):
                above = tuple(each._place.id for each in self._above if each._place)
                with _halting(self._call):
                    self._place = await self._store.limits.take(self._store.owner(), self._node, self._most, above)
                self.on_waiting(self._is_closed)

    def on_waiting(self, waiting: bool) -> None:
        if waiting and (place := self._place):
            self._place = None
            self._store.limits.give_back(place)

    def close(self) -> None:
        self._is_closed = True
        self.on_waiting(True)


def _store_of(call: Call) -> "PostgresStore":
    return cast("PostgresStore", call.execution.store)


@contextmanager
def _halting(call: Call) -> Iterator[None]:
    """A store that is out of reach stops the run. It is no failure of the node's, to be retried or caught."""
    try:
        yield
    except StoreError as error:
        call.execution.halt(error)
        raise asyncio.CancelledError from error


@contextmanager
def _as_limited(call: Call) -> Iterator[None]:
    token = _limited.set(call)
    try:
        yield
    finally:
        with suppress(ValueError):  # The collector closes a call whose loop is gone in another context.
            _limited.reset(token)


class _Permit:
    """One call's slot. It is given up while the call waits for the outside, and taken again before it goes on.

    A call of the same node below it may borrow the slot. Otherwise each would wait for the other.
    So may one elsewhere, if it closes a circle of calls that wait for each other's slots.
    """

    def __init__(self, slots: Slots, above: Sequence[object]) -> None:
        self._slots, self._lock, self._loan = slots, asyncio.Lock(), Slots(1)
        self._above = tuple(each for each in above if isinstance(each, _Permit))
        self._taken_from: Slots | None = None
        self._is_closed = False

    async def __call__(self) -> None:
        """Takes it."""
        async with self._lock:
            if not (self._taken_from or self._is_closed):
                with self._loans() as loans:
                    self._taken_from = await self._slots.take(*loans)
                self.on_waiting(self._is_closed)

    @contextmanager
    def _loans(self) -> Iterator[Sequence[Slots]]:
        """Whom it may borrow from. Meanwhile it counts as a wait of the calls above it."""
        if not self._above:
            yield ()
            return
        loans = [each._loan for each in self._above if each._slots is self._slots][-1:]
        with _waits_lock:
            if (wait := (self._above, frozenset([self._slots, *loans]))) in (stuck := self._stuck({*_waits, wait})):
                holders = {each for above, _ in stuck for each in above if each._taken_from}
                loans += [each._loan for each in holders if each._slots is self._slots]
            _waits[wait := (self._above, frozenset([self._slots, *loans]))] += 1
        try:
            yield loans
        finally:
            with _waits_lock:
                _waits[wait] -= 1
                if not _waits[wait]:
                    del _waits[wait]

    @staticmethod
    def _stuck(waits: "set[_Wait]") -> "set[_Wait]":
        """Those for slots that are all held by calls which themselves have such a wait below them."""
        while True:
            held = Counter(each._taken_from for each in {each for above, _ in waits for each in above})
            if (left := {wait for wait in waits if all(held[slots] >= slots.count for slots in wait[1])}) == waits:
                return waits
            waits = left

    def on_waiting(self, waiting: bool) -> None:
        if waiting and (slots := self._taken_from):
            self._taken_from = None
            slots.give_back()

    def close(self) -> None:
        self._is_closed = True
        self.on_waiting(True)


_Wait: TypeAlias = tuple[tuple[_Permit, ...], frozenset[Slots]]
"""The permits above a call that waits, and where it could get its slot."""
_waits: Counter[_Wait] = Counter()
_waits_lock = threading.RLock()


def _read(rate: Rate | None) -> tuple[int, float]:
    if rate is None:
        return 0, 0.0
    if isinstance(rate, tuple) and len(rate) == 2:
        if type(rate[0]) is int and rate[0] > 0 and (period := seconds(rate[1], "The period of rate_limit")) > 0:
            return rate[0], period
    elif isinstance(rate, int | float) and rate is not True and rate > 0:
        return 1, 1 / rate
    raise UsageError(f"rate_limit is calls per second, or a pair such as (100, 60) for 100 a minute, not {rate!r}.")
