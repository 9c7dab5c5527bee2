"""A thread as a store has it at one moment."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self, TypeVar

from ratoon.errors import Damaged
from ratoon.ledger.checkpoint import Abridged, AbridgedHistory, Checkpoint
from ratoon.ledger.history import History
from ratoon.ledger.mail import Item, Mail, answers_in, read_mail
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import Row
from ratoon.ledger.results import Question
from ratoon.ledger.writes import Write, compacted
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Snapshot, ThreadInfo
from ratoon.stores.unread import UnreadValues
from ratoon.values.codec import put_together
from ratoon.values.packing import pack

Loaded = TypeVar("Loaded", bound="LoadedThread")
_IS_CHECKPOINT = pack([None] * len(Checkpoint._fields))[:1]
"""A thread has one snapshot. A checkpoint takes its place, as an array where that is a map."""


@dataclass(slots=True)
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
    unread: UnreadValues | None = None
    """If it was loaded without its large values."""

    @classmethod
    async def of(
        cls,
        committer: Committer,
        thread: ThreadInfo,
        after: int,
        snapshot: Snapshot | None = None,
        unread: UnreadValues | None = None,
    ) -> Self:
        """From the turn that begins after that seq. Given `unread`, it leaves the large values to that."""
        mail, rows = await _read(committer, thread, after, unread)
        if not (history := History(after, rows)).turns:
            raise Damaged(f"{committer.store} has no records of the thread {thread.thread_id!r}.")
        await _add_up_earlier_usage(committer, thread, history.turns[-1])
        return cls(thread, history, mail, snapshot, unread=unread)

    @classmethod
    async def latest(cls, committer: Committer, thread: ThreadInfo) -> Self:
        """Only its latest turn, and perhaps not the steps that are past. Of its large values, those of questions."""

        async def load(unread: UnreadValues | None) -> Self:
            saved = await _saved(committer, thread, unread)
            if saved and saved.seq > thread.head.turn and saved.state.startswith(_IS_CHECKPOINT):
                return await cls._from_checkpoint(committer, thread, saved, None, unread, needs_state=False)
            return await cls.of(committer, thread, thread.head.turn - 1, None, unread)

        return await _with_values(committer, thread, load, cls.values_of_questions)

    @classmethod
    async def for_result(cls, committer: Committer, thread: ThreadInfo) -> Self:
        """As much of it as `ThreadState.result` needs."""
        load = partial(cls.with_state, committer, thread, None)
        return await _with_values(committer, thread, load, cls.values_of_result)

    @classmethod
    async def with_state(
        cls, committer: Committer, thread: ThreadInfo, shape: bytes | None, unread: UnreadValues | None
    ) -> Self:
        """As much of it as `ThreadState` needs or, given the shape of the graph that will replay it, as that does."""
        snapshot = await _saved(committer, thread, unread)
        if snapshot and snapshot.state.startswith(_IS_CHECKPOINT):
            return await cls._from_checkpoint(committer, thread, snapshot, shape, unread, needs_state=True)
        return await cls.of(committer, thread, snapshot.seq if snapshot else 0, snapshot, unread)

    @classmethod
    async def _from_checkpoint(
        cls,
        committer: Committer,
        thread: ThreadInfo,
        saved: Snapshot,
        shape: bytes | None,
        unread: UnreadValues | None,
        *,
        needs_state: bool,
    ) -> Self:
        checkpoint = checkpoint_in(saved)
        assert checkpoint is not None
        before = Snapshot.of(checkpoint.turn - 1, checkpoint.state)
        replays = shape is not None and not thread.has_ended and checkpoint.turn == thread.head.turn
        if not replays or shape == checkpoint.shape:
            mail, rows = await _read(committer, thread, Abridged(*checkpoint.abridged).seq, unread)
            with suppress(Damaged):  # If it is the ledger that is damaged, reading all of it will say so.
                history = AbridgedHistory(checkpoint, rows)
                # A turn that was cut short has its writes in the order of finishing, which a bookmark does not keep.
                has_state = history.turns[0].status in ("paused", "completed")
                if history.seq >= saved.seq and (has_state or replays or not needs_state):
                    await _add_up_earlier_usage(committer, thread, history.turns[-1])
                    return cls(thread, history, mail, before, saved, unread=unread)
        return replace(await cls.of(committer, thread, before.seq, before, unread), outdates_checkpoint=replays)

    def values_of_questions(self) -> Iterator[bytes | None]:
        return (call.start.input for call in self.turn.open.values())

    def values_of_result(self) -> Iterator[bytes | None]:
        yield from self.values_of_questions()
        yield self.turn.root.output if self.turn.root else None
        yield from (write.blob for write in self.state_writes())

    def state_writes(self) -> list[Write]:
        """Those that make up the state by now."""
        saved = self.snapshot.content() if self.snapshot else {}
        writes = [Write(key, put_together(each)) for key, each in saved.items()]
        return compacted(chain(writes, *((*turn.writes, *turn.written()) for turn in self.history.turns)))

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


async def _add_up_earlier_usage(committer: Committer, thread: ThreadInfo, turn: Turn) -> None:
    """A turn of format 1 does not say what was spent before it. The next turn will."""
    if turn.spent_before is None and thread.head.tokens > turn.total.total_tokens:
        turns = History(0, await committer.read(committer.store.read, thread.key, 0)).turns
        turn.note_spent_before(next((each.spent_before for each in turns if each.id == turn.id), None))


async def _with_values(
    committer: Committer,
    thread: ThreadInfo,
    load: Callable[[UnreadValues | None], Awaitable[Loaded]],
    needed: Callable[[Loaded], Iterable[bytes | None]],
) -> Loaded:
    """For a thread that is not owned, and so may be pruned or deleted before a value is read."""
    loaded = await load(unread := UnreadValues(committer, thread.key))
    try:
        if unread.has_any:
            await unread.read(needed(loaded))
    except Damaged:
        return await load(None)  # The store then tells damage from a change.
    return loaded


async def _saved(committer: Committer, thread: ThreadInfo, unread: UnreadValues | None) -> Snapshot | None:
    if unread:
        return await committer.read(committer.store.snapshot_lazily, thread.key, unread.stand_in)
    return await committer.read(committer.store.snapshot, thread.key)


async def _read(
    committer: Committer, thread: ThreadInfo, after: int, unread: UnreadValues | None
) -> tuple[Mail, list[Row]]:
    # The mail first. An item that is used in between is then seen twice, and never missed.
    mail = read_mail(await committer.read(committer.store.mail, thread.key, 0)) if thread.posted else []
    if unread:
        return mail, await committer.read(committer.store.read_lazily, thread.key, after, unread.stand_in)
    return mail, await committer.read(committer.store.read, thread.key, after)
