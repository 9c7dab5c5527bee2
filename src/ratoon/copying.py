"""Copies a thread from one store to another."""

from functools import partial

from ratoon.core import records as r
from ratoon.core.errors import ThreadBusy, UsageError
from ratoon.runtime.owner import owning
from ratoon.runtime.reading import Reading
from ratoon.runtime.withdrawal import CANCEL_PATIENCE, withdraw_calls_of
from ratoon.stores.protocol import Store, ThreadInfo
from ratoon.threads import Threads, every_thread


async def threads_to_copy(source: Threads) -> list[str]:
    """Oldest first, so that the target lists them in the same order."""
    return [thread.thread_id async for thread in every_thread(source) if not _runs_a_call(thread)][::-1]


async def copy_thread(source: Threads, target: Threads, thread_id: str, *, move: bool = False) -> None:
    """With its records, its unused mail and its request ids. It is owned meanwhile, so it stands still."""
    if _runs_a_call(await source.info(thread_id)):
        raise UsageError(f"The thread {thread_id!r} runs one queued call of another thread. Copy that one.")
    if await target.committer.read(target.store.find, thread_id):
        raise _exists(target, thread_id)
    async with owning(source.committer, thread_id) as original:
        thread = original.lease.thread
        await Reading.of(source.committer, thread, 0)  # A damaged thread stays: its copy could hide a hole.
        if move:  # Or a call would run on here while the target runs it too.
            await withdraw_calls_of(source.committer, thread.key, CANCEL_PATIENCE)
        records = await source.committer.read(source.store.read, thread.key, 0)
        mail = await source.committer.read(source.store.mail, thread.key, 0)
        async with owning(target.committer, thread_id, thread.workflow) as copy:
            if copy.head.turn:
                raise _exists(target, thread_id)
            # The mail first: the thread does not exist for others until its records do.
            left_over = await target.committer.read(target.store.mail, copy.lease.thread.key, 0)
            copy.consume(*(number for number, _ in left_over))
            if mail:
                items = [item for _, item in mail]
                await target.committer.submit(partial(target.store.post, copy.lease.thread.key, items, None))
            requests = []
            for record in records:
                seq = copy.append(record)
                if record[0] == r.TURN and (request_id := record[8]) is not None:
                    requests.append((request_id, seq))
            copy.save(None, *requests)
            copy.summarise(thread.head._replace(seen=0, misfit=None, tried_by=""))
        if not move:
            return
        # Not awaited here: it shares the commit that lets the thread go, so no worker can take it in between.
        posted = max([thread.posted, *(number for number, _ in mail)])
        removal = source.committer.submit(partial(_remove, source.store, thread, posted))
    await removal


def _remove(store: Store, thread: ThreadInfo, posted: int) -> None:
    """Ownership does not keep mail out. Posting nothing tells whether any came, and holds off more."""
    if not store.post(thread.key, [], posted):
        raise ThreadBusy(
            f"The thread {thread.thread_id!r} got an answer or a message that its copy lacks, so it is in both "
            "stores now. Delete the copy, and move it again."
        )
    store.delete(thread.thread_id)


def _runs_a_call(thread: ThreadInfo) -> bool:
    """Such a thread replies to a key of its own store, which in another is a stranger's. No other has an @."""
    return "@" in thread.workflow


def _exists(target: Threads, thread_id: str) -> UsageError:
    return UsageError(f"{target.store} has a thread {thread_id!r} already, which was left as it is.")
