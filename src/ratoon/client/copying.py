"""Copies threads and memory from one store to another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial

from ratoon.client.threads import Threads, every_thread
from ratoon.engine.cancelling import CANCEL_TIMEOUT, withdraw_calls_of
from ratoon.engine.loading import LoadedThread
from ratoon.errors import ThreadBusy, UsageError
from ratoon.ledger.records import Finished, Origin, TurnStarted, from_row
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Store, ThreadInfo


async def threads_to_copy(source: Threads) -> list[str]:
    """Oldest first, so that the target lists them in the same order."""
    return [thread.thread_id async for thread in every_thread(source) if not _runs_a_call(thread)][::-1]


class MemoryCopy:
    """Owns what it has copied so far, which is all that it may replace."""

    def __init__(self, source: Threads, target: Threads, users: Sequence[str] | None) -> None:
        """It copies the app's memory, and that of these users or else of all."""
        self._source, self._target, self._users = source, target, users
        self._copied: dict[tuple[str | None, str], bytes] = {}
        self.conflicts: set[tuple[str | None, str]] = set()
        """The keys, each after its user, for which the target has another value, and keeps it."""

    @property
    def count(self) -> int:
        return len(self._copied)

    async def catch_up(self) -> None:
        """Call it before the threads are copied, which may run at once, and after, since they may have run."""
        source, target = self._source, self._target
        users = await source._committer.read(source.store.users_with_memory) if self._users is None else self._users
        for user in (None, *users):
            found = await source._committer.read(source.store.memory, user)
            own = {key: blob for key, blob in found.items() if user is None or key.startswith("user:")}
            if new := {key: blob for key, blob in own.items() if self._copied.get((user, key)) != blob}:
                self._copied |= await target._committer.submit(partial(self._put, user, new))

    def _put(self, user: str | None, new: Mapping[str, bytes]) -> dict[tuple[str | None, str], bytes]:
        taken: dict[str, bytes] = {}

        def merge(found: Mapping[str, bytes]) -> dict[str, bytes]:
            for key, blob in new.items():
                if found.get(key) in (None, blob, self._copied.get((user, key))):
                    taken[key] = blob
                else:
                    self.conflicts.add((user, key))
            return taken

        self._target.store.remember(user, list(new), merge, None)
        return {(user, key): blob for key, blob in taken.items()}


async def copy_thread(source: Threads, target: Threads, thread_id: str, *, move: bool = False) -> None:
    """With its records, unused mail, request ids and unfinished queued calls. All are owned meanwhile."""
    if _runs_a_call(await source.info(thread_id)):
        raise UsageError(f"The thread {thread_id!r} runs one queued call of another thread. Copy that one.")
    if await target._committer.read(target.store.find, thread_id):
        raise _exists(target, thread_id)
    async with owning(source._committer, thread_id) as original:
        thread = original.thread
        await LoadedThread.of(source._committer, thread, 0)  # A damaged thread stays: its copy could hide a hole.
        if not target.store.remote:
            await _refuse_begun_calls(source, thread)
        if move:  # Or a call would run on here while the target runs it too.
            await withdraw_calls_of(source._committer, thread.key, CANCEL_TIMEOUT)
        async with AsyncExitStack() as stack:
            calls: dict[int, list[ThreadInfo]] = defaultdict(list)
            for call in await _unfinished_calls(source, thread) if target.store.remote else ():
                held = (await stack.enter_async_context(owning(source._committer, call.thread_id))).thread
                await LoadedThread.of(source._committer, held, 0)
                calls[held.head.caller or 0].append(held)
            posted = await _copy(source, target, thread, calls)
        if not move:
            return
        # Not awaited here: it shares the commit that lets the thread go, so no worker can take it in between.
        removal = source._committer.submit(partial(_remove, source.store, thread, posted))
    await removal


async def _copy(
    source: Threads, target: Threads, thread: ThreadInfo, calls: Mapping[int, list[ThreadInfo]], caller: int = 0
) -> int:
    """`calls` are by their caller's key, and `caller` is a key of the target. Returns the number of the last mail."""
    records = await source._committer.read(source.store.read, thread.key, 0)
    mail = await source._committer.read(source.store.mail, thread.key, 0)
    if caller and (found := await target._committer.read(target.store.find, thread.thread_id)):
        if found.head.caller != caller:
            raise _exists(target, thread.thread_id)
        await target.delete(thread.thread_id)  # A copy that was cut short left it.
    async with owning(target._committer, thread.thread_id, thread.workflow) as copy:
        if copy.head.turn:
            raise _exists(target, thread.thread_id)
        # The mail and the calls first: the thread does not exist for others until its records do.
        key = copy.thread.key
        copy.consume(*(number for number, _ in await target._committer.read(target.store.mail, key, 0)))
        copy.dequeue(copy.thread.queued)  # Like that mail, a copy that was cut short left the count.
        if mail:
            await target._committer.submit(partial(target.store.post, key, [item for _, item in mail], None))
        for call in calls.get(thread.key, ()):
            await _copy(source, target, call, calls, key)
        requests = []
        for row in records:
            record = from_row(row)
            if caller and isinstance(record, TurnStarted) and record.origin:
                record = record._replace(origin=Origin(*record.origin)._replace(key=caller))
            seq = copy.append(record, row[1])
            if isinstance(record, TurnStarted) and record.request_id is not None:
                requests.append((record.request_id, seq))
        copy.save(None, *requests)
        copy.tag(thread.tags)
        head = thread.head._replace(seen=0, misfit=None, tried_by="")
        copy.summarise(head._replace(caller=caller) if caller else head)
    return max([thread.posted, *(number for number, _ in mail)])


async def _unfinished_calls(source: Threads, thread: ThreadInfo) -> list[ThreadInfo]:
    """A completed call's result is in its caller's mail or records. A withdrawn one goes on when it is sent again."""
    calls = [] if thread.has_ended else await source._committer.read(source.store.calls_of, thread.key)
    return [call for call in calls if call.status != "completed"]


async def _refuse_begun_calls(source: Threads, thread: ThreadInfo) -> None:
    """Without queues a call runs in place, from its start."""
    for call in await _unfinished_calls(source, thread):
        if call.is_under_way or thread.status == "failed":
            records = await source._committer.read(source.store.read, call.key, 0)
            if any(isinstance(from_row(row), Finished) for row in records):
                raise UsageError(
                    f"The thread {thread.thread_id!r} has a queued call of {call.workflow} that is partly done, and "
                    "a store without queues would do that part again. Let the call finish, or copy to PostgreSQL."
                )


def _remove(store: Store, thread: ThreadInfo, posted: int) -> None:
    """Ownership does not keep mail out. Posting nothing tells whether any came, and holds off more."""
    if not store.post(thread.key, [], posted):
        raise ThreadBusy(
            f"The thread {thread.thread_id!r} got an answer or a message that its copy lacks, so it is in both "
            "stores now. Delete the copy, and move it again."
        )
    store.delete(thread.thread_id)


def _runs_a_call(thread: ThreadInfo) -> bool:
    """Such a thread replies to its caller's key, so it is copied only with its caller. No other has an @."""
    return "@" in thread.workflow


def _exists(target: Threads, thread_id: str) -> UsageError:
    return UsageError(f"{target.store} has a thread {thread_id!r} already, which was left as it is.")
