"""A queued call whose `timeout` runs out while it waits for a worker.

Its caller ends it then. So does a worker that comes too late, in case no worker was there to run the caller.
"""

from time import time

from ratoon.engine.execution import failed_reply
from ratoon.engine.owner import read_turn
from ratoon.errors import NodeTimeoutError
from ratoon.ledger import records as r
from ratoon.ledger.failures import failure_of
from ratoon.ledger.mail import ANSWER
from ratoon.stores.journal import Journal
from ratoon.stores.protocol import ThreadInfo


def waited(thread: ThreadInfo) -> float:
    """For how many seconds a queued call has been waiting for a worker."""
    return max(time() - thread.updated_at, 0.0) if thread.head.caller and thread.is_handed_on else 0.0


async def end_if_overdue(journal: Journal, timeout: float | None) -> bool:
    thread = journal.lease.thread
    if timeout is None or not 0 < waited(thread) >= timeout:
        return False
    turn = (await read_turn(journal)).history.turns[-1]
    assert turn.origin
    path = f"{turn.origin.prefix}{thread.workflow.partition('@')[0]}@{turn.origin.run_id}"
    error = NodeTimeoutError(
        f"{path} did not finish within its timeout of {timeout} seconds: it was still waiting for {thread.waits_for}"
    )
    failure = failure_of(error, path)
    journal.append(r.status(turn.id, "failed", failure=failure))
    journal.reply(turn.origin.key, (ANSWER, turn.origin.call, failed_reply(failure, overdue=True), ()))
    journal.summarise(thread.head._replace(status="failed", wake_at=None, misfit=None, tried_by=""))
    return True
