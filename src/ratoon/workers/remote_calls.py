"""A call that runs on the workers of another queue.

There it is the root of a thread of its own, so it is recorded, retried and taken over as any thread is.
Here a stand-in starts that thread and waits. The commit that ends the thread also mails its result to the stand-in.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from time import time
from typing import Any

from ratoon.agents.remote_chats import note_chat_elsewhere
from ratoon.engine.bytecode import facts_about
from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.cancelling import withdraw
from ratoon.engine.divergence import CHOICES, end_run
from ratoon.engine.lifecycle import FinalError
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import reads_to_keep
from ratoon.engine.runnable import Runnable
from ratoon.engine.writer import TurnWriter
from ratoon.errors import NodeTimeoutError, RatoonError, ThreadBusy, ThreadNotFound
from ratoon.ledger.failures import error_of, failure_of
from ratoon.ledger.history import History
from ratoon.ledger.mail import WITHDRAWN, Reply
from ratoon.ledger.records import Failure, Origin, StateRead, Steering, TurnStarted, Waiting
from ratoon.ledger.results import read_usage, stored_usage
from ratoon.ledger.writes import ARGUMENTS, Write, stored
from ratoon.nodes.base import BaseNode, policies_of, timeout_of
from ratoon.state.cells import encoded, is_only_input
from ratoon.stores.journal import Journal, owning
from ratoon.stores.protocol import Head, ThreadInfo
from ratoon.values.classes.label_search import labels_in_large
from ratoon.values.codec import NONE, decode
from ratoon.values.filling import with_lasting_defaults
from ratoon.values.fingerprint import difference
from ratoon.values.large import shared
from ratoon.values.packing import unpack
from ratoon.values.sameness import bound_mark, same_value

_IN_PLACE = 0.25
"""How long the caller waits before it lets its worker go, which the child may need."""
_LOOK_AGAIN = 50.0
"""In case its thread was deleted. It is under a minute, so that `wait` does not take the wait for a pause."""
_SHORTEST_WATCH = 1.0


def workflow_of(node: BaseNode[Any]) -> str:
    """The name under which a queued node's threads are listed and served."""
    return f"{node.name}@{policies_of(node).queue}"


def on_its_queue(node: Runnable) -> Runnable:
    """Retries, timeouts and limits apply where the node runs. The stand-in recovers only from lack of a worker."""
    if not node.queue:
        return node
    return replace(
        node, start=lambda call: RemoteCall(node, call).run(), rerun_on_resume=False, has_context=True,
        outer_policies=(), inner_policies=(), span=None, queue=None,
    )  # fmt: skip


