"""A thread as a store has it at one moment."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from ratoon.errors import Damaged
from ratoon.ledger.checkpoint import Abridged, AbridgedHistory, Checkpoint
from ratoon.ledger.history import History
from ratoon.ledger.mail import Item, Mail, answers_in, read_mail
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import Row
from ratoon.ledger.results import Question
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Snapshot, ThreadInfo
from ratoon.values.packing import pack

_IS_CHECKPOINT = pack([None] * len(Checkpoint._fields))[:1]
"""A thread has one snapshot. A checkpoint takes its place, as an array where that is a map."""


@dataclass(frozen=True)
class LoadedThread:
    """Its records from some turn on, and the mail that it has not used yet."""

    thread: ThreadInfo
    history: History
    mail: Mail
    snapshot: Snapshot | None = None
    """The state at the point where `history` begins. It saves adding up the earlier turns."""
    checkpoint: Snapshot | None = None
    """The stored one, if `history` was built from it and so lacks the steps that are past."""
    outdates_checkpoint: bool = False
    """Whether there is one that it could not use. A replay may then take another way than the bookmarks tell of."""

    @classmethod
    async def of(cls, committer: Committer, thread: ThreadInfo, after: int, snapshot: Snapshot | None = None) -> Self:
        """From the turn that begins after that seq."""
        mail, rows = await _read(committer, thread, after)
        if not (history := History(after, rows)).turns:
            raise Damaged(f"{committer.store} has no records of the thread {thread.thread_id!r}.")
        return cls(thread, history, mail, snapshot)

    @classmethod
    async def latest(cls, committer: Committer, thread: ThreadInfo) -> Self:
        """Only its latest turn, and perhaps not the steps that are past."""
        saved = await committer.read(committer.store.snapshot, thread.key)
        if saved and saved.seq > thread.head.turn and saved.state.startswith(_IS_CHECKPOINT):
            return await cls._from_checkpoint(committer, thread, saved, None, needs_state=False)
        return await cls.of(committer, thread, thread.head.turn - 1)

    @classmethod
    async def with_state(cls, committer: Committer, thread: ThreadInfo, shape: bytes | None = None) -> Self:
        """As much of it as `ThreadState` needs or, given the shape of the graph that will replay it, as that does."""
        if not thread.head.turn:
            return cls(thread, History(), [])
        snapshot = await committer.read(committer.store.snapshot, thread.key)
        if snapshot and snapshot.state.startswith(_IS_CHECKPOINT):
            return await cls._from_checkpoint(committer, thread, snapshot, shape, needs_state=True)
        return await cls.of(committer, thread, snapshot.seq if snapshot else 0, snapshot)

    @classmethod
    async def _from_checkpoint(
        cls, committer: Committer, thread: ThreadInfo, saved: Snapshot, shape: bytes | None, *, needs_state: bool
    ) -> Self:
        checkpoint = checkpoint_in(saved)
        assert checkpoint is not None
        before = Snapshot.of(checkpoint.turn - 1, checkpoint.state)
        replays = shape is not None and not thread.has_ended and checkpoint.turn == thread.head.turn
        if not replays or shape == checkpoint.shape:
            mail, rows = await _read(committer, thread, Abridged(*checkpoint.abridged).seq)
            with suppress(Damaged):  # If it is the ledger that is damaged, reading all of it will say so.
                history = AbridgedHistory(checkpoint, rows)
                # A turn that was cut short has its writes in the order of finishing, which a bookmark does not keep.
                has_state = history.turns[0].status in ("paused", "completed")
                if history.seq >= saved.seq and (has_state or replays or not needs_state):
                    return cls(thread, history, mail, before, saved)
        return replace(await cls.of(committer, thread, before.seq, before), outdates_checkpoint=replays)

    @property
    def is_whole(self) -> bool:
        return self.checkpoint is None and self.history.turns[0].number == 1

    @property
    def turn(self) -> Turn:
        return self.history.turns[-1]

    @property
    def posted(self) -> int:
        return max(self.thread.posted, self.mail[-1][0]) if self.mail else self.thread.posted

    def note_posted(self, first: int, items: Sequence[Item]) -> None:
        self.mail.extend(enumerate(items, first))

    def questions(self, *, plain: bool = False) -> list[Question]:
        """Those that are open and have no answer in the mail."""
        answered = answers_in(self.mail)
        return [call.question(plain=plain) for key, call in sorted(self.turn.open.items()) if key not in answered]


def checkpoint_in(saved: Snapshot) -> Checkpoint | None:
    return Checkpoint(*saved.content()) if saved.state.startswith(_IS_CHECKPOINT) else None


async def _read(committer: Committer, thread: ThreadInfo, after: int) -> tuple[Mail, list[Row]]:
    # The mail first. An item that is used in between is then seen twice, and never missed.
    mail = await committer.read(committer.store.mail, thread.key, 0) if thread.posted else []
    return read_mail(mail), await committer.read(committer.store.read, thread.key, after)
