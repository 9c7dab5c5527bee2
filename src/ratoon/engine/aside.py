"""Runs one call outside the turn's tree, under a stand-in for its parent: an undo, or a replay that looks for one."""

import asyncio
from hashlib import sha256

from ratoon.asyncio_internals import start_task
from ratoon.engine.call import Call, Enclosure
from ratoon.engine.execution import Execution
from ratoon.engine.lifecycle import run_call
from ratoon.engine.runnable import CallSpec
from ratoon.ledger.recorded import Recorded

WAITS = "waits"
_CLEAN_UP = 5.0


class AsideParent(Call):
    """Has the place of a recorded call, and none of its children."""

    def __init__(self, execution: Execution, parent: Call | None, spec: CallSpec, record: Recorded) -> None:
        super().__init__(execution, parent, spec)
        self.id, self.start, self.enclosure, self._path = record.id, record.start, Enclosure(), record.path
        self._key = sha256(f"{execution.turn.salt} {record.id}".encode()).hexdigest()[:32]
        self.move("running")

    @property
    def path(self) -> str:
        return self._path


async def run_aside(parent: AsideParent, spec: CallSpec, record: Recorded | None) -> object:
    """Returns the call's outcome, its error, or `WAITS` if it can go no further by itself."""
    execution = parent.execution

    async def run() -> None:
        try:
            call = Call(execution, parent, spec)
            if record:
                call.match(record)
            execution.halt(await run_call(call))
        except BaseException as error:
            execution.halt(error)

    def stop_calls() -> None:
        if parent.children and parent.children.open:
            parent.stop("halted")

    parent.run_in(task := start_task(run()))
    parent.watch(lambda waiting: execution.halt(WAITS) if waiting else None)
    execution.on_halt(stop_calls)
    try:
        return await asyncio.shield(execution.ended)
    finally:
        execution.halt(asyncio.CancelledError())
        parent.move("halted")
        if not task.done():
            await asyncio.wait([task], timeout=_CLEAN_UP)
