"""The arguments and options that several commands share."""

from typing import Annotated

import typer

from ratoon.ledger.records import Status

App = Annotated[str, typer.Argument(metavar="APP", help="file.py, file.py:name or module:name.")]
Thread = Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id.")]
Store = Annotated[
    str | None,
    typer.Option("--store", metavar="STORE", help="Where threads are kept. Else RATOON_STORE, or .ratoon/ratoon.db."),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="For agents that name none: provider:name or a URL. Else RATOON_MODEL."
    ),
]
Direct = Annotated[
    str | None, typer.Option(metavar="URL", help="The database's own address, if --store is a transaction pooler.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
NoAsk = Annotated[bool, typer.Option("--no-ask", help="On a terminal too, print questions and exit.")]
Limit = Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="How many threads.")]
Before = Annotated[str | None, typer.Option(metavar="THREAD", help="Only threads older than this one.")]
OfStatus = Annotated[Status | None, typer.Option(help="Only threads with this status.")]
OfWorkflow = Annotated[str | None, typer.Option(metavar="NAME", help="Only threads of this workflow.")]
State = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a state key. Repeatable.")]
Answer = Annotated[list[str] | None, typer.Option(metavar="ID=VALUE", help="Answer a question. Repeatable.")]
ThreadAfterApp = Annotated[list[str], typer.Argument(metavar="THREAD", help="The thread's id. No APP is needed.")]
Input = Annotated[
    str | None, typer.Argument(metavar="INPUT", help="Text, unless the first node asks for another type.")
]
InputFile = Annotated[str | None, typer.Option(metavar="FILE", help="Read INPUT from a file, or - for stdin.")]
NewThread = Annotated[str | None, typer.Option(metavar="ID", help="The thread's id. Else one is made.")]
RequestId = Annotated[
    str | None, typer.Option(metavar="ID", help="A repeat with this id starts nothing, and gets the first result.")
]
