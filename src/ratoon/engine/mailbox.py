"""Waiting for the outside: for mail, or for a deadline."""

import asyncio
from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from time import time
from typing import TYPE_CHECKING

from ratoon.engine.call import Call
from ratoon.engine.children import set_waiting
from ratoon.engine.tasks import start_task
from ratoon.errors import RatoonError
from ratoon.ledger import mail as m
from ratoon.ledger import records as r
from ratoon.ledger.mail import Item, Mail

if TYPE_CHECKING:
    from ratoon.engine.execution import Execution


class Mailbox:
    def __init__(self, execution: "Execution", seen: int) -> None:
        self._execution, self.seen = execution, seen
        self.answers: dict[int, tuple[int, Item]] = {}
        self.messages: dict[str, deque[tuple[int, bytes]]] = {}
        self.deadlines: dict[int, float] = {}
        """Those of the calls that wait now."""
        self._waiters: dict[Hashable, dict[asyncio.Future[bool], Call]] = {}
        self._spent: list[int] = []
        self._fetching: asyncio.Task[None] | None = None

    def take_in(self, mail: Mail) -> None:
        for number, item in mail:
            self.seen = max(self.seen, number)
            if item[0] == m.MESSAGE:
                self.messages.setdefault(item[1], deque()).append((number, item[2]))
            elif item[0] == m.ANSWER:
                self.answers[item[1]] = number, item
            else:
                self._spent.append(number)
                if item[1] == self._execution.turn.id:
                    self._execution.cancel(by_caller=len(item) > 2)
            for waiter, call in self._waiters.get(item[1], {}).items():
                _wake(waiter, call, True)

    def notice(self, posted: int) -> None:
        """The store says how many items the thread has had."""
        if posted > self.seen and self._fetching is None and not self._execution.halted:
            self._fetching = start_task(self._fetch_noticed())

    async def fetch(self) -> None:
        journal = self._execution.journal
        mail = await journal.committer.read(journal.committer.store.mail, journal.lease.thread.key, self.seen)
        if not self._execution.halted:
            self.take_in([entry for entry in mail if entry[0] > self.seen])

    async def expire(self, call: int) -> None:
        """Closes a question through the mail, so that of an answer and the deadline only one can be accepted."""
        journal = self._execution.journal
        while call not in self.answers and not self._execution.halted:
            post = partial(
                journal.committer.store.post, journal.lease.thread.key, [(m.ANSWER, call, None, ())], self.seen
            )
            await journal.committer.submit(post)
            await self.fetch()

    def put_back(self, call: Call, topic: str, messages: Sequence[tuple[int, bytes]]) -> None:
        """Undoes a call that took these messages."""
        journal = self._execution.journal
        journal.append((r.RESTART, time(), call.id))
        journal.append((r.CANCEL, time(), call.id))
        journal.put_back([(number, (m.MESSAGE, topic, blob)) for number, blob in messages])
        self.messages[topic] = deque(sorted([*messages, *self.messages.get(topic, ())]))
        for waiter, receiver in self._waiters.get(topic, {}).items():
            _wake(waiter, receiver, True)

    def clear_out(self) -> None:
        """The turn has ended. Messages stay for the next."""
        self._execution.journal.consume(*self._spent, *(number for number, _ in self.answers.values()))

    def deadline(self, call: Call, timeout: float | None, topic: str | None = None) -> float | None:
        """Recorded the first time, so that a resume waits only for what is left."""
        if call.past and call.past.wait:
            return call.past.wait[0]
        until = None if timeout is None else self._execution.clock.now() + timeout
        if until is not None or topic is not None:
            self._execution.journal.append((r.WAIT, time(), call.id, until, topic))
        return until

    async def wait(self, call: Call, key: Hashable, until: float | None, *, pauses: bool) -> bool:
        """True if mail came for that question or topic, and False at the deadline.

        With `pauses`, the run need not stay for it: once nothing else is going on, it pauses.
        """
        execution = self._execution
        if until is not None and until <= execution.clock.now() and not execution.rehearsal:
            return False
        waiter = execution.loop.create_future()
        self._waiters.setdefault(key, {})[waiter] = call
        call_off = None
        if until is not None and not execution.rehearsal:
            self.deadlines[call.id] = until
            call_off = execution.clock.call_at(until, partial(_wake, waiter, call, False))
        set_waiting(call, pauses or execution.rehearsal is not None)
        try:
            return await waiter  # type: ignore[no-any-return]
        finally:
            self.deadlines.pop(call.id, None)
            del self._waiters[key][waiter]
            if not self._waiters[key]:
                del self._waiters[key]
            if call_off:
                call_off()

    async def _fetch_noticed(self) -> None:
        try:
            await self.fetch()
        except RatoonError as error:
            self._execution.halt(error)
        finally:
            self._fetching = None


def _wake(waiter: "asyncio.Future[bool]", call: Call, by_mail: bool) -> None:
    if not waiter.done():
        waiter.set_result(by_mail)
        set_waiting(call, False)
