"""Changes the status of an owned thread's latest turn. Every turn ends here, whoever ends it."""

from collections.abc import Iterable
from typing import Self

from ratoon.engine.caught import records_to_retry
from ratoon.engine.loading import LoadedThread
from ratoon.engine.mailbox import Mailbox
from ratoon.engine.outcome import Outcome
from ratoon.ledger.mail import WITHDRAWN, Answer, Reply, mail_row
from ratoon.ledger.records import (
    ENDED,
    Asked,
    Cancelled,
    Failure,
    Labelled,
    OnDivergence,
    Status,
    StatusChanged,
    Totals,
    Undoing,
)
from ratoon.ledger.results import Usage, spent_records, stored_usage, usage_in
from ratoon.ledger.writes import Write
from ratoon.state.memory import MemoryUse
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Head, listed_roles
from ratoon.values.classes.label_search import labels_in_large
from ratoon.values.packing import pack


class TurnWriter:
    """Owns what the thread's row says of the turn (its status, open questions and usage), and keeps it true."""

    def __init__(self, journal: Journal, loaded: LoadedThread) -> None:
        self._journal, self.turn = journal, loaded.history.turns[-1]
        self.mailbox = Mailbox(journal, loaded)
        self.usage, self.class_labels = self.turn.total, set(loaded.history.class_labels)
        self.open_questions = set(self.turn.open)
        self._to = {key: call.asked.to for key, call in self.turn.open.items() if call.asked and call.asked.to}
        self._roles = set(self._to.values())
        self._earlier_tokens = journal.head.tokens - self.usage.total_tokens

    @classmethod
    async def of(cls, journal: Journal) -> Self:
        """For those who change a turn without running it."""
        loaded = await LoadedThread.latest(journal.committer, journal.thread)
        journal.go_on_after(loaded.history.seq)
        return cls(journal, loaded)

    def ask(self, record: Asked) -> None:
        self._journal.append(record)
        self.open_questions.add(record.call)
        if record.to:
            self._to[record.call] = record.to
            self._roles.add(record.to)
        self.summarise()

    def close_question(self, call: int) -> None:
        if call in self.open_questions:
            self.open_questions.remove(call)
            self.summarise()

    def withdraw(self, call: int) -> None:
        """Cancels a call that is not running, by no decision of its caller's. If it is a question, that closes."""
        self._journal.append(Cancelled(call, by_caller=False))
        self.close_question(call)

    def spend(self, call: int, usage: Usage, model: str | None) -> None:
        for record in spent_records(call, usage, model):
            self._journal.append(record)
            self.usage += usage_in(record)

    @property
    def thread_usage(self) -> Usage:
        return self.turn.spent_before + self.usage if self.turn.spent_before else self.usage

    def note_classes(self, blobs: Iterable[bytes]) -> None:
        """Before these values are recorded."""
        if new := labels_in_large(blobs) - self.class_labels:
            self.class_labels |= new
            self._journal.append(Labelled(self.turn.id, [*new]))

    def retry_caught(self) -> None:
        """Lets the caught failures that led to the turn's own run again, whoever takes it up next."""
        for record in records_to_retry(self.turn):
            self._journal.append(record)

    def hand_to_worker(self, on_divergence: OnDivergence | None = None) -> None:
        """Makes the turn due. Without `on_divergence`, a choice that has not been used yet stands."""
        self._journal.append(StatusChanged(self.turn.id, "running", on_divergence=on_divergence))
        self._journal.summarise(self._journal.head.handed_on())

    def begin_cancel(self) -> None:
        """For a turn that has something to undo first. From here on it can only be cancelled."""
        if self.turn not in self.turn.undoing:
            self._journal.append(Undoing(self.turn.id, False))
        for question in sorted(self.open_questions):
            self.withdraw(question)

    def pause(
        self,
        wake_at: float | None,
        questions: list[int] | None = None,
        writes: list[Write] | None = None,
        totals: Totals | None = None,
    ) -> None:
        """Without `questions` and `writes`, those of the last pause stand."""
        progress = None if writes is None else self.turn.progress.changes(writes)
        self._stop(StatusChanged(self.turn.id, "paused", questions, progress, wake_at=wake_at, totals=totals))

    def complete(self, outcome: Outcome, totals: Totals | None, memory: MemoryUse) -> None:
        self._stop(StatusChanged(self.turn.id, "completed", (), totals=totals))
        if self.turn.origin:
            writes = [write.entry() for write in outcome.writes]
            reply = Reply(stored_usage(self.usage), None, outcome.output, outcome.steering, writes, read=outcome.read)
            self._reply(pack(reply._replace(touched=memory.entries())))

    def fail(self, failure: Failure, *, overdue: bool = False, totals: Totals | None = None) -> None:
        """Its questions stay open, and its mail stays, for the resume that tries again."""
        self._stop(StatusChanged(self.turn.id, "failed", failure=failure, totals=totals))
        self._reply(pack(Reply(failure=failure, overdue=overdue)))

    def cancel(self, *, by_caller: bool, totals: Totals | None = None, failure: Failure | None = None) -> None:
        self._stop(StatusChanged(self.turn.id, "cancelled", (), failure=failure, totals=totals))
        self._reply(WITHDRAWN if by_caller else None)

    def summarise(self, status: Status = "running", wake_at: float | None = None) -> None:
        journal, mailbox = self._journal, self.mailbox
        asking = len(self.open_questions) - len(mailbox.answers.keys() & self.open_questions)
        tokens = self._earlier_tokens + self.usage.total_tokens
        head = Head(status, self.turn.id, asking, tokens, wake_at, mailbox.seen, journal.head.caller)
        journal.summarise(head._replace(addressed=listed_roles(self._roles)) if self._roles else head)

    def _stop(self, record: StatusChanged) -> None:
        self._journal.append(record)
        if record.questions is not None:
            self.open_questions = set(record.questions)
            self._roles = self._roles and {role for call, role in self._to.items() if call in self.open_questions}
        self.summarise(record.status, record.wake_at)
        if record.status in ENDED:
            self.mailbox.clear_out()

    def _reply(self, value: bytes | None) -> None:
        """If the turn runs a remote call, the commit that ends it also mails the result to the caller."""
        if origin := self.turn.origin:
            self._journal.reply(origin.key, mail_row(Answer(origin.call, value)))
