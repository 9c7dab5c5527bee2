"""The commands that change a thread from outside. None of them runs a node, but for an undo."""

from typing import Annotated

import typer

from ratoon.cli.parsing.apps import LoadedApp, load_app
from ratoon.cli.parsing.arguments import (
    Answer,
    App,
    By,
    Json,
    OfWorkflow,
    State,
    Store,
    Thread,
    ThreadAfterApp,
    existing,
    only_thread,
    split_app,
    whole_path,
    with_service,
)
from ratoon.cli.parsing.values import answer_values, json_value, pairs, span, state_values
from ratoon.cli.render.output import counted, line, remark, reserve_stdout, say, say_json
from ratoon.cli.render.shell import command
from ratoon.client.deps import entered_deps
from ratoon.client.runner import Runner
from ratoon.client.service import ThreadService, status_of
from ratoon.client.shown_state import with_shown_state
from ratoon.errors import RatoonError, ThreadBusy, UsageError
from ratoon.ledger.results import RunResult
from ratoon.stores.protocol import ThreadInfo


def answer(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[APP] THREAD [ID=VALUE]...", help="With APP, the app's own types check the values."),
    ],
    answer: Answer = None,
    state: State = None,
    by: By = None,
    store: Store = None,
) -> None:
    """Store answers, and run nothing."""
    app, (thread_id, *bare) = split_app(words, store)
    texts, writes = pairs("answer", "ID=VALUE", [*bare, *(answer or ())]), pairs("--state", "KEY=VALUE", state or ())
    if not texts:
        raise UsageError(f"Give an answer as ID=VALUE. For the ids: {command('show', [thread_id], store=store)}")
    root = None if app is None else load_app(app)
    values = writes if root is None else state_values(root, writes)

    async def work(service: ThreadService) -> None:
        reader = service if root is None else service.runner()
        await reader.answer(thread_id, await answer_values(service, thread_id, texts), state=values, by=by)
        remark(f"Stored {counted(len(texts), 'answer')}. {await _what_next(service, app, thread_id, store)}")

    with_service(ThreadService(store, [] if root is None else [root]), work)


def send(
    words: Annotated[list[str], typer.Argument(metavar="THREAD TOPIC [VALUE]", help="Without VALUE it sends None.")],
    parse_json: Annotated[bool, typer.Option("--parse-json", help="Read VALUE as JSON. Else it is text.")] = False,
    store: Store = None,
) -> None:
    """Leave a message for ctx.receive or ctx.poll."""
    app, rest = split_app(words, store)
    if len(rest) not in (2, 3):
        raise UsageError("send takes THREAD TOPIC [VALUE]. Put a VALUE that has spaces in quotes.")
    thread_id, topic, *texts = rest
    value = None if not texts else json_value(texts[0]) if parse_json else texts[0]

    async def work(service: ThreadService) -> None:
        await service.send(thread_id, topic, value)
        remark(f"Sent on {line(repr(topic))}. {await _what_next(service, app, thread_id, store)}")

    with_service(ThreadService(store), work)


def cancel(
    words: Annotated[list[str], typer.Argument(metavar="[APP] THREAD", help="APP is needed only to undo calls.")],
    store: Store = None,
) -> None:
    """End a thread's unfinished turn, wherever it runs. With APP, also run its undo functions here."""
    app, thread_id = split_app(words, store)[0], only_thread(words, store)

    async def work(service: ThreadService) -> tuple[ThreadInfo, ThreadInfo]:
        turn = (before := await service.info(thread_id)).head.turn
        thread = await service.cancel(thread_id)
        if app and thread.head.turn == turn and not thread.has_ended:
            runner = Runner((loaded := LoadedApp(app)).root(), store=service.store)
            async with entered_deps(loaded.deps(), [runner]):
                thread = await runner._until_undone(thread)
        return before, thread

    before, thread = with_service(ThreadService(store), work)
    is_same_turn = thread.head.turn == before.head.turn
    if is_same_turn and not thread.has_ended:
        again = command("cancel", [app or "APP", thread_id], store=store)
        if thread.status == "failed":
            raise RatoonError(f"An undo of the thread {thread_id!r} has failed. To try it here:\n  {again}")
        remark(f"Thread {line(thread_id)} has calls to undo first. A worker does that. If there is none:\n  {again}")
        return
    if before.is_between_turns and before.head.misfit is not None:
        outcome = "has lost the queued input that no worker could begin"
    elif (status := status_of(thread)) == "cancelled":
        outcome = "is cancelled"
    elif before.has_ended or (is_same_turn and thread.status == "completed"):
        outcome = f"is {status}: its turn had ended already"
    else:
        outcome = "has had its turn cancelled, and goes on with the next input"
    remark(f"Thread {line(thread_id)} {outcome}.")


