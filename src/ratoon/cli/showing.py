"""`show`: one thread's calls. Unless all are asked for, a thread of any size fits a few screens."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from textwrap import indent

from ratoon.cli.listing import asking_only, summary
from ratoon.cli.models import exchanged, is_request, spent
from ratoon.cli.output import bold, coloured, dim, mark, remark, say, say_json
from ratoon.cli.paths import whole_path
from ratoon.cli.questions import listed
from ratoon.cli.shell import command
from ratoon.cli.text import counted, duration, line, moment, safe, value_block, value_line
from ratoon.cli.waiting import waits
from ratoon.client.threads import Threads
from ratoon.errors import UsageError
from ratoon.ledger.results import Usage
from ratoon.ledger.tree import CallTree, call_tree

_CALLS, _ALIKE = 60, 6
"""How many calls are shown: in all, and of one node under one parent."""


async def show_thread(
    threads: Threads,
    thread_id: str,
    store: str | None,
    *,
    number: int | None,
    path: str | None,
    whole: bool,
    as_json: bool,
) -> None:
    reading = await threads._load(thread_id, all_turns=number is not None)
    history, unanswered = reading.history, reading.questions(plain=True)
    thread = asking_only(reading.thread, unanswered)
    latest = history.turns[-1]
    turn = next((each for each in history.turns if number in (None, each.number)), None)
    if turn is None:
        raise UsageError(f"The thread {thread_id!r} has {counted(latest.number, 'turn')}, so no turn {number}.")
    root = call_tree(history, turn)
    if path is not None:
        root = _at(root, path)
    questions = unanswered if turn is latest and path is None else []
    if as_json:
        return say_json(
            {**summary(thread), "turn": turn.number, "usage": turn.total, "questions": questions, "root": root}
        )
    status = coloured(turn.status, turn.status)
    tokens = f", {counted(turn.total.requests, 'request')}, {spent(turn.total)}" if turn.total != Usage() else ""
    when = dim(f"turn {turn.number}, begun {moment(turn.started_at)}{tokens}")
    say(f"{bold(line(thread_id))}  {line(thread.workflow)}  {status}  {when}\n")
    if root:
        outline = _Outline(root, whole)
        say("\n".join(outline.lines(root, "", in_full=path is not None)))
        if outline.folded:
            remark(
                dim(f"\nSee one call with --call PATH, or all: {command('show', [thread_id], ['--all'], store=store)}")
            )
    if turn.failure and path is None:
        failure = turn.failure
        say(f"\n{coloured('Failed', 'failed')} at {line(failure.path)}")
        say(indent(safe(failure.traceback or f"{failure.error_type}: {failure.message}").rstrip(), "  "))
    if turn is latest and path is None and (waiting := waits(reading, "APP", store)):
        say("\n" + waiting)
    if questions:
        say("\n" + listed(questions, "APP", thread_id, store, whole=whole))
    elif turn.status == "running":
        remark(f"\nIf its process has ended, go on with: {command('resume', ['APP', thread_id], store=store)}")


def _at(root: CallTree | None, path: str) -> CallTree:
    queue = [root] if root else []
    for call in queue:
        queue += call.children
    calls = {call.path: call for call in queue}
    return calls[whole_path(path, list(calls))]


class _Outline:
    def __init__(self, root: CallTree, whole: bool) -> None:
        self._columns = None if whole else shutil.get_terminal_size((120, 24)).columns
        self._shown = None if whole else _chosen(root)
        self.folded = False

    def lines(self, call: CallTree, margin: str, *, in_full: bool = False) -> Iterator[str]:
        facts = [
            "" if call.status == "completed" else call.status,
            "" if call.ended_at is None else duration(call.ended_at - call.started_at),
            counted(call.attempts, "attempt") if call.attempts > 1 else "",
            spent(call.usage) if call.usage else "",
        ]
        label = line(call.path if in_full else f"{call.name}@{call.run_id}")
        yield f"{margin}{mark(call.status)} {bold(label)}  {dim(', '.join(filter(None, facts)))}"
        margin += "  "
        width = self._columns and max(self._columns - len(margin) - 8, 20)
        for name, value in exchanged(call, in_full) if is_request(call) else _details(call):
            if in_full:
                yield f"{margin}{dim(name)}\n{indent(value_block(value), margin + '  ')}"
            else:
                yield f"{margin}{dim(name.ljust(6))} {value_line(value, width)}"
        if (error := call.error) and (in_full or error.path == call.path):
            yield f"{margin}{coloured('error ', 'failed')} {line(f'{error.error_type}: {error.message}', width)}"
            if in_full:
                yield indent(safe(error.traceback or error.message).rstrip(), margin + "  ")
        hidden: Counter[tuple[str, str]] = Counter()
        for child in call.children:
            if self._shown is None or id(child) in self._shown:
                yield from self.lines(child, margin)
            else:
                hidden[child.name, child.status] += 1
        if hidden:
            self.folded = True
            kinds = [f"{count:,} {line(name)} {status}" for (name, status), count in hidden.most_common(_ALIKE)]
            yield margin + dim(f"… {hidden.total():,} more: {', '.join(kinds)}{', …' * (len(hidden) > _ALIKE)}")


def _details(call: CallTree) -> Iterator[tuple[str, object]]:
    if call.question:
        yield "asks", call.question.message
    elif call.input is not None:
        yield "in", call.input
    if call.output is not None:
        yield "answer" if call.question else "out", call.output
    for write in call.writes:
        yield "adds" if write.adds else "sets", {write.key: write.value}


def _chosen(root: CallTree) -> set[int]:
    """The ids of the calls to show. Those that did not complete come first, then those near the root."""
    shown: set[int] = set()
    unfinished, finished = [root], list[CallTree]()
    while (queue := unfinished or finished) and len(shown) < _CALLS:
        shown.add(id(call := queue.pop(0)))
        alike = defaultdict(list)
        for child in call.children:
            alike[child.name].append(child)
        for calls in alike.values():
            if len(calls) > _ALIKE:
                odd = sorted((c for c in calls if c.status != "completed"), key=lambda c: c.status != "failed")
                calls = odd[: _ALIKE - 2] + [c for c in calls if c.status == "completed"][:2]
            for child in calls:
                (finished if child.status == "completed" else unfinished).append(child)
    return shown
