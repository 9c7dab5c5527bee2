"""Drops the past rounds of a thread that goes round a cycle, and so may never end."""

from contextlib import suppress
from functools import partial

from ratoon.engine.loading import checkpoint_in
from ratoon.errors import Damaged, ThreadBusy, ThreadNotFound
from ratoon.ledger.pruning import pruned
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Snapshot, ThreadInfo


async def drop_past_rounds(committer: Committer, thread: ThreadInfo, cutoff: float) -> None:
    """It does not hold the thread up. If that goes on meanwhile, its rounds are left for the next time."""
    store = committer.store
    with suppress(Damaged, ThreadBusy, ThreadNotFound):
        saved = await committer.read(store.snapshot, thread.key) if thread.created_at <= cutoff else None
        if not saved or not (checkpoint := checkpoint_in(saved)) or checkpoint.turn != thread.head.turn:
            return
        rows = await committer.read(store.read, thread.key, 0)
        if len(rows) >= saved.seq and (left := pruned(rows, checkpoint, saved.seq, cutoff)):
            await committer.submit(partial(store.rewrite, thread, left[0], Snapshot.of(saved.seq, left[1])))
