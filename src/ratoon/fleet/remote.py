"""A call that runs on the workers of another queue.

There it is the root of a thread of its own, so it is recorded, retried and taken over as any thread is. Here a
stand-in starts that thread and waits. The commit that ends the thread also mails its result to the stand-in.
"""

import asyncio
from contextlib import suppress
from functools import partial
from time import time
from typing import Any

from ratoon.core import mail as m
from ratoon.core import records as r
from ratoon.core.errors import RatoonError, ThreadBusy
from ratoon.core.failures import error_of
from ratoon.core.records import Failure, Origin, Steering, literal
from ratoon.core.results import Usage
from ratoon.core.state import Write
from ratoon.core.values import decode, encode, unpack
from ratoon.nodes.base import BaseNode
from ratoon.runtime.call import Call, Runnable
from ratoon.runtime.owner import owning
from ratoon.runtime.reading import Reading
from ratoon.stores.protocol import Head

_IN_PLACE = 0.25
"""How long the caller waits before it lets its worker go, which the child may need."""
_LOOK_AGAIN = 50.0
"""In case the thread was deleted. It is under a minute, so that `wait` does not take the wait for a pause."""


def workflow_of(node: BaseNode[Any]) -> str:
    """The name under which a queued node's threads are listed and served."""
    return f"{node.name}@{node.queue}"


def elsewhere(node: Runnable) -> Runnable:
    return _Elsewhere(node) if isinstance(node, BaseNode) and node.queue else node


class _Elsewhere(Runnable):
    """Retries, timeouts and limits apply where the node runs, so this has none."""

    def __init__(self, node: BaseNode[Any]) -> None:
        self._node, self.name, self.binds, self.takes_input = node, node.name, node.binds, node.takes_input
        self.lays_input_over_state = node.lays_input_over_state

    async def start(self, call: Call) -> None:
        execution, mailbox, thread_id = call.execution, call.execution.mailbox, f"call-{call.key}"
        call.depends_on_outside()
        was_stopped = bool(call.past and call.past.cancelled)
        try:
            if was_stopped or not (call.past and call.past.wait == (None, thread_id)):
                await self._begin(call, thread_id)
                execution.journal.append((r.WAIT, time(), call.id, None, thread_id))
                if call.id not in mailbox.answers:
                    await mailbox.wait(call, call.id, execution.clock.now() + _IN_PLACE, pauses=False)
            while True:
                while call.id not in mailbox.answers:
                    if not await mailbox.wait(call, call.id, execution.clock.now() + _LOOK_AGAIN, pauses=True):
                        await self._begin(call, thread_id)
                number, item = mailbox.answers.pop(call.id)
                execution.journal.consume(number)
                if item[2] is not None:
                    break
                if not was_stopped:
                    raise RatoonError(f"The thread {thread_id!r}, which ran {call}, was cancelled.")
                was_stopped = False  # That was this call's own cancel, from before it was resumed.
                await self._begin(call, thread_id)
        except asyncio.CancelledError:
            if not execution.halted:
                await self._cancel(call, thread_id)
            raise
        self._take(call, *unpack(item[2], use_list=False))

    async def _begin(self, call: Call, thread_id: str) -> None:
        """Starts the thread, or has it tried again. It does nothing to one that is under way."""
        execution, committer = call.execution, call.execution.journal.committer
        await execution.journal.commit()  # The reply will name this call, so its id must be on record.
        with suppress(ThreadBusy):
            async with owning(committer, thread_id, workflow_of(self._node)) as journal:
                thread, number = journal.lease.thread, 1
                if thread.head.turn:
                    await execution.mailbox.fetch()
                    if call.id in execution.mailbox.answers or thread.status in ("running", "paused"):
                        return
                    history = (await Reading.of(committer, thread, thread.head.turn - 1)).history
                    journal.seq = journal.committed = history.seq
                    number = history.turns[-1].number + 1
                    origin = history.turns[-1].origin
                    if thread.status != "cancelled" and origin and origin.call == call.id:
                        journal.append((r.STATUS, time(), thread.head.turn, "running", None, None, None, None))
                        journal.summarise(thread.head._replace(status="running", wake_at=0.0))
                        return
                turn = journal.append(self._turn(call, number))
                journal.summarise(Head("running", turn, wake_at=0.0, seen=thread.posted))

    def _turn(self, call: Call, number: int) -> r.Record:
        cells, thread = call.cells, call.execution.journal.lease.thread
        keys = list(cells) if self._node.has_context else [key for key in self.binds if key in cells]
        state = [Write(key, cell.blob if isinstance(cell := cells[key], Write) else encode(cell.value)) for key in keys]
        above, names = call.parent, []
        while above and above.parent:
            names.append(above.node.name)
            above = above.parent
        reducers = [key for key, field in call.schema.fields.items() if field.reducer]
        assert call.parent and call.parent.children
        prefix, is_step = call.parent.children.prefix, call.via is not None
        home = call.execution.turn.origin
        names = [*(home.names if home else ()), *reversed(names)]
        thread_id = home.thread_id if home else thread.thread_id
        origin = Origin(thread.key, call.id, thread_id, prefix, call.run_id, call.branch, is_step, names, reducers)
        return r.TURN, time(), 0, number, call.key, workflow_of(self._node), call.input, literal(state), None, origin

    async def _cancel(self, call: Call, thread_id: str) -> None:
        committer = call.execution.journal.committer
        with suppress(RatoonError):
            if (thread := await committer.read(committer.store.find, thread_id)) and not thread.has_ended:
                await committer.submit(partial(committer.store.post, thread.key, [(m.CANCEL, thread.head.turn)], None))

    def _take(self, call: Call, usage: Any, failure: Any, output: bytes, steering: Any, writes: Any) -> None:
        if any(usage):
            call.execution.spend((r.USAGE, time(), call.id, *usage, None), Usage(*usage))
        if failure:
            raise error_of(Failure(*failure))
        for key, blob in writes:
            call.state()[key] = decode(blob)
        call.output, call.steering = output, steering and Steering(*steering)
