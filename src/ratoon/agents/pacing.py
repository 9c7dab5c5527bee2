"""A provider's rate limit, learnt from its refusals and shared by all of this process's requests to one model.

Until a provider refuses one, requests go at once. After that they wait as long as it asked, and then leave one by one,
a little slower than it had been accepting them. The pace then rises, gently at first, until it is refused again or
has no effect any more. Runs may be on several loops and threads.
"""

import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import finalize

from pydantic_ai.models import Model

from ratoon.agents.models import members_of
from ratoon.agents.retries import is_rate_limit, retry_after
from ratoon.engine.clock import Clock
from ratoon.engine.policies.throttle import Slots

_MARGIN = 0.9
_DOUBLES_AFTER = 15.0
_FORGOTTEN_AFTER = 300.0
_MOST_REMEMBERED = 2000
_ACCOUNTS_PER_SWEEP = 256


@dataclass(slots=True)
class _Start:
    at: float
    is_refused: bool = False


class Pace:
    """Owns the latest starts of one model's requests, and the rate that they have led to."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._gate, self._lock = clock, Slots(1), threading.Lock()
        self._starts: deque[_Start] = deque(maxlen=_MOST_REMEMBERED)
        self._first_rate: float | None = None
        """Requests a second at `_opens_at`. None is no limit."""
        self._opens_at = self._last_start = self._learnt_at = 0.0
        self._must_learn = False
        self._active = 0
        self._had_company = False
        self._used_at = clock.now()

    def is_idle(self) -> bool:
        return self._clock.now() - max(self._used_at, self._opens_at) > _FORGOTTEN_AFTER

    async def wait(self) -> None:
        if self._first_rate is None and not self._must_learn:
            return
        await self._gate.take()
        try:
            while (until := self._next_start()) > self._clock.now():
                await self._clock._back_off(min(until, max(self._opens_at, self._clock.now() + 1)))
                if type(self._clock) is not Clock:  # A test's clock skips the waits of retries.
                    break
            self._last_start = self._clock.now()
        finally:
            self._gate.give_back()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one request, once it has waited."""
        with self._lock:
            self._starts.append(start := _Start(self._clock.now()))
            self._active, self._used_at = self._active + 1, start.at
        try:
            yield
        except Exception as error:
            if is_rate_limit(error):
                with self._lock:
                    self._note_refusal(start, retry_after(error) or 0.0)
            raise
        finally:
            with self._lock:
                self._active -= 1

    def _note_refusal(self, start: _Start, asked: float) -> None:
        start.is_refused = True
        self._had_company |= self._active > 1
        # Even if it has not asked for a wait, the refusals of the other requests in flight must come in.
        self._opens_at = max(self._opens_at, self._clock.now() + (asked or (1.0 if self._had_company else 0.0)))
        self._must_learn |= start.at >= self._learnt_at

    def _next_start(self) -> float:
        with self._lock:
            if (now := self._clock.now()) < self._opens_at:
                return self._opens_at
            if self._must_learn:
                self._learn(now)
            if (age := now - self._opens_at) > _FORGOTTEN_AFTER:
                self._first_rate = None
            if self._first_rate is None:
                return now
            return self._last_start + 1 / (self._first_rate * (1 + (age / _DOUBLES_AFTER) ** 3))

    def _learn(self, now: float) -> None:
        """The provider's window is unknown, so this takes the stretch in which it accepted most for its length."""
        accepted = [start.at for start in reversed(self._starts) if not start.is_refused]
        if self._had_company or self._first_rate:  # One request alone is slowed by its own retries.
            seen = max((count / max(now - at, 1) for count, at in enumerate(accepted, 1)), default=0)
            # Few requests in a quiet hour say nothing of the limit, so the pace is at most halved.
            self._first_rate = max(_MARGIN * seen, self._first_rate / 2 if self._first_rate else 1.0)
        self._starts.clear()
        self._must_learn, self._had_company, self._learnt_at = False, False, now


_paces: dict[Hashable, Pace] = {}


def pace_of(model: Model, keys: tuple[str, ...], clock: Clock) -> Pace:
    """Models of one name share it if they have the same address and keys. A test's clock has its own time."""
    addresses = tuple((each.model_name, each.base_url or id(each)) for each in members_of(model))
    account = addresses, hash(keys), None if type(clock) is Clock else clock
    if (pace := _paces.get(account)) is None:
        if len(_paces) % _ACCOUNTS_PER_SWEEP == 0:
            for old, each in list(_paces.items()):
                if each.is_idle():
                    _paces.pop(old, None)
        pace = _paces.setdefault(account, Pace(clock))
        if type(clock) is not Clock or not all(each.base_url for each in members_of(model)):
            finalize(model, _paces.pop, account, None)  # Another model may get the same id.
    return pace
