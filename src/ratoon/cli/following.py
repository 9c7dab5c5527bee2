"""`events`: what a thread has done, and then what it does, a line at a time."""

from typing import Annotated

import typer

from ratoon.cli.options import Store, ThreadAfterApp
from ratoon.cli.output import dim, say, say_json
from ratoon.cli.stored import only_thread, with_threads
from ratoon.cli.text import line, value_line
from ratoon.client.threads import Threads
from ratoon.ledger.events import StreamEvent

_WIDTH = 200


def events(
    words: ThreadAfterApp,
    after: Annotated[int, typer.Option(min=0, metavar="SEQ", help="Only events with a higher seq.")] = 0,
    store: Store = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, with whole values.")] = False,
) -> None:
    """Print a thread's events, and follow it until it stops."""
    thread_id = only_thread(words, store)

    async def work(threads: Threads) -> None:
        async for event in threads.events(thread_id, after=after):
            if as_json:
                say_json(event)
            else:
                say(_described(event))

    with_threads(Threads(store), work)


def _described(event: StreamEvent) -> str:
    name = f"  {line(event.name or '')}" if event.kind == "custom" else ""
    data = "" if event.data is None else f"  {value_line(event.data, _WIDTH)}"
    return f"{dim(f'{event.seq:>5}')}  {event.kind:<8}  {line(event.path)}{name}{data}"
