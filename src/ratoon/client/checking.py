"""Whether the unfinished threads of a store still fit the code, found out before a deploy rather than after."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

from ratoon.client.runner import Runner
from ratoon.client.threads import every_thread
from ratoon.engine.dry_run import DryRun
from ratoon.engine.loading import LoadedThread
from ratoon.errors import NodeFailed, RatoonError, UnsupportedValue
from ratoon.ledger.mail import Answer, Mail, Message, answers_in, mail_row
from ratoon.ledger.records import Status
from ratoon.ledger.results import Question
from ratoon.stores.journal import owning
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.codec import NONE, decode

UNFINISHED: tuple[Status, ...] = ("paused", "failed", "running")


@dataclass(frozen=True)
class Verdict:
    thread_id: str
    problem: str | None
    asked_anew: list[Question] = field(default_factory=list)
    """The questions that a resume would ask in place of earlier ones, each with its `changed`. That is no problem."""


async def check_threads(runner: Runner) -> AsyncIterator[Verdict]:
    """Replays each unfinished thread of the runner's workflow on a copy in memory. No new call starts."""
    for status in UNFINISHED:
        async for thread in every_thread(runner, status, runner.workflow.name):
            yield await _verdict(runner, thread)


async def _verdict(original: Runner, thread: ThreadInfo) -> Verdict:
    try:
        # Loaded first, so that damage is named as such, and not as what it leads to.
        loaded = await LoadedThread.of(original._committer, thread, 0)
        _read_mail(loaded.mail)
        runner = await _copy_in_memory(original, loaded, dry_run := DryRun(answers_in(loaded.mail)))
        result = await runner.resume(thread.thread_id)
        dry_run.read_ahead()
        asked_anew = [*(each for each in result.questions if each.changed), *dry_run.unfit_answers()]
    except RatoonError as error:
        failed_again = thread.status == "failed" and isinstance(error, NodeFailed)
        if failed_again and not isinstance(error.__cause__, UnsupportedValue):
            return Verdict(thread.thread_id, None)  # It failed before too, and a resume would try it again.
        return Verdict(thread.thread_id, str(error))
    return Verdict(thread.thread_id, _passed_over([call.path for call in dry_run.unused()]), asked_anew)


async def _copy_in_memory(original: Runner, loaded: LoadedThread, dry_run: DryRun) -> Runner:
    runner, thread = Runner(original.workflow, store="memory"), loaded.thread
    runner._configure(**vars(original._program) | {"dry_run": dry_run})
    records = await original._committer.read(original.store.read, thread.key, 0)
    async with owning(runner._committer, thread.thread_id, thread.workflow) as journal:
        journal.append_copies(records)
        journal.summarise(thread.head._replace(seen=0))
    # Every open question counts as answered, since an answer is what will wake the thread. No node gets to see it.
    posted = answers_in(loaded.mail)
    if answers := [mail_row(posted.get(call, Answer(call, NONE))) for call in loaded.turn.open]:
        await runner._committer.submit(partial(runner.store.post, journal.thread.key, answers, 0))
    return runner


def _passed_over(paths: list[str]) -> str | None:
    if not paths:
        return None
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return (
        f"The code does not reach the recorded work at {', '.join(paths[:3])}{more}, so its next new call would be a "
        'divergence. Restore the step or the tool, or keep it for older threads with `await ctx.patched("name")`.'
    )


def _read_mail(mail: Mail) -> None:
    """Answers and messages that have not been used are not in the records."""
    for _, item in mail:
        if isinstance(item, Answer | Message) and item.value:
            decode(item.value)
        for _, blob in item.state if isinstance(item, Answer) else ():
            decode(blob)
