"""Whether a person must allow a tool call. That is decided once, since what it rests on may change before a resume.

The first child of the tool's call says what was decided: the question, or a mark that none was needed.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.child_calls import run_built_in
from ratoon.engine.outputs import request
from ratoon.engine.questions import Ask
from ratoon.engine.runnable import Runnable
from ratoon.ledger.recorded import ASK, Recorded
from ratoon.values.codec import decode


async def _nothing(call: Call) -> None:
    """That it is on record is all that it says."""


_NOT_NEEDED = Runnable("$allowed", _nothing)


async def may_run(call: Call, tool: str, arguments: Any, needed: bool | Callable[[], Any]) -> bool:
    """Asks if need be. The decision is committed by the time that this returns."""
    if call.record and call.record.children:
        is_needed, is_marked = is_confirmation(call.record.children[0], tool), is_marked_allowed(call)
    elif isinstance(needed, bool):
        is_needed, is_marked = needed, False
    else:
        decided = needed()
        is_needed, is_marked = bool(await decided if inspect.isawaitable(decided) else decided), True
    if is_needed:
        return await confirmed(call, tool, arguments)
    if is_marked:
        await mark_allowed(call)
    return True


async def mark_allowed(call: Call) -> None:
    await run_built_in(call, _NOT_NEEDED)


def is_marked_allowed(call: Call) -> bool:
    return bool(call.record and call.record.children and call.record.children[0].name == _NOT_NEEDED.name)


async def confirmed(call: Call, tool: str, arguments: Any) -> bool:
    """Not `ctx.ask`, which is refused to a plain function that has lost its `require_confirmation` since it asked."""
    question = Ask(request(call, [_message(tool), arguments], bool))
    return decode(await run_built_in(call, Runnable(ASK, question), question.request.shown)) is True


def is_confirmation(record: Recorded, tool: str) -> bool:
    shown = record.start.input
    return record.name == ASK and shown is not None and decode(shown, plain=True)[0] == _message(tool)


def _message(tool: str) -> str:
    return f"Allow the tool {tool}?"
