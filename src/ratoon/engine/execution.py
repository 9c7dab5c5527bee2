"""One stretch of one turn, from `run` or `resume` to the next pause or end: what all of its calls share."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

from ratoon.asyncio_internals import start_task
from ratoon.engine.budget import Budget
from ratoon.engine.clock import Clock
from ratoon.engine.listener import Listener
from ratoon.engine.loading import LoadedThread
from ratoon.engine.mailbox import Waiter
from ratoon.engine.tracing import tracer
from ratoon.engine.writer import TurnWriter
from ratoon.errors import RatoonError
from ratoon.ledger.events import LiveKind, StreamEvent
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Claimed, OnDivergence, Touched
from ratoon.ledger.results import Question, Usage
from ratoon.state.memory import MemoryUse
from ratoon.stores.journal import Journal
from ratoon.values.codec import Encoder


class WorkerState:
    """What the threads of one worker share."""

    def __init__(self) -> None:
        self.name = os.urandom(6).hex()
        """It stands for the worker's code, which no checksum could: it may be in any module that a node reaches."""
        self.is_stopping = False
        self.quarantine = asyncio.Lock()
        """Threads that were in several crashes run one at a time, so that only the one to blame is in the next."""

    def stop(self) -> None:
        """From now on no new call starts."""
        self.is_stopping = True


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a runner runs its threads. Where a function takes or gives `Any`, that is a `Runnable` or a `Call`."""

    encoder: Encoder
    max_depth: int
    model: Any
    clock: Clock
    resolve: Callable[[Any], Any]
    """Gives what the engine runs for a user's node or function."""
    substitute: Callable[[Any], Any] | None = None
    """Gives what runs in a node's place: a test's stand-in, or one that sends the call to another queue."""
    longest_wait: float | None = None
    """For a timer that is further off than this the run pauses, and something else must wake it."""
    key_readers: set[str] = field(default_factory=set)
    """The names of the nodes that have been seen to read their idempotency key."""
    cache_label: str = ""
    """Keeps the results of a program with stand-ins apart from the real one's."""
    budget: Budget | None = None
    deps: Any = None
    worker: WorkerState | None = None
    dry_run: Callable[[Any], Awaitable[None]] | None = None
    """In a dry run, this is awaited before each attempt, and holds back the calls that must not run."""
    intercept: Callable[[Any], Any] | None = None
    """In a rerun, this gives what runs for each attempt, policies and all. No body runs without its say."""


class UndoTracker(Protocol):
    """What the calls and the turn tell `undoing.Undoer`, and ask of it. That runs calls, so it stands above them."""

    def note_root(self, call: Any) -> None: ...
    def note_replayed(self, call: Any) -> None: ...
    def note_started(self, call: Any) -> None: ...
    def note_thread_left(self, call: Any, body: Future[Any]) -> None: ...
    def note_acted(self, call: Any) -> None: ...
    def note_finished(self, call: Any) -> None: ...
    def note_unused(self, call: Any) -> None: ...
    def held_back_failure(self, call: Any) -> RatoonError | None: ...
    def times_undone(self, parent: int, name: str, run_id: int | str) -> int: ...
    async def before_finish(self, call: Any) -> None: ...
    async def after_failure(self, call: Any, error: RatoonError, *, is_for_good: bool) -> None: ...
    async def go_on(self) -> Any: ...
    async def at_end(self, ending: Any) -> Any: ...
    async def stop(self) -> None: ...


