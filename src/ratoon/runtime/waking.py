"""What a worker does with a thread that may be due, and with one that keeps killing its workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any

from ratoon.core import records as r
from ratoon.core.errors import LimitExceeded, UnsupportedValue, UsageError
from ratoon.core.failures import failure_of
from ratoon.core.mail import ANSWER
from ratoon.core.results import RunResult
from ratoon.runtime.collector import Burst
from ratoon.runtime.execution import Execution, failed_reply
from ratoon.runtime.ledger import Ledger
from ratoon.runtime.owner import owning, read_turn
from ratoon.runtime.program import Program, Shift
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal

_SUSPECT, _TO_BLAME = 2, 5
"""After so many restarts in a row with no call finished, a thread runs apart from other suspects, and then fails."""


async def wake(program: Program, committer: Committer, thread_id: str, shift: Shift) -> RunResult | None:
    """Runs it to its next pause or end. One that has failed is left for a person."""
    with closing(Burst.among(committer.backlog)) as burst:
        async with owning(committer, thread_id) as journal, AsyncExitStack() as stack:
            if journal.head.status not in ("running", "paused"):
                return None
            ledger = await _load_or_fail(program, journal, burst)
            turn = ledger.reading.history.turns[-1]
            if turn.restarts >= _SUSPECT:
                await stack.enter_async_context(_quarantined(shift, journal))
            if shift.is_over:
                return None
            journal.append(r.status(turn.id, "running"))
            on_divergence: Any = turn.on_divergence
            execution = Execution(program, journal, ledger, on_divergence, None, burst)
            if turn.restarts >= _TO_BLAME:
                execution.fail(
                    LimitExceeded(
                        f"The thread {thread_id!r} was cut off {turn.restarts} times in a row before any call "
                        "finished, so it seems to kill its workers. Mend that, and resume it."
                    )
                )
            try:
                return await execution.run()
            except asyncio.CancelledError:
                if shift.is_over:  # The worker's grace ran out. That is no crash, and must not count as one.
                    journal.append(r.status(turn.id, "paused", wake_at=0.0))
                    execution.summarise("paused", 0.0)
                raise


async def _load_or_fail(program: Program, journal: Journal, burst: Burst) -> Ledger:
    """A thread that this code cannot read would be due for ever, so it is marked as failed."""
    try:
        return await Ledger.owned(program, journal, burst)
    except (UsageError, UnsupportedValue) as error:
        turn, failure = (await read_turn(journal)).history.turns[-1], failure_of(error, program.root.name)
        journal.append(r.status(turn.id, "failed", failure=failure))
        if turn.origin:
            journal.reply(turn.origin.key, (ANSWER, turn.origin.call, failed_reply(failure), ()))
        journal.summarise(journal.head._replace(status="failed", wake_at=None))
        raise


@asynccontextmanager
async def _quarantined(shift: Shift, journal: Journal) -> AsyncIterator[None]:
    """Only until one of its calls finishes, or a long innocent thread would hold up all the other suspects."""

    def leave() -> None:
        journal.on_commit = None
        shift.quarantine.release()

    await shift.quarantine.acquire()
    journal.on_commit = lambda records: leave() if any(record[0] == r.FINISH for record in records) else None
    try:
        yield
    finally:
        if journal.on_commit is not None:
            leave()
