"""A tree of calls as text. Unless all are asked for, a thread of any size fits a few screens."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from textwrap import indent
from typing import Any

from ratoon.cli.render.output import (
    bold,
    coloured,
    counted,
    dim,
    duration,
    line,
    mark,
    moment,
    safe,
    value_block,
    value_line,
)
from ratoon.ledger.recorded import MODEL_REQUEST
from ratoon.ledger.results import Usage, dollars
from ratoon.ledger.tree import CallError, CallTree, KnownState

_CALLS, _ALIKE = 60, 6
"""How many calls are shown: in all, and of one node under one parent."""


class CallOutline:
    """Owns the choice of calls to show, and knows afterwards whether any were folded."""

    def __init__(self, root: CallTree, whole: bool) -> None:
        self._columns = None if whole else shutil.get_terminal_size((120, 24)).columns
        self._shown = None if whole else _chosen(root)
        self.folded = False

    def lines(self, call: CallTree, margin: str, *, in_full: bool = False) -> Iterator[str]:
        facts = [
            "" if call.status == "completed" else call.status,
            "" if call.seconds is None else duration(call.seconds),
            counted(call.attempts, "attempt") if call.attempts > 1 else "",
            spent(call.usage) if call.usage else "",
        ]
        label = line(call.path if in_full else f"{call.name}@{call.run_id}")
        yield f"{margin}{mark(call.status)} {bold(label)}  {dim(', '.join(filter(None, facts)))}"
        margin += "  "
        width = self._columns and max(self._columns - len(margin) - 8, 20)
        for name, value in _exchanged(call, in_full) if _is_request(call) else _details(call):
            if in_full:
                yield f"{margin}{dim(name)}\n{indent(value_block(value), margin + '  ')}"
            else:
                yield f"{margin}{dim(name.ljust(6))} {value_line(value, width)}"
        if call.answered_at is not None:
            who = "" if call.answered_by is None else f" by {line(call.answered_by)}"
            yield margin + dim(f"answered{who} at {moment(call.answered_at)}")
        if len(call.attempt_log) > 1:
            yield from self._attempts(call, margin, width, in_full)
        elif (error := call.error) and (in_full or error.path == call.path):
            yield f"{margin}{coloured('error ', 'failed')} {line(f'{error.error_type}: {error.message}', width)}"
            if in_full:
                yield _traceback(error, margin)
        if call.state:
            yield from _state(call.state, margin, width)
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

    def _attempts(self, call: CallTree, margin: str, width: int | None, in_full: bool) -> Iterator[str]:
        skipped = 0 if in_full or self._shown is None else max(0, len(call.attempt_log) - _ALIKE)
        if skipped:
            self.folded = True
            yield margin + dim(f"… {counted(skipped, 'earlier attempt')}")
        for number, each in enumerate(call.attempt_log[skipped:], skipped + 1):
            what = f"attempt {number}{' (on_error)' * each.is_on_error} at {moment(each.started_at)}"
            is_over = each.error or call.ended_at
            yield margin + dim(f"{what}, {duration(each.seconds)}" if is_over else what)
            if error := each.error:
                yield f"{margin}{coloured('error ', 'failed')} {line(f'{error.error_type}: {error.message}', width)}"
                if in_full:
                    yield _traceback(error, margin)


def _traceback(error: CallError, margin: str) -> str:
    return indent(safe(error.traceback or error.message).rstrip(), margin + "  ")


def _state(state: KnownState, margin: str, width: int | None) -> Iterator[str]:
    if state.values or state.unknown:
        yield margin + dim("state when it began")
        yield from (f"{margin}  {line(key)} = {value_line(value, width)}" for key, value in state.values.items())
        yield from (f"{margin}  {line(key)} {dim(f'is not known. {line(why)}')}" for key, why in state.unknown.items())
        if state.caveat:
            yield f"{margin}  {dim(line(state.caveat))}"


def _details(call: CallTree) -> Iterator[tuple[str, object]]:
    if call.question:
        yield "asks", call.question.message
        if call.question.to:
            yield "to", call.question.to
    elif call.input is not None:
        yield "in", call.input
    if call.arguments:
        yield "takes", call.arguments
    if call.output is not None:
        yield "answer" if call.question else "out", call.output
    for write in call.writes:
        yield "adds" if write.adds else "sets", {write.key: write.value}
    if call.routes:
        yield "route", call.routes[0] if len(call.routes) == 1 else call.routes
    if call.goto is not None:
        yield "goto", call.goto
    if call.goto_parent is not None:
        yield "goto_parent", call.goto_parent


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


def spent(usage: Usage) -> str:
    tokens = f"{counted(usage.total_tokens, 'token')} ({usage.input_tokens:,} in, {usage.output_tokens:,} out)"
    return f"{tokens}, {dollars(usage.cost)}" if usage.cost else tokens


def _is_request(call: CallTree) -> bool:
    """The name is not reserved, so a user's node may have it too."""
    match call.output:
        case {"reply": {"kind": "response", "parts": list()}, "sent": list()}:
            return call.name == MODEL_REQUEST
        case None:
            return call.name == MODEL_REQUEST and call.status != "completed" and call.input == call.run_id
    return False


def _exchanged(call: CallTree, in_full: bool) -> Iterator[tuple[str, object]]:
    """A model request as labels and values. `in_full` adds what was sent, and the reasoning."""
    if call.output is None:
        return
    if in_full:
        yield from (("sent", text) for text in call.output["sent"])
    for part in call.output["reply"]["parts"]:
        match part:
            case {"part_kind": "text", "content": text}:
                yield "reply", text
            case {"part_kind": "thinking", "content": text}:
                if in_full:
                    yield "thinks", text
            case {"part_kind": "tool-call" | "builtin-tool-call", "tool_name": name}:
                yield "calls", {name: _arguments(part.get("args"))}
            case {"part_kind": kind}:
                yield "reply", f"({kind})"


def _arguments(sent: Any) -> Any:
    """Most providers send JSON as text. If a model got that wrong, it is shown as it came."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(sent)
    return sent or {}
