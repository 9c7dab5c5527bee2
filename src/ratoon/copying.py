"""Copies a thread from one store to another."""

from functools import partial

from ratoon.core import records as r
from ratoon.core.errors import UsageError
from ratoon.runtime.owner import owning
from ratoon.threads import Threads


async def copy_thread(source: Threads, target: Threads, thread_id: str) -> None:
    """With its records, its unused mail and its request ids. It is owned meanwhile, so it stands still."""
    async with owning(source.committer, thread_id) as original:
        thread = original.lease.thread
        mail = await source.committer.read(source.store.mail, thread.key, 0)
        records = await source.committer.read(source.store.read, thread.key, 0)
        async with owning(target.committer, thread_id, thread.workflow) as copy:
            if copy.head.turn:
                raise UsageError(f"{target.store} has a thread {thread_id!r} already, which was left as it is.")
            # The mail first: the thread does not exist for others until its records do.
            left_over = await target.committer.read(target.store.mail, copy.lease.thread.key, 0)
            copy.consume(*(number for number, _ in left_over))
            if mail:
                items = [item for _, item in mail]
                await target.committer.submit(partial(target.store.post, copy.lease.thread.key, items, None))
            turns = [(record, copy.append(record)) for record in records]
            copy.save(None, *((each[8], seq) for each, seq in turns if each[0] == r.TURN and each[8] is not None))
            copy.summarise(thread.head._replace(seen=0))
