"""In a wide fan-out, a child that only waits for one answer does not run again when another child gets its own.

The pause *parks* such a child: it records the question and the child's writes so far, which is all that running it
again would find out. Its record is still claimed, so nothing is passed over. It runs once it has an answer, and only
then is its question compared with the one that was shown.
"""

import asyncio
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from types import FrameType

from ratoon.asyncio_internals import Task, awaits_of
from ratoon.engine.bytecode import is_in_try_or_with
from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.questions import Ask
from ratoon.ledger.recorded import REQUEST, Recorded
from ratoon.ledger.records import Parked
from ratoon.ledger.writes import stored

_WIDE = 100
"""Fewer children than this replay in a few milliseconds, and then show a changed question at once."""
_MOST_BYTES, _POINTER_BYTES = 4096, 16
_ENGINE = ("ratoon.engine.", "ratoon.nodes.", "ratoon.asyncio_internals", "asyncio.tasks")


def park_below(top: Call) -> None:
    """At a pause, while the calls still stand where they wait."""
    parents = [top]
    for parent in parents:
        children = parent.children.open if parent.children else {}
        for child in children:
            if child.children and len(children) >= _WIDE and (question := _only_question(child)):
                _park(child, question)
            elif child.children:
                parents.append(child)


def _park(call: Call, question: Call) -> None:
    """Unless it has written much: one that asks in a loop would store all of that again in every round."""
    writes = call.writes_so_far()
    if sum(_POINTER_BYTES if write.ref else _POINTER_BYTES + len(write.blob) for write in writes) <= _MOST_BYTES:
        call.execution.journal.append(Parked(call.id, question.id, stored(writes)))


def _only_question(call: Call) -> Call | None:
    """None if it waits for more, or if its code could tell that it is not running."""
    chain = [call]
    while (children := chain[-1].children) and len(children.open) == 1:
        chain += children.open
    if not isinstance(chain[-1].node.start, Ask) or not all(_awaits_directly(*pair) for pair in pairwise(chain)):
        return None
    # A `try` may act on a cancel, and a `with` may hold a lock or a timeout.
    frames = (frame for task in {each.task for each in chain} for frame in _bodies_in(task))
    return None if any(is_in_try_or_with(frame.f_code, frame.f_lasti) for frame in frames) else chain[-1]


def _awaits_directly(parent: Call, child: Call) -> bool:
    return child.task is parent.task or child.node.name == REQUEST or bool(parent.children and parent.children.graph)


def _bodies_in(task: Task) -> Iterator[FrameType]:
    """The task's outermost frames are the lane's own, which runs in any case."""
    frames = dropwhile(_is_foreign, (frame for _, frame in awaits_of(task)))
    return filter(_is_foreign, frames)


def _is_foreign(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(_ENGINE)


def parked_at(call: Call) -> Recorded | None:
    """The question, if the call is parked and nothing has happened to it."""
    execution, parked = call.execution, call.record and call.record.parked
    if not (parked and execution.keeps_parked):
        return None
    return None if parked.question in execution.mailbox.answers else execution.turn.open.get(parked.question)


def _withdraw(call: Call, question: Recorded) -> None:
    """Records what the calls below a parked one would have, had they been running when it was cancelled."""
    execution, below = call.execution, question
    while below.id != call.id and not execution.halted:
        if call.state == "cancelled" or not below.built_in:
            execution.writer.withdraw(below.id)
        assert below.parent is not None
        below = below.parent


async def stay_parked(call: Call, question: Recorded) -> None:
    """Waits in the question's place, until its answer or its deadline comes."""
    execution = call.execution
    call.depends_on(OUTSIDE)
    execution.show_question(question.id, question.question)
    try:
        await execution.wait(call, question.id, question.wait and question.wait.until, pauses=True)
    except asyncio.CancelledError:
        if not execution.is_shutting_down():
            call.move("cancelled")
            _withdraw(call, question)
        raise
    finally:
        execution.show_question(question.id, None)