def fork(
    app: App,
    thread: Thread,
    at: Annotated[str, typer.Option(metavar="PATH", help="The first call to run anew. The path's end will do.")],
    new: Annotated[
        str | None, typer.Option("--thread", metavar="NEW", help="The new thread's id. Else one is made.")
    ] = None,
    state: State = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Copy a thread up to one call. Prints the new id."""
    reserve_stdout()
    root = load_app(app)
    values = state_values(root, pairs("--state", "KEY=VALUE", state or ()))

    async def work(service: ThreadService) -> RunResult:
        history = (await service.load(thread, all_turns=True)).history
        calls = [call for call in history.calls.values() if call.parent]
        paths = [call.path for call in calls if call.id > history.turns[-1].id or call.path == at]
        return await service.runner().fork(thread, at=whole_path(at, paths), new_thread_id=new, state=values)

    result = with_service(ThreadService(store, [root]), work)
    if as_json:
        return say_json(with_shown_state(root, result))
    say(line(result.thread_id))
    remark(f"Forked. Run it with:\n  {command('resume', [app, result.thread_id], store=store)}")


def delete(words: ThreadAfterApp, store: Store = None) -> None:
    """Remove a thread with all its records."""
    thread_id = only_thread(words, store)
    try:
        with_service(ThreadService(store), lambda service: service.delete(thread_id))
    except ThreadBusy:
        stop = command("cancel", [thread_id], store=store)
        raise ThreadBusy(f"The thread {thread_id!r} is being run. Stop it first:\n  {stop}") from None
    remark(f"Deleted thread {line(thread_id)}.")


def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="A number and s, m, h, d or w, such as 30d.")],
    workflow: OfWorkflow = None,
    store: Store = None,
) -> None:
    """Delete old completed and cancelled threads, and the old rounds of paused ones."""
    age = span("--older-than", older_than)
    count = with_service(ThreadService(store), lambda service: service.prune(age, workflow=workflow))
    remark(f"Deleted {counted(count, 'thread')}.")


def erase(
    user: Annotated[str, typer.Option("--user", metavar="USER", help="Whose data to remove.")], store: Store = None
) -> None:
    """Remove a user's threads, memory and cached results."""
    count = with_service(existing(store), lambda service: service.erase(user=user))
    remark(f"Erased the user {line(user)}, with {counted(count, 'thread')}.")


def clear_cache(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="A node's name. Else all nodes.")] = None,
    store: Store = None,
) -> None:
    """Remove cached results."""
    count = with_service(existing(store), lambda service: service.clear_cache(node))
    remark(f"Removed {counted(count, 'cached result')}.")


async def _what_next(service: ThreadService, app: str | None, thread_id: str, store: str | None) -> str:
    if (thread := await service.info(thread_id)).has_ended:
        return f"The thread's latest turn is {thread.status}."
    lead = "If no process is running the thread, go on" if thread.status == "running" else "Go on"
    if service.store.has_workers and thread.status != "failed":
        lead = "A worker takes it from here. If there is none, go on"
    return f"{lead} with:\n  {command('resume', [app or 'APP', thread_id], store=store)}"
