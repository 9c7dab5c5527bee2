"""Questions. Each is a built-in child whose input is what is shown and whose output is the answer.

`ctx.ask` makes one at once. A `RequestInput` is asked after the body that gave it has ended.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

from ratoon.asyncio_internals import start_task
from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import outcome_of
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.engine.waits import deadline_of
from ratoon.errors import NodeTimeoutError, UsageError
from ratoon.ledger.matching import what_changed
from ratoon.ledger.recorded import REQUEST, Recorded, StandingRequest, question_of
from ratoon.ledger.records import Answered, Asked, Request, Requested, Steering
from ratoon.ledger.results import Question
from ratoon.ledger.writes import stored
from ratoon.values.codec import NONE, decode, encode
from ratoon.values.filling import with_lasting_defaults
from ratoon.values.fingerprint import brief, difference
from ratoon.values.packing import pack, unpack
from ratoon.values.sameness import same_value

_EXPIRED = Steering(routes=("timeout",))
_LIST_OF_FOUR = pack([None] * 4)[0]
"""How such a list begins. To decode it might mean to fetch a large payload."""


class RunAgain(Exception):
    """A node that is rerun on resume has an answer to find in `resume_inputs`."""


@dataclass(frozen=True)
class Ask:
    """The body of a question."""

    request: Request
    changed: str | None = None
    timeout: float | None = None
    default: bytes | None = None
    path: str | None = None
    """What it is about, if that is not its parent."""

    async def __call__(self, call: Call) -> Outcome:
        execution, writer, mailbox = call.execution, call.execution.writer, call.execution.mailbox
        call.depends_on(OUTSIDE)
        old, until = call.record and call.record.asked, deadline_of(call, self.timeout)
        question_id, changed = (old.id, old.changed) if old else (_new_id(call), self.changed or _changed(call))
        asked = Asked(call.id, question_id, changed, self.request.schema, self.request.type, self.path, self.request.to)
        is_on_record = old and call.id in writer.open_questions and old == asked._replace(path=old.path)
        if not is_on_record and (old or call.replaces):
            execution.wake_parked()
        while True:
            if not is_on_record and call.id not in mailbox.answers:
                writer.ask(asked)
            await _answered(call, asked, until)
            answer = mailbox.take_answer(call.id)
            if (
                old
                and asked.to not in (None, old.to)
                and answer.by is not None
                and answer.by == execution.turn.tags.user
            ):
                old = asked = asked._replace(
                    changed=f"It is addressed to {asked.to!r}, and the thread's user had answered."
                )
                continue
            try:
                writes = call.new_scope().rewritten(answer.state)
                break
            except UsageError as error:  # It was checked without the code that says what fits.
                asked, is_on_record = asked._replace(changed=f"The last answer's state does not fit: {error}"), False
        execution.writer.close_question(call.id)
        if answer.by is not None and answer.at is not None:
            execution.journal.append(Answered(call.id, answer.by, answer.at))
        if answer.value is not None:
            return Outcome(with_lasting_defaults(answer.value), None, writes)
        if self.default is None:
            raise NodeTimeoutError(f"The question {question_id} at {call.parent} got no answer before its deadline.")
        return Outcome(self.default, _EXPIRED)


async def _answered(call: Call, asked: Asked, until: float | None) -> None:
    execution = call.execution
    execution.show_question(call.id, partial(_shown, call, asked, until))
    try:
        while call.id not in execution.mailbox.answers:
            if not await execution.wait(call, call.id, until, pauses=True):
                await execution.mailbox.post_deadline(call.id)
                await execution.fetch_mail()
    finally:
        execution.show_question(call.id, None)


def _shown(call: Call, asked: Asked, until: float | None) -> Question:
    return question_of(asked, str(call.parent), decode(call.spec.input), until)


def _new_id(call: Call) -> str:
    """The seq makes it unique. The letters keep an answer from fitting another thread by accident."""
    digest = sha256(f"{call.execution.turn.salt}{call.id}".encode()).digest()
    return f"q{call.id}" + "".join("abcdefghjkmnpqrstuvwxyz"[byte % 23] for byte in digest[:3])


def _changed(call: Call) -> str | None:
    """How a question differs from the one that it replaces, if it does replace one."""
    if (old := call.replaces) is None or old.start.input is None:
        return None
    blobs = old.start.input, call.spec.input
    before, after = (decode(blob, plain=True)[0] for blob in blobs)
    changes = [f"The message was {brief(before)}"] if before != after else []
    old_payload, new_payload = (pack(unpack(blob)[1]) for blob in blobs)
    if not same_value(old_payload, new_payload):
        changes.append(difference("The payload", old_payload, new_payload))
    if not changes and (asker := next((each for each in [*call.ancestors()][::-1] if each.replaces), None)):
        assert asker.replaces is not None
        changes.append(
            f"{asker} is called anew: {what_changed(asker.replaces, asker.spec.start(0, 0), asker.spec.written)}"
        )
    return ". ".join(changes or ["It was asked in another way, or its answer was never read"]) + "."


def resume_inputs(record: Recorded | None) -> dict[str, Any]:
    """The latest answer to each RequestInput of a call."""
    answers = {}
    for each in record.children if record else ():
        if each.name == REQUEST and each.asked and each.output and each.start.input:
            interrupt_id = decode(each.start.input)[2]
            answers[each.asked.id if interrupt_id is None else interrupt_id] = decode(each.output)
    return answers


def _has_interrupt(shown: Iterable[bytes | None]) -> bool:
    """Whether one of these questions is a `NodeOutput.interrupt`, which has a fourth part to say so."""
    return any(blob and blob[0] == _LIST_OF_FOUR for blob in shown)


def _declares_rerun(call: Call) -> bool:
    node = call.spec.node
    return (node.on_error if call.attempt.error and node.on_error else node).rerun_on_resume


def _runs_again(call: Call, requests: Iterable[Request]) -> bool:
    return _declares_rerun(call) or _has_interrupt(each.shown for each in requests)


def rerun_if_interrupted(call: Call) -> None:
    """After a `NodeOutput.interrupt` the node is like one with `rerun_on_resume`."""
    asked = call.record.children if call.record and not call.node.rerun_on_resume else ()
    if asked and _has_interrupt(each.start.input for each in asked if each.name == REQUEST):
        call.run_as(replace(call.node, rerun_on_resume=True))


def standing_request(call: Call, record: Recorded) -> StandingRequest | None:
    """If the body ended with a RequestInput and is not to run again yet, what it left."""
    if (request := record.request) is None or not _runs_again(call, request.requests):
        return request
    if any(each.name == REQUEST and each.end > request.seq for each in record.children):
        return None
    if replay := call.open_children().replay:  # The body will not make its calls, so none of them is missed.
        for each in [each for each in replay.matcher.ahead() if each.name != REQUEST or each.output]:
            replay.matcher.take(each)
    return request


async def ask_requests(
    call: Call, standing: StandingRequest | None, run_call: Callable[[Call], Coroutine[Any, Any, Outcome]]
) -> Outcome:
    """Asks a body's RequestInputs, and makes the answers its output or has it run again."""
    execution, spec = call.execution, call.spec
    reruns = _runs_again(call, standing.requests if standing else call.draft.requests)
    if standing is None:
        ended, requests = outcome_of(call), call.draft.requests
        made = None if call.scope is None else call.scope.changes()
        changes = made.made if made else call.record.changes if call.record else ()
        execution.writer.note_classes(write.blob for write in ended.writes)
        places = made.places_of(ended.writes) if made else ()
        execution.journal.append(
            Requested(call.id, tuple(requests), stored(ended.writes), ended.steering, changes, ended.read, places)
        )
    else:
        uncarried = call.record.uncarried if reruns and call.record else None
        fresh = standing.writes if uncarried is None else uncarried
        ended, requests = Outcome(NONE, standing.steering, fresh, read=standing.read), standing.requests
    scope, cells = call.restart_scope(ended.writes), call.cells

    async def ask(request: Request) -> bytes:
        question = CallSpec(Runnable(REQUEST, Ask(request)), request.shown, cells, spec.schema, call.start.branch)
        answer = await run_call(Call(execution, call, question))
        scope.add(answer.writes)
        return answer.output

    lanes = [start_task(ask(each)) for each in requests]
    try:
        await asyncio.wait(lanes, return_when=asyncio.FIRST_COMPLETED if reruns else asyncio.ALL_COMPLETED)
    finally:
        if reruns or not all(lane.done() for lane in lanes):
            await call.open_children().stop("cancelled" if call.state == "cancelled" else "failed")
    if reruns:
        raise RunAgain
    output = lanes[0].result() if len(lanes) == 1 else encode(resume_inputs(await execution.recorded(call.id)))
    return Outcome(output, ended.steering, scope.writes(), read=ended.read)
