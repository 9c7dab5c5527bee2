"""Ends a run whose code has left its recorded path, with what was passed over and the fix that fits."""

import asyncio
from typing import NoReturn

from ratoon.engine.execution import Execution
from ratoon.errors import ReplayDivergence
from ratoon.ledger.matching import Written, what_changed
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import CallStarted
from ratoon.values.codec import decode
from ratoon.values.fingerprint import brief

CHOICES = 'Resume with on_divergence="reuse" to take what was recorded, or "rerun" to run the new call.'


def diverge(execution: Execution, parent: object, call: CallStarted, rival: Recorded, written: Written) -> NoReturn:
    """The same child is called with something else."""
    fix = "Take times and ids from `await ctx.now()` and `await ctx.uuid()`, or make the value in a child."
    state = "has finished work" if rival.has_work else "has begun work"
    end_run(
        execution,
        f"{parent} calls {call.name!r} in a way that matches no record, while {rival.path} {state} that nothing "
        f"claims: {what_changed(rival, call, written)}. {fix if call.via is None else 'Restore the edges.'} {CHOICES}",
    )


def passed_over(execution: Execution, does: str, record: Recorded, call: CallStarted | None = None) -> NoReturn:
    """The parent makes some other call, or ends."""
    if record.start.via is not None or (call and call.via is not None):
        fix = "Restore the edges that led there until such threads have ended."
    elif call and call.name == record.name and call.name[0] != "$":
        fix = "If that is the same call, give it the same run_id each time, as from `await ctx.uuid()`."
    else:
        fix = (
            "If a condition has changed, make it rest on a recorded value, such as a child's result. If a deploy adds "
            'or drops a step, put that under `if await ctx.patched("name"):`.'
        )
    if call and call.name[0] != "$" and not record.built_in and call.name != record.name:
        fix += f' If the child was renamed, keep its name: `node(..., name="{record.name}")`.'
    end_run(
        execution,
        f"{does}, and so passes over {_described(record)}. {fix} To go on all the same, resume with "
        'on_divergence="rerun".',
    )


def _described(record: Recorded) -> str:
    if record.asked and record.start.input:
        return f"the answer to the question {brief(decode(record.start.input, plain=True)[0])} at {record.asker}"
    if record.built_in:
        return f"the message that {record.parent and record.parent.path} received"
    if record.has_work or record.handled:
        return f"{record.path}, which {'failed' if record.failure else 'has finished work'}"
    return f"{record.path}, which {'has an answer' if record.children else 'was under way and may have acted'}"


def end_run(execution: Execution, message: str) -> NoReturn:
    """A divergence ends the run from above, so that no node can catch it."""
    execution.halt(ReplayDivergence(f"{message} Nothing is lost."))
    raise asyncio.CancelledError
