"""The large values of a thread that has been loaded without them. Each is read when its content is needed."""

import time
from collections.abc import Callable, Iterable, Sequence

from ratoon.errors import StoreError
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Locked
from ratoon.values.large import Large, Stored, unread_in


class UnreadValues:
    """Owns the stand-ins that one load has made. The thread must be owned for as long as they may be read."""

    error: StoreError | None = None
    """Why a value could not be read."""
    _on_error: Callable[[StoreError], None] | None = None

    def __init__(self, committer: Committer, key: int) -> None:
        self._committer, self._key = committer, key
        self._made: dict[bytes, Stored] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._made)

    def on_error(self, notice: Callable[[StoreError], None]) -> None:
        """It is called on the thread that wanted the value."""
        self._on_error = notice

    def stand_in(self, digest: bytes, first_byte: int, length: int, parts: Sequence[Large]) -> Large:
        if digest not in self._made:
            if not parts and (known := self._committer.store.read_before.get(digest)) is not None:
                return known
            self._made[digest] = Stored(digest, first_byte, length, parts, self._read_now)
        return self._made[digest]

    async def read(self, blobs: Iterable[bytes | None]) -> None:
        """Reads what these values need, without holding up the event loop for a lock or a network."""
        if self._made and (wanted := unread_in(blobs)):
            try:
                await self._committer.read(self._fill, wanted)
            except StoreError as error:
                self._fail(error)
                raise

    def _read_now(self, wanted: Sequence[Stored]) -> None:
        """For code that cannot await, such as `ctx.state[key]`."""
        began = time.monotonic()
        try:
            while True:
                try:
                    return self._fill(wanted)
                except Locked:
                    time.sleep(self._committer.pause(began))
        except StoreError as error:
            self._fail(error)
            raise

    def _fill(self, wanted: Sequence[Stored]) -> None:
        found = self._committer.store.large(self._key, [value.digest for value in wanted])
        for value in wanted:
            value.fill(found.pop(value.digest))
            self._committer.store.read_before[value.digest] = value

    def _fail(self, error: StoreError) -> None:
        self.error = self.error or error
        if self._on_error:
            self._on_error(error)
