"""A thread as a rerun needs it: what came into each turn, and what each call was given and came to."""

import os
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from ratoon.client.threads import Threads
from ratoon.errors import Damaged, StoreError, UsageError
from ratoon.ledger import records as r
from ratoon.ledger.history import History
from ratoon.ledger.recorded import BEFORE_TOOL, MODEL_REQUEST, Recorded, Turn
from ratoon.ledger.results import NO_USAGE, Usage
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.stores.protocol import Store
from ratoon.stores.sqlite import SqliteStore
from ratoon.values.codec import NONE
from ratoon.values.packing import pack, unpack


class PastWrite(NamedTuple):
    key: str
    value: bytes
    adds: bool = False
    updates: bool | None = False
    """See `Write.is_update`. None if it never does."""
    is_own: bool = True
    """Otherwise a call below made it."""
    is_hidden: bool = False

    def entry(self) -> tuple[object, ...]:
        """As `Write.entry`."""
        return self[:3] if self.adds or self.updates is None else (*self[:3], None, self.updates)


@dataclass(eq=False)
class PastCall:
    name: str
    path: str
    began: int
    """This and `ended` are places in the ledger. A call that never ended has 0 there."""
    ended: int = 0
    branch: str | None = None
    input: bytes = NONE
    """See `telling_input`."""
    is_first_step: bool = False
    is_tool: bool = False
    is_undo: bool = False
    calls_nodes: bool = False
    """Whether its own body called more than ratoon's built-ins."""
    chats: bool = False
    """Whether it is an agent that added to the conversation."""
    is_spare: bool = False
    """Whether the run left it behind, so that nobody misses it."""
    output: bytes | None = None
    steering: r.Steering | None = None
    failure: r.Failure | None = None
    fell_back_from: r.Failure | None = None
    """If its `on_error` ran, the error that this got."""
    was_retried: bool = False
    withdrawn_after: float | None = None
    """If its parent stopped waiting for it, the seconds that the parent had run by then."""
    writes: Sequence[PastWrite] = ()
    read: Sequence[str] = ()
    given_state: Mapping[str, bytes] | None = None
    """What its caller had written of the state that it read, as `Bound` has it. None if that is not known."""
    held: r.Held = ()
    to: str | None = None
    answer_schema: int = 0
    """For a question, a checksum of what its answer had to fit."""
    usage: Usage = NO_USAGE
    seconds: float = 0.0
    children: list["PastCall"] = field(default_factory=list)
    parent: "PastCall | None" = field(default=None, repr=False)

    @property
    def has_result(self) -> bool:
        return self.output is not None or self.failure is not None

    def upwards(self) -> Iterator["PastCall"]:
        """From itself to the root."""
        call: PastCall | None = self
        while call:
            yield call
            call = call.parent

    def with_all_below(self) -> list["PastCall"]:
        calls = [self]
        for call in calls:
            calls += call.children
        return calls


@dataclass(eq=False)
class PastTurn:
    number: int
    status: r.Status
    salt: str
    input: bytes = NONE
    user: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    state: Sequence[PastWrite] = ()
    """What came with the input, and the defaults that the turn filled in."""
    given_keys: Sequence[str] = ()
    own_keys: Sequence[str] | None = ()
    memory: Sequence[PastWrite] = ()
    """What it found in memory, where the thread's own state was otherwise."""
    began: int = 0
    started_at: float = 0.0
    failure: r.Failure | None = None
    root: PastCall | None = None

    def calls(self) -> list[PastCall]:
        return sorted(self.root.with_all_below(), key=lambda call: call.began) if self.root else []


@dataclass(eq=False)
class PastThread:
    thread_id: str
    workflow: str
    turns: list[PastTurn]
    is_masked: bool = False
    """Whether a mask stands for some of its text."""


