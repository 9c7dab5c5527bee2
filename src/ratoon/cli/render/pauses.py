"""What a paused thread waits for, with the commands that take it further."""

import sys
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from ratoon.cli.parsing.values import answer_value, expected
from ratoon.cli.render.output import bold, counted, dim, line, mark, moment, remark, safe, say, value_block
from ratoon.cli.render.shell import command
from ratoon.engine.loading import LoadedThread
from ratoon.errors import InvalidAnswer
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.results import Question, RunResult
from ratoon.ledger.stoppage import unfinished_calls

_LISTED, _PAYLOAD_LINES, _PAYLOAD_WIDTH = 20, 40, 500


def question_list(
    questions: Sequence[Question],
    app: str,
    thread_id: str,
    store: str | None,
    *,
    whole: bool = False,
    kept: Sequence[str] = (),
) -> str:
    """`kept` are options that the resume command needs besides the answers."""
    shown = questions if whole else questions[:_LISTED]
    everything = command("show", [thread_id], ["--all"], store=store)
    blocks = [question_text(question, None if whole else everything) for question in shown]
    if len(shown) < len(questions):
        blocks.append(f"… and {counted(len(questions) - len(shown), 'more question')}: {everything}")
    options = [word for question in shown for word in ("--answer", f"{question.id}={_example(question)}")]
    options += kept
    blocks.append(f"To answer, put in your own values:\n  {command('resume', [app, thread_id], options, store=store)}")
    return "\n\n".join(blocks)


def question_text(question: Question, to_see_all: str | None = None) -> str:
    """A long payload is cut only if there is a command to point to for the rest."""
    details = [dim(f"{question.id} at {line(question.path)}, takes {line(expected(question))}")]
    if question.to:
        details.append(f"To: {line(question.to)}")
    if question.deadline:
        details.append(f"Deadline: {moment(question.deadline.timestamp())}")
    if question.changed:
        details.append(f"Asked again: {line(question.changed)}")
    if question.payload is not None:
        whole = value_block(question.payload).splitlines()
        cut = [each[:_PAYLOAD_WIDTH] for each in whole[:_PAYLOAD_LINES]] if to_see_all else whole
        details += [dim("│ ") + each for each in cut]
        if cut != whole:
            details.append(f"… cut short. For all of it: {to_see_all}")
    message = indent(safe(str(question.message or "An answer is needed.")), "  ").lstrip()
    return f"{mark('paused')} {bold(message)}\n" + indent("\n".join(details), "  ")


def prompt(question: Question) -> Any:
    """Reads lines until one is of the right kind. Raises EOFError when the person leaves it for later."""
    while True:
        print(f"{line(expected(question), 60)}> ", end="", file=sys.stderr, flush=True)
        try:
            if text := input():
                return answer_value(question, text)
            remark("Type an answer, or press Ctrl-D to leave it for later.")
        except InvalidAnswer as error:
            remark(safe(str(error)))


def _example(question: Question) -> str:
    return "yes" if (question.schema or {}).get("type") in ("boolean", ["boolean", "object"]) else "VALUE"


def waits(
    loaded: LoadedThread, app: str, store: str | None, kept: Sequence[str] = (), *, resumable: bool = True
) -> str:
    """Its timers and topics. `kept` are options that the resume command needs."""
    thread, turn = loaded.thread, loaded.turn
    if turn.status not in ("paused", "running"):
        return ""
    calls = [call for call in unfinished_calls(turn) if call.wait and not call.asked]
    lines = [f"{mark('paused')} {_wait_text(call)}" for call in calls[:_LISTED]]
    if len(calls) > _LISTED:
        lines.append(f"… and {len(calls) - _LISTED:,} more")
    if thread.waits_for:
        lines.append(f"{mark('paused')} It waits for {line(thread.waits_for)}")
    if not resumable:
        return "\n".join(lines)
    topics = dict.fromkeys(call.wait.topic for call in calls[:_LISTED] if call.wait)
    if sends := [command("send", [thread.thread_id, topic, "VALUE"], store=store) for topic in topics if topic]:
        lines += ["To send a message, put in your own value:", *(f"  {each}" for each in sends)]
    if turn.status == "paused" and not loaded.questions(plain=True):
        has_mail = loaded.posted > thread.head.seen
        lead = "It has new answers or messages. Go on" if has_mail else "Then go on" if calls else "Go on"
        lines.append(f"{lead} with:\n  {command('resume', [app, thread.thread_id], kept, store=store)}")
    return "\n".join(lines)


def _wait_text(call: Recorded) -> str:
    assert call.wait and call.parent
    _, until, topic = call.wait
    what = "" if topic is None else f" for a message on {line(repr(topic))}"
    return f"{line(call.parent.path)} waits{what}{'' if until is None else f' until {moment(until)}'}."


def queued_text(count: int) -> str:
    return f"Queued behind this turn: {counted(count, 'input')}."


def say_result(result: RunResult, waiting: str, questions: str) -> None:
    """`waiting` and `questions` are the texts for what a paused thread needs."""
    if waiting:
        say(waiting)
    if result.questions:
        say(questions)
    elif result.output is not None:
        say(value_block(result.output))
    remark(f"{mark(result.status)} Thread {line(result.thread_id)} {result.status}.")
    if result.queued:
        remark(queued_text(result.queued))
