"""A queued call whose `timeout` runs out while it waits for a worker.

Its caller ends it then. So does a worker that comes too late, in case no worker was there to run the caller.
"""

from time import time

from ratoon.engine.writer import TurnWriter
from ratoon.errors import NodeTimeoutError
from ratoon.ledger.failures import failure_of
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import ThreadInfo


def waited(thread: ThreadInfo) -> float:
    """For how many seconds a queued call has been waiting for a worker."""
    return max(time() - thread.updated_at, 0.0) if thread.head.caller and thread.is_handed_on else 0.0


async def end_if_overdue(journal: Journal, timeout: float | None) -> bool:
    thread = journal.thread
    if timeout is None or not 0 < waited(thread) >= timeout:
        return False
    writer = await TurnWriter.of(journal)
    origin = writer.turn.origin
    assert origin
    path = f"{origin.prefix}{thread.workflow.partition('@')[0]}@{origin.run_id}"
    error = NodeTimeoutError(
        f"{path} did not finish within its timeout of {timeout} seconds: it was still waiting for {thread.waits_for}"
    )
    writer.fail(failure_of(error, path), overdue=True)
    return True
