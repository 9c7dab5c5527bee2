"""What `ratoon eval` prints: each turn's old result beside its new one, and the totals."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from textwrap import indent
from typing import Any

from rich.cells import cell_len, chop_cells, set_cell_size

from ratoon.cli.render.output import (
    bold,
    coloured,
    counted,
    dim,
    duration,
    line,
    mark,
    remark,
    safe,
    value_block,
    value_line,
)
from ratoon.ledger.results import NO_USAGE, Usage, dollars
from ratoon.testing.evaluation import Evaluated, MeanScore
from ratoon.testing.rerun_results import RerunTurn, TurnResult

_LABEL, _MOST_LINES, _MOST_LISTED, _WIDTH = 9, 12, 10, 200


def status_of(result: Evaluated) -> str:
    if result.rerun is None or result.has_broken:
        return "failed"
    return "interrupted" if result.rerun.status == "stopped" else "completed"


def thread_report(result: Evaluated, whole: bool) -> str:
    lines = [f"{mark(status_of(result))} {bold(line(result.thread_id))}"]
    if (rerun := result.rerun) is None:
        return "\n".join([*lines, indent(safe(result.problem or ""), "  "), ""])
    for turn in rerun.turns:
        lines += [f"  turn {turn.number}: {value_line(turn.input, None if whole else _WIDTH)}"]
        lines += _side_by_side(_rows(turn, result.scores.get(turn.number, ())), whole)
    calls = [each for each in rerun.differences if each.kind not in ("output", "status")]
    lines += [dim(f"  {line(str(each).partition(chr(10))[0])}") for each in calls[: None if whole else _MOST_LISTED]]
    for each in rerun.unrecorded[: None if whole else _MOST_LISTED]:
        hint = "" if each.name[0] == "$" else f" To let it really run, add --live {line(shlex.quote(each.name))}"
        lines += [f"  Stopped at {line(each.path)}, which has no record for {value_line(each.input, _WIDTH)}.{hint}"]
    if not whole and max(len(calls), len(rerun.unrecorded)) > _MOST_LISTED:
        lines += [dim("  See the rest with --all.")]
    for name in rerun.untried:
        hint = f"To run it, add --fresh {line(shlex.quote(name))}"
        lines += [f"  Not tried: {line(name)}, which came from the cache or ran on a queue. {hint}"]
    if rerun.turns_left:
        lines += [f"  Not played: {counted(rerun.turns_left, 'later turn')}."]
    return "\n".join([*lines, ""])


def _rows(turn: RerunTurn, scores: Sequence[Any]) -> Iterator[tuple[str, str, str]]:
    old, new = turn.old, turn.new
    yield "", "old", "new"
    yield "output", _outcome(old), _outcome(new)
    if old.tools or new.tools:
        yield "tools", _tools(old), _tools(new)
    if old.usage or new.usage:
        yield "cost", _cost(old.usage), _cost(new.usage)
        yield "time", duration(old.seconds), duration(new.seconds)
    for score in scores:
        said = f"the evaluator failed: {score.error}" if score.error else score.reason
        now = f"{line(score.name)}: {_score(score.new)}" + (f" ({safe(said)})" if said else "")
        yield "score", f"{line(score.name)}: {_score(score.old)}", now


def _outcome(side: TurnResult) -> str:
    if side.status == "completed":
        return value_block(side.output)
    return f"({side.status}) {safe(side.error or '')}".rstrip()


def _tools(side: TurnResult) -> str:
    return "\n".join(f"{line(each.name)} {value_line(each.args)}" for each in side.tools) or "none"


def _cost(usage: Usage) -> str:
    price = f"{dollars(usage.cost)}, " if usage.cost else ""
    return f"{price}{counted(usage.total_tokens, 'token')}, {counted(usage.requests, 'request')}"


def _score(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else line(str(value))


def _side_by_side(rows: Iterator[tuple[str, str, str]], whole: bool) -> Iterator[str]:
    width = max(20, (shutil.get_terminal_size((120, 24)).columns - _LABEL - 7) // 2)
    for label, *texts in rows:
        for at, (old, new) in enumerate(zip_longest(*(_folded(each, width, whole) for each in texts), fillvalue="")):
            name = dim(("" if at else label).ljust(_LABEL))
            yield f"    {name}{set_cell_size(old, width)} {dim('|')} {new}".rstrip()


def _folded(text: str, width: int, whole: bool) -> list[str]:
    lines = []
    for given in (text if whole else text[: 2 * width * (_MOST_LINES + 1)]).expandtabs(4).split("\n"):
        current = None
        for word in given.split(" "):
            if current is not None and cell_len(current) + 1 + cell_len(word) <= width:
                current += f" {word}"
            else:
                *full, last = chop_cells(word, width) or [""]
                lines += [*([] if current is None else [current]), *full]
                current = last
        lines.append(current or "")
    return lines if whole or len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "… (--all shows the rest)"]


def totals(results: Sequence[Evaluated], means: Sequence[MeanScore]) -> str:
    turns = [turn for result in results if result.rerun for turn in result.rerun.turns]
    counts = {
        "with another output": sum(any(d.kind == "output" for d in r.rerun.differences) for r in results if r.rerun),
        "stopped": sum(status_of(each) == "interrupted" for each in results),
        "newly failed": sum(each.has_broken for each in results),
        "not tried in full": sum(bool(each.rerun and each.rerun.untried) for each in results),
        "could not be played": sum(each.rerun is None for each in results),
    }
    told = [f"{count:,} {what}" for what, count in counts.items() if count]
    lines = [", ".join([counted(len(results), "thread"), *told]) + "."]
    old, new = [turn.old for turn in turns], [turn.new for turn in turns]
    if any(each.usage for each in (*old, *new)):
        costs = [_cost(sum((each.usage for each in side), NO_USAGE)) for side in (old, new)]
        times = [duration(sum(each.seconds for each in side)) for side in (old, new)]
        lines += ["cost: {} -> {}".format(*costs), "time: {} -> {}".format(*times)]
    for mean in means:
        notes = [counted(mean.turns, "turn")] + [f"{mean.lost:,} lost"] * bool(mean.lost)
        notes += [f"the evaluator failed on {mean.errors:,}"] * bool(mean.errors)
        dropped = coloured("  dropped", "failed") if mean.has_dropped else ""
        lines += [f"{line(mean.name)}: {_score(mean.old)} -> {_score(mean.new)} ({', '.join(notes)}){dropped}"]
    return "\n".join(lines)


@contextmanager
def progress(total: int, *, is_shown: bool) -> Iterator[Callable[[Evaluated], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    is_terminal, columns = sys.stderr.isatty(), Progress.get_default_columns()[1:2]
    console = Console(stderr=True)
    bar = Progress(*columns, MofNCompleteColumn(), console=console, transient=True, disable=not is_terminal)
    task = bar.add_task("", total=total)

    def on_done(result: Evaluated) -> None:
        bar.advance(task)
        if is_shown and not is_terminal:
            remark(f"{bar.tasks[0].completed:.0f}/{total} {mark(status_of(result))} {line(result.thread_id)}")

    if is_terminal:
        with bar:
            yield on_done
    else:
        yield on_done


def thread_json(result: Evaluated) -> dict[str, Any]:
    head = {"thread_id": result.thread_id, "problem": result.problem}
    if (rerun := result.rerun) is None:
        empty: dict[str, Any] = {name: [] for name in ("turns", "unrecorded", "differences", "untried")}
        return {**head, "status": None, "turns_left": None, **empty}
    turns = [{**vars(each), "scores": list(result.scores.get(each.number, ()))} for each in rerun.turns]
    rest = {"turns_left": rerun.turns_left, "unrecorded": rerun.unrecorded, "differences": rerun.differences}
    return {**head, "status": rerun.status, "turns": turns, **rest, "untried": rerun.untried}
