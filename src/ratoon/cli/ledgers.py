"""Reading a store without the app's code. Nothing here makes a store or changes a thread."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from typing import TypeVar

from ratoon.core.history import History
from ratoon.core.results import Question
from ratoon.runtime.reading import Reading
from ratoon.stores import store_at
from ratoon.stores.committer import Committer
from ratoon.stores.protocol import Store, ThreadInfo, not_found

T = TypeVar("T")


class Ledgers:
    """The threads of one store. Make it on the loop that will use it."""

    def __init__(self, store: Store) -> None:
        self.store, self._committer = store, Committer(store)

    async def find(self, thread_id: str) -> ThreadInfo:
        if (thread := await self._committer.read(self.store.find, thread_id)) is None:
            raise not_found(thread_id, self.store)
        return thread

    async def page(self, limit: int, before: str | None, **filters: object) -> tuple[list[ThreadInfo], bool]:
        """The newest threads that are older than `before`, and whether there are more."""
        key = None if before is None else (await self.find(before)).key
        threads = await self._committer.read(self.store.threads, before=key, limit=limit + 1, **filters)
        return threads[:limit], len(threads) > limit

    async def history(self, thread: ThreadInfo, *, all_turns: bool = False) -> History:
        return (await Reading.of(self._committer, thread, 0 if all_turns else thread.head.turn - 1)).history

    async def questions(self, thread: ThreadInfo, ids: Collection[str]) -> dict[str, Question]:
        """Those of the questions that the thread has ever asked. Answered ones count: an answer may be repeated."""
        found: dict[str, Question] = {}
        for all_turns in (False, True):
            if len(found) < len(ids):
                calls = (await self.history(thread, all_turns=all_turns)).calls.values()
                found = {c.asked.id: c.question(plain=True) for c in calls if c.asked and c.asked.id in ids}
        return found


def open_questions(history: History) -> list[Question]:
    return [call.question(plain=True) for call in history.turns[-1].open.values()]


def with_ledgers(location: str | None, work: Callable[[Ledgers], Awaitable[T]]) -> T:
    async def main() -> T:
        with closing(store_at(location)) as store:
            return await work(Ledgers(store))

    return asyncio.run(main())
