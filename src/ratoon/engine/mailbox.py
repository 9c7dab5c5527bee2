"""A thread's mail while it is owned, and the calls that wait for mail or for a deadline."""

import asyncio
from collections import deque
from collections.abc import Container, Hashable, Sequence
from functools import partial
from typing import Protocol

from ratoon.engine.clock import Clock
from ratoon.engine.loading import LoadedThread
from ratoon.ledger.mail import Answer, Cancel, Mail, Message, mail_row, read_mail
from ratoon.ledger.records import Cancelled, Restarted
from ratoon.stores.journal import Journal


class Waiter(Protocol):
    id: int

    def set_waiting(self, waiting: bool) -> None: ...


class Mailbox:
    """Owns the items that have been read and not used. Using one removes it with the next commit."""

    def __init__(self, journal: Journal, loaded: LoadedThread) -> None:
        self._journal, self._turn, self.seen = journal, loaded.history.turns[-1].id, loaded.posted
        self.answers: dict[int, Answer] = {}
        """By the call that each is for."""
        self.cancel: Cancel | None = None
        """One that is meant for this turn."""
        self.deadlines: dict[int, float] = {}
        """Those of the calls that wait now."""
        self._numbers: dict[Hashable, int] = {}
        self._messages: dict[str, deque[tuple[int, Message]]] = {}
        self._waiters: dict[Hashable, dict[asyncio.Future[bool], Waiter]] = {}
        self._take_in(loaded.mail)

    async def read_new(self) -> Mail:
        committer = self._journal.committer
        return read_mail(await committer.read(committer.store.mail, self._journal.thread.key, self.seen))

    def deliver(self, mail: Mail) -> None:
        self._take_in([(number, item) for number, item in mail if number > self.seen])

    async def post_deadline(self, call: int) -> None:
        """A question expires through the mail, so that of an answer and the deadline only one can be accepted."""
        committer, key = self._journal.committer, self._journal.thread.key
        if call not in self.answers:
            await committer.submit(partial(committer.store.post, key, [mail_row(Answer(call, None))], self.seen))

    def take_answer(self, call: int) -> Answer:
        self._journal.consume(self._numbers.pop(call))
        return self.answers.pop(call)

    async def take_replies(self, calls: Container[int]) -> list[Answer]:
        """The last for each of these calls, which no longer wait, in the order in which they came.

        It delivers no other mail, which would then count as seen by a run that may have stopped.
        """
        new = [(number, item) for number, item in await self.read_new() if isinstance(item, Answer)]
        self._journal.consume(*(number for number, item in new if item.call in calls))
        known = [(self._numbers[call], self.take_answer(call)) for call in [*self.answers] if call in calls]
        last = {item.call: (number, item) for number, item in sorted([*known, *new]) if item.call in calls}
        return [item for _, item in sorted(last.values())]

    def messages(self, topic: str) -> Sequence[tuple[int, Message]]:
        return self._messages.get(topic, ())

    def take_messages(self, topic: str, count: int) -> list[tuple[int, Message]]:
        taken = [self._messages[topic].popleft() for _ in range(count)]
        self._journal.consume(*(number for number, _ in taken))
        return taken

    def put_back(self, call: int, topic: str, messages: Sequence[tuple[int, Message]]) -> None:
        """Undoes a call that took these messages."""
        self._journal.append(Restarted(call))
        self._journal.append(Cancelled(call))
        self._journal.put_back([(number, mail_row(message)) for number, message in messages])
        self._messages[topic] = deque(sorted([*messages, *self.messages(topic)]))
        self.wake(topic)

    def clear_out(self) -> None:
        """The turn has ended. Messages and queued inputs stay for the next."""
        self._journal.consume(*self._numbers.values())

    async def wait(self, call: Waiter, key: Hashable, until: float | None, clock: Clock | None, pauses: bool) -> bool:
        """True if mail came for that call or topic, and False at the deadline. Without a clock, that never comes.

        With `pauses`, the run need not stay for it: once nothing else is going on, it pauses.
        """
        if clock and until is not None and until <= clock.now():
            return False
        woken: asyncio.Future[bool] = self._journal.committer.loop.create_future()
        self._waiters.setdefault(key, {})[woken] = call
        call_off = None
        if until is not None:
            self.deadlines[call.id] = until
            call_off = clock and clock._call_at(until, partial(_wake, woken, call, False))
        call.set_waiting(pauses)
        try:
            return await woken
        finally:
            self.deadlines.pop(call.id, None)
            del self._waiters[key][woken]
            if not self._waiters[key]:
                del self._waiters[key]
            if call_off:
                call_off()

    def wake(self, key: Hashable) -> None:
        for woken, call in self._waiters.get(key, {}).items():
            _wake(woken, call, True)

    def _take_in(self, mail: Mail) -> None:
        for number, item in mail:
            self.seen = max(self.seen, number)
            if isinstance(item, Message):
                self._messages.setdefault(item.topic, deque()).append((number, item))
                self.wake(item.topic)
            elif isinstance(item, Answer):
                self.answers[item.call], self._numbers[item.call] = item, number
                self.wake(item.call)
            elif isinstance(item, Cancel):
                self._numbers[item, number] = number
                self.cancel = self.cancel or (item if item.turn == self._turn else None)


def _wake(woken: "asyncio.Future[bool]", call: Waiter, by_mail: bool) -> None:
    if not woken.done():
        woken.set_result(by_mail)
        call.set_waiting(False)
