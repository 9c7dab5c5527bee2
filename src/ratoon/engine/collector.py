"""Keeps the cost of a call flat when there are very many.

Python's cycle collector runs every few hundred allocations, and walks all that is alive again and again. With
100,000 calls open that is more than half of the time, and it finds nothing. So during such a burst it is told
to run less often: for a few seconds at most, and never past the end of the run.
"""

import asyncio
import gc
import threading

MANY = 2000
_THRESHOLD, _SECONDS = 500_000, 5.0
_lock = threading.Lock()
_bursts: set["Burst"] = set()
_usual = gc.get_threshold()


class Burst:
    @classmethod
    def among(cls, backlog: int) -> "Burst":
        """For a run that starts while that many commits wait. Many runs at once are a burst too."""
        burst = cls()
        if backlog == MANY // 10:
            burst.begin()
        return burst

    def begin(self) -> None:
        global _usual
        with _lock:
            if self in _bursts:
                return
            if not _bursts:
                _usual = gc.get_threshold()
                gc.set_threshold(_usual[0] and max(_usual[0], _THRESHOLD))
            _bursts.add(self)
        asyncio.get_running_loop().call_later(_SECONDS, self.close)

    def close(self) -> None:
        if self in _bursts:
            with _lock:
                _bursts.discard(self)
                if not _bursts:
                    gc.set_threshold(*_usual)
