"""`ls` and `inbox`: a store's threads, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ratoon.cli.output import bold, coloured, dim, remark, say, say_json
from ratoon.cli.questions import listed
from ratoon.cli.shell import command
from ratoon.cli.text import line, moment
from ratoon.client.inbox import read_inbox
from ratoon.client.threads import Threads
from ratoon.ledger.results import Question
from ratoon.stores.protocol import ThreadInfo


@dataclass(frozen=True)
class Page:
    store: str | None
    limit: int
    before: str | None
    filters: dict[str, Any]

    async def fetch(self, threads: Threads, *, asking: bool = False) -> tuple[list[ThreadInfo], bool]:
        """Its threads, and whether there are more."""
        found = await threads.threads(asking=asking, limit=self.limit + 1, before=self.before, **self.filters)
        return found[: self.limit], len(found) > self.limit

    def point_to_next(self, name: str, last: ThreadInfo) -> None:
        given = {**self.filters, "limit": str(self.limit), "before": last.thread_id}
        options = [word for key, value in given.items() if value is not None for word in (f"--{key}", value)]
        remark(f"There are more: {command(name, [], options, store=self.store)}")


def asking_only(thread: ThreadInfo, questions: Sequence[Question]) -> ThreadInfo:
    return replace(thread, head=thread.head._replace(questions=len(questions)))


def summary(thread: ThreadInfo) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "workflow": thread.workflow,
        "status": thread.status,
        "created_at": thread.created_at,
        "updated_at": thread.updated_at,
        "open_questions": thread.head.questions,
        "tokens": thread.head.tokens,
        "waits_for": thread.waits_for,
    }


async def list_threads(source: Threads, page: Page, as_json: bool) -> None:
    threads, more = await page.fetch(source)
    if as_json:
        say_json([summary(thread) for thread in threads])
    elif threads:
        say(_table(threads))
    else:
        remark(f"No {'such ' if any(page.filters.values()) else ''}threads in {line(str(source.store))}.")
    if more:
        page.point_to_next("ls", threads[-1])


async def list_questions(source: Threads, page: Page, as_json: bool) -> None:
    threads, more = await page.fetch(source, asking=True)
    asking, unreadable = await read_inbox(source, threads, plain=True)
    if as_json:
        say_json([{"thread_id": t.thread_id, "workflow": t.workflow, **q.as_json} for t, qs in asking for q in qs])
    elif asking:
        say(
            "\n\n".join(
                f"{bold(line(thread.thread_id))}  {line(thread.workflow)}  {dim(moment(thread.updated_at))}\n"
                + listed([each.question for each in asked], "APP", thread.thread_id, page.store)
                for thread, asked in asking
            )
        )
    elif not unreadable:
        remark(f"No open questions in {line(str(source.store))}.")
    for thread, reason in unreadable:
        remark(f"The questions of the thread {line(thread.thread_id)} cannot be read: {line(reason)}")
    if more:
        page.point_to_next("inbox", threads[-1])


def _count(number: int) -> str:
    return f"{number:,}" if number else ""


def _table(threads: Sequence[ThreadInfo]) -> str:
    """Ids are never cut or folded, whatever the terminal's width: they are there to be copied."""
    from rich.cells import cell_len

    rows = [["THREAD", "WORKFLOW", "STATUS", "UPDATED", "QUESTIONS", "TOKENS"]] + [
        [
            line(t.thread_id),
            line(t.workflow),
            t.status,
            moment(t.updated_at),
            *map(_count, (t.head.questions, t.head.tokens)),
        ]
        for t in threads
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    head, *body = [[cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True)] for row in rows]
    for cells, thread in zip(body, threads, strict=True):
        cells[2] = coloured(cells[2], thread.status)
    lines = [dim("  ".join(head))]
    for cells, thread in zip(body, threads, strict=True):
        lines.append("  ".join(cells).rstrip())
        if thread.waits_for:
            lines.append(dim(f"  waits for {line(thread.waits_for)}"))
    return "\n".join(lines)
