"""A thread as a store has it at one moment: its records from some turn on, and the mail that it has not used yet."""

from dataclasses import dataclass

from ratoon.engine.collector import MANY, Burst
from ratoon.errors import Damaged
from ratoon.ledger.history import History
from ratoon.ledger.mail import Mail, answers_in
from ratoon.ledger.results import Question
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import ThreadInfo


@dataclass
class Reading:
    thread: ThreadInfo
    history: History
    mail: Mail

    @classmethod
    async def of(cls, committer: Committer, thread: ThreadInfo, after: int, burst: Burst | None = None) -> "Reading":
        """From the turn that begins after that seq."""
        # The mail first. An item that is used in between is then seen twice, and never missed.
        mail = await committer.read(committer.store.mail, thread.key, 0) if thread.posted else []
        records = await committer.read(committer.store.read, thread.key, after)
        if burst and len(records) >= MANY:
            burst.begin()
        if not (history := History(after, records)).turns:
            raise Damaged(f"{committer.store} has no records of the thread {thread.thread_id!r}.")
        return cls(thread, history, mail)

    @classmethod
    async def latest(cls, committer: Committer, thread: ThreadInfo) -> "Reading":
        """Only its latest turn."""
        return await cls.of(committer, thread, thread.head.turn - 1)

    @property
    def posted(self) -> int:
        return max(self.thread.posted, self.mail[-1][0]) if self.mail else self.thread.posted

    def questions(self, *, plain: bool = False) -> list[Question]:
        """Those that are open and have no answer in the mail."""
        answered = answers_in(self.mail)
        waiting = sorted(self.history.turns[-1].open.items())
        return [call.question(plain=plain) for key, call in waiting if key not in answered]
