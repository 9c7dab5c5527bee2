"""What a worker does with a thread that may be due, one that its code cannot replay, and one that kills workers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from time import time

from ratoon.engine.execution import Execution, WorkerState
from ratoon.engine.turn import CannotReplay, Program, TurnRun
from ratoon.errors import Damaged, LimitExceeded, StoreError
from ratoon.ledger.failures import failure_of
from ratoon.ledger.history import Turn
from ratoon.ledger.records import Finished, Status, StatusChanged, from_row
from ratoon.nodes.base import timeout_of
from ratoon.stores.committer import Committer
from ratoon.stores.journal import Journal, owning
from ratoon.workers.overdue import end_if_overdue, waited

_SUSPECT, _TO_BLAME = 2, 5
"""After so many restarts in a row with no call finished, a thread runs apart from other suspects, and then fails."""
_LONGEST_REASON = 1000


async def wake(program: Program, committer: Committer, thread_id: str, worker: WorkerState) -> Status | None:
    """Runs it to its next pause or end. One that has failed is left for a person.

    Raises `CannotReplay` once it has set the thread aside for a worker with other code.
    """
    async with owning(committer, thread_id) as journal, AsyncExitStack() as stack:
        thread = journal.thread
        if not thread.is_under_way or worker.name in thread.head.tried_by:
            return None
        if await end_if_overdue(journal, timeout_of(program.root.source)):
            return "failed"
        try:
            state = await program.load_owned(journal)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise  # The store is out of reach, which says nothing about the thread.
            _set_aside(journal, worker, error)
            raise CannotReplay(str(error)) from error
        turn = state.loaded.turn
        if turn.restarts >= _SUSPECT:
            await stack.enter_async_context(_quarantined(worker, journal))
        if worker.is_stopping:
            return None
        journal.append(StatusChanged(turn.id, "running"))
        execution = Execution(program, journal, state.loaded, turn.on_divergence, None, waited(thread))
        if turn.restarts >= _TO_BLAME:
            deadly = LimitExceeded(
                f"The thread {thread_id!r} was cut off {turn.restarts} times in a row before any call "
                "finished, so it seems to kill its workers. Mend that, and resume it."
            )
            execution.writer.fail(failure_of(deadly, turn.name))
            raise deadly
        before = _standing(turn)
        try:
            return (await TurnRun(program, execution, state).run()).status
        except CannotReplay as error:
            for record in before:
                journal.append(record)
            _set_aside(journal, worker, error)
            raise
        except asyncio.CancelledError:
            if worker.is_stopping:  # The worker's grace ran out. That is no crash, and must not count as one.
                execution.writer.pause(0.0)
            raise


def _standing(turn: Turn) -> list[StatusChanged]:
    """Records that put the turn back as it stands now. The pause is there so that the try counts as no crash."""
    pause = StatusChanged(turn.id, "paused", wake_at=turn.wake_at.timestamp() if turn.wake_at else None)
    return (
        [pause]
        if turn.status == "paused"
        else [pause, StatusChanged(turn.id, "running", on_divergence=turn.on_divergence)]
    )


def _set_aside(journal: Journal, worker: WorkerState, error: Exception) -> None:
    """It stays due, but only for the workers that have not tried it."""
    thread, now = journal.thread, journal.head
    # A database takes neither a NUL nor half a surrogate pair as text.
    reason = "".join(each if each.isprintable() else " " for each in str(error)[:_LONGEST_REASON])
    journal.summarise(
        thread.head._replace(
            questions=max(thread.head.questions, now.questions),
            tokens=now.tokens,
            wake_at=thread.head.wake_at if thread.status == "running" or thread.is_due(time()) else 0.0,
            misfit=reason,
            tried_by=f"{thread.head.tried_by} {worker.name}".lstrip(),
        )
    )


@asynccontextmanager
async def _quarantined(worker: WorkerState, journal: Journal) -> AsyncIterator[None]:
    """Only until one of its calls finishes, or a long innocent thread would hold up all the other suspects."""
    is_inside = True

    def leave() -> None:
        nonlocal is_inside
        if is_inside:
            is_inside = False
            worker.quarantine.release()

    await worker.quarantine.acquire()
    journal.on_commit(lambda rows: leave() if is_inside and any(type(from_row(r)) is Finished for r in rows) else None)
    try:
        yield
    finally:
        leave()