class RemoteCall:
    """One attempt of the stand-in."""

    def __init__(self, node: Runnable, call: Call) -> None:
        self._node, self._call, self._timeout = node, call, timeout_of(node.source)
        self._execution, self._mailbox = call.execution, call.execution.mailbox

    async def run(self) -> Outcome:
        call, execution = self._call, self._execution
        call.depends_on(OUTSIDE)
        try:
            reply = await self._reply(await self._begin())
            # The reply stays in the mail until it has been read, in case only another worker's code can do that.
            for key, blob, *rest in reply.writes:
                if any(rest[:1]):
                    call.spec.schema.adder(Write(key, blob, True, call.path))
                decode(blob)
            await self._record_reads(reply)
        except asyncio.CancelledError:
            if not execution.halted:
                with suppress(RatoonError):
                    await withdraw(execution.committer, _remote_thread_id(call))
            raise
        except RatoonError as error:
            raise FinalError from error
        self._mailbox.take_answer(call.id)
        execution.spend(call.id, read_usage(reply.usage), None)
        if reply.failure:
            failed = error_of(Failure(*reply.failure))
            if reply.overdue:
                raise failed
            raise FinalError from failed
        steering = reply.steering and Steering(*reply.steering)
        # There a mapping input looked like state.
        read = reads_to_keep(call, (key for key in reply.read if not is_only_input(call.cells.get(key))))
        output = with_lasting_defaults(reply.output or NONE)
        execution.memory.take_over(reply.touched, call.path)
        return Outcome(output, steering, call.new_scope().rewritten(reply.writes, is_use_noted=True), read=read)

    async def _record_reads(self, reply: Reply) -> None:
        """What it read of its caller's own writes is a part of its identity, as for a call that runs in place."""
        call, execution = self._call, self._execution
        keys = [*reply.read, *(write.key for write in map(Write.read, reply.writes) if write.is_update)]
        if reply.failure and (code := getattr(getattr(self._node.source, "func", None), "__code__", None)):
            # A failure does not say what it had read, so the keys that its code names stand for that.
            keys = sorted(key for key in facts_about(code).words if key in call.cells)
        own = [key for key in keys if key in call.spec.written]
        if own and call.start.seen != call.spec.seen and execution.on_divergence != "reuse":
            sent = await _state_sent(call)
            if old := [key for key in own if key in sent and not same_value(sent[key], encoded(call.cells[key]))]:
                execution.journal.append(StateRead(call.id, tuple((key, bound_mark(sent[key], None)) for key in old)))
                change = difference(f"state[{old[0]!r}]", sent[old[0]], encoded(call.cells[old[0]]))
                end_run(execution, f"{call} has run on its queue with other state than it has now: {change}. {CHOICES}")
        call.depends_on(*keys)

    async def _begin(self) -> float:
        """Returns when to look after the call again."""
        call, execution, record = self._call, self._execution, self._call.record
        head, now = execution.journal.thread.head, execution.clock.now()
        if record and record.wait and not record.cancelled and not record.failure:
            if head.status == "running" or (head.wake_at or 0) <= now or call.attempt.number > 1:
                return await self._send()  # After a crash, or when it is time to. Not for each reply to another call.
            return now + _LOOK_AGAIN if self._timeout is None else min(now + _LOOK_AGAIN, head.wake_at or now)
        if (early := self._mailbox.answers.get(call.id)) and (not early.value or _read(early.value).failure):
            self._mailbox.take_answer(call.id)  # It is about the try before, which ended after this call had stopped.
        note_chat_elsewhere(call, self._node.source, _remote_thread_id(call))
        execution.journal.append(Waiting(call.id, None, _remote_thread_id(call)))
        look_at = await self._send()
        if call.id not in self._mailbox.answers:
            await execution.wait(call, call.id, min(look_at, execution.clock.now() + _IN_PLACE), pauses=False)
        return look_at

    async def _reply(self, look_at: float) -> Reply:
        call, mailbox = self._call, self._mailbox
        while True:
            if call.id in mailbox.answers or await self._execution.wait(call, call.id, look_at, pauses=True):
                if value := mailbox.answers[call.id].value:
                    return _read(value)
                if mailbox.take_answer(call.id).value != WITHDRAWN:
                    raise RatoonError(f"The thread {_remote_thread_id(call)!r}, which ran {call}, was cancelled.")
            look_at = await self._send()

    async def _send(self) -> float:
        call, node, left = self._call, self._node, None
        if call.id not in self._mailbox.answers:
            keys = list(call.cells) if node.has_context else [k for k in (*node.binds, ARGUMENTS) if k in call.cells]
            await _dispatch(call, workflow_of(node.source), keys)
            left = None if self._timeout is None else await _keep_time(call, self._timeout)
        return self._execution.clock.now() + min(left or _LOOK_AGAIN, _LOOK_AGAIN)


def _read(value: bytes) -> Reply:
    reply = Reply(*unpack(value, use_list=False))
    return reply._replace(output=reply.output and shared(reply.output))


def _remote_thread_id(call: Call) -> str:
    return f"call-{call.key}"


async def _state_sent(call: Call) -> dict[str, bytes]:
    committer = call.execution.committer
    if (thread := await committer.read(committer.store.find, _remote_thread_id(call))) is None:
        return {}
    turn = History(0, await committer.read(committer.store.read, thread.key, 0)).turns[-1]
    return {write.key: write.blob for write in turn.writes}


