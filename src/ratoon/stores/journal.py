"""The owner's end of one thread's ledger."""

import asyncio
from collections.abc import Callable, Generator
from types import coroutine
from typing import Any

from ratoon.errors import RatoonError
from ratoon.ledger.mail import Item, Mail
from ratoon.ledger.records import Record
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Batch, Head, Lease, Snapshot


class Journal:
    """Appending is instant and gives the record's seq. Whoever depends on a record awaits `commit`."""

    error: RatoonError | None = None
    """Once a commit has failed, nothing more is written: a ledger has no gaps."""
    on_commit: Callable[[list[Record]], None] | None = None
    on_error: Callable[[RatoonError], None] | None = None

    def __init__(self, committer: Committer, lease: Lease, seq: int = 0) -> None:
        self.committer, self.lease, self.head = committer, lease, lease.thread.head
        self.seq = self.committed = seq
        self._records: list[Record] = []
        self._extras: dict[str, Any] = {}
        """The rest of the next `Batch`."""
        self._followers = committer.store.audience.of
        self._enlisted = self._released = False
        self._waiters: list[asyncio.Future[None]] = []

    def append(self, record: Record) -> int:
        if not self._enlisted:
            self._enlist()
        self._records.append(record)
        self.seq += 1
        return self.seq

    def summarise(self, head: Head) -> None:
        if head != self.head:
            self.head = head
            self._attach(head=head)

    def save(self, snapshot: Snapshot | None, *requests: tuple[str, int]) -> None:
        """What goes with the record of a new turn."""
        self._attach(snapshot=snapshot, requests=requests)

    def consume(self, *numbers: int) -> None:
        """Removes mail, in the same commit as the records that are appended before the next `await`."""
        if numbers:
            returned = [entry for entry in self._extras.get("returned", ()) if entry[0] not in numbers]
            self._extras.setdefault("consumed", []).extend(numbers)
            self._attach(returned=returned)

    def put_back(self, mail: Mail) -> None:
        self._attach(returned=[*self._extras.get("returned", ()), *mail])

    def reply(self, key: int, item: Item) -> None:
        """Mail for another thread, to go with the next commit."""
        self._attach(reply=(key, item))

    @coroutine
    def commit(self) -> Generator[Any, None, None]:
        """Returns once all that was appended so far is durable.

        It first lets whatever else is ready run, so that calls that finish together can join. The first of them
        to wake commits for all, with no future or task in between.
        """
        seq = self.seq
        if self.committer.should_yield():
            yield
        if self.committed < seq:
            self.committer.flush()
            while self.committed < seq:
                yield from self._next_commit()

    async def release(self) -> None:
        """Commits what is left and lets the thread go."""
        self._attach(release=True)
        self.committer.loop.call_soon(self.committer.flush)
        try:
            while not self._released:
                await self._next_commit()
        except BaseException:  # Cancelled too: the loop may close before it gets to the commit.
            self.committer.store.abandon(self.lease)
            raise

    def batch(self) -> Batch:
        records, self._records, self._enlisted = self._records, [], False
        if self.error:
            return Batch(self.lease, self.committed, [])
        if not self._extras:
            return Batch(self.lease, self.seq, records)
        extras, self._extras = self._extras, {}
        return Batch(self.lease, self.seq, records, **extras)

    def written(self, batch: Batch) -> None:
        if self.on_commit:
            self.on_commit(batch.records)
        self.committed, self._released = batch.seq, batch.release
        if self._waiters:
            self._wake()
        if self._followers:
            self.committer.store.audience.tell(self.lease.thread.thread_id)

    def failed(self, error: RatoonError) -> None:
        self.error = self.error or error
        if self.on_error:
            self.on_error(error)
        self._wake()

    def _attach(self, **extras: Any) -> None:
        self._extras |= extras
        self._enlist()

    def _enlist(self) -> None:
        if not self._enlisted and not self.error and not self._released:
            self._enlisted = True
            self.committer.enlist(self)

    def _next_commit(self) -> "asyncio.Future[None]":
        if self.error:
            raise self.error
        self._waiters.append(waiter := self.committer.loop.create_future())
        return waiter

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
