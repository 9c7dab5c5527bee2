"""A process's claim to be alive, for a store that several machines share."""

import getpass
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ratoon.core.errors import StoreError
from ratoon.stores.presence import Presence, has_died


class Heartbeat:
    """Renews the lease from a thread of its own, so that a node that blocks the event loop does not lose it."""

    def __init__(self, seconds: float, renew: Callable[[str], object]) -> None:
        self._seconds, self._renew = seconds, renew
        self._presence: Presence | None = None
        with suppress(OSError, KeyError):  # Without it, a crash here is noticed only when the lease runs out.
            self._presence = Presence(_folder(), keep=3600)
        self.name = self._presence.name if self._presence else os.urandom(12).hex()
        self._good_until, self._term = time.monotonic() + seconds, 1
        self._ended = threading.Event()
        threading.Thread(target=self._beat, name="ratoon-lease", daemon=True).start()

    def term(self) -> int:
        """It changes whenever the lease may have run out, and is 0 while that is so."""
        return self._term if time.monotonic() < self._good_until else 0

    def stop(self) -> None:
        self._ended.set()
        if self._presence:
            self._presence.leave()

    def _beat(self) -> None:
        while not self._ended.wait(self._seconds / 5):
            began = time.monotonic()
            with suppress(StoreError, OSError):
                self._renew(self.name)
                self._term += not self.term()
                self._good_until = began + self._seconds
                os.utime(_folder() / self.name)


def died_here(owner: str) -> bool:
    """Whether that owner was a process on this machine, and is gone. Then nobody need wait for its lease."""
    with suppress(OSError, KeyError):
        return has_died(_folder(), owner)
    return False


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"ratoon-owners-{getpass.getuser()}")