async def _dispatch(call: Call, workflow: str, keys: list[str]) -> None:
    """Starts the thread with these state keys, or has it tried again. It does nothing to one that is under way."""
    execution, committer = call.execution, call.execution.committer
    await execution.journal.commit()  # The reply will name this call, so its id must be on record.
    if (known := await committer.read(committer.store.find, _remote_thread_id(call))) and known.is_under_way:
        return  # Owning it would only queue it a second time.
    with suppress(ThreadBusy):
        async with owning(committer, _remote_thread_id(call), workflow) as journal:
            thread, origin, number = journal.thread, _origin(call), 1
            if thread.head.turn:
                await execution.fetch_mail()
                if call.id in execution.mailbox.answers or thread.is_under_way:
                    return
                last = (writer := await TurnWriter.of(journal)).turn
                if last.origin and (last.origin.key, last.origin.call) == (origin.key, origin.call):
                    # The same turn, even if it was cancelled, so that what it has finished stays finished.
                    writer.hand_to_worker()
                    return
                number = last.number + 1
            cells = call.cells
            state = [Write(k, encoded(cells[k])) for k in keys]
            spent = stored_usage(execution.writer.thread_usage)
            labels = [
                *execution.writer.class_labels | labels_in_large([call.spec.input, *(each.blob for each in state)])
            ]
            turn = journal.append(
                TurnStarted(
                    0,
                    number,
                    call.key,
                    workflow,
                    call.spec.input,
                    stored(state),
                    None,
                    origin,
                    None,
                    labels,
                    spent,
                    execution.turn.tags,
                    execution.turn.own_keys,
                )
            )
            journal.tag(execution.turn.tags)
            journal.summarise(Head("running", turn, wake_at=0.0, seen=thread.posted, caller=origin.key))


async def _keep_time(call: Call, timeout: float) -> float | None:
    """Ends the thread if it has waited for a worker that long. Returns the seconds until that may next be so."""
    committer = call.execution.committer
    if not ((thread := await committer.read(committer.store.find, _remote_thread_id(call))) and thread.is_under_way):
        return None
    if thread.is_handed_on and (left := timeout - waited(thread)) > 0:
        return left
    if thread.status_at(time()) != "running":
        return None
    with suppress(ThreadBusy, ThreadNotFound):  # The worker that has it keeps the time.
        async with owning(committer, _remote_thread_id(call)) as journal:
            if not await end_if_overdue(journal, timeout) and journal.thread.status_at(time()) == "running":
                journal.summarise(journal.head._replace(wake_at=0.0))  # It lost its worker, or woke: count from now.
    return max(timeout, _SHORTEST_WATCH)


def _origin(call: Call) -> Origin:
    assert call.parent and call.parent.children
    thread, home = call.execution.journal.thread, call.execution.turn.origin
    names = [above.node.name for above in call.ancestors()]
    return Origin(
        key=thread.key,
        call=call.id,
        thread_id=home.thread_id if home else thread.thread_id,
        prefix=call.parent.children.prefix,
        run_id=call.start.run_id,
        branch=call.start.branch,
        is_step=call.spec.via is not None,
        names=[*(home.names if home else ()), *reversed(names)],
        reducers=[key for key, field in call.spec.schema.fields.items() if field.reducer],
        upstream=call.spec.upstream if call.spec.input == NONE else None,
        invocation_id=call.execution.turn.invocation_id,
    )


def waited(thread: ThreadInfo) -> float:
    """For how many seconds a queued call has been waiting for a worker."""
    return max(time() - thread.updated_at, 0.0) if thread.head.caller and thread.is_handed_on else 0.0


async def end_if_overdue(journal: Journal, timeout: float | None) -> bool:
    """Ends a call whose `timeout` ran out in the queue. Its caller does that, or else a worker that comes too late."""
    thread = journal.thread
    if timeout is None or not 0 < waited(thread) >= timeout:
        return False
    writer = await TurnWriter.of(journal)
    origin = writer.turn.origin
    assert origin
    path = f"{origin.prefix}{thread.workflow.partition('@')[0]}@{origin.run_id}"
    error = NodeTimeoutError(
        f"{path} did not finish within its timeout of {timeout} seconds: it was still waiting for {thread.waits_for}"
    )
    writer.fail(failure_of(error, path), overdue=True)
    return True
