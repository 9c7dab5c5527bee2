"""Whether a person must allow a tool call. That is decided once, since what it rests on may change before a resume.

The first child of the tool's call says what was decided: the question, or a mark that none was needed.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from ratoon.agents.arguments import Arguments
from ratoon.agents.schemas import checkable
from ratoon.engine.call import Call
from ratoon.engine.child_calls import run_built_in
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import is_role, request
from ratoon.engine.questions import Ask
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.errors import UsageError
from ratoon.ledger.conversation import DECIDED
from ratoon.ledger.history import History
from ratoon.ledger.recorded import ASK, Recorded
from ratoon.values.codec import NONE, decode
from ratoon.values.conversion import Unfit

REFUSED = "The person who was asked refused this tool call, so it did not run."
"""Not "the user", who would be told that they refused what a manager did."""
_READDRESSED = "It was approved before it was addressed to this role."


@dataclass(frozen=True)
class Decision:
    """A person's answer."""

    approved: bool
    arguments: dict[str, Any] | None = None
    """Those that are to run in place of the ones shown."""
    reason: str | None = None

    @classmethod
    def of(cls, answer: Any, shown: Any) -> "Decision":
        if not isinstance(answer, dict):
            return cls(answer is True)
        edited = answer.get("arguments") if answer["approved"] else None
        return cls(answer["approved"], None if edited == shown else edited, answer.get("reason"))


def arguments_after(decision: Decision | None, asked_about: Any) -> Any:
    """Those that are to run."""
    return asked_about if decision is None or decision.arguments is None else decision.arguments


def checked_role(owner: str, to: Any) -> str | None:
    if to is not None and not is_role(to):
        raise UsageError(f'`to` of {owner!r} is the name of one role, such as "managers", not {to!r}.')
    return cast(str | None, to)


class _Confirm(Ask):
    async def __call__(self, call: Call) -> Outcome:
        """A question that was asked as a plain yes or no stays so, or it would be asked anew."""
        if (old := call.record and call.record.asked) and old.type != NONE:
            return await Ask(self.request._replace(schema=old.schema, type=old.type))(call)
        return await Ask.__call__(self, call)


async def _nothing(call: Call) -> None:
    """That it is on record is all that it says."""


_NOT_NEEDED = Runnable("$allowed", _nothing)


async def must_ask(call: Call, tool: str, needed: bool | Callable[[], Any]) -> bool:
    """If a function says no, that is committed by the time that this returns."""
    if call.record and call.record.children:
        is_needed, is_marked = is_confirmation(call.record.children[0], tool), is_marked_allowed(call)
    elif isinstance(needed, bool):
        is_needed, is_marked = needed, False
    else:
        decided = needed()
        is_needed, is_marked = bool(await decided if inspect.isawaitable(decided) else decided), True
    if is_marked and not is_needed:
        await mark_allowed(call)
    return is_needed


async def mark_allowed(call: Call) -> None:
    await run_built_in(call, _NOT_NEEDED)


def is_marked_allowed(call: Call) -> bool:
    return bool(call.record and call.record.children and call.record.children[0].name == _NOT_NEEDED.name)


async def confirmed(
    call: Call, tool: str, shown: Any, takes: Arguments, to: str | None, has_begun: bool, original: Any = None
) -> Decision:
    """Not `ctx.ask`, which is refused to a plain function that has lost its `require_confirmation` since it asked.

    An approval that was not given as `to` counts only if the tool `has_begun` to work on it. `original` is what is
    shown, with all that its class hides.
    """
    question = _Confirm(request(call, [confirmation_message(tool), shown], _answers(takes), to))
    while True:
        old, put = _next_on_record(call, question), question
        if old and old.asked and (old.output is not None or old.id in call.execution.mailbox.answers):
            put = replace(question, request=question.request._replace(to=old.asked.to))  # As it was answered.
        decision = Decision.of(decode(await run_built_in(call, Runnable(ASK, put), put.request.shown)), shown)
        following = _next_on_record(call, question)
        was_readdressed = following and following.asked and following.asked.changed == _READDRESSED
        if decision.approved and (was_readdressed or (to not in (None, put.request.to) and not has_begun)):
            question = replace(question, changed=_READDRESSED)
            continue
        try:
            if decision.arguments is not None:
                takes.edited(decision.arguments, original)
            return decision
        except Unfit as error:  # A JSON Schema knows nothing of the tool's own validators.
            question = replace(question, changed=f"The last answer's arguments do not fit: {error}.")


def _next_on_record(call: Call, question: Ask) -> Recorded | None:
    if not (call.record and (replay := call.open_children().replay)):
        return None
    spec = CallSpec(Runnable(ASK, question), question.request.shown, call.cells, call.spec.schema, call.start.branch)
    return replay.matcher.expects(spec.start(call.id, 0))


def _answers(takes: Arguments) -> dict[str, Any]:
    try:
        arguments = checkable(takes.schema, "#/properties/arguments")
    except UsageError:  # A tool that only code calls need have no JSON Schema.
        arguments = {"type": "object"}
    fields = {"approved": {"type": "boolean"}, "arguments": arguments}
    fields["reason"] = {"type": "string"}
    return {
        "type": ["boolean", "object"],
        "properties": fields,
        "required": ["approved"],
        "additionalProperties": False,
    }


async def decision_on_its_queue(call: Call, tool: str) -> Decision | None:
    """For a call that another worker has run as a thread of its own. That may be deleted, so a child keeps a copy."""

    async def look_up(_: Call) -> Any:
        committer, wait = call.execution.committer, (await call.execution.recorded(call.id)).wait
        if not (wait and wait.topic and (thread := await committer.read(committer.store.find, wait.topic))):
            return None
        turn = History(0, await committer.read(committer.store.read, thread.key, 0)).turns[-1]
        decision = recorded_decision(turn.children[-1], tool) if turn.children else None
        return decision and vars(decision)

    return _kept_decision(await run_built_in(call, Runnable(DECIDED, look_up)))


def _kept_decision(blob: bytes) -> Decision | None:
    return Decision(**fields) if (fields := decode(blob)) else None


def recorded_decision(record: Recorded, tool: str) -> Decision | None:
    for each in reversed(record.children):
        if each.output and each.name == DECIDED:
            return _kept_decision(each.output)
        if each.output and each.start.input and is_confirmation(each, tool):
            return Decision.of(decode(each.output), decode(each.start.input, plain=True)[1])
    return None


def is_confirmation(record: Recorded, tool: str) -> bool:
    return is_question(record, confirmation_message(tool))


def is_question(record: Recorded, message: str) -> bool:
    shown = record.start.input
    return record.name == ASK and shown is not None and decode(shown, plain=True)[0] == message


def confirmation_message(tool: str) -> str:
    return f"Allow the tool {tool}?"