def telling_input(name: str, blob: bytes, is_tool: bool) -> bytes:
    """A call's input without the ids and counts that are new in each run."""
    if not (is_tool or name in (BEFORE_TOOL, MODEL_REQUEST) or name.startswith(("$before ", "$after "))):
        return blob
    match unpack(blob):
        case [dict() as arguments, _, bool()] if is_tool:  # A pydantic-ai agent's, with its id and its approval.
            return pack(arguments)
        case [int(), _, str() as tool, arguments] if name == BEFORE_TOOL:
            return pack([tool, arguments])
        case [int() as number, int()] if name == MODEL_REQUEST:  # It was asked again at a resume.
            return pack(number)
        case [_, value, _] if name[0] == "$":
            return pack([name[1:], value])
    return blob


def schema_checksum(schema: bytes, described: bytes) -> int:
    return crc32(bytes(described), crc32(bytes(schema)))


@asynccontextmanager
async def opened_unchanged(store: str | os.PathLike[str] | Store | None) -> AsyncIterator[Threads]:
    """Opening a store migrates it, so a SQLite file in an earlier format is read through a copy."""
    async with AsyncExitStack() as stack:
        threads = Threads(store)
        if await threads._committer.read((source := threads.store).is_in_format_1):
            if not isinstance(source, SqliteStore):
                raise StoreError(
                    f"The store {source} is in the format of ratoon 0.1.0, which could not open it after a migration. "
                    "It was left as it is. Migrate it, or a copy from pg_dump, with any other command: `ratoon ls`."
                )
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ratoon-")), "copy.db")
            await threads._committer.read(_copy, source, path)
            threads = Threads(path)
        yield threads if threads.store is store else await stack.enter_async_context(threads)


def _copy(store: SqliteStore, path: Path) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as copy:
        store.copy_into(copy)


async def read_past(threads: Threads, thread_id: str) -> PastThread:
    thread = await threads.info(thread_id)
    rows = await threads._committer.read(threads.store.read, thread.key, 0)
    if not (history := History(0, _with_undone_results(rows))).turns:
        raise Damaged(f"{threads.store} has no records of the thread {thread_id!r}.")
    for turn in history.turns:
        if why := _why_not(turn, history):
            raise UsageError(f"The thread {thread_id!r} cannot be played again: {why}")
    retried = r.kind_of(r.Retried)
    fallbacks = {
        row[2]: (seq, r.Failure(*row[4:])) for seq, row in enumerate(rows, 1) if row[0] == retried and row[3] is None
    }
    reader = _Reader(history, fallbacks)
    return PastThread(thread_id, thread.workflow, [reader.turn(each) for each in history.turns])


def _with_undone_results(rows: Sequence[r.Row]) -> list[r.Row]:
    """An undo takes away the results of the calls around it, so that they run again. Those that never did keep them."""
    reset, restarted = r.kind_of(r.Reset), r.kind_of(r.Restarted)
    last_run = {row[2]: at for at, row in enumerate(rows) if row[0] == restarted}
    return [
        r.DROPPED if row[0] == reset and row[3] == "reopened" and last_run.get(row[2], 0) < at else row
        for at, row in enumerate(rows)
    ]


def _why_not(turn: Turn, history: History) -> str | None:
    if turn.origin:
        return f"it ran one queued call of the thread {turn.origin.thread_id!r}. Use that thread."
    if turn.pruned:
        return f"{turn.pruned:,} calls of its turn {turn.number} were pruned, so their results are gone."
    if turn is history.turns[-1] and (call := next((each for each in history.calls.values() if each.given), None)):
        return f"it is a fork that gave state to {call.path}, part of the way through. Use the original."
    return None


