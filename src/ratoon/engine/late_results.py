"""Calls that finish although their caller has stopped: one on another queue, and a sync body on its thread.

Their work is done and is not on record. So before anything is undone, they are waited for, and recorded as undoable.
"""

import asyncio
import inspect
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.cancelling import stop_remote_call
from ratoon.engine.execution import Execution
from ratoon.engine.outputs import RequestPending, collect, outcome_of
from ratoon.errors import RatoonError
from ratoon.ledger.mail import Reply
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import StoredWrites, Undoable, Wrote
from ratoon.ledger.resets import sent_off_in
from ratoon.ledger.results import read_usage
from ratoon.ledger.writes import stored
from ratoon.values.codec import NONE
from ratoon.values.packing import unpack

_SLOWEST_THREAD = 30.0


async def record_late_replies(execution: Execution, scopes: Sequence[Recorded]) -> None:
    """Stops the calls on other queues, among or below these. One without an undo may be using what is to be undone."""
    if not (calls := sent_off_in(scopes, execution.turn)):
        return
    await asyncio.gather(*(stop_remote_call(execution.committer, thread_id) for thread_id in calls.values()))
    labels = {call.id: call.undo_if_sent for call in calls if call.undo_if_sent}
    for answer in await execution.mailbox.take_replies(labels):
        if answer.value and not (reply := Reply(*unpack(answer.value, use_list=False))).failure:
            execution.writer.spend(answer.call, read_usage(reply.usage), None)
            _record(execution, answer.call, labels[answer.call], reply.output or NONE, tuple(reply.writes))
    await execution.recorded(execution.turn.id)


async def record_late_return(call: Call, body: "Future[Any]") -> None:
    """`body` gives what the function returned, and what it raised."""
    assert call.node.undo
    if inspect.isgeneratorfunction(inspect.unwrap(getattr(call.node.source, "func", len))):
        return  # It stops at its next yield, so it really is cut off.
    await asyncio.wait([asyncio.wrap_future(body)], timeout=_SLOWEST_THREAD)
    result, error = body.result() if body.done() else (None, TimeoutError())
    if error is not None or inspect.isawaitable(result) or inspect.isasyncgen(result):
        return
    with suppress(RatoonError, RequestPending):  # It would not have finished with that result.
        collect(call, result)
        if not call.draft.requests:
            outcome = outcome_of(call)
            _record(call.execution, call.id, call.node.undo.label, outcome.output, stored(outcome.writes))


def _record(execution: Execution, call: int, undo: str, output: bytes, writes: StoredWrites) -> None:
    execution.journal.append(Wrote(call, writes, ()))
    execution.journal.append(Undoable(call, undo, output))
