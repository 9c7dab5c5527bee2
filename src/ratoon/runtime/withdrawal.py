"""Stops the calls that run on other queues, once their caller has stopped."""

from functools import partial

from ratoon.core import mail as m
from ratoon.runtime.reading import Reading
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import ThreadInfo


async def withdraw(committer: Committer, thread_id: str) -> None:
    """The thread that runs a call, and those that run its own. It does not wait for them."""
    thread = await committer.read(committer.store.find, thread_id)
    if thread and thread.status in ("running", "paused"):
        await committer.submit(partial(committer.store.post, thread.key, [(m.CANCEL, thread.head.turn, True)], None))
        await withdraw_calls_of(committer, thread)


async def withdraw_calls_of(committer: Committer, thread: ThreadInfo) -> None:
    for call in (await Reading.latest(committer, thread)).history.calls.values():
        if call.wait and call.wait[1] and not call.built_in and call.output is None:
            await withdraw(committer, call.wait[1])
