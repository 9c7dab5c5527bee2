"""The built-in children for time, chance and messages. Being calls, they are recorded and replay as any call does."""

import datetime as dt
from collections.abc import Sequence
from uuid import UUID

from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.outcome import Outcome
from ratoon.engine.runnable import Runnable
from ratoon.errors import NodeTimeoutError
from ratoon.ledger.mail import Message
from ratoon.ledger.records import Waiting
from ratoon.values.codec import decode
from ratoon.values.filling import with_lasting_defaults

_LINGER = 0.5
"""How long `receive` waits in place for a message that may be on its way, before it lets the run pause."""


def deadline_of(call: Call, timeout: float | None, topic: str | None = None) -> float | None:
    """Recorded the first time, so that a resume waits only for what is left. Every wait begins here."""
    for step in call.ancestors():
        if step.parent and step.parent.children and step.parent.children.graph:
            step.parent.children.graph.note_wait_in(step.id)
    if call.record and call.record.wait:
        return call.record.wait.until
    until = None if timeout is None else call.execution.clock.now() + timeout
    if until is not None or topic is not None:
        call.execution.journal.append(Waiting(call.id, until, topic))
    return until


async def _now(call: Call) -> dt.datetime:
    return dt.datetime.fromtimestamp(call.execution.clock.now(), dt.UTC)


async def _uuid(call: Call) -> UUID:
    call.depends_on(OUTSIDE)
    # The key is random for each turn, and stays the same even if a crash comes before this is recorded.
    return UUID(call.key, version=4)


NOW, NEW_UUID = Runnable("$now", _now), Runnable("$uuid", _uuid, has_context=True)


def sleep(seconds: float, name: str = "$sleep", longest_wait: float | None = None) -> Runnable:
    """Its length is no part of its identity: one with jitter, or up to a set time, would start over at each replay."""

    async def body(call: Call) -> None:
        until = deadline_of(call, seconds)
        await call.execution.wait(call, call.id, until, pauses=call.execution.pauses_for(until, longest_wait))

    return Runnable(name, body)


def _is_late(message: Message, until: float | None, call: Call) -> bool:
    """One that is here before the deadline is in time, however far ahead its sender's clock is."""
    if until is None or message.sent_at is None:
        return False
    return message.sent_at > until and call.execution.clock.now() >= until


class Receiver:
    """The bodies of `receive` and `poll`. Owns the messages that one of them took, in case they must go back."""

    def __init__(self, topic: str, timeout: float | None = None, default: bytes | None = None) -> None:
        self._topic, self._timeout, self._default = topic, timeout, default
        self._taken: Sequence[tuple[int, Message]] = ()

    async def receive(self, call: Call) -> Outcome:
        execution, mailbox, topic = call.execution, call.execution.mailbox, self._topic
        call.depends_on(OUTSIDE)
        until = deadline_of(call, self._timeout, topic)
        came_before = not (call.record and call.record.wait) and bool(mailbox.messages(topic))
        is_first_wait = until is None and not call.record and not mailbox.messages(topic)
        if is_first_wait and execution.settings.longest_wait is None:
            await execution.wait(call, topic, execution.clock.now() + _LINGER, pauses=False)
        while not mailbox.messages(topic):
            if not await execution.wait(call, topic, until, pauses=execution.pauses_for(until)):
                await execution.fetch_mail()
                break
        if (there := mailbox.messages(topic)) and (came_before or not _is_late(there[0][1], until, call)):
            self._taken = [(_, message)] = mailbox.take_messages(topic, 1)
            return Outcome(with_lasting_defaults(message.value))
        if self._default is None:
            raise NodeTimeoutError(f"{call.parent} got no message on {topic!r} within {self._timeout} seconds.")
        return Outcome(self._default)

    async def poll(self, call: Call) -> Outcome:
        execution = call.execution
        call.depends_on(OUTSIDE)
        await execution.fetch_mail()
        waiting = execution.mailbox.messages(self._topic)
        values = [decode(with_lasting_defaults(each.value)) for _, each in waiting]
        output = execution.encoder.encode(values, "The messages", call.parent)
        self._taken = execution.mailbox.take_messages(self._topic, len(waiting))
        return Outcome(output)

    def put_back(self, call: Call) -> None:
        """The call's result is recorded, but its caller has stopped waiting and goes on without it."""
        if self._taken:
            call.execution.mailbox.put_back(call.id, self._topic, self._taken)
