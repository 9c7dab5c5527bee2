"""Time that a busy machine cannot stretch, for tests in which a short sleep or timeout races with other work.

It passes only while the event loop has nothing to do. So computing, a commit and a sync node take no time, and
whatever can happen before a timer does happen before it.
"""

import asyncio
import selectors
import time

_TURN = 0.00001
"""What one turn of the loop takes, or code that yields until some time has passed would never end."""


class SteadyTime:
    """One clock for all the event loops of a test, for its deadlines and for the times of its records."""

    def __init__(self, monkeypatch):
        self._passed, self._on_threads = 0.0, []
        began, wrap_future = time.time(), asyncio.wrap_future

        def watched(future, *, loop=None):
            self._on_threads.append(wrapped := wrap_future(future, loop=loop))
            return wrapped

        monkeypatch.setattr("asyncio.wrap_future", watched)
        monkeypatch.setattr("asyncio.futures.wrap_future", watched)
        monkeypatch.setattr("ratoon.engine.clock.Clock.now", lambda _: began + self._passed)
        monkeypatch.setattr("ratoon.stores.journal.time", lambda: began + self._passed)

    def new_event_loop(self):
        selector = selectors.DefaultSelector()
        loop, select = asyncio.SelectorEventLoop(selector), selector.select

        def timed_select(timeout):
            self._on_threads = [each for each in self._on_threads if not each.done() and each.get_loop() is loop]
            ready = select(timeout)
            if not self._on_threads:
                self._passed += _TURN if ready or not timeout else timeout
            return ready

        selector.select, loop.time = timed_select, lambda: self._passed
        return loop
