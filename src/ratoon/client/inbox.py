"""The open questions of many threads, of which one that cannot be read must not hide the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ratoon.client.threads import Threads
from ratoon.engine.loading import LoadedThread
from ratoon.errors import Damaged, RatoonError, StoreError
from ratoon.ledger.results import Question
from ratoon.stores.protocol import ThreadInfo
from ratoon.values.json.outward import jsonable


class Asked(NamedTuple):
    question: Question
    as_json: Any
    at: float


class Inbox(NamedTuple):
    asking: list[tuple[ThreadInfo, list[Asked]]]
    unreadable: list[tuple[ThreadInfo, str]]
    """Each with the reason."""


async def read_inbox(source: Threads, threads: Sequence[ThreadInfo], *, plain: bool) -> Inbox:
    inbox = Inbox([], [])
    for thread in threads:
        try:
            reading = await LoadedThread.latest(source._committer, thread)
            at = {call.asked.id: call.started_at for call in reading.history.turns[-1].open.values() if call.asked}
            if asked := [Asked(each, jsonable(each), at[each.id]) for each in reading.questions(plain=plain)]:
                inbox.asking.append((thread, asked))
        except RatoonError as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise  # The store is out of reach, which says nothing about the thread.
            now = await source._committer.read(source.store.find, thread.thread_id)
            if now and now.key == thread.key:  # Otherwise it was deleted after it was listed.
                inbox.unreadable.append((thread, str(error)))
    return inbox