class _Reader:
    def __init__(self, history: History, fallbacks: Mapping[int, tuple[int, r.Failure]]) -> None:
        """`fallbacks` say, by call, where its `on_error` last began, and why. A failed call's record forgets that."""
        self._history, self._fallbacks = history, fallbacks
        self._replaced = {call.replaces.id for call in history.calls.values() if call.replaces}

    def turn(self, turn: Turn) -> PastTurn:
        recalled = set(turn.recalled or ())
        return PastTurn(
            number=turn.number,
            status=turn.status,
            salt=turn.salt,
            input=turn.start.input or NONE,
            user=turn.tags.user,
            labels=dict(turn.tags.labels),
            state=[_past_write(each, True) for each in turn.writes if each not in recalled],
            given_keys=turn.given_keys,
            own_keys=turn.own_keys,
            memory=[_past_write(each, True) for each in turn.recalled or ()],
            began=turn.id,
            started_at=turn.started_at,
            failure=turn.failure,
            root=self._tree(turn.root) if turn.root else None,
        )

    def _tree(self, root: Recorded) -> PastCall:
        queue = [(root, self._call(root, None, False))]
        for record, call in queue:
            below = list(self._children(record))
            is_agent = any(each.name == MODEL_REQUEST for each in below)
            if is_agent:  # An agent always runs, and so writes the conversation afresh.
                call.chats = any(each.key == MESSAGES and each.is_own for each in call.writes)
                call.writes = [each for each in call.writes if each.key != MESSAGES]
            latest: dict[bytes, PastCall] = {}
            for child in below:
                call.children.append(made := self._call(child, call, is_agent))
                queue.append((child, made))
                if child.name == MODEL_REQUEST:
                    if earlier := latest.get(made.input):  # The agent failed on its reply.
                        earlier.is_spare = True
                    latest[made.input] = made
        return queue[0][1]

    def _children(self, record: Recorded) -> Iterator[Recorded]:
        every = {*record.children, *record.set_aside, *filter(None, [record.undo_call])}
        return (each for each in sorted(every, key=lambda each: each.id) if each.id not in self._replaced)

    def _call(self, record: Recorded, parent: PastCall | None, is_in_agent: bool) -> PastCall:
        start, name, asked = record.start, record.name, record.asked
        is_tool = is_in_agent and name != BEFORE_TOOL and (start.branch or "").endswith(f"{name}@{start.run_id}")
        since, fallback = self._fallbacks.get(record.id, (0, None))
        if not (record.failure or (record.retries and record.retries[-1][0] is None)):
            since, fallback = 0, None
        own = (each for each in (*record.children, *record.set_aside) if not since or each.id < since)
        return PastCall(
            name=name,
            path=record.path,
            began=record.id,
            ended=record.end,
            branch=start.branch,
            input=telling_input(name, self._history.input_of(record), is_tool),
            is_first_step=start.via == 0,
            is_tool=is_tool,
            is_undo=bool(record.parent and record is record.parent.undo_call),
            calls_nodes=any(not each.built_in for each in own),
            is_spare=bool(parent and parent.is_spare) or (record.abandoned and not _was_undone_for_good(record)),
            output=None if record.withdrawn else record.output,
            steering=record.steering,
            failure=record.failure,
            fell_back_from=fallback,
            was_retried=record.retried > 0,
            withdrawn_after=record.time_to_reach if record.withdrawn else None,
            writes=[_past_write(each, each.by == record.path) for each in record.writes],
            read=record.read,
            given_state=dict((*(record.matched_by.bound or ()), *record.state_read)),
            held=record.matched_by.held or (),
            to=asked.to if asked else None,
            answer_schema=schema_checksum(asked.schema, asked.type) if asked else 0,
            usage=record.usage or NO_USAGE,
            seconds=_seconds(record) if name == MODEL_REQUEST else 0.0,
            parent=parent,
        )


def _was_undone_for_good(record: Recorded) -> bool:
    """An undo sets calls aside. They are still what happened, unless their parent has run again since."""
    parent = record.parent
    return parent is not None and parent.stretch is record.stretch and record in parent.set_aside


def _seconds(record: Recorded) -> float:
    return max(0.0, (record.ended_at or 0.0) - max(record.started_at, record.stretch.began_at))


def _past_write(write: Write, is_own: bool) -> PastWrite:
    updates = None if write.never_updates and not write.adds else write.is_update
    return PastWrite(write.key, write.blob, write.adds, updates, is_own, isinstance(write.rule, bool))
