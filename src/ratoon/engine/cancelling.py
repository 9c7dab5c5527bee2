"""Cancels a thread that nobody runs, and the calls that run on other queues once their caller has stopped."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from ratoon.engine.writer import TurnWriter
from ratoon.errors import Damaged, ThreadBusy, ThreadNotFound
from ratoon.ledger.mail import Cancel, mail_row
from ratoon.ledger.resets import needs_code_to_cancel
from ratoon.stores.committer import POLL, Committer
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Head, Store, ThreadInfo

CANCEL_TIMEOUT = 10.0


async def cancel_unowned(committer: Committer, thread_id: str, turn: int, *, by_caller: bool = False) -> bool:
    """Raises `ThreadBusy` if an executor has the thread.

    False if the turn has something to undo or to save first. It is then due, and whoever runs it next cancels it.
    """
    async with owning(committer, thread_id) as journal:
        if (thread := journal.thread).has_ended or thread.head.turn != turn:
            return True
        try:
            writer = await TurnWriter.of(journal)
        except Damaged:  # No record can be added, but its row can say that nobody is to run it.
            journal.summarise(Head("cancelled", turn, 0, thread.head.tokens, None, thread.posted, thread.head.caller))
            return True
        if needs_code_to_cancel(writer.turn):
            writer.begin_cancel()
            if not thread.is_handed_on:
                writer.hand_to_worker()
            return False
        # Without its mail, a worker has used this cancel, and the call was sent off again since.
        if writer.mailbox.cancel or not by_caller:
            writer.cancel(by_caller=by_caller)
        return True


async def withdraw(committer: Committer, thread_id: str) -> None:
    """The thread that runs a call, and those that run its own. It does not wait for those that a worker has."""
    if thread := await committer.read(committer.store.find, thread_id):
        await _withdraw(committer, [thread, *await committer.read(committer.store.calls_of, thread.key)])


async def stop_remote_call(committer: Committer, thread_id: str) -> None:
    """`withdraw`, and waits until its worker has let it go, or has lost it by dying."""
    await withdraw(committer, thread_id)
    while (thread := await committer.read(committer.store.find, thread_id)) and thread.is_under_way:
        await asyncio.sleep(POLL)
        with suppress(ThreadBusy, ThreadNotFound):
            await cancel_unowned(committer, thread_id, thread.head.turn, by_caller=True)


async def withdraw_calls_of(committer: Committer, key: int, timeout: float = 0.0) -> None:
    """At any depth. It waits up to `timeout` seconds for them to stop."""
    began, told = monotonic(), set[int]()
    while calls := [each for each in await committer.read(committer.store.calls_of, key) if each.is_under_way]:
        await _withdraw(committer, [each for each in calls if each.key not in told])
        told.update(each.key for each in calls)
        if monotonic() - began >= timeout:
            return
        await asyncio.sleep(POLL)


async def _withdraw(committer: Committer, threads: Sequence[ThreadInfo]) -> None:
    async def end(thread: ThreadInfo) -> None:
        with suppress(ThreadBusy, ThreadNotFound):  # Its worker finds the cancel in the mail.
            await cancel_unowned(committer, thread.thread_id, thread.head.turn, by_caller=True)

    if threads := [each for each in threads if each.is_under_way]:
        await committer.submit(partial(_post_cancels, committer.store, threads))
        await asyncio.gather(*map(end, threads))


def _post_cancels(store: Store, threads: Sequence[ThreadInfo]) -> None:
    """In one commit, or a caller among them could send off again a call that was withdrawn before it."""
    for thread in threads:
        store.post(thread.key, [mail_row(Cancel(thread.head.turn, by_caller=True))], None)
