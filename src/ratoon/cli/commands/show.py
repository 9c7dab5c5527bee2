"""`show`, `events` and `graph`: what one thread has done, or what a workflow would do."""

from dataclasses import replace
from textwrap import indent
from typing import Annotated

import typer

from ratoon.cli.parsing.apps import load_app
from ratoon.cli.parsing.arguments import App, Json, Store, Thread, ThreadAfterApp, only_thread, whole_path, with_service
from ratoon.cli.render.calls import CallOutline, spent
from ratoon.cli.render.output import (
    bold,
    coloured,
    counted,
    dim,
    line,
    moment,
    remark,
    reserve_stdout,
    safe,
    say,
    say_json,
    tags_text,
    value_line,
)
from ratoon.cli.render.pauses import question_list, queued_text, waits
from ratoon.cli.render.shell import command
from ratoon.client.service import ThreadService, status_of, summary
from ratoon.client.shown_call_state import ShownStates
from ratoon.client.shown_state import with_shown_state
from ratoon.engine.loading import LoadedThread
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.mail import queued_in
from ratoon.ledger.recorded import Turn
from ratoon.ledger.results import dollars
from ratoon.ledger.tree import CallTree, call_tree, fork_origin, state_at
from ratoon.nodes.workflow import Workflow
from ratoon.values.json.outward import readable

_WIDTH, _QUEUED = 200, 20


def show(
    thread_id: Thread,
    path: Annotated[
        str | None, typer.Option("--call", metavar="PATH", help="One call in full. The path's end will do.")
    ] = None,
    whole: Annotated[bool, typer.Option("--all", help="Fold no calls and cut no values.")] = False,
    number: Annotated[int | None, typer.Option("--turn", min=1, metavar="N", help="An earlier turn.")] = None,
    app: Annotated[
        str | None, typer.Option("--app", metavar="APP", help="With its code, also what each call took from state.")
    ] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Show a thread's calls, with their inputs, outputs and errors."""
    if app is not None:
        reserve_stdout()
    workflow = None if app is None else load_app(app)

    async def work(service: ThreadService) -> tuple[LoadedThread, Turn, ShownStates | None]:
        loaded, turn = await service.load_turn(thread_id, number)
        if workflow is not None:
            service.check_workflow(workflow.name, loaded.thread)
        elif path is None:
            return loaded, turn, None
        elif not loaded.is_whole:
            loaded, turn = await service.load_turn(thread_id, turn.number)
        return loaded, turn, await service.states_in(loaded, turn)

    loaded, turn, states = with_service(ThreadService(store, [] if workflow is None else [workflow]), work)
    thread, unanswered = loaded.thread, loaded.questions(plain=True)
    root = call_tree(loaded.history, turn, plain=workflow is None, states=states)
    if path is not None:
        root = _at(root, path)
        found = next(each for each in reversed(loaded.history.calls.values()) if each.path == root.path)
        root = replace(root, state=state_at(found, states))
    root, origin = with_shown_state(workflow, root), fork_origin(turn)
    is_current = turn is loaded.turn and path is None
    questions = unanswered if is_current else []
    queued = [readable(item.input) for _, item in queued_in(loaded.mail)] if is_current else []
    if as_json:
        listed = summary(thread, open_questions=len(unanswered)) | {"queued_inputs": queued}
        usage = {"usage": turn.total, "thread_usage": turn.thread_usage}
        return say_json(
            {**listed, "turn": turn.number, "forked_from": origin, **usage, "questions": questions, "root": root}
        )
    status = status_of(thread) if turn is loaded.turn and turn.status == "paused" else turn.status
    tokens = f", {counted(turn.total.requests, 'request')}, {spent(turn.total)}" if turn.total else ""
    if turn.spent_before and (cost := turn.thread_usage.cost):
        tokens += f", {dollars(cost)} with the turns before"
    when = dim(f"turn {turn.number}, begun {moment(turn.started_at)}{tokens}")
    tags = tags_text(thread.user, thread.labels)
    say(f"{bold(line(thread_id))}  {line(thread.workflow)}  {coloured(status, status)}  {when}{tags}\n")
    if origin:
        say(dim(f"A fork of {line(origin['thread_id'])}, at {line(origin['path'])}.\n"))
    if turn.pruned:
        say(dim(f"{counted(turn.pruned, 'call')} of earlier rounds were pruned.\n"))
    if root:
        outline = CallOutline(root, whole)
        say("\n".join(outline.lines(root, "", in_full=path is not None)))
        if root.state and workflow is None and (root.state.values or root.state.unknown):
            remark(dim("\nAdd --app APP to see all of that state, and which of it the call took as arguments."))
        if outline.folded:
            remark(
                dim(f"\nSee one call with --call PATH, or all: {command('show', [thread_id], ['--all'], store=store)}")
            )
    if turn.failure and path is None:
        failure = turn.failure
        say(f"\n{coloured('Failed', 'failed')} at {line(failure.path)}")
        say(indent(safe(failure.traceback or f"{failure.error_type}: {failure.message}").rstrip(), "  "))
    if queued:
        inputs = [f"  {value_line(each, None if whole else _WIDTH)}" for each in queued[: None if whole else _QUEUED]]
        say("\n".join(["", queued_text(len(queued)), *inputs]))
    if is_current and (waiting := waits(loaded, "APP", store)):
        say("\n" + waiting)
    if questions:
        say("\n" + question_list(questions, "APP", thread_id, store, whole=whole))
    elif turn.status == "running":
        remark(f"\nIf its process has ended, go on with: {command('resume', ['APP', thread_id], store=store)}")


def _at(root: CallTree | None, path: str) -> CallTree:
    queue = [root] if root else []
    for call in queue:
        queue += call.children
    calls = {call.path: call for call in queue}
    return calls[whole_path(path, list(calls))]


def events(
    words: ThreadAfterApp,
    after: Annotated[int, typer.Option(min=0, metavar="SEQ", help="Only events with a higher seq.")] = 0,
    store: Store = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, with whole values.")] = False,
) -> None:
    """Print a thread's events, and follow it until it stops."""
    thread_id = only_thread(words, store)

    async def work(service: ThreadService) -> None:
        async for event in service.events(thread_id, after=after):
            if as_json:
                say_json(event)
            else:
                say(_described(event))

    with_service(ThreadService(store), work)


def _described(event: StreamEvent) -> str:
    name = f"  {line(event.name or '')}" if event.kind == "custom" else ""
    data = "" if event.data is None else f"  {value_line(event.data, _WIDTH)}"
    return f"{dim(f'{event.seq:>5}')}  {event.kind:<8}  {line(event.path)}{name}{data}"


def graph(app: App) -> None:
    """Print a workflow as a Mermaid flowchart."""
    reserve_stdout()
    root = load_app(app)
    workflow = root if isinstance(root, Workflow) else Workflow(root.name, [("START", root)])
    say(safe(workflow.to_mermaid().rstrip()))
