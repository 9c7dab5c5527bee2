"""The arguments and options that several commands share, and the store, thread or call that they name."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, TypeVar

import typer

from ratoon.cli.parsing.apps import could_be_app
from ratoon.cli.render.output import counted
from ratoon.client.blocking import block_on
from ratoon.client.service import ThreadService
from ratoon.engine.inputs import IfBusy
from ratoon.errors import ThreadNotFound, UsageError
from ratoon.ledger.records import Status
from ratoon.stores.sqlite import SqliteStore

T = TypeVar("T")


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
Attach = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A file or an http(s) URL for the input. ;type=TYPE may follow. Repeatable."),
]
NewThread = Annotated[str | None, typer.Option(metavar="ID", help="The thread's id. Else one is made.")]
RequestId = Annotated[
    str | None, typer.Option(metavar="ID", help="A repeat with this id starts nothing, and gets the first result.")
]
User = Annotated[str | None, typer.Option("--user", metavar="USER", help="Whose thread it is.")]
Label = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Label the thread. Repeatable.")]
WhenBusy = Annotated[IfBusy, typer.Option(help="What becomes of the input if the thread's turn is unfinished.")]
Priority = Annotated[int | None, typer.Option(metavar="N", help="Workers take a higher one first. -1000 to 1000.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who gives the answers. It is recorded.")]
OfUser = Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's threads.")]
OfLabel = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only threads with it. Repeatable.")]
OfRole = Annotated[str | None, typer.Option(metavar="ROLE", help="Only threads with an open question to this role.")]


def with_service(service: ThreadService, work: Callable[[ThreadService], Awaitable[T]]) -> T:
    """The way from a command, which is sync, to the threads."""

    async def main() -> T:
        async with service:
            return await work(service)

    return block_on(main())


def existing(store: str | None) -> ThreadService:
    """For a command to which a mistyped path would look like an empty store, and so like success."""
    service = ThreadService(store)
    if isinstance(service.store, SqliteStore) and not service.store.path.exists():
        raise UsageError(f"There is no store at {service.store}. Give the path of one, or a postgresql:// address.")
    return service


def split_app(words: Sequence[str], store: str | None) -> tuple[str | None, Sequence[str]]:
    """A leading APP, and the other arguments. A word that is a thread's id is never taken for an APP."""
    if len(words) > 1 and could_be_app(words[0]):
        try:
            with_service(ThreadService(store), lambda service: service.info(words[0]))
        except ThreadNotFound:
            return words[0], words[1:]
    return None, words


def only_thread(words: Sequence[str], store: str | None) -> str:
    _, rest = split_app(words, store)
    if len(rest) != 1:
        raise UsageError(f"Give one THREAD, not {len(rest)}: {', '.join(map(repr, rest))}.")
    return rest[0]


def whole_path(given: str, paths: Sequence[str]) -> str:
    """That path, or the only one that ends so."""
    found = [given] if given in paths else [path for path in paths if path.endswith("/" + given)]
    if len(found) != 1:
        some = ", ".join((found or [path for path in paths if given in path] or paths)[:5])
        raise UsageError(f"This turn has {counted(len(found), 'call')} at {given!r}. Give a path such as: {some}")
    return found[0]
