"""`eval` and `export`: recorded threads as tests of today's code."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ratoon.cli import exits
from ratoon.cli.parsing.apps import LoadedApp
from ratoon.cli.parsing.arguments import App, Json, Limit, Model, OfLabel, OfUser, OfWorkflow, Store, Thread, existing
from ratoon.cli.parsing.values import pairs
from ratoon.cli.render.output import counted, line, remark, reserve_stdout, safe, say, say_json
from ratoon.client.blocking import block_on
from ratoon.client.deps import entered_deps
from ratoon.client.threads import Threads
from ratoon.errors import UsageError, near_misses
from ratoon.stores.protocol import ThreadInfo
from ratoon.stores.sqlite import SqliteStore

if TYPE_CHECKING:
    from ratoon.testing.evaluation import Evaluated

Names = list[str] | None


def evaluate(
    app: App,
    thread_ids: Annotated[Names, typer.Argument(metavar="[THREAD]...", help="Else the newest of the app's.")] = None,
    workflow: OfWorkflow = None,
    label: OfLabel = None,
    user: OfUser = None,
    limit: Limit = 50,
    live: Annotated[Names, typer.Option(metavar="NAME", help="Runs where it has no record. Repeatable.")] = None,
    fresh: Annotated[Names, typer.Option(metavar="NAME", help="Runs even with a record. Repeatable.")] = None,
    scorers: Annotated[
        str | None, typer.Option("--evaluators", metavar="FILE", help="Take `evaluators` from here, and not from APP.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="How many threads at a time.")] = 8,
    whole: Annotated[bool, typer.Option("--all", help="Cut no values and no lists.")] = False,
    model: Model = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Play recorded threads through today's code, with no effects, and compare the results."""
    from ratoon.cli.render.evaluations import progress, thread_json, thread_report, totals
    from ratoon.testing.evaluation import Evaluation, mean_scores
    from ratoon.testing.paid_work import PaidWork
    from ratoon.testing.past import opened_unchanged

    reserve_stdout()
    loaded, labels, source = LoadedApp(app), pairs("--label", "KEY=VALUE", label or ()), existing(store).store
    names = [top.name for top in loaded.tops()]
    if workflow is not None and workflow not in names:
        raise UsageError(f"{app} has no workflow {workflow!r}. {near_misses(workflow, names)}")
    if thread_ids and (workflow or labels or user):
        raise UsageError("Choose threads either by their ids, or by --workflow, --label and --user.")
    evaluators = (LoadedApp(scorers) if scorers else loaded).listed("evaluators", is_needed=bool(scorers))
    same_command = repr([os.path.abspath(app), str(source), thread_ids, workflow, labels, user, model])
    paid = PaidWork(Path(".ratoon", f"eval-{sha256(same_command.encode()).hexdigest()[:12]}.db").resolve())
    evaluation = Evaluation(loaded.tops(), evaluators, paid, live or (), fresh or ())

    async def work() -> "list[Evaluated]":
        is_done = False
        try:
            async with opened_unchanged(store) as threads:
                only = [workflow] if workflow else names
                chosen = await _chosen(threads, thread_ids or (), only, labels, user, limit)
                async with entered_deps(loaded.deps()) as deps:
                    with progress(len(chosen), is_shown=not as_json or sys.stderr.isatty()) as on_done:
                        results = await evaluation.run(
                            threads, chosen, {"model": model, "deps": deps}, concurrency, on_done
                        )
            is_done = not paid.has_gaps
            return results
        finally:
            await paid.close(is_done=is_done)
            if paid.path.exists():
                remark(f"What was paid for is kept in {line(str(paid.path))}. Run the same command to go on.")

    try:
        results = block_on(work())
    except (KeyboardInterrupt, asyncio.CancelledError):
        exits.exit_now(exits.SIGNALLED + signal.SIGINT)
    means = mean_scores(results)
    is_worse = any(each.has_dropped or each.errors for each in means) or any(each.has_broken for each in results)
    has_passed = not is_worse and any(each.rerun for each in results)
    if paid.reused:
        remark(f"{counted(paid.reused, 'model request')} had been paid for before an interruption.")
    if as_json:
        say_json({"passed": has_passed, "scores": means, "threads": list(map(thread_json, results))})
    else:
        say("\n".join([*(thread_report(each, whole) for each in results), totals(results, means)]))
    raise typer.Exit(exits.COMPLETED if has_passed else exits.FAILED)


async def _chosen(
    threads: Threads,
    ids: Sequence[str],
    workflows: Sequence[str],
    labels: Mapping[str, str],
    user: str | None,
    limit: int,
) -> list[ThreadInfo]:
    if ids:
        named = [await threads.info(each) for each in dict.fromkeys(ids)]
        if other := next((each for each in named if each.workflow not in workflows), None):
            raise UsageError(f"The thread {other.thread_id!r} belongs to {other.workflow!r}, which APP does not have.")
        return named
    found = []
    for workflow in workflows:
        found += await threads.threads(workflow=workflow, labels=labels, user=user, limit=limit + 1)
    if not found:  # Or a mistyped label would look like success.
        raise UsageError(f"The store has no such threads of {', '.join(map(repr, workflows))}.")
    if len(found) > limit:
        remark(f"There are more threads, and these are the newest {limit:,}. See --limit.")
    return sorted(found, key=lambda each: each.created_at, reverse=True)[:limit]


def export(
    thread_id: Thread,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write. Else stdout.")
    ] = None,
    store: Store = None,
) -> None:
    """Write a thread as one JSON file, with secrets masked, for a test to play."""
    from ratoon.testing.past import opened_unchanged, read_past
    from ratoon.testing.past_file import exported

    source = Threads(store).store
    if output and isinstance(source, SqliteStore) and output.expanduser().resolve() == source.path.resolve():
        raise UsageError(f"{output} is the store itself. Give -o another file, such as thread.json.")

    async def work() -> str:
        async with opened_unchanged(store) as threads:
            return exported(await read_past(threads, thread_id))

    data = safe(block_on(work())).encode()  # JSON is UTF-8, whatever the terminal's encoding.
    if output is None:
        return say(data)
    try:
        output.expanduser().write_bytes(data + b"\n")
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}.") from None
    remark(f"Wrote {line(str(output))}. It holds the thread's messages and data, so read it before you share it.")
