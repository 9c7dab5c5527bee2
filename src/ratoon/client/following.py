"""Following a thread from outside, whoever runs it: by a nudge in the same process, and by looking otherwise."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic, time
from typing import Any

from ratoon.errors import ThreadBusy
from ratoon.ledger.events import EventBuilder, StreamEvent
from ratoon.ledger.records import StatusChanged, TurnStarted, from_row
from ratoon.stores.committer import POLL, Committer
from ratoon.stores.protocol import ThreadInfo, not_found
from ratoon.stores.subscribers import Subscriber

log = logging.getLogger("ratoon")
_SHORT_SLEEP = 60.0
"""A follower stays through a sleep of up to this many seconds."""
_SLOWEST_LOOK, _EXISTS_LOOK = 0.5, 2.0
_REMARK_AFTER = 5.0
"""A shorter wait for a worker is not worth a warning."""


@dataclass
class ThreadFollower:
    """Owns what one caller has seen of a thread, and when it last looked."""

    committer: Committer
    thread: ThreadInfo
    expects_worker: bool = False
    """Whether to count on one that this process does not know of, as on SQLite."""
    _looked_at: float = field(default_factory=monotonic)
    _misfit_since: float | None = None
    _told: str | None = None

    async def events(
        self, after: int, through_pauses: bool, plain: bool, last_event: Callable[[int], Awaitable[StreamEvent | None]]
    ) -> AsyncGenerator[StreamEvent, None]:
        """Stored events, with each live token in its place among them. `last_event` closes them at a seq."""
        committer, store, thread = self.committer, self.committer.store, self.thread
        seq = thread.head.turn - 1 if after >= thread.head.turn - 1 else 0
        builder, stop = EventBuilder({}, plain=plain), None
        heard_at = found_at = monotonic()
        with store.subscribers.listen(thread.key, thread.thread_id) as follower:
            while True:
                for record in map(from_row, await committer.read(store.read, thread.key, seq)):
                    for token in _tokens_up_to(follower, seq):
                        yield token
                    seq, heard_at = seq + 1, monotonic()
                    stop = record.status if isinstance(record, StatusChanged) and record.status != "running" else None
                    if event := builder.event(seq, record, heard=seq <= after):
                        yield event
                for token in _tokens_up_to(follower, seq):
                    yield token
                has_ended = stop in ("completed", "cancelled")
                if stop and (has_ended or not through_pauses) and await self._rests():
                    last = await last_event(seq) if seq > after else None
                    if await committer.read(store.read, thread.key, seq):
                        continue  # It has gone on since, so that result may tell of events that were not given yet.
                    if last:
                        yield last
                    return
                if not await follower.wait(self._next_look(heard_at)) and monotonic() - found_at >= _EXISTS_LOOK:
                    await self._notice_waiting(await self._now(), gives_up=not through_pauses)
                    found_at = monotonic()

    async def events_of_request(self, request_id: str, run: "asyncio.Task[Any]") -> AsyncGenerator[StreamEvent, None]:
        """Those of the turn that a queued input becomes, for as long as `run` waits for it."""
        committer, store, thread = self.committer, self.committer.store, self.thread
        builder, seq, has_begun = EventBuilder({}), None, False
        with store.subscribers.listen(thread.key, thread.thread_id) as follower:
            while True:
                is_last_look = run.done()
                if seq is None and (turn := await committer.read(store.request, thread.key, request_id)):
                    seq = turn - 1
                for row in [] if seq is None else await committer.read(store.read, thread.key, seq):
                    assert seq is not None
                    for token in _tokens_up_to(follower, seq):
                        if has_begun:
                            yield token
                    if isinstance(record := from_row(row), TurnStarted) and has_begun:
                        return
                    seq, has_begun = seq + 1, True
                    if event := builder.event(seq, record):
                        yield event
                for token in _tokens_up_to(follower, seq) if seq else ():
                    yield token
                if is_last_look:
                    return
                await follower.wait(POLL)

    async def until_at_rest(self) -> None:
        began = monotonic()
        with self.committer.store.subscribers.follow(self.thread.thread_id) as follower:
            while not await self._rests():
                if monotonic() - self._looked_at >= _SLOWEST_LOOK:
                    await self._notice_waiting(await self._now(), gives_up=True)
                await follower.wait(self._next_look(began))

    async def _notice_waiting(self, thread: ThreadInfo, *, gives_up: bool) -> None:
        """Says so if the thread or a queued call of it lacks a worker. Other code may never come, so that ends."""
        store, self._looked_at = self.committer.store, monotonic()
        calls = await self.committer.read(store.calls_of, thread.key) if thread.status == "paused" else []
        misfits = [each for each in (thread, *calls) if each.head.misfit is not None]
        late = [each for each in (thread, *calls) if each.is_handed_on and time() - each.updated_at > _REMARK_AFTER]
        self._misfit_since = (self._misfit_since or self._looked_at) if misfits else None
        if waiting := next(iter(misfits or late), None):
            whose = "The thread" if waiting is thread else "A queued call of the thread"
            text = f"{whose} {thread.thread_id!r} waits for {waiting.waits_for}"
            if gives_up and self._misfit_since and self._looked_at - self._misfit_since > _SHORT_SLEEP:
                error = ThreadBusy(f"{text} It goes on once there is such a worker. Or resume or cancel it yourself.")
                error.thread_id = thread.thread_id
                raise error
            if text != self._told:
                self._told = text
                log.warning("%s", text)

    async def _now(self) -> ThreadInfo:
        """A new thread under the same id is not the one that was followed."""
        found = await self.committer.read(self.committer.store.find, self.thread.thread_id)
        if found is None or found.key != self.thread.key:
            raise not_found(self.thread.thread_id, self.committer.store)
        return found

    async def _rests(self) -> bool:
        """Whether it has stopped and will stay so. Where workers wake threads, a timer or new mail means it won't."""
        thread = await self._now()
        if thread.status == "paused" and (self.expects_worker or self.committer.store.has_workers):
            return not thread.is_due(time() + (0 if thread.head.questions else _SHORT_SLEEP))
        return thread.status != "running" and not thread.is_between_turns

    def _next_look(self, quiet_since: float) -> float:
        """Seconds until it asks the store. Only another process's commits come without a nudge."""
        if self.thread.key in self.committer.mailboxes:
            return _SLOWEST_LOOK
        return min(POLL + (monotonic() - quiet_since) / 20, _SLOWEST_LOOK)


def _tokens_up_to(follower: Subscriber, seq: int) -> Iterator[StreamEvent]:
    while follower.tokens and follower.tokens[0].seq <= seq:
        yield follower.tokens.popleft()
