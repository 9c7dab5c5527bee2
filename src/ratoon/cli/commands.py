"""The list of commands, and the options of those that run or show threads. The work is done in the other files."""

from typing import Annotated, Literal

import typer

from ratoon.cli import backup, checking, copying, following, mcp, serving, steering, submitting, working
from ratoon.cli.apps import load_app
from ratoon.cli.listing import Page, list_questions, list_threads
from ratoon.cli.options import (
    Answer,
    App,
    Before,
    Input,
    InputFile,
    Json,
    Limit,
    Model,
    NewThread,
    NoAsk,
    OfStatus,
    OfWorkflow,
    RequestId,
    State,
    Store,
    Thread,
)
from ratoon.cli.output import reserve_stdout, say
from ratoon.cli.reading import input_text, pairs
from ratoon.cli.running import Sitting
from ratoon.cli.showing import show_thread
from ratoon.cli.stored import with_threads
from ratoon.cli.text import safe
from ratoon.client.threads import Threads
from ratoon.errors import UsageError
from ratoon.nodes.workflow import Workflow

cli = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 completed, 1 failed or cancelled, 2 wrong usage, 3 paused.",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"ratoon {version('ratoon')}")
        raise typer.Exit


@cli.callback()
def ratoon(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run workflows that pause for people and survive being killed."""


@cli.command()
def run(
    app: App,
    text: Input = None,
    input_file: InputFile = None,
    thread: NewThread = None,
    state: State = None,
    request_id: RequestId = None,
    model: Model = None,
    store: Store = None,
    as_json: Json = False,
    no_ask: NoAsk = False,
) -> None:
    """Start a thread, or its next turn."""
    text, values = input_text(text, input_file), pairs("--state", "KEY=VALUE", state or ())
    raise typer.Exit(Sitting(app, thread, store, model, as_json=as_json, ask=not no_ask).run(text, values, request_id))


@cli.command()
def resume(
    app: App,
    thread: Thread,
    answer: Answer = None,
    state: State = None,
    on_divergence: Annotated[
        Literal["fail", "reuse", "rerun"], typer.Option(help="What to do when a call's input differs from its record.")
    ] = "fail",
    later: Annotated[bool, typer.Option("--later", help="Hand it to a worker or a server, and run nothing.")] = False,
    model: Model = None,
    store: Store = None,
    as_json: Json = False,
    no_ask: NoAsk = False,
) -> None:
    """Go on after a pause, a failure or a crash."""
    answers, values = pairs("--answer", "ID=VALUE", answer or ()), pairs("--state", "KEY=VALUE", state or ())
    if later:
        if model is not None:
            raise UsageError("With --later a worker runs the thread, so --model would do nothing.")
        return submitting.resubmit(app, thread, answers, values, on_divergence, store, as_json)
    sitting = Sitting(app, thread, store, model, as_json=as_json, ask=not no_ask)
    raise typer.Exit(sitting.resume(answers, values, on_divergence))


@cli.command()
def ls(
    status: OfStatus = None,
    workflow: OfWorkflow = None,
    limit: Limit = 50,
    before: Before = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List threads, newest first."""
    page = Page(store, limit, before, {"status": status, "workflow": workflow})
    with_threads(Threads(store), lambda threads: list_threads(threads, page, as_json))


@cli.command()
def inbox(
    status: OfStatus = None,
    workflow: OfWorkflow = None,
    limit: Limit = 20,
    before: Before = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """List the open questions of all threads."""
    page = Page(store, limit, before, {"status": status, "workflow": workflow})
    with_threads(Threads(store), lambda threads: list_questions(threads, page, as_json))


@cli.command()
def show(
    thread: Thread,
    call: Annotated[str | None, typer.Option(metavar="PATH", help="One call in full. The path's end will do.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="Fold no calls and cut no values.")] = False,
    turn: Annotated[int | None, typer.Option(min=1, metavar="N", help="An earlier turn.")] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Show a thread's calls, with their inputs, outputs and errors."""
    with_threads(
        Threads(store),
        lambda threads: show_thread(threads, thread, store, number=turn, path=call, whole=whole, as_json=as_json),
    )


@cli.command()
def graph(app: App) -> None:
    """Print a workflow as a Mermaid flowchart."""
    reserve_stdout()
    root = load_app(app)
    workflow = root if isinstance(root, Workflow) else Workflow(root.name, [("START", root)])
    say(safe(workflow.to_mermaid().rstrip()))


for each in (
    steering.answer,
    steering.send,
    steering.cancel,
    steering.fork,
    following.events,
    steering.delete,
    steering.prune,
    checking.check,
    submitting.submit,
    working.worker,
    mcp.mcp,
    serving.serve,
    copying.copy,
    backup.backup,
):
    cli.command()(each)
