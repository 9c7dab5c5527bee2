"""A store, as an event loop uses it: one commit for all that is ready, and no waiting on the loop for a lock."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from ratoon.asyncio_internals import ready_callbacks
from ratoon.errors import RatoonError, StoreError
from ratoon.stores.protocol import Batch, Claim, Committed, Job, Lease, Locked, Sent, Store

T = TypeVar("T")
LINGER = 0.025
"""How long a record that nobody waits for, such as a call's start, may wait for a commit to ride on."""
POLL = 0.05
"""How often to look for what other processes have done."""
_FAIR_SHARE = 0.0005
_MOMENT = 0.003
"""How long the event loop waits for the answer of a store on a server, before it leaves that to a thread."""
LOCK_TIMEOUT = 30.0
"""How long to wait for a store that another process keeps locked."""


class Writer(Protocol):
    def batch(self) -> Batch: ...
    def written(self, batch: Batch) -> None: ...
    def failed(self, error: RatoonError) -> None: ...


class _Submitted(asyncio.Future[Any]):
    """A job, and its result. A thread that it claims for a task that is cancelled is given up again.

    That cannot be left to the event loop, which after Ctrl-C may close before the commit has ended.
    """

    def __init__(self, job: Job, store: Store) -> None:
        super().__init__()
        self._job, self._store, self._value, self._is_wanted = job, store, None, True
        self.claim = job if type(job) is Claim else None

    def __call__(self) -> Any:
        self._value = self._job()
        self._give_up_if_unwanted()
        return self._value

    def cancel(self, msg: Any = None) -> bool:
        """A task calls this even when the result is in, if it has not yet woken to take it."""
        self._is_wanted = False
        self._give_up_if_unwanted()
        return super().cancel(msg)

    def settle(self, value: Any) -> None:
        if not self.cancelled():
            (self.set_exception if isinstance(value, RatoonError) else self.set_result)(value)

    def _give_up_if_unwanted(self) -> None:
        if not self._is_wanted and isinstance(self._value, Lease):
            self._store.abandon(self._value)


Work = tuple[list[Writer], list[Batch], list[_Submitted]]
Outcome = Committed | BaseException


