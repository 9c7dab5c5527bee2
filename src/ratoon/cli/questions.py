"""Questions as a person meets them: listed with the command that answers them, or asked in place."""

import sys
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

from ratoon.cli.output import bold, dim, mark, remark
from ratoon.cli.reading import answer_value, expected
from ratoon.cli.shell import command
from ratoon.cli.text import counted, line, moment, safe, value_block
from ratoon.client.threads import Threads
from ratoon.errors import InvalidAnswer
from ratoon.ledger.results import Question

_LISTED, _PAYLOAD_LINES, _PAYLOAD_WIDTH = 20, 40, 500


def listed(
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
    blocks = [described(question, None if whole else everything) for question in shown]
    if len(shown) < len(questions):
        blocks.append(f"… and {counted(len(questions) - len(shown), 'more question')}: {everything}")
    options = [word for question in shown for word in ("--answer", f"{question.id}={_example(question)}")]
    options += kept
    blocks.append(f"To answer, put in your own values:\n  {command('resume', [app, thread_id], options, store=store)}")
    return "\n\n".join(blocks)


def described(question: Question, to_see_all: str | None = None) -> str:
    """A long payload is cut only if there is a command to point to for the rest."""
    details = [dim(f"{question.id} at {line(question.path)}, takes {line(expected(question))}")]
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


async def answer_values(threads: Threads, thread_id: str, texts: Mapping[str, str]) -> dict[str, Any]:
    """Each text as its question's schema reads it. Closed questions count, since an answer may be repeated."""
    asked: dict[str, Question] = {}
    for all_turns in (False, True):
        if len(asked) < len(texts):
            calls = (await threads._load(thread_id, all_turns=all_turns)).history.calls.values()
            asked = {c.asked.id: c.question(plain=True) for c in calls if c.asked and c.asked.id in texts}
    return {key: answer_value(asked[key], text) if key in asked else text for key, text in texts.items()}


def _example(question: Question) -> str:
    return "yes" if (question.schema or {}).get("type") == "boolean" else "VALUE"
