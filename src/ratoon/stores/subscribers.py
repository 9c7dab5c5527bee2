"""Those in this process who follow a thread. They read its records from the store; this brings them the rest."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol

from ratoon.ledger.events import StreamEvent

_MOST_TOKENS = 100_000


class Relay(Protocol):
    """Carries tokens between the processes of a store. See `relay.TokenRelay`."""

    is_wanted: bool

    def offer(self, thread_id: str, token: StreamEvent) -> None: ...
    def announce(self, thread_id: str) -> None: ...
    def listen(self, key: int, thread_id: str) -> AbstractContextManager[None]: ...


class Subscriber:
    """Owns the tokens that one reader has not taken yet, and the event that wakes it."""

    def __init__(self) -> None:
        self.tokens: deque[StreamEvent] = deque(maxlen=_MOST_TOKENS)
        self._news, self._loop, self._thread = asyncio.Event(), asyncio.get_running_loop(), threading.get_ident()

    def nudge(self) -> None:
        if threading.get_ident() == self._thread:
            self._news.set()
        else:
            with suppress(RuntimeError):  # Its loop has closed.
                self._loop.call_soon_threadsafe(self._news.set)

    async def wait(self, seconds: float) -> bool:
        """Whether there is news from this process. Other processes' is found by looking again after `seconds`."""
        timer = self._loop.call_later(seconds, self._news.set)
        try:
            await self._news.wait()
        finally:
            timer.cancel()
        self._news.clear()
        return self._loop.time() < timer.when() - 0.001


class Subscribers:
    """Owns the list of each thread's subscribers."""

    def __init__(self) -> None:
        self.of: dict[str, tuple[Subscriber, ...]] = {}
        self.is_served = False
        """Whether this process is a server, which somebody may join at any moment."""
        self.relay: Relay | None = None

    @property
    def expected(self) -> bool:
        """Whether models should stream, even for a thread that nobody here follows."""
        return self.is_served or (self.relay is not None and self.relay.is_wanted)

    @contextmanager
    def listen(self, key: int, thread_id: str) -> Iterator[Subscriber]:
        """As `follow`, with the tokens of other processes too, if the store can pass them."""
        with self.follow(thread_id) as subscriber, self.relay.listen(key, thread_id) if self.relay else nullcontext():
            yield subscriber

    @contextmanager
    def follow(self, thread_id: str) -> Iterator[Subscriber]:
        subscriber = Subscriber()
        self.of[thread_id] = (*self.of.get(thread_id, ()), subscriber)
        try:
            yield subscriber
        finally:
            self.of[thread_id] = tuple(each for each in self.of[thread_id] if each is not subscriber)
            if not self.of[thread_id]:
                del self.of[thread_id]

    def tell(self, thread_id: str, token: StreamEvent | None = None) -> None:
        """There is a token, or else a commit."""
        if token and self.relay and self.relay.is_wanted:
            self.relay.offer(thread_id, token)
        self.hand_out(thread_id, token)

    def hand_out(self, thread_id: str, token: StreamEvent | None) -> None:
        for subscriber in self.of.get(thread_id, ()):
            if token:
                subscriber.tokens.append(token)
            subscriber.nudge()