class Committer:
    """Owns the next commit. It runs on callbacks, not in a task, so that a closing loop cannot cut one in half."""

    def __init__(self, store: Store) -> None:
        self.store, self.loop = store, asyncio.get_running_loop()
        self._writers: list[Writer] = []
        self._jobs: list[_Submitted] = []
        self._ready = ready_callbacks(self.loop)
        self._yield_at = 0.0
        self.mailboxes: dict[int, Callable[[int], None]] = {}
        """For each thread that is being run, who is told how much mail it has had."""
        self._next_look: asyncio.Handle | None = None
        self._looking: asyncio.Task[None] | None = None
        self._hurry: Callable[[], None] | None = None
        """While a commit is under way, takes it a step further without the event loop."""
        self._committing = self._lingering = self._wanted = False

    def should_yield(self) -> bool:
        """Going round an idle loop costs more than a call. Still, it must look for I/O and timers now and then."""
        now = time.monotonic()
        if not self._ready and now < self._yield_at:
            return False
        self._yield_at = now + _FAIR_SHARE
        return True

    async def read(self, look: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls one of the store's reading methods."""
        began = 0.0
        while True:
            try:
                if not self.store.remote:
                    return look(*arguments, **options)
                return await self.loop.run_in_executor(self.store.executor, partial(look, *arguments, **options))
            except Locked:
                await asyncio.sleep(self.pause(began := began or time.monotonic()))

    def watch(self, key: int, notice: Callable[[int], None]) -> None:
        self.mailboxes[key] = notice
        if not (self._next_look or self._looking):
            self._next_look = self.loop.call_later(POLL, self.look_for_mail)

    def unwatch(self, key: int, notice: Callable[[int], None]) -> None:
        """A run that has lost its thread may end after the next one on this loop has begun."""
        if self.mailboxes.get(key) == notice:
            del self.mailboxes[key]

    def look_for_mail(self) -> None:
        """One query for all threads that run on this loop."""
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None
            if self.mailboxes:
                self._looking = self.loop.create_task(self._look())
                self._looking.add_done_callback(self._looked)

    async def _look(self) -> None:
        with suppress(StoreError):  # The next commit will meet the same trouble, and report it.
            for key, posted in (await self.read(self.store.posted, list(self.mailboxes))).items():
                if notice := self.mailboxes.get(key):
                    notice(posted)

    def _looked(self, _: object) -> None:
        self._looking, self._next_look = None, self.loop.call_later(POLL, self.look_for_mail)

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Runs a job in the next commit."""
        if not self._jobs:
            self.loop.call_soon(self.flush)
        self._jobs.append(submitted := _Submitted(job, self.store))
        return submitted

    async def carry_out(self, job: Callable[[], T]) -> T:
        """The same, but at once if nothing else is ready that could share the commit."""
        if self._jobs or not self.store.quick or self.should_yield():
            return await self.submit(job)
        self._jobs.append(submitted := _Submitted(job, self.store))
        try:
            self.flush()
        except BaseException:
            submitted.cancel()
            raise
        result: T = await submitted
        return result

    def enlist(self, writer: Writer) -> None:
        """The writer has something for the next commit."""
        self._writers.append(writer)
        if not self._lingering:
            self._lingering = True
            self.loop.call_later(LINGER, self._lingered)

    def flush(self) -> None:
        """Commits now or, if a commit is under way, right after it."""
        if self._committing:
            self._wanted = True
        elif len(self._writers) == 1 and not self._jobs and self.store.quick:
            self._commit_alone(self._writers.pop())
        elif self._writers or self._jobs:
            writers, jobs = self._writers, self._jobs
            self._writers, self._jobs, self._committing = [], [], True
            self._commit((writers, [writer.batch() for writer in writers], jobs), 0.0)

    def flush_blocking(self, is_done: Callable[[], bool]) -> None:
        """The same for code that cannot await. It holds up the event loop meanwhile."""
        while not is_done():
            self._hurry() if self._committing and self._hurry else self.flush()

    def _commit_alone(self, writer: Writer) -> None:
        """One call after another is the usual case, and the general way would take a tenth of its time."""
        batches = [writer.batch()]
        try:
            outcome: Outcome = self.store.commit(batches, ())
        except BaseException as error:
            outcome = error
        if type(outcome) is tuple and not outcome[0]:
            writer.written(batches[0])
        else:
            self._committing = True
            self._conclude(([writer], batches, []), outcome, 0.0)

    def _lingered(self) -> None:
        self._lingering = False
        self.flush()

    def _commit(self, work: Work, locked_since: float) -> None:
        sent = None
        if not self.store.quick:
            is_alone = len(work[1]) == 1 == len(self.mailboxes) and not work[2]  # Waiting holds no other thread up.
            if is_alone and (sent := self.store.send(work[1][0])):
                early: Outcome | None
                try:
                    early = ({}, []) if sent.wait(_MOMENT) else None
                except BaseException as error:
                    early = error
                if early is not None:
                    return self._conclude(work, early, locked_since)
            with suppress(RuntimeError):  # A loop that is shutting down has no threads left to wait on.
                outcome: Future[Outcome] = Future()
                committing = self.loop.run_in_executor(
                    self.store.executor, lambda: outcome.set_result(self._try(work, sent))
                )

                def conclude() -> None:
                    self._conclude(work, outcome.result(), locked_since)

                self._hurry = conclude
                committing.add_done_callback(lambda _: conclude() if self._hurry is conclude else None)
                return
        self._conclude(work, self._try(work, sent), locked_since)

    def _try(self, work: Work, sent: Sent | None) -> Outcome:
        _, batches, jobs = work
        try:
            if sent and sent.wait(None):
                return {}, []
            if not batches and len(claims := [job.claim for job in jobs if job.claim]) == len(jobs):
                return self.store.commit_claims(jobs, claims)
            return self.store.commit(batches, jobs)
        except BaseException as error:
            return error

    def _conclude(self, work: Work, outcome: Outcome, locked_since: float) -> None:
        (writers, batches, jobs), self._hurry = work, None
        if isinstance(outcome, Locked):
            began = locked_since or time.monotonic()
            try:
                self._try_again(self.pause(began), partial(self._commit, work, began))
                return
            except StoreError as error:
                outcome = error
        self._committing = False
        if isinstance(outcome, BaseException):
            failure = outcome if isinstance(outcome, RatoonError) else self._unexpected(outcome)
            for writer in writers:
                writer.failed(failure)
            values = [failure] * len(jobs)
        else:
            fenced, values = outcome
            for writer, batch in zip(writers, batches, strict=True):
                if fenced and batch.lease in fenced:
                    writer.failed(fenced[batch.lease])
                else:
                    writer.written(batch)
        for job, value in zip(jobs, values, strict=True):
            job.settle(value)
        if self._wanted:
            self._wanted = False
            self.loop.call_soon(self.flush)
        if isinstance(outcome, KeyboardInterrupt | SystemExit):
            raise outcome

    def _try_again(self, delay: float, commit: Callable[[], None]) -> None:
        timer = self.loop.call_later(delay, commit)

        def hurry() -> None:
            timer.cancel()
            time.sleep(delay)
            commit()

        self._hurry = hurry

    def pause(self, began: float) -> float:
        """The seconds until the next try at a store that has been locked since then."""
        waited = time.monotonic() - began
        if waited > LOCK_TIMEOUT:
            raise StoreError(f"The store {self.store} has been locked by another process for {waited:.0f} seconds.")
        return min(0.001 + waited / 10, 0.02)

    def _unexpected(self, cause: BaseException) -> StoreError:
        error = StoreError(f"A commit to {self.store} was cut short by {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error
