"""Whether the unfinished threads of a store still fit the code, found out before a deploy rather than after."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from ratoon.client.runner import Runner
from ratoon.client.threads import every_thread
from ratoon.engine.dry_run import DryRun
from ratoon.engine.loading import LoadedThread
from ratoon.errors import NodeFailed, RatoonError, UnsupportedValue
from ratoon.ledger.mail import Answer, Mail, Message
from ratoon.stores.journal import owning
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.codec import decode


@dataclass(frozen=True)
class Verdict:
    thread_id: str
    problem: str | None


async def check_threads(runner: Runner) -> AsyncIterator[Verdict]:
    """Replays each unfinished thread of the runner's workflow on a copy in memory. No new call starts."""
    for status in ("paused", "failed", "running"):
        async for thread in every_thread(runner, status, runner.workflow.name):
            yield Verdict(thread.thread_id, await _problem(runner, thread))


async def _problem(original: Runner, thread: ThreadInfo) -> str | None:
    runner, dry_run = Runner(original.workflow, store="memory"), DryRun()
    runner._configure(**vars(original._program) | {"dry_run": dry_run.admit, "hold": 0.5})
    try:
        # Loaded first, so that damage is named as such, and not as what it leads to.
        loaded = await LoadedThread.of(original._committer, thread, 0)
        records = await original._committer.read(original.store.read, thread.key, 0)
        async with owning(runner._committer, thread.thread_id, thread.workflow) as journal:
            journal.append_copies(records)
            journal.summarise(thread.head._replace(seen=0))
        _read_mail(loaded.mail)
        await runner.resume(thread.thread_id)
        dry_run.read_ahead()
    except RatoonError as error:
        failed_again = thread.status == "failed" and isinstance(error, NodeFailed)
        if failed_again and not isinstance(error.__cause__, UnsupportedValue):
            return None  # It failed before too, and a resume would try it again.
        return str(error)
    if unused := [call.path for call in dry_run.unused()]:
        more = f" and {len(unused) - 3:,} more" if len(unused) > 3 else ""
        return f"The code does not reach the finished work at {', '.join(unused[:3])}{more}."
    return None


def _read_mail(mail: Mail) -> None:
    """Answers and messages that have not been used are not in the records."""
    for _, item in mail:
        if isinstance(item, Answer | Message) and item.value:
            decode(item.value)
        for _, blob in item.state if isinstance(item, Answer) else ():
            decode(blob)
