"""Owning a thread, from before it is read until after its last record is committed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from ratoon.core.errors import RatoonError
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
