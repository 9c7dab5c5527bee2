"""Owning a thread, from before it is read until after its last record is committed."""

import asyncio
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from time import time
from types import coroutine
from typing import Any

from ratoon.errors import RatoonError
from ratoon.ledger.records import Record, Row, Tags, from_row, to_row
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Batch, Claim, Head, Lease, Snapshot

_NO_EXTRAS = tuple(Batch._field_defaults.values())


class Journal:
    """Owns the end of one thread's ledger. Appending is instant; whoever depends on a record awaits `commit`."""

    error: RatoonError | None = None
    """Once a commit has failed, nothing more is written: a ledger has no gaps."""
    left_queue = False
    """Whether inputs were queued when it let the thread go. Later ones find the thread free."""
    _on_commit: Callable[[list[Row]], None] | None = None
    _on_error: Callable[[RatoonError], None] | None = None

    def __init__(self, committer: Committer, lease: Lease) -> None:
        self.committer, self.lease, self.thread, self.head = committer, lease, lease.thread, lease.thread.head
        self.seq = self.committed = 0
        self._records: list[Row] = []
        self._extras: dict[str, Any] = {}
        """The rest of the next `Batch`."""
        self._followers = committer.store.subscribers.of
        self._enlisted = self._released = False
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def has_followers(self) -> bool:
        return self.thread.thread_id in self._followers

    def go_on_after(self, seq: int) -> None:
        """Says where the records that have been read end."""
        self.seq = self.committed = seq

    def on_commit(self, notice: Callable[[list[Row]], None]) -> None:
        self._on_commit = notice

    def on_error(self, notice: Callable[[RatoonError], None]) -> None:
        self._on_error = notice

    def append(self, record: Record, at: float | None = None) -> int:
        """Returns its seq. A record that is copied keeps the time `at` which it was made."""
        if not self._enlisted:
            self._enlist()
        self._records.append(to_row(record, time() if at is None else at))
        self.seq += 1
        return self.seq

    def append_copies(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.append(from_row(row), row[1])

    def summarise(self, head: Head) -> None:
        if head != self.head:
            self.head = head
            self._attach(head=head)

    def save(self, snapshot: Snapshot | None, *requests: tuple[str, int]) -> None:
        """What goes with the record of a new turn, or of a pause."""
        self._attach(snapshot=snapshot, requests=requests)

    def consume(self, *numbers: int) -> None:
        """Removes mail, in the same commit as the records that are appended before the next `await`."""
        if numbers:
            returned = [entry for entry in self._extras.get("returned", ()) if entry[0] not in numbers]
            self._extras.setdefault("consumed", []).extend(numbers)
            self._attach(returned=returned)

    def dequeue(self, count: int) -> None:
        self._attach(dequeued=count)

    def tag(self, tags: Tags) -> None:
        if tags != self.thread.tags:
            self._attach(tags=tags)

    def put_back(self, mail: list[tuple[int, Row]]) -> None:
        self._attach(returned=[*self._extras.get("returned", ()), *mail])

    def reply(self, key: int, item: Row) -> None:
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

    async def append_with(self, record: Record, job: Callable[[Batch], None]) -> None:
        """The job writes the record along with changes of its own, or refuses. Nothing else may append meanwhile."""
        await self.commit()
        batch = Batch(self.lease, self.seq + 1, [to_row(record, time())])
        await self.committer.submit(partial(job, batch))
        self.seq += 1
        self.written(batch)

    async def release(self) -> None:
        """Commits what is left and lets the thread go."""
        self._attach(release=True)
        committer = self.committer
        try:
            if committer.store.quick and not committer.should_yield():
                committer.flush()
            else:
                committer.loop.call_soon(committer.flush)
            while not self._released:
                await self._next_commit()
        except BaseException:  # Cancelled too: the loop may close before it gets to the commit.
            committer.store.abandon(self.lease)
            raise

    def batch(self) -> Batch:
        records, self._records, self._enlisted = self._records, [], False
        if self.error:
            return Batch(self.lease, self.committed, [])
        if not self._extras:
            return tuple.__new__(Batch, (self.lease, self.seq, records) + _NO_EXTRAS)  # noqa: RUF005
        extras, self._extras = self._extras, {}
        return Batch(self.lease, self.seq, records, **extras)

    def written(self, batch: Batch) -> None:
        if self._on_commit:
            self._on_commit(batch.records)
        self.committed, self._released = batch.seq, batch.release
        if batch.release and self.thread.key in (keys := self.committer.store.left_with_queue):
            keys.remove(self.thread.key)
            self.left_queue = True
        if self._waiters:
            self._wake()
        if self._followers:
            self.committer.store.subscribers.tell(self.thread.thread_id)

    def failed(self, error: RatoonError) -> None:
        self.error = self.error or error
        if self._on_error:
            self._on_error(error)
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


class owning:
    """Raises `ThreadBusy` if another executor has it. With `create_as`, a workflow's name, it may be a new thread.

    It is a class because the event loop keeps track of each async generator, which every turn would pay for.
    """

    def __init__(self, committer: Committer, thread_id: str, create_as: str | None = None) -> None:
        self._committer, self._claim = committer, Claim(committer.store, thread_id, create_as)

    async def __aenter__(self) -> Journal:
        self._journal = Journal(self._committer, await self._committer.carry_out(self._claim))
        return self._journal

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return await self._journal.release()
        if isinstance(error, RatoonError):
            error.thread_id = self._claim.thread_id
        with suppress(RatoonError):
            await self._journal.release()