class Execution:
    """Owns the end of the stretch, and the ways out of it: to the store, the mail and the listeners."""

    is_aside = False
    _on_replayed: Callable[[Any], None] | None = None

    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        loaded: LoadedThread,
        on_divergence: OnDivergence,
        listener: Listener | None,
        queued_for: float = 0.0,
    ) -> None:
        self.settings, self.encoder, self.clock = settings, settings.encoder, settings.clock
        self.journal, self.committer, self.store = journal, journal.committer, journal.committer.store
        self.writer = writer = TurnWriter(journal, loaded)
        self.turn, self.mailbox, self.on_divergence = writer.turn, writer.mailbox, on_divergence
        self.thread_id = (self.turn.origin or journal.thread).thread_id
        self.memory = MemoryUse(self.turn, self._note_use)
        self.loop = asyncio.get_running_loop()
        self.tracer: Any = None if settings.dry_run or settings.intercept else tracer()
        is_watched = self.tracer or settings.dry_run or settings.intercept or settings.worker
        self.is_plain = not (is_watched or self.store.remote)
        """Whether nothing needs to be done before each body."""
        self.ended: asyncio.Future[Any] = self.loop.create_future()
        """What `halt` was first given."""
        self.undoer: UndoTracker | None = None
        """Set once the turn has made a call that can be undone."""
        self.has_caught = False
        """Whether a parent has failed after it had caught a failure."""
        self.keeps_parked = bool(self.mailbox.answers) and on_divergence == "fail" and not settings.dry_run
        """Whether parked calls stay so. A resume that brings no answer is for trying the code again, all of it."""
        self._history, self._listener, self._queued_for = loaded.history, listener, queued_for
        self._thread, self._owner, self._term = threading.get_ident(), asyncio.current_task(), self.store.term()
        self._questions: dict[int, Callable[[], Question]] = {}
        self._fetching: asyncio.Task[None] | None = None
        self._stop_calls: Callable[[], None] = lambda: None
        journal.on_error(self.halt)
        self.unread = loaded.unread if loaded.unread and loaded.unread.has_any else None
        if self.unread:
            self.unread.on_error(partial(self.on_loop, self.halt))  # Or a node could catch it, and take another way.
        if listener:
            listener.begin(journal.committed, loaded.history.calls)
            journal.on_commit(listener.committed)

    @property
    def halted(self) -> bool:
        return self.ended.done()

    def set_undoer(self, undoer: UndoTracker) -> None:
        self.undoer = undoer

    def note_replayed(self, call: Any) -> None:
        """A `Call` has found its record, and it or a call below it can be undone."""
        if self._on_replayed:
            self._on_replayed(call)
        elif self.undoer:
            self.undoer.note_replayed(call)

    def on_replayed(self, notice: Callable[[Any], None]) -> None:
        self._on_replayed = notice

    def aside(self, settings: Settings, journal: Journal | None = None) -> Self:
        """For calls outside the turn's tree, which may outlast it. Given a journal, they write only to that."""
        other = copy(self)
        other.settings, other.ended, other.is_aside, other.undoer = settings, self.loop.create_future(), True, None
        other._questions, other._stop_calls, other.keeps_parked = {}, lambda: None, False
        if journal:
            other.journal, other.writer = journal, TurnWriter(journal, LoadedThread(journal.thread, self._history, []))
            other.mailbox, other.memory = other.writer.mailbox, MemoryUse(self.turn, journal.append)
            other.is_plain, other.tracer, other.on_divergence = False, None, "rerun"
        return other

    def on_halt(self, stop_calls: Callable[[], None]) -> None:
        self._stop_calls = stop_calls

    def halt(self, ending: object) -> None:
        """Ends the stretch. Calls in flight are cancelled without a record, and a resume runs them again."""
        if not self.halted:
            self.ended.set_result(ending)
            self._stop_calls()

    def is_shutting_down(self) -> bool:
        """Whether the task that called `run` or `resume` has been cancelled."""
        return bool(self._owner and self._owner.cancelling())

    def on_loop(self, action: Callable[..., object], *arguments: Any) -> None:
        """Does it now or, from the thread of a sync node, on the loop's next turn."""
        if threading.get_ident() == self._thread:
            action(*arguments)
        elif not self.halted:
            self.loop.call_soon_threadsafe(action, *arguments)

    async def recorded(self, call: int) -> Recorded:
        """What the ledger says about a call by now."""
        await self.journal.commit()
        after = self._history.seq
        rows = await self.committer.read(self.store.read, self.journal.thread.key, after)
        self._history.extend(rows[self._history.seq - after :])
        return self._history.calls[call]

    def as_last_read(self, call: int) -> Recorded | None:
        return self._history.calls.get(call)

    async def check_lease(self) -> None:
        """Raises if the lease may have run out, and another process has the thread by now."""
        if (term := self.store.term()) != self._term or not term:
            self.journal.append(Claimed(self.turn.id, None))  # It changes nothing, but must pass the fence.
            await self.journal.commit()
            self._term = term

    def commit_now(self) -> None:
        """For code that cannot await: a property, or a sync node's thread."""
        journal, seq = self.journal, self.journal.seq
        if threading.get_ident() != self._thread:
            asyncio.run_coroutine_threadsafe(self._commit(), self.loop).result()
        else:
            self.committer.flush_blocking(lambda: journal.committed >= seq or journal.error is not None)
        if journal.error:
            raise journal.error

    async def _commit(self) -> None:
        await self.journal.commit()

    def _note_use(self, record: Touched) -> None:
        if not self.halted:
            self.on_loop(self.journal.append, record)

    def note_caught(self) -> None:
        self.has_caught = True

    def spend(self, call: int, usage: Usage, model: str | None) -> None:
        if not self.halted:
            self.writer.spend(call, usage, model)

    def take_time_queued(self) -> float:
        """The seconds that a remote call waited for this worker. They count towards its first attempt alone."""
        seconds, self._queued_for = self._queued_for, 0.0
        return seconds

    def pauses_for(self, deadline: float | None, longest: float | None = None) -> bool:
        """Whether the run may pause rather than wait until then."""
        limits = (each for each in (self.settings.longest_wait, longest) if each is not None)
        return deadline is None or any(deadline - self.clock.now() > limit for limit in limits)

    def wait(self, call: Waiter, key: Hashable, until: float | None, *, pauses: bool) -> Awaitable[bool]:
        """See `Mailbox.wait`. In a dry run no time passes."""
        clock = None if self.settings.dry_run else self.clock
        return self.mailbox.wait(call, key, until, clock, pauses or clock is None)

    async def fetch_mail(self) -> None:
        mail = await self.mailbox.read_new()
        if not self.halted:
            self.mailbox.deliver(mail)
            if self.mailbox.cancel:
                self.halt(self.mailbox.cancel)

    def notice_mail(self, posted: int) -> None:
        """The store says how many items the thread has had."""
        if posted > self.mailbox.seen and not self.halted and (self._fetching is None or self._fetching.done()):
            self._fetching = start_task(self._fetch_noticed())

    def show_question(self, call: int, question: Callable[[], Question] | None) -> None:
        """Says that the call waits for an answer or, with None, that it no longer does."""
        if question:
            self._questions[call] = question
        else:
            del self._questions[call]

    def wake_parked(self) -> None:
        """A question has changed, so the others may have too, and nobody should answer those in vain."""
        if self.keeps_parked:
            self.keeps_parked = False
            for question in self._questions:
                self.mailbox.wake(question)

    def questions(self) -> dict[int, Question]:
        return {call: question() for call, question in sorted(self._questions.items())}

    @property
    def has_listener(self) -> bool:
        return bool(self._listener) or self.store.subscribers.expected or self.journal.has_followers

    def send_token(self, path: str, branch: str | None, name: str, text: str, kind: LiveKind) -> None:
        event = StreamEvent(kind, path, branch, text, name, self.journal.seq)
        self.store.subscribers.tell(self.journal.thread.thread_id, event)
        if self._listener:
            self._listener.token(event)
        if self.journal.committed < self.journal.seq:  # It is held until the start of its own call is committed.
            self.loop.call_soon(self.committer.flush)

    async def _fetch_noticed(self) -> None:
        try:
            await self.fetch_mail()
        except RatoonError as error:
            self.halt(error)
