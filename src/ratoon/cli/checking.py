"""`check`: whether a store's unfinished threads fit an app's code."""

from collections import Counter
from textwrap import indent

import typer

from ratoon.cli import exits
from ratoon.cli.apps import load_tops
from ratoon.cli.options import App, Json, Model, Store
from ratoon.cli.output import bold, mark, reserve_stdout, say, say_json
from ratoon.cli.stored import existing, with_threads
from ratoon.cli.text import counted, line, safe
from ratoon.client.checking import Verdict, check_threads
from ratoon.client.runner import Runner
from ratoon.client.threads import Threads, every_thread


def check(app: App, model: Model = None, store: Store = None, as_json: Json = False) -> None:
    """List the unfinished threads that the code no longer fits."""
    reserve_stdout()
    tops, threads = load_tops(app), existing(store)

    async def work(threads: Threads) -> tuple[list[Verdict], Counter[str]]:
        runners = [Runner(top, store=threads.store, model=model) for top in tops]
        return [verdict for runner in runners async for verdict in check_threads(runner)], await _unfinished(threads)

    verdicts, unfinished = with_threads(threads, work)
    others = {name: count for name, count in unfinished.items() if name not in {top.name for top in tops}}
    problems = [verdict for verdict in verdicts if verdict.problem]
    if as_json:
        say_json({"checked": len(verdicts), "problems": problems, "other_workflows": others})
    else:
        for each in problems:
            say(f"{mark('failed')} {bold(line(each.thread_id))}\n{indent(safe(each.problem or ''), '  ')}\n")
        checked = counted(len(verdicts), "unfinished thread")
        say(f"Checked {checked} in {line(str(threads.store))}: {counted(len(problems), 'problem')}.")
        names = f" ({line(', '.join(others), 200)})" if others else ""
        say(f"Not checked: {sum(others.values()):,} of other workflows{names}.")
    raise typer.Exit(exits.FAILED if problems else exits.COMPLETED)


async def _unfinished(threads: Threads) -> Counter[str]:
    """How many each workflow has."""
    counts: Counter[str] = Counter()
    for status in ("paused", "failed", "running"):
        counts.update([thread.workflow async for thread in every_thread(threads, status)])
    return counts
