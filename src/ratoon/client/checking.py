"""Whether the unfinished threads of a store still fit the code, found out before a deploy rather than after."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from ratoon.client.runner import Runner
from ratoon.engine.dry_run import Rehearsal
from ratoon.engine.owner import owning
from ratoon.engine.reading import Reading
from ratoon.errors import NodeFailed, RatoonError, UnsupportedValue
from ratoon.ledger.mail import ANSWER, MESSAGE, Mail
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.codec import decode

_PAGE = 200


@dataclass(frozen=True)
class Verdict:
    thread_id: str
    problem: str | None


async def check_threads(runner: Runner) -> AsyncIterator[Verdict]:
    """Replays each unfinished thread of the runner's workflow on a copy in memory. No new call starts."""
    for status in ("paused", "failed", "running"):
        page: list[ThreadInfo] = []
        while page := await runner.threads(
            status=status, workflow=runner.workflow.name, limit=_PAGE, before=page[-1] if page else None
        ):
            for thread in page:
                yield Verdict(thread.thread_id, await _problem(runner, thread))


async def _problem(original: Runner, thread: ThreadInfo) -> str | None:
    runner, rehearsal = Runner(original.workflow, store="memory"), Rehearsal()
    runner.program = replace(original.program, rehearsal=rehearsal, hold=0.5)
    try:
        await Reading.of(original.committer, thread, 0)  # Damage is named as such, and not as what it leads to.
        records = await original.committer.read(original.store.read, thread.key, 0)
        async with owning(runner.committer, thread.thread_id, thread.workflow) as journal:
            for record in records:
                journal.append(record)
            journal.summarise(thread.head._replace(seen=0))
        _read_mail(await original.committer.read(original.store.mail, thread.key, 0))
        await runner.resume(thread.thread_id)
        rehearsal.read_ahead()
    except RatoonError as error:
        failed_again = thread.status == "failed" and isinstance(error, NodeFailed)
        if failed_again and not isinstance(error.__cause__, UnsupportedValue):
            return None  # It failed before too, and a resume would try it again.
        return str(error)
    if unused := [call.path for call in rehearsal.unused()]:
        more = f" and {len(unused) - 3:,} more" if len(unused) > 3 else ""
        return f"The code does not reach the finished work at {', '.join(unused[:3])}{more}."
    return None


def _read_mail(mail: Mail) -> None:
    """Answers and messages that have not been used are not in the records."""
    for _, item in mail:
        if item[0] in (ANSWER, MESSAGE) and item[2]:
            decode(item[2])
        for _, blob in item[3] if item[0] == ANSWER else ():
            decode(blob)
