"""Keeps a tool from running again because `after_tool` did not finish, without storing what the hooks would hide.

That the tool has finished is committed before they start, as its call's `job`, which no event and no history shows.
Its result is added only if they fail or are stopped. So a kill while they run loses the result, but repeats nothing.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from ratoon.engine.call import Call
from ratoon.engine.outcome import Outcome
from ratoon.errors import UnsupportedValue
from ratoon.ledger.records import JobChanged, Steering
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
    result, steering, writes, read = unpack(call.record.job, use_list=False)
    rest = Outcome(steering=steering and Steering(*steering), writes=call.new_scope().rewritten(writes), read=read)
    return Work(result and shared(result), rest)


def stored_result(call: Call, result: Any) -> bytes | None:
    with suppress(UnsupportedValue):
        return call.execution.encoder.encode(result, "The tool's result", call)
    return None


@asynccontextmanager
async def on_record(call: Call, work: Work) -> AsyncIterator[None]:
    """Around the hooks."""
    from pydantic_ai.exceptions import ModelRetry, ToolFailed

    if call.record and call.record.job:
        yield
        return
    journal, rest = call.execution.journal, work.rest
    done = rest.steering, [write.entry() for write in rest.writes], [*rest.read]
    journal.append(JobChanged(call.id, pack([None, *done])))
    try:
        await journal.commit()
        yield
    except BaseException as error:
        if not (isinstance(error, ModelRetry | ToolFailed) or call.execution.mailbox.cancel):  # Then nobody needs it.
            journal.append(JobChanged(call.id, pack([work.result, *done])))
        raise
