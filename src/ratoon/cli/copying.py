"""`copy`: threads from one store to another."""

from typing import Annotated

import typer

from ratoon.cli import exits
from ratoon.cli.output import remark, say
from ratoon.cli.stored import existing, with_threads
from ratoon.cli.text import counted, line
from ratoon.client.copying import copy_thread, threads_to_copy
from ratoon.client.threads import Threads
from ratoon.errors import Damaged, ThreadBusy, ThreadNotFound, UsageError
from ratoon.stores.memory import MemoryStore


def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A SQLite file or a postgresql:// address.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The same. It is made if it is not there.")],
    named: Annotated[list[str] | None, typer.Argument(metavar="[THREAD]...", help="Else all, oldest first.")] = None,
    move: Annotated[bool, typer.Option("--move", help="Delete each from SOURCE once TARGET has it.")] = False,
) -> None:
    """Copy or move threads to another store."""
    old, new = existing(source), Threads(target)
    if isinstance(new.store, MemoryStore):
        raise UsageError("TARGET is in memory, and would be gone when this command ends. Give a file or an address.")
    if str(old.store) == str(new.store):
        raise UsageError("SOURCE and TARGET are the same store. To copy a thread within one, use `ratoon fork`.")

    async def work(old: Threads) -> int:
        async with new:
            ids = [(await old.info(each)).thread_id for each in dict.fromkeys(named or ())]
            ids, skipped = ids or await threads_to_copy(old), 0
            for thread_id in ids:
                try:
                    await copy_thread(old, new, thread_id, move=move)
                    say(line(thread_id))
                except (Damaged, ThreadBusy, ThreadNotFound, UsageError) as error:
                    skipped += 1
                    remark(f"Skipped {line(thread_id)}: {line(str(error))}")
        done = f"{'Moved' if move else 'Copied'} {counted(len(ids) - skipped, 'thread')} to {line(str(new.store))}"
        remark(f"{done}, and skipped {skipped:,}." if skipped else f"{done}.")
        return skipped

    raise typer.Exit(exits.FAILED if with_threads(old, work) else exits.COMPLETED)
