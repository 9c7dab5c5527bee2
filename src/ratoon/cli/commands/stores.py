"""`check`, `copy` and `backup`: the commands that work on a store as a whole."""

import os
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer

from ratoon.cli import exits
from ratoon.cli.parsing.apps import LoadedApp
from ratoon.cli.parsing.arguments import App, Json, Model, Store, existing, with_service
from ratoon.cli.render.output import bold, counted, line, mark, remark, reserve_stdout, safe, say, say_json
from ratoon.client.checking import UNFINISHED, Verdict, check_threads
from ratoon.client.copying import MemoryCopy, copy_thread, threads_to_copy
from ratoon.client.deps import entered_deps
from ratoon.client.runner import Runner
from ratoon.client.service import ThreadService
from ratoon.client.threads import Threads, every_thread
from ratoon.errors import Damaged, StoreError, ThreadBusy, ThreadNotFound, UsageError
from ratoon.stores.in_memory import MemoryStore
from ratoon.stores.sql import SqlStore
from ratoon.stores.sqlite import SqliteStore


def check(app: App, model: Model = None, store: Store = None, as_json: Json = False) -> None:
    """List the unfinished threads that the code no longer fits, and the questions that it would ask anew."""
    reserve_stdout()
    loaded = LoadedApp(app)
    tops, defined, service = loaded.tops(), {each.name for each in loaded.nodes.values()}, existing(store)

    async def work(service: ThreadService) -> tuple[list[Verdict], Counter[str]]:
        runners = [Runner(top, store=service.store, model=model) for top in tops]
        unfinished = [each.workflow for status in UNFINISHED async for each in every_thread(service, status)]
        async with entered_deps(loaded.deps(), runners):
            return [verdict for runner in runners async for verdict in check_threads(runner)], Counter(unfinished)

    verdicts, unfinished = with_service(service, work)
    others = {name: count for name, count in unfinished.items() if name not in {top.name for top in tops}}
    problems = [verdict for verdict in verdicts if verdict.problem]
    anew = [(verdict.thread_id, question) for verdict in verdicts for question in verdict.asked_anew]
    if as_json:
        say_json(
            {
                "checked": len(verdicts),
                "problems": [{"thread_id": each.thread_id, "problem": each.problem} for each in problems],
                "asked_anew": [
                    {"thread_id": thread_id, "path": each.path, "message": each.message, "changed": each.changed}
                    for thread_id, each in anew
                ],
                "other_workflows": others,
            }
        )
    else:
        for each in problems:
            say(f"{mark('failed')} {bold(line(each.thread_id))}\n{indent(safe(each.problem or ''), '  ')}\n")
        for thread_id, question in anew:
            say(f"{mark('paused')} {bold(line(thread_id))} would ask anew at {line(question.path)}")
            say(indent(safe(f"{question.message or ''}\n{question.changed}".strip()), "  ") + "\n")
        checked = counted(len(verdicts), "unfinished thread")
        say(f"Checked {checked} in {line(str(service.store))}: {counted(len(problems), 'problem')}.")
        names = f" ({line(', '.join(others), 200)})" if others else ""
        say(f"Not checked: {sum(others.values()):,} of other workflows{names}.")
    if unknown := [] if verdicts else sorted(others.keys() - defined):
        remark(
            f"Nothing was checked, and the app does not define {line(', '.join(map(repr, unknown)), 200)}, whose "
            "threads are unfinished. A thread resumes only under its workflow's name. If that was changed, put it "
            "back until they have ended. Otherwise check the app that defines it."
        )
    raise typer.Exit(exits.FAILED if problems or unknown else exits.COMPLETED)


