"""An event loop on which waiting takes no time, so that timeouts and slow lanes cost little."""

import asyncio
import selectors
import time
from unittest import mock

TICK = 0.05
"""The least that an idle loop waits. So timers fire late, as they do on a busy machine."""
TURN = 0.0001
"""What one turn of the loop takes, or code that yields until some time has passed would never end."""


class _Skipping(selectors.SelectSelector):
    now = last_progress = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise TimeoutError("Every task waits, and no timer is set.")
        # The engine polls while a lane is slow, so the steps grow for as long as the program stands still.
        self.now += max(timeout, TICK, (self.now - self.last_progress) / 4) if timeout > 0 else TURN
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """It sees no I/O and waits for no thread, so it suits async nodes on a memory store."""

    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now

    def note_progress(self):
        self._skipping.last_progress = self._skipping.now


def run_in_virtual_time(work):
    """Records get the loop's time too, since a replay compares its own pace with theirs."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop, began = runner.get_loop(), time.time()
        with mock.patch("ratoon.stores.journal.time", lambda: began + loop.time(), create=True):
            return runner.run(work)
