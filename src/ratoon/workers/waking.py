"""What a worker does with a thread that may be due, one that its code cannot replay, and one that kills workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from time import time
from typing import Any

from ratoon.engine.collector import Burst
from ratoon.engine.execution import CannotReplay, Execution
from ratoon.engine.loading import Ledger
from ratoon.engine.owner import owning
from ratoon.engine.program import Program, Shift
from ratoon.errors import Damaged, LimitExceeded, StoreError
from ratoon.ledger import records as r
from ratoon.ledger.history import Turn
from ratoon.ledger.results import RunResult
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal
from ratoon.workers.overdue import end_if_overdue, waited

_SUSPECT, _TO_BLAME = 2, 5
"""After so many restarts in a row with no call finished, a thread runs apart from other suspects, and then fails."""
_LONGEST_REASON = 1000


async def wake(program: Program, committer: Committer, thread_id: str, shift: Shift) -> RunResult | None:
    """Runs it to its next pause or end. One that has failed is left for a person.

    Raises `CannotReplay` once it has set the thread aside for a worker with other code.
    """
    with closing(Burst.among(committer.backlog)) as burst:
        async with owning(committer, thread_id) as journal, AsyncExitStack() as stack:
            thread = journal.lease.thread
            if not thread.is_under_way or shift.name in thread.head.tried_by:
                return None
            if await end_if_overdue(journal, program.root.timeout):
                return RunResult(thread_id, "failed")
            try:
                ledger = await Ledger.owned(program, journal, burst)
            except Exception as error:
                if isinstance(error, StoreError) and not isinstance(error, Damaged):
                    raise  # The store is out of reach, which says nothing about the thread.
                _set_aside(journal, shift, error)
                raise CannotReplay(str(error)) from error
            turn = ledger.reading.history.turns[-1]
            if turn.restarts >= _SUSPECT:
                await stack.enter_async_context(_quarantined(shift, journal))
            if shift.is_over:
                return None
            journal.append(r.status(turn.id, "running"))
            on_divergence: Any = turn.on_divergence
            execution = Execution(program, journal, ledger, on_divergence, None, burst)
            execution.waited, before = waited(thread), _standing(turn)
            if turn.restarts >= _TO_BLAME:
                execution.fail(
                    LimitExceeded(
                        f"The thread {thread_id!r} was cut off {turn.restarts} times in a row before any call "
                        "finished, so it seems to kill its workers. Mend that, and resume it."
                    )
                )
            try:
                return await execution.run()
            except CannotReplay as error:
                for record in before:
                    journal.append(record)
                _set_aside(journal, shift, error)
                raise
            except asyncio.CancelledError:
                if shift.is_over:  # The worker's grace ran out. That is no crash, and must not count as one.
                    journal.append(r.status(turn.id, "paused", wake_at=0.0))
                    execution.summarise("paused", 0.0)
                raise


def _standing(turn: Turn) -> list[r.Record]:
    """Records that put the turn back as it stands now. The pause is there so that the try counts as no crash."""
    pause = r.status(turn.id, "paused", wake_at=turn.wake_at.timestamp() if turn.wake_at else None)
    return [pause] if turn.status == "paused" else [pause, (*r.status(turn.id, "running"), turn.on_divergence)]


def _set_aside(journal: Journal, shift: Shift, error: Exception) -> None:
    """It stays due, but only for the workers that have not tried it."""
    thread, now = journal.lease.thread, journal.head
    # A database takes neither a NUL nor half a surrogate pair as text.
    reason = "".join(each if each.isprintable() else " " for each in str(error)[:_LONGEST_REASON])
    journal.summarise(
        thread.head._replace(
            questions=max(thread.head.questions, now.questions),
            tokens=now.tokens,
            wake_at=thread.head.wake_at if thread.status == "running" or thread.is_due(time()) else 0.0,
            misfit=reason,
            tried_by=f"{thread.head.tried_by} {shift.name}".lstrip(),
        )
    )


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
