"""Owning a thread, from before it is read until after its last record is committed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from ratoon.engine.program import OnDivergence
from ratoon.engine.reading import Reading
from ratoon.errors import RatoonError
from ratoon.ledger import records as r
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal


@asynccontextmanager
async def owning(committer: Committer, thread_id: str, create_as: str | None = None) -> AsyncIterator[Journal]:
    """Raises `ThreadBusy` if another executor has it. With `create_as`, a workflow's name, it may be a new thread."""
    journal = Journal(committer, await committer.submit(partial(committer.store.claim, thread_id, create_as)))
    try:
        yield journal
    except BaseException as error:
        if isinstance(error, RatoonError):
            error.thread_id = thread_id
        with suppress(RatoonError):
            await journal.release()
        raise
    await journal.release()


async def read_turn(journal: Journal) -> Reading:
    """Reads the latest turn of an owned thread, and sets the journal to go on where that ends."""
    reading = await Reading.latest(journal.committer, journal.lease.thread)
    journal.seq = journal.committed = reading.history.seq
    return reading


def hand_to_worker(journal: Journal, on_divergence: OnDivergence | None = None) -> None:
    """Makes the latest turn due. Without `on_divergence`, a choice that has not been used yet stands."""
    record = r.status(journal.head.turn, "running")
    journal.append(record if on_divergence is None else (*record, on_divergence))
    journal.summarise(journal.head._replace(status="running", wake_at=0.0, misfit=None, tried_by=""))
