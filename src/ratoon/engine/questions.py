"""Questions. Each is a built-in child whose input is what is shown and whose output is the answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from time import time
from typing import TYPE_CHECKING, Any

from ratoon.engine.call import Call, RunAgain
from ratoon.engine.replay import ASK, REQUEST, children_of
from ratoon.engine.tasks import start_task
from ratoon.engine.waits import BuiltIn, call_built_in
from ratoon.errors import NodeTimeoutError, UsageError
from ratoon.ledger import records as r
from ratoon.ledger.history import Recorded
from ratoon.ledger.records import Request, Steering, literal
from ratoon.ledger.results import Question, moment
from ratoon.state.cells import compacted
from ratoon.values.codec import NONE, decode, encode, pack, unpack
from ratoon.values.fingerprint import brief, difference
from ratoon.values.sameness import same_value

if TYPE_CHECKING:
    from ratoon.engine.execution import Execution


EXPIRED = Steering(routes=("timeout",))


@dataclass(eq=False)
class Ask(BuiltIn):
    name: str
    request: Request
    changed: str | None = None
    timeout_after: float | None = None
    default: bytes | None = None
    path: str | None = None
    """What it is about, if that is not its parent."""

    def start(self, call: Call) -> Any:
        return call.execution.questions.wait(call, self)


def resume_inputs(past: Recorded | None) -> dict[str, Any]:
    """The latest answer to each RequestInput of a call."""
    answered = [each for each in past.children if each.name == REQUEST and each.asked and each.output] if past else []
    return {_interrupt_id(each): decode(each.output or NONE) for each in answered}


def _interrupt_id(record: Recorded) -> Any:
    assert record.asked and record.input
    given = decode(record.input)[2]
    return record.asked.id if given is None else given


class Questions:
    """The open questions of one execution."""

    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self.open = set(execution.turn.open)
        self.waiting: dict[int, Callable[[], Question]] = {}

    async def wait(self, call: Call, node: Ask) -> None:
        execution, mailbox = self._execution, self._execution.mailbox
        call.depends_on_outside()
        asked, until = call.past and call.past.asked, mailbox.deadline(call, node.timeout_after)
        question_id, changed = asked[:2] if asked else (self._new_id(call), node.changed or _changed(call))
        is_on_record = asked and call.id in self.open and asked[2:4] == node.request[1:]
        while True:
            if not is_on_record and call.id not in mailbox.answers:
                execution.journal.append((r.ASK, time(), call.id, question_id, changed, *node.request[1:], node.path))
                self.open.add(call.id)
                execution.summarise()
            self.waiting[call.id] = partial(_question, call, node, question_id, changed, until)
            try:
                while call.id not in mailbox.answers:
                    if not await mailbox.wait(call, call.id, until, pauses=True):
                        await mailbox.expire(call.id)
            finally:
                del self.waiting[call.id]
            number, (_, _, value, state) = mailbox.answers.pop(call.id)
            execution.journal.consume(number)
            try:
                for key, blob in state:
                    call.state()[key] = decode(blob)
                break
            except UsageError as error:  # It was checked without the code that says what fits.
                call.scope, is_on_record, changed = None, False, f"The last answer's state does not fit: {error}"
        self.close(call.id)
        if value is None and node.default is None:
            raise NodeTimeoutError(f"The question {question_id} at {call.parent} got no answer before its deadline.")
        call.output, call.steering = (node.default, EXPIRED) if value is None else (value, None)

    def close(self, call_id: int) -> None:
        if call_id in self.open:
            self.open.remove(call_id)
            self._execution.summarise()

    def listed(self) -> list[Question]:
        return [question() for _, question in sorted(self.waiting.items())]

    def reruns(self, call: Call) -> bool:
        """Whether the body is to run. If it ended by asking and is to stay ended, its result is put back instead."""
        if call.past is None or (hold := call.past.hold) is None:
            return True
        if call.node.rerun_on_resume:
            if any(each.name == REQUEST and each.end > hold.seq for each in call.past.children):
                return True
            replay = children_of(call).replay
            for record in call.past.children:
                if replay and record.name != REQUEST and record.id in replay.matcher.unclaimed:
                    replay.matcher.take(record)
        call.requests, call.writes, call.steering = hold.requests, hold.writes, hold.steering
        return False

    async def hold(self, call: Call) -> None:
        """Asks a body's RequestInputs, and makes the answer its output or has it run again."""
        hold = call.past and call.past.hold
        if not hold or call.requests is not hold.requests:
            record = (r.HOLD, time(), call.id, tuple(call.requests), literal(call.writes), call.steering)
            call.execution.journal.append(record)
        call.progress, call.scope = lambda: call.writes, None
        lanes = [start_task(call_built_in(call, Ask(REQUEST, each), each.shown)) for each in call.requests]
        try:
            until = asyncio.FIRST_COMPLETED if call.node.rerun_on_resume else asyncio.ALL_COMPLETED
            await asyncio.wait(lanes, return_when=until)
        finally:
            if call.node.rerun_on_resume or not all(lane.done() for lane in lanes):
                await children_of(call).stop(call.stopped or "failed")
        if call.node.rerun_on_resume:
            raise RunAgain
        if call.scope is not None:
            call.writes = compacted([*call.writes, *call.scope.writes()])
        if len(lanes) == 1:
            call.output = lanes[0].result()
        else:
            call.output = encode(resume_inputs(await self._execution.recorded(call.id)))

    def _new_id(self, call: Call) -> str:
        """The seq makes it unique. The letters keep an answer from fitting another thread by accident."""
        digest = sha256(f"{self._execution.turn.salt}{call.id}".encode()).digest()
        return f"q{call.id}" + "".join("abcdefghjkmnpqrstuvwxyz"[byte % 23] for byte in digest[:3])


def _question(call: Call, node: Ask, question_id: str, changed: str | None, until: float | None) -> Question:
    message, payload, *_ = decode(call.input)
    schema = decode(node.request.schema)
    return Question(question_id, node.path or str(call.parent), message, payload, schema, changed, moment(until))


def _changed(call: Call) -> str | None:
    """How a question differs from the one that it replaces, if it does replace one."""
    if (old := _replaced(call)) is None or old.input is None:
        return None
    before, after = decode(old.input, plain=True), decode(call.input, plain=True)
    changes = [f"The message was {brief(before[0])}"] if before[0] != after[0] else []
    old_payload, new = (pack(unpack(blob)[1]) for blob in (old.input, call.input))
    if not same_value(old_payload, new):
        changes.append(difference("The payload", old_payload, new))
    return ". ".join(changes) + "." if changes else None


def _replaced(call: Call) -> Recorded | None:
    asker = call.parent
    assert asker and asker.children and asker.parent and asker.parent.children
    if call.node.name not in (ASK, REQUEST):
        return None
    if replay := asker.children.replay:
        return replay.replaced.pop(call, None)
    # The asker may itself be new, in place of one that had another input and got no further than its question.
    siblings = asker.parent.children
    if siblings.replay is None or siblings.has_lanes:
        return None
    earlier = [each for each in siblings.replay.matcher.unclaimed.values() if each.name == asker.node.name]
    return next((q for each in earlier[-1:] for q in reversed(each.children) if q.name in (ASK, REQUEST)), None)
