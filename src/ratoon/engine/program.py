"""A program, and how it loads a thread and begins a turn on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from ratoon.engine.execution import Settings
from ratoon.engine.inputs import Input
from ratoon.engine.loading import LoadedThread
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.engine.thread_state import ThreadState
from ratoon.ledger.history import History
from ratoon.ledger.records import NO_TAGS, Origin, TurnStarted
from ratoon.ledger.writes import MEMORY, MESSAGES
from ratoon.state.cells import laid_over
from ratoon.state.schema import OPEN, Schema
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import Snapshot, ThreadInfo
from ratoon.stores.unread import UnreadValues


@dataclass(frozen=True, kw_only=True)
class Program(Settings):
    """What a runner runs, and how."""

    root: Runnable
    schema: Schema
    shares_state: bool
    """Whether the root's children use the thread's own state keys."""
    schema_for: Callable[[Origin], Schema] = field(default_factory=lambda: lambda _: OPEN)
    """That of a remote call."""
    shape: Callable[[], bytes] | None = None
    """If the root is a graph, gives a digest of its edges and those of its subgraphs."""

    @property
    def bookmarks_rest_on(self) -> bytes:
        """Empty if it neither makes nor follows any."""
        return self.shape() + self.cache_label.encode() if self.shape and not self.dry_run else b""

    def state_of(self, loaded: LoadedThread) -> ThreadState:
        origin = loaded.turn.origin if loaded.history.turns else None
        return ThreadState(loaded, self.schema_for(origin) if origin else self.schema, self.shares_state)

    async def load(self, committer: Committer, thread: ThreadInfo, shape: bytes | None = None) -> ThreadState:
        """For its result or, given what the bookmarks must rest on, for its owner to run."""
        if shape is None:
            return self.state_of(await LoadedThread.for_result(committer, thread))
        unread = UnreadValues(committer, thread.key)
        state = self.state_of(await LoadedThread.with_state(committer, thread, shape, unread))
        if unread.has_any and committer.store.remote:
            await unread.read(self._values_outside_calls(state))
        return state

    def _values_outside_calls(self, state: ThreadState) -> Iterator[bytes | None]:
        """What the engine itself may look into. `read_ahead` has the rest."""
        loaded, schema = state.loaded, state.schema
        if not self.worker or schema.whole:  # Nobody reads a worker's result.
            return loaded.values_of_result()
        writes = loaded.state_writes()
        added_to = {MESSAGES, *(w.key for w in writes if w.adds), *(k for k, f in schema.fields.items() if f.reducer)}
        return chain(loaded.values_of_questions(), (write.blob for write in writes if write.key in added_to))

    async def load_owned(self, journal: Journal, *, whole: bool = False) -> ThreadState:
        """To run it. Also sets the journal to go on where the records end."""
        if not journal.thread.head.turn:
            return self.state_of(LoadedThread(journal.thread, History(), []))
        state = await self.load(journal.committer, journal.thread, b"" if whole else self.bookmarks_rest_on)
        journal.go_on_after(state.loaded.history.seq)
        return state


def checked_turn(
    program: Program, before: ThreadState, given: Input
) -> tuple[TurnStarted, ThreadState, Snapshot | None]:
    """`ThreadState.next_turn`, for an input that the root can take."""
    root = program.root
    record, state, snapshot = before.next_turn(root.name, given, program.encoder)
    if root.check_input:
        unread = {key: None for key in root.binds if key.startswith(MEMORY)}  # Memory is read when the turn runs.
        first = CallSpec(
            root, given.blob, laid_over(state.cells, unread) if unread else state.cells, state.schema, None
        )
        root.check_input(first, f"{root.name}@{record.number}", program)
    return record, state, snapshot


def begin_turn(
    journal: Journal, given: Input, record: TurnStarted, state: ThreadState, snapshot: Snapshot | None
) -> ThreadState:
    turn = journal.append(record)
    journal.save(snapshot, *([] if given.request_id is None else [(given.request_id, turn)]))
    if record.tags or journal.thread.tags is not NO_TAGS:
        journal.tag(state.loaded.turn.tags)
    if given.later:
        journal.summarise(journal.head.handed_on()._replace(turn=turn))
    return state