def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A SQLite file or a postgresql:// address.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The same. It is made if it is not there.")],
    named: Annotated[list[str] | None, typer.Argument(metavar="[THREAD]...", help="Else all, oldest first.")] = None,
    move: Annotated[bool, typer.Option("--move", help="Delete each from SOURCE once TARGET has it.")] = False,
    decrypt: Annotated[bool, typer.Option("--decrypt", help="Do not encrypt TARGET with RATOON_KEY.")] = False,
) -> None:
    """Copy or move threads, with their memory, to another store. With RATOON_KEY set, the copy is encrypted."""
    old, new = existing(source), Threads(target)
    if isinstance(new.store, MemoryStore):
        raise UsageError("TARGET is in memory, and would be gone when this command ends. Give a file or an address.")
    if str(old.store) == str(new.store):
        raise UsageError("SOURCE and TARGET are the same store. To copy a thread within one, use `ratoon fork`.")
    if isinstance(old.store, SqlStore):
        old.store.keyring.accept_plain()
    if decrypt and isinstance(new.store, SqlStore):
        new.store.keyring.drop_keys()

    async def work(old: ThreadService) -> int:
        async with new:
            chosen = [await old.info(each) for each in dict.fromkeys(named or ())]
            ids, skipped = [each.thread_id for each in chosen] or await threads_to_copy(old), 0
            memory = MemoryCopy(old, new, sorted({each.user for each in chosen if each.user}) if chosen else None)
            await memory.catch_up()
            for thread_id in ids:
                try:
                    await copy_thread(old, new, thread_id, move=move)
                    say(line(thread_id))
                except (Damaged, ThreadBusy, ThreadNotFound, UsageError) as error:
                    skipped += 1
                    remark(f"Skipped {line(thread_id)}: {line(str(error))}")
            await memory.catch_up()
        for user, key in sorted(memory.conflicts, key=str):
            whose = "the app" if user is None else f"the user {user!r}"
            remark(line(f"Skipped the key {key!r} of {whose}: TARGET has another value, which was left as it is."))
        if memory.count:
            remark(f"Copied {counted(memory.count, 'key')} of memory.")
        done = f"{'Moved' if move else 'Copied'} {counted(len(ids) - skipped, 'thread')} to {line(str(new.store))}"
        remark(f"{done}, and skipped {skipped:,}." if skipped else f"{done}.")
        return skipped + len(memory.conflicts)

    raise typer.Exit(exits.FAILED if with_service(old, work) else exits.COMPLETED)


def backup(
    target: Annotated[Path, typer.Argument(metavar="FILE", help="The file to make. It must not be there yet.")],
    store: Store = None,
) -> None:
    """Copy a SQLite store to a new file, even while it is in use."""
    service, target = existing(store), target.expanduser()
    if isinstance(source := service.store, MemoryStore):
        raise UsageError("A store in memory belongs to one process, so there is nothing to back up. Give --store FILE.")
    if not isinstance(source, SqliteStore):
        raise UsageError(
            "`ratoon backup` is for SQLite stores. Back up PostgreSQL with its own tools, such as pg_dump, "
            "or copy its threads to a file with `ratoon copy`."
        )
    _refuse_existing(target)
    if not target.parent.is_dir():
        raise UsageError(f"There is no folder {target.parent}. Make it first.")
    if not source.path.stat().st_size:
        raise UsageError(f"There is no store at {source}: the file is empty.")
    try:
        with_service(service, lambda _: service.read_store(_write, source, target))
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"No backup of {source} was made at {target}: {error}.") from error
    remark(f"Backed up {line(str(source))} to {line(str(target))}.")


def _refuse_existing(target: Path) -> None:
    """SQLite would apply a log that another database has left under that name."""
    for suffix in ("", "-wal", "-journal"):
        if os.path.lexists(taken := f"{target}{suffix}"):
            raise UsageError(f"{taken} is there already, and was left as it is. Give the backup another name.")


def _write(source: SqliteStore, target: Path) -> None:
    """It gets its name only when it is whole, so a backup that was cut short is never taken for one."""
    with tempfile.TemporaryDirectory(prefix=".ratoon-backup-", dir=target.parent) as folder:
        (draft := Path(folder, "draft")).touch(0o600)
        with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
            copy.execute("PRAGMA fullfsync = ON")
            source.copy_into(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # One file, which can be read where nothing can be written.
            if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise source.damaged(verdict)
        try:
            os.link(draft, target)  # Unlike a rename, it replaces nothing.
        except OSError:  # The name has been taken since, or the file system has no links.
            _refuse_existing(target)
            draft.rename(target)
    with suppress(OSError):  # Windows cannot sync a folder.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
