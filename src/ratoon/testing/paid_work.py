"""Keeps what an evaluation has paid for until it has finished, so that an interrupted one goes on for free.

It is the cache of a store of its own, which RATOON_KEY encrypts like any other.
"""

import asyncio
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from time import monotonic, time
from typing import Any

from pydantic_core import to_jsonable_python

from ratoon.client.threads import Threads
from ratoon.engine.call import Call
from ratoon.values.packing import pack, unpack

_NEW_IN_EACH_RUN = ("timestamp", "run_id", "conversation_id")


class PaidWork:
    """Owns the file, and how long each turn's requests took when they were paid for."""

    def __init__(self, path: Path) -> None:
        self.path, self._threads = path, Threads(path)
        self.reused = 0
        self._unanswered: set[bytes] = set()
        self._sent: Counter[bytes] = Counter()
        self._milliseconds: Counter[tuple[str, int]] = Counter()

    @property
    def has_gaps(self) -> bool:
        """Whether some work has raised, as when a provider is down. Another try has only that left to pay for."""
        return bool(self._unanswered)

    async def once(self, key: bytes, work: Callable[[], Awaitable[Any]]) -> tuple[Any, bool]:
        """What the work gives, which is plain data, and whether that was kept from before."""
        committer, store = self._threads._committer, self._threads.store
        if entry := await committer.read(store.cached, key, time()):
            return unpack(entry), True
        self._unanswered.add(key)
        done = await work()
        self._unanswered.discard(key)
        await committer.submit(partial(store.cache, key, "eval", pack(done), None))
        return done, False

    async def reply(
        self, thread_id: str, turn: int, call: Call, model: Any, outgoing: Any, send: Callable[[], Awaitable[Any]]
    ) -> Any:
        """See `around_sending`. A reply is kept for the very same request, at the same place."""
        from ratoon.agents.sending import read_reply, stored_reply
        from ratoon.agents.spending import record_spent

        async def sent() -> Any:
            began = monotonic()
            return [stored_reply(await send()), round(1000 * (monotonic() - began))]

        asked = [thread_id, turn, call.start.branch, model.model_id, model.base_url, model.settings, outgoing.settings]
        asked += [outgoing.parameters, list(map(_lasting, _plain(outgoing.messages)))]
        request = sha256(pack(_plain(asked))).digest()
        self._sent[request] += 1  # Asking the same twice is for getting two answers.
        key = request + pack(self._sent[request])
        try:
            (stored, took), was_kept = await self.once(key, sent)
        except Exception:
            self._sent[request] -= 1
            raise
        except asyncio.CancelledError:  # It has lost a race, or the whole evaluation is being stopped.
            self._unanswered.discard(key)
            raise
        self._milliseconds[thread_id, turn] += took
        reply = read_reply(stored)
        if was_kept:
            self.reused += 1
            record_spent(call, reply)
        return reply

    def seconds_of(self, thread_id: str, turn: int) -> float:
        return self._milliseconds[thread_id, turn] / 1000

    async def close(self, *, is_done: bool) -> None:
        await self._threads.close()
        if is_done:
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
            shutil.rmtree(f"{self.path}-owners", ignore_errors=True)
            with suppress(OSError):  # Only if it was made for this.
                self.path.parent.rmdir()


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda each: type(each).__qualname__)


def _lasting(message: dict[str, Any]) -> dict[str, Any]:
    for each in (message, *message["parts"]):
        for name in _NEW_IN_EACH_RUN:
            each.pop(name, None)
    return message
