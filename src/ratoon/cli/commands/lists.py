"""`ls` and `inbox`: a store's threads, a page at a time."""

from collections.abc import Sequence

from ratoon.cli.parsing.arguments import (
    Before,
    Json,
    Limit,
    OfLabel,
    OfRole,
    OfStatus,
    OfUser,
    OfWorkflow,
    Store,
    with_service,
)
from ratoon.cli.parsing.values import pairs
from ratoon.cli.render.output import bold, coloured, dim, labels_text, line, moment, remark, say, say_json, tags_text
from ratoon.cli.render.pauses import question_list
from ratoon.cli.render.shell import command
from ratoon.client.service import Inbox, Page, ThreadService, status_of, summary
from ratoon.stores.protocol import ThreadInfo


def ls(
    status: OfStatus = None,
    workflow: OfWorkflow = None,
    user: OfUser = None,
    label: OfLabel = None,
    to: OfRole = None,
    limit: Limit = 50,
    before: Before = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List threads, newest first."""
    only = {"status": status, "workflow": workflow, "user": user, "to": to}
    service, labels = ThreadService(store), pairs("--label", "KEY=VALUE", label or ())
    page = with_service(service, lambda _: service.page(limit, before, labels=labels, **only))
    if as_json:
        say_json([summary(thread, open_questions=thread.head.questions) for thread in page.threads])
    elif page.threads:
        say(_table(page.threads))
    else:
        remark(f"No {'such ' if labels or any(only.values()) else ''}threads in {line(str(service.store))}.")
    _point_to_next("ls", store, label, **only, limit=str(limit), before=page.next)


def inbox(
    status: OfStatus = None,
    workflow: OfWorkflow = None,
    user: OfUser = None,
    label: OfLabel = None,
    to: OfRole = None,
    limit: Limit = 20,
    before: Before = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List the open questions of all threads."""
    only = {"status": status, "workflow": workflow, "user": user, "to": to}
    labels = pairs("--label", "KEY=VALUE", label or ())

    async def work(service: ThreadService) -> tuple[Page, Inbox]:
        page = await service.page(limit, before, labels=labels, asking=True, **only)
        return page, await service.inbox(page.threads)

    page, (asking, unreadable) = with_service(service := ThreadService(store), work)
    if to is not None:
        asking = [(thread, own) for thread, asked in asking if (own := [q for q in asked if q.question.to == to])]
    if as_json:
        of = ("thread_id", "workflow", "user", "labels")
        say_json([{name: getattr(t, name) for name in of} | q.as_json for t, qs in asking for q in qs])
    elif asking:
        say(
            "\n\n".join(
                f"{bold(line(thread.thread_id))}  {line(thread.workflow)}  {dim(moment(thread.updated_at))}"
                + f"{tags_text(thread.user, thread.labels)}\n"
                + question_list([each.question for each in asked], "APP", thread.thread_id, store)
                for thread, asked in asking
            )
        )
    elif not unreadable:
        remark(f"No open questions in {line(str(service.store))}.")
    for thread, reason in unreadable:
        remark(f"The questions of the thread {line(thread.thread_id)} cannot be read: {line(reason)}")
    _point_to_next("inbox", store, label, **only, limit=str(limit), before=page.next)


def _point_to_next(name: str, store: str | None, labels: Sequence[str] | None, **given: str | None) -> None:
    if given["before"] is not None:
        options = [word for key, value in given.items() if value is not None for word in (f"--{key}", value)]
        options += [word for each in labels or () for word in ("--label", each)]
        remark(f"There are more: {command(name, [], options, store=store)}")


def _table(threads: Sequence[ThreadInfo]) -> str:
    """Ids are never cut or folded, whatever the terminal's width: they are there to be copied."""
    from rich.cells import cell_len

    rows = [["THREAD", "WORKFLOW", "STATUS", "UPDATED", "QUESTIONS", "TOKENS", "QUEUED", "USER", "LABELS"]]
    for each in threads:
        counts = [f"{count:,}" if count else "" for count in (each.head.questions, each.head.tokens, each.queued)]
        named = [line(each.thread_id), line(each.workflow), status_of(each), moment(each.updated_at)]
        rows.append([*named, *counts, line(each.user or ""), labels_text(each.labels)])
    shown = [at for at in range(len(rows[0])) if at <= rows[0].index("TOKENS") or any(row[at] for row in rows[1:])]
    rows = [[row[at] for at in shown] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    head, *body = [[cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True)] for row in rows]
    lines = [dim("  ".join(head).rstrip())]
    for cells, thread in zip(body, threads, strict=True):
        cells[2] = coloured(cells[2], cells[2].strip())
        lines.append("  ".join(cells).rstrip())
        if thread.waits_for:
            lines.append(dim(f"  waits for {line(thread.waits_for)}"))
    return "\n".join(lines)
