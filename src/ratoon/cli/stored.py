"""The way from a command, which is sync, to a store's threads."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ratoon.cli.apps import could_be_app
from ratoon.client.threads import Threads
from ratoon.errors import ThreadNotFound, UsageError
from ratoon.stores.sqlite import SqliteStore

T = TypeVar("T")
S = TypeVar("S", bound=Threads)


def with_threads(threads: S, work: Callable[[S], Awaitable[T]]) -> T:
    async def main() -> T:
        async with threads:
            return await work(threads)

    return asyncio.run(main())


def existing(store: str | None) -> Threads:
    """For a command to which a mistyped path would look like an empty store, and so like success."""
    threads = Threads(store)
    if isinstance(threads.store, SqliteStore) and not threads.store.path.exists():
        raise UsageError(f"There is no store at {threads.store}. Give the path of one, or a postgresql:// address.")
    return threads


def split_app(words: Sequence[str], store: str | None) -> tuple[str | None, Sequence[str]]:
    """A leading APP, and the other arguments. A word that is a thread's id is never taken for an APP."""
    if len(words) > 1 and could_be_app(words[0]):
        try:
            with_threads(Threads(store), lambda threads: threads.info(words[0]))
        except ThreadNotFound:
            return words[0], words[1:]
    return None, words


def only_thread(words: Sequence[str], store: str | None) -> str:
    _, rest = split_app(words, store)
    if len(rest) != 1:
        raise UsageError(f"Give one THREAD, not {len(rest)}: {', '.join(map(repr, rest))}.")
    return rest[0]
