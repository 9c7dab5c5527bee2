"""A call that runs on the workers of another queue.

There it is the root of a thread of its own, its errand, so it is recorded, retried and taken over as any thread is.
Here a stand-in starts that thread and waits. The commit that ends the thread also mails its result to the stand-in.
"""

import asyncio
from contextlib import suppress
from time import time
from typing import Any, NamedTuple

from ratoon.engine.call import Call, Runnable
from ratoon.engine.cancelling import withdraw
from ratoon.errors import RatoonError
from ratoon.ledger import mail as m
from ratoon.ledger import records as r
from ratoon.ledger.failures import error_of
from ratoon.ledger.records import Failure, Steering
from ratoon.ledger.results import Usage
from ratoon.nodes.base import BaseNode
from ratoon.state.cells import Write
from ratoon.values.codec import decode, unpack
from ratoon.workers.remote_threads import errand_of, keep_time, send_off

_IN_PLACE = 0.25
"""How long the caller waits before it lets its worker go, which the child may need."""
_LOOK_AGAIN = 50.0
"""In case the errand was deleted. It is under a minute, so that `wait` does not take the wait for a pause."""


class _Reply(NamedTuple):
    usage: Any
    failure: Any
    output: bytes
    steering: Any
    writes: Any
    overdue: bool = False
    """Whether it failed for want of a worker, and so without its retries and its `on_error`."""


def workflow_of(node: BaseNode[Any]) -> str:
    """The name under which a queued node's threads are listed and served."""
    return f"{node.name}@{node.queue}"


def elsewhere(node: Runnable) -> Runnable:
    return _Elsewhere(node) if isinstance(node, BaseNode) and node.queue else node


class _Elsewhere(Runnable):
    """Retries, timeouts and limits apply where the node runs, so this retries or recovers only if it got no worker."""

    def __init__(self, node: BaseNode[Any], *, recovers: bool = True) -> None:
        self._node, self.name, self.binds, self.takes_input = node, node.name, node.binds, node.takes_input
        self.lays_input_over_state = node.lays_input_over_state
        if recovers:
            self.retry_config, self.on_error = node.retry_config, node.on_error

    async def start(self, call: Call) -> None:
        execution, past, head = call.execution, call.past, call.execution.journal.lease.thread.head
        call.depends_on_outside()
        call.node, now = _Elsewhere(self._node, recovers=False), execution.clock.now()
        try:
            if not (past and past.wait) or past.cancelled or past.failure:
                look_at = await self._begin(call)
            elif head.status == "running" or (head.wake_at or 0) <= now or call.attempt > 1:
                look_at = await self._send(call)  # After a crash, or when it is time to look again.
            elif self._node.timeout is None:  # Not for every reply to another call.
                look_at = now + _LOOK_AGAIN
            else:
                look_at = min(now + _LOOK_AGAIN, head.wake_at or now)
            reply = await self._reply(call, look_at)
        except asyncio.CancelledError:
            if not execution.halted:
                with suppress(RatoonError):
                    await withdraw(execution.journal.committer, errand_of(call))
            raise
        # The reply stays in the mail until it has been read, in case only another worker's code can do that.
        for key, blob, *adds in reply.writes:
            if any(adds):
                call.schema.adder(Write(key, blob, True, call.path))
        writes = [(key, decode(blob)) for key, blob, *_ in reply.writes]
        _collect(call)
        if any(reply.usage):
            execution.spend((r.USAGE, time(), call.id, *reply.usage, None), Usage(*reply.usage))
        if reply.failure:
            call.node = self if reply.overdue else call.node
            raise error_of(Failure(*reply.failure))
        for key, value in writes:
            call.state()[key] = value
        call.output, call.steering = reply.output, reply.steering and Steering(*reply.steering)

    async def _begin(self, call: Call) -> float:
        execution, mailbox = call.execution, call.execution.mailbox
        if call.id in mailbox.answers and not _succeeded(mailbox.answers[call.id][1][2]):
            _collect(call)  # It is about the try before, which ended after this call had stopped.
        # On record first, so that a cancel finds the errand.
        execution.journal.append((r.WAIT, time(), call.id, None, errand_of(call)))
        look_at = await self._send(call)
        if call.id not in mailbox.answers:
            await mailbox.wait(call, call.id, min(look_at, execution.clock.now() + _IN_PLACE), pauses=False)
        return look_at

    async def _reply(self, call: Call, look_at: float) -> _Reply:
        mailbox = call.execution.mailbox
        while True:
            if call.id in mailbox.answers or await mailbox.wait(call, call.id, look_at, pauses=True):
                if value := mailbox.answers[call.id][1][2]:
                    return _Reply(*unpack(value, use_list=False))
                if _collect(call) != m.WITHDRAWN:
                    raise RatoonError(f"The thread {errand_of(call)!r}, which ran {call}, was cancelled.")
            look_at = await self._send(call)

    async def _send(self, call: Call) -> float:
        """Returns when to look after the call again."""
        left, timeout = None, self._node.timeout
        if call.id not in call.execution.mailbox.answers:
            keys = list(call.cells) if self._node.has_context else [key for key in self.binds if key in call.cells]
            await send_off(call, workflow_of(self._node), keys)
            left = None if timeout is None else await keep_time(call, timeout)
        return call.execution.clock.now() + min(left or _LOOK_AGAIN, _LOOK_AGAIN)


def _collect(call: Call) -> bytes | None:
    number, item = call.execution.mailbox.answers.pop(call.id)
    call.execution.journal.consume(number)
    value: bytes | None = item[2]
    return value


def _succeeded(value: bytes | None) -> bool:
    return value is not None and value != m.WITHDRAWN and not _Reply(*unpack(value)).failure
