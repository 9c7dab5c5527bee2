"""The list of commands, in the order of `--help`."""

from typing import Annotated

import typer

from ratoon.cli.commands import change, lists, past, run, serve, show, stores, submit
from ratoon.cli.render.output import say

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


for each in (
    *(run.run, run.resume, lists.ls, lists.inbox, show.show, show.graph, change.answer, change.send, change.cancel),
    *(change.fork, show.events, change.delete, change.prune, change.erase, change.clear_cache),
    *(stores.check, submit.submit, serve.worker, serve.mcp, serve.serve, stores.copy, stores.backup),
):
    cli.command()(each)
cli.command("eval")(past.evaluate)
cli.command()(past.export)
