"""A process's claim to be alive, for a store that several machines share."""

import getpass
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ratoon.errors import StoreError, UsageError
from ratoon.stores.presence import Presence, has_died

log = logging.getLogger("ratoon")


def lease_seconds() -> float:
    given = os.environ.get("RATOON_LEASE") or "10"
    with suppress(ValueError):
        if 0.1 <= float(given) <= 86400:
            return float(given)
    raise UsageError(f"RATOON_LEASE is a number of seconds from 0.1 to 86400, not {given!r}.")


class Heartbeat:
    """Renews the lease from a thread of its own, so that a node that blocks the event loop does not lose it."""

    def __init__(self, seconds: float, renew: Callable[[str], object]) -> None:
        self._seconds, self._renew = seconds, renew
        self._presence: Presence | None = None
        with suppress(OSError, KeyError):  # Without it, a crash here is noticed only when the lease runs out.
            self._presence = Presence(_folder(), keep=max(60, seconds))
        self.name = self._presence.name if self._presence else os.urandom(12).hex()
        self._renewed, self._term = (time.monotonic(), time.time()), 1
        self._ended = threading.Event()
        threading.Thread(target=self._beat, name="ratoon-lease", daemon=True).start()

    def term(self) -> int:
        """It changes whenever the lease may have run out, and is 0 while that is so."""
        # The monotonic clock stands still while a machine sleeps. A jump of the other costs only a look at the store.
        steady, wall = self._renewed
        return self._term if max(time.monotonic() - steady, time.time() - wall) < self._seconds else 0

    def stop(self) -> None:
        self._ended.set()
        if self._presence:
            self._presence.leave()

    def remove_file(self) -> None:
        """Only once the store has dropped the lease. Until then the file spares others the wait for it to run out."""
        with suppress(OSError, KeyError):
            (_folder() / self.name).unlink()

    def _beat(self) -> None:
        has_warned = False
        while not self._ended.wait(self._seconds / 5):
            began = time.monotonic(), time.time()
            try:
                self._renew(self.name)
            except StoreError as error:
                if not (has_warned or self._ended.is_set()):
                    log.warning("This process cannot renew its lease, so others may take its threads over. %s", error)
                has_warned = True
                continue
            self._term += not self.term()
            self._renewed, has_warned = began, False
            with suppress(OSError, KeyError):
                os.utime(_folder() / self.name)


def died_here(owner: str) -> bool:
    """Whether that owner was a process on this machine, and is gone. Then nobody need wait for its lease."""
    with suppress(OSError, KeyError):
        return has_died(_folder(), owner)
    return False


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"ratoon-owners-{getpass.getuser()}")
