"""Keeps a tool from running again because `after_tool` did not finish, without storing what the hooks would hide.

That the tool has finished is committed before they start, as its call's `job`, which no event and no history shows.
Its result is added only if they fail or are stopped. So a kill while they run loses the result, but repeats nothing.
A tool with an undo has its result there from the start, since the undo needs it.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from hashlib import sha256
from typing import Any, NamedTuple

from ratoon.engine.call import Call
from ratoon.engine.lifecycle import FinalError
from ratoon.engine.outcome import Outcome
from ratoon.errors import StateConflict, UnsupportedValue
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import JobChanged, Steering
from ratoon.state.cells import encoded
from ratoon.values.fingerprint import fingerprint
from ratoon.values.large import shared
from ratoon.values.packing import pack, unpack

LOST = "The call was made and has taken effect, but its result was lost."
is_under_review: ContextVar[bool] = ContextVar("is_under_review", default=False)
"""Whether this is a step of a tool whose result `after_tool` may yet hide."""


class Work(NamedTuple):
    """What a tool has done."""

    result: bytes | None
    """None if it is lost, or cannot be stored."""
    rest: Outcome
    """Its output is not used."""


def work_on_record(call: Call) -> Work | None:
    if not (call.record and call.record.job):
        return None
    result, steering, writes, read, found = unpack(call.record.job, use_list=False)
    if key := next((key for key, mark in found if _mark_of(call, key) != mark), None):
        raise FinalError from StateConflict(
            f"{call} updated the state key {key!r}, and another call changed it while after_tool was waiting. "
            "Give the key a reducer in the state_schema, or drop the tool's `parallel=True`."
        )
    rest = Outcome(steering=steering and Steering(*steering), writes=call.new_scope().rewritten(writes), read=read)
    return Work(result and shared(result), rest)


def writes_on_record(record: Recorded | None) -> Sequence[Any]:
    """Those of a tool that has finished, each as `Write.entry` gives it."""
    return unpack(record.job, use_list=False)[2] if record and record.job else ()


def result_on_record(record: Recorded) -> bytes | None:
    result = unpack(record.job, use_list=False)[0] if record.job else None
    return result and shared(result)


def _mark_of(call: Call, key: str) -> bytes | None:
    """Of the value that the call begins with."""
    return None if (cell := call.cells.get(key)) is None else sha256(fingerprint(encoded(cell))).digest()


def stored_result(call: Call, result: Any) -> bytes | None:
    with suppress(UnsupportedValue):
        return call.execution.encoder.encode(result, "The tool's result", call)
    return None


@asynccontextmanager
async def on_record(call: Call, work: Work) -> AsyncIterator[None]:
    """Around the hooks."""
    from pydantic_ai.exceptions import ModelRetry, ToolFailed

    if undoer := call.execution.undoer:
        undoer.note_acted(call)
    if call.record and call.record.job:
        yield
        return
    journal, rest = call.execution.journal, work.rest
    found = [[write.key, _mark_of(call, write.key)] for write in rest.writes if write.is_update]
    done = rest.steering, [write.entry() for write in rest.writes], [*rest.read], found
    journal.append(JobChanged(call.id, pack([work.result if call.node.undo else None, *done])))
    try:
        await journal.commit()
        yield
    except BaseException as error:
        if not (isinstance(error, ModelRetry | ToolFailed) or call.execution.mailbox.cancel):  # Then nobody needs it.
            journal.append(JobChanged(call.id, pack([work.result, *done])))
        raise
