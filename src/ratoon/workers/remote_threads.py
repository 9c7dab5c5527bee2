"""The thread that runs one call on another queue, as its caller starts and watches it."""

from contextlib import suppress
from time import time

from ratoon.engine.call import Call
from ratoon.engine.writer import TurnWriter
from ratoon.errors import ThreadBusy, ThreadNotFound
from ratoon.ledger.records import Origin, TurnStarted
from ratoon.ledger.writes import Write, stored
from ratoon.state.cells import encoded
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Head, ThreadInfo
from ratoon.workers.overdue import end_if_overdue, waited

_SHORTEST_WATCH = 1.0


def remote_thread_id(call: Call) -> str:
    return f"call-{call.key}"


async def dispatch(call: Call, workflow: str, keys: list[str]) -> None:
    """Starts the thread with these state keys, or has it tried again. It does nothing to one that is under way."""
    execution, committer = call.execution, call.execution.committer
    await execution.journal.commit()  # The reply will name this call, so its id must be on record.
    if (known := await committer.read(committer.store.find, remote_thread_id(call))) and known.is_under_way:
        return  # Owning it would only queue it a second time.
    with suppress(ThreadBusy):
        async with owning(committer, remote_thread_id(call), workflow) as journal:
            thread, origin, number = journal.thread, _origin(call), 1
            if thread.head.turn:
                await execution.fetch_mail()
                if call.id in execution.mailbox.answers or thread.is_under_way:
                    return
                last = (writer := await TurnWriter.of(journal)).turn
                if last.origin and (last.origin.key, last.origin.call) == (origin.key, origin.call):
                    # The same turn, even if it was cancelled, so that what it has finished stays finished.
                    writer.hand_to_worker()
                    return
                number = last.number + 1
            cells = call.cells
            state = [Write(k, encoded(cells[k])) for k in keys]
            turn = journal.append(
                TurnStarted(0, number, call.key, workflow, call.spec.input, stored(state), None, origin)
            )
            journal.summarise(Head("running", turn, wake_at=0.0, seen=thread.posted, caller=origin.key))


async def keep_time(call: Call, timeout: float) -> float | None:
    """Ends the thread if it has waited for a worker that long. Returns the seconds until that may next be so."""
    committer = call.execution.committer
    if not ((thread := await committer.read(committer.store.find, remote_thread_id(call))) and thread.is_under_way):
        return None
    if thread.is_handed_on and (left := timeout - waited(thread)) > 0:
        return left
    if not _needs_worker(thread):
        return None
    with suppress(ThreadBusy, ThreadNotFound):  # The worker that has it keeps the time.
        async with owning(committer, remote_thread_id(call)) as journal:
            if not await end_if_overdue(journal, timeout) and _needs_worker(journal.thread):
                journal.summarise(journal.head._replace(wake_at=0.0))  # It lost its worker, or woke: count from now.
    return max(timeout, _SHORTEST_WATCH)


def _needs_worker(thread: ThreadInfo) -> bool:
    return thread.status == "running" or (thread.status == "paused" and thread.is_due(time()))


def _origin(call: Call) -> Origin:
    assert call.parent and call.parent.children
    thread, home = call.execution.journal.thread, call.execution.turn.origin
    names = [above.node.name for above in call.ancestors()]
    return Origin(
        key=thread.key,
        call=call.id,
        thread_id=home.thread_id if home else thread.thread_id,
        prefix=call.parent.children.prefix,
        run_id=call.start.run_id,
        branch=call.start.branch,
        is_step=call.spec.via is not None,
        names=[*(home.names if home else ()), *reversed(names)],
        reducers=[key for key, field in call.spec.schema.fields.items() if field.reducer],
    )
