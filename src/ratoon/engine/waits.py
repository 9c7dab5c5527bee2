"""The children that record time, chance and messages. Being calls, they replay as any call does."""

import asyncio
import datetime as dt
from collections.abc import Sequence
from uuid import UUID

from ratoon.engine.call import Call, Runnable
from ratoon.engine.lifecycle import run_call
from ratoon.engine.replay import children_of
from ratoon.errors import NodeTimeoutError
from ratoon.values.codec import NONE, decode

LINGER = 0.5
"""How long `receive` waits in place for a message that may be on its way, before it lets the run pause."""


class BuiltIn(Runnable):
    has_context = False


async def call_built_in(parent: Call, node: Runnable, blob: bytes = NONE, seen: int = 0) -> bytes:
    """The encoded output. State that came with an answer becomes the parent's."""
    call = Call(parent.execution, parent, node, blob, parent.current_cells(), parent.schema, parent.branch)
    call.seen = seen
    try:
        call = await run_call(call, children_of(parent))
    except asyncio.CancelledError:
        # Its result is recorded, but the caller has stopped waiting and goes on without it.
        if isinstance(node, Collector) and node.taken and not parent.stopped:
            call.execution.mailbox.put_back(call, decode(blob), node.taken)
        raise
    if call.writes:
        parent.state().receive(parent.state().clock, call.writes)
    return call.output or NONE


class Now(BuiltIn):
    name = "$now"

    async def start(self, call: Call) -> dt.datetime:
        return dt.datetime.fromtimestamp(call.execution.clock.now(), dt.UTC)


class Uuid(Runnable):
    name = "$uuid"

    async def start(self, call: Call) -> UUID:
        # The key is random for each turn, and stays the same even if a crash comes before this is recorded.
        return UUID(call.key, version=4)


class Sleep(BuiltIn):
    """Its length is no part of its identity: one with jitter, or up to a set time, would start over at each replay."""

    def __init__(self, seconds: float, name: str = "$sleep", in_place: float | None = None) -> None:
        self.name, self._seconds, self._in_place = name, seconds, in_place

    async def start(self, call: Call) -> None:
        execution = call.execution
        until = execution.mailbox.deadline(call, self._seconds)
        await execution.mailbox.wait(call, call.id, until, pauses=execution.pauses_for(until, self._in_place))


class Collector(BuiltIn):
    taken: Sequence[tuple[int, bytes]] = ()

    def take(self, call: Call, messages: Sequence[tuple[int, bytes]]) -> None:
        self.taken = messages
        call.execution.journal.consume(*(number for number, _ in messages))


class Receive(Collector):
    name = "$receive"

    def __init__(self, topic: str, timeout: float | None, default: bytes | None) -> None:
        self._topic, self._timeout, self._default = topic, timeout, default

    async def start(self, call: Call) -> None:
        execution, mailbox, topic = call.execution, call.execution.mailbox, self._topic
        call.depends_on_outside()
        until = mailbox.deadline(call, self._timeout, topic)
        if until is None and not mailbox.messages.get(topic) and not call.past and execution.in_place > 1e9:
            await mailbox.wait(call, topic, execution.clock.now() + LINGER, pauses=False)
        while not mailbox.messages.get(topic):
            if not await mailbox.wait(call, topic, until, pauses=execution.pauses_for(until)):
                await mailbox.fetch()
                break
        if waiting := mailbox.messages.get(topic):
            self.take(call, [waiting.popleft()])
            call.output = self.taken[0][1]
        elif self._default is None:
            raise NodeTimeoutError(f"{call.parent} got no message on {topic!r} within {self._timeout} seconds.")
        else:
            call.output = self._default


class Poll(Collector):
    name = "$poll"

    async def start(self, call: Call) -> None:
        execution = call.execution
        call.depends_on_outside()
        await execution.mailbox.fetch()
        waiting = execution.mailbox.messages.get(topic := decode(call.input), ())
        call.output = execution.encoder.encode([decode(blob) for _, blob in waiting], "The messages", call.parent)
        self.take(call, list(execution.mailbox.messages.pop(topic, ())))
