"""A store that lasts as long as the object. Values in it are encoded, exactly as on disk."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count, dropwhile, islice, takewhile
from typing import Unpack

from ratoon.errors import RatoonError
from ratoon.ledger.mail import count_queued
from ratoon.ledger.records import Row, Tags
from ratoon.stores.protocol import (
    APP,
    DUE_AT_ONCE,
    Batch,
    Committed,
    Head,
    Job,
    Lease,
    Merge,
    Snapshot,
    Store,
    ThreadFilter,
    ThreadInfo,
    attempt,
    busy,
    holder_of,
    name_of,
    not_found,
    roles_in,
    taken_over,
    thread_id_of,
)


@dataclass(slots=True)
class _Thread:
    info: ThreadInfo
    records: list[Row] = field(default_factory=list)
    snapshot: Snapshot | None = None
    epoch: int = 0
    owned: bool = False
    mail: dict[int, Row] = field(default_factory=dict)
    requests: dict[str, int] = field(default_factory=dict)

    def update(self, head: Head, updated_at: float) -> None:
        old = self.info  # `replace` would take three times as long.
        self.info = ThreadInfo(
            old.thread_id, old.key, old.workflow, old.created_at, updated_at, head, old.posted, old.queued, old.tags
        )


def _entries(tags: Tags, asking: object, roles: Sequence[str]) -> list[Hashable]:
    """What a thread is found by. Each kind has a shape of its own."""
    return [*([] if tags.user is None else [tags.user]), *tags.labels.items(), *([()] if asking else []), *zip(roles)]


def _entries_of(thread: ThreadInfo) -> list[Hashable]:
    head = thread.head
    return _entries(thread.tags, head.questions, roles_in(head.addressed) if head.questions else [])


class MemoryStore(Store):
    """Owns its threads' records, mail and snapshots, the state keys that they share, and the cache."""

    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[bytes, tuple[str, bytes, float | None, str | None]] = {}
        self._memory: dict[bytes, dict[str, bytes]] = {}
        self._by_id: dict[str, _Thread] = {}
        self._by_key: dict[int, _Thread] = {}
        self._index: defaultdict[Hashable, set[int]] = defaultdict(set)
        """The keys of the threads that have each of `_entries`."""
        self._keys = count(1)
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return "this runner's memory store"

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> Committed:
        fenced: dict[Lease, RatoonError] = {}
        with self._lock:
            for (
                lease,
                _,
                records,
                head,
                snapshot,
                release,
                consumed,
                requests,
                returned,
                reply,
                tags,
                dequeued,
            ) in batches:
                thread = self._by_key.get(lease.thread.key)
                if thread is None or thread.epoch != lease.epoch or not thread.owned:
                    fenced[lease] = taken_over(lease)
                    continue
                thread.records += records
                before = thread.info
                if head:
                    thread.update(head, time.time())
                if tags or dequeued:
                    thread.info = replace(
                        thread.info, tags=tags or thread.info.tags, queued=thread.info.queued - dequeued
                    )
                if tags or (head and (head.questions or before.head.questions)):
                    self._unlist(before)
                    self._list(thread.info)
                if snapshot:
                    thread.snapshot = snapshot
                if release:
                    thread.owned = False
                    if thread.info.queued:
                        self.left_with_queue.add(lease.thread.key)
                for number in consumed:
                    thread.mail.pop(number, None)
                if returned:
                    thread.mail = dict(sorted([*thread.mail.items(), *returned]))
                if requests:
                    thread.requests.update(requests)
                if reply:
                    self.post(reply[0], [reply[1]], None)
            return fenced, list(map(attempt, jobs)) if jobs else []

    def claim(self, thread_id: str, workflow: str | None) -> Lease:
        thread = self._by_id.get(thread_id)
        if thread is not None and thread.owned:
            raise busy(thread_id)
        if thread is None or not thread.info.head.turn:
            if workflow is None:
                raise not_found(thread_id, self)
            key, now = thread.info.key if thread else next(self._keys), time.time()
            info = ThreadInfo(thread_id, key, workflow, now, now, Head())
            thread = self._by_id[thread_id] = self._by_key[key] = _Thread(info, epoch=thread.epoch if thread else 0)
        thread.epoch += 1
        thread.owned = True
        return Lease(thread.info, thread.epoch)

    def abandon(self, lease: Lease) -> None:
        self.commit([Batch(lease, 0, [], release=True)])

    def find(self, thread_id: str) -> ThreadInfo | None:
        thread = self._by_id.get(thread_id)
        return thread.info if thread and thread.info.head.turn else None

    def read(self, key: int, after: int) -> list[Row]:
        return self._by_key[key].records[after:] if key in self._by_key else []

    def snapshot(self, key: int) -> Snapshot | None:
        return self._by_key[key].snapshot if key in self._by_key else None

    def threads(self, *, limit: int = 50, **only: Unpack[ThreadFilter]) -> list[ThreadInfo]:
        role = only.get("to")
        entries = _entries(Tags(only.get("user"), only.get("labels") or {}), only.get("asking"), [role] if role else [])
        search = name_of(only.get("search") or "").lower()

        def wanted(info: ThreadInfo) -> bool:
            return (
                info.head.turn > 0
                and only.get("status") in (None, info.status_at(only["at"]) if "at" in only else info.status)
                and only.get("workflow") in (None, info.workflow)
                and (not search or search in name_of(info.thread_id).lower())
            )

        with self._lock:
            keys: Iterable[int] = reversed(self._by_key)
            if entries:
                rarest, *others = sorted((self._index.get(entry, set()) for entry in entries), key=len)
                keys = sorted(rarest.intersection(*others) if others else rarest, reverse=True)
            if (before := only.get("before")) is not None:
                keys = dropwhile(before.__le__, keys)
            return list(islice(filter(wanted, (self._by_key[key].info for key in keys)), limit))

    def _list(self, thread: ThreadInfo) -> None:
        for entry in _entries_of(thread):
            self._index[entry].add(thread.key)

    def _unlist(self, thread: ThreadInfo) -> None:
        for entry in _entries_of(thread):
            self._index[entry].discard(thread.key)
            if not self._index[entry]:
                del self._index[entry]

    def post(self, key: int, items: Sequence[Row], expected: int | None) -> int:
        if (thread := self._by_key.get(key)) is None or expected not in (None, first := thread.info.posted):
            return 0
        thread.mail.update(enumerate(items, first + 1))
        thread.info = replace(thread.info, posted=first + len(items), queued=thread.info.queued + count_queued(items))
        return first + 1

    def mail(self, key: int, after: int) -> list[tuple[int, Row]]:
        with self._lock:
            waiting = self._by_key[key].mail if key in self._by_key else {}
            return list(takewhile(lambda entry: entry[0] > after, reversed(waiting.items())))[::-1]

    def posted(self, keys: Sequence[int]) -> dict[int, int]:
        return {key: had for key in keys if (thread := self._by_key.get(key)) and (had := thread.info.posted)}

    def due(self, now: float, after: int = 0, limit: int = DUE_AT_ONCE) -> list[ThreadInfo]:
        with self._lock:
            free = (thread.info for key, thread in self._by_key.items() if key > after and not thread.owned)
            return list(islice((info for info in free if info.head.turn and info.status_at(now) == "running"), limit))

    def calls_of(self, key: int) -> list[ThreadInfo]:
        return []  # Calls are queued only in a fleet, which cannot share a store in memory.

    def request(self, key: int, request_id: str) -> int:
        return self._by_key[key].requests.get(request_id, 0) if key in self._by_key else 0

    def cached(self, key: bytes, now: float) -> bytes | None:
        _, entry, expires, _ = self._cache.get(key, (None, None, None, None))
        return entry if expires is None or expires > now else None

    def cache(self, key: bytes, node: str, entry: bytes, expires: float | None, user: str | None = None) -> None:
        self._cache[key] = node, entry, expires, user

    def memory(self, user: str | None) -> dict[str, bytes]:
        with self._lock:
            return self._memory.get(APP, {}) | self._memory.get(holder_of("user:", user), {})

    def users_with_memory(self) -> list[str]:
        with self._lock:
            return [thread_id_of(holder) for holder in self._memory if holder != APP]

    def remember(self, user: str | None, keys: Sequence[str], merge: Merge, batch: Batch | None) -> None:
        merged = merge({key: held[key] for key in keys if key in (held := self._memory.get(holder_of(key, user), {}))})
        if batch and (fenced := MemoryStore.commit(self, [batch])[0]):  # No commit of its own, for a subclass to see.
            raise fenced[batch.lease]
        for key, blob in merged.items():
            self._memory.setdefault(holder_of(key, user), {})[key] = blob
        self.has_app_memory = APP in self._memory

    def forget(self, user: str) -> None:
        self._memory.pop(name_of(user), None)
        self._cache = {key: kept for key, kept in self._cache.items() if kept[3] != user}
        for thread in [each for each in self._by_key.values() if not (each.info.head.turn or each.owned)]:
            self.delete(thread.info.thread_id)

    def evict(self, node: str | None) -> int:
        before, self._cache = self._cache, {k: kept for k, kept in self._cache.items() if node not in (None, kept[0])}
        return len(before) - len(self._cache)

    def delete(self, thread_id: str) -> None:
        if thread := self._by_id.get(thread_id):
            if thread.owned:
                raise busy(thread_id)
            del self._by_id[thread_id], self._by_key[thread.info.key]
            self._unlist(thread.info)

    def prune(self, cutoff: float, workflow: str | None, now: float) -> int:
        self._cache = {key: kept for key, kept in self._cache.items() if self.cached(key, now)}
        ended = [
            each.info for each in self._by_key.values() if each.info.has_ended and not (each.owned or each.info.queued)
        ]
        old = [info for info in ended if info.updated_at <= cutoff and workflow in (None, info.workflow)]
        for info in old:
            self.delete(info.thread_id)
        return len(old)

    def rewrite(self, thread: ThreadInfo, records: list[Row], snapshot: Snapshot, calls: Sequence[int]) -> int:
        if (found := self._by_key.get(thread.key)) and found.owned:
            raise busy(thread.thread_id)
        if found and len(found.records) == len(records):
            found.records, found.snapshot = records, snapshot
        return 0

    def shrink(self) -> None:
        pass

    def crashed(self) -> "MemoryStore":
        """A copy, as the death of every process would leave it: with no owners."""
        left = MemoryStore()
        for key, thread in self._by_key.items():
            copy = replace(thread, records=thread.records.copy(), mail=thread.mail.copy(), owned=False)
            left._by_key[key] = left._by_id[thread.info.thread_id] = copy
            left._list(thread.info)
        left._keys, left._cache = count(max(self._by_key, default=0) + 1), self._cache.copy()
        left._memory, left.has_app_memory = deepcopy(self._memory), self.has_app_memory
        return left

    def close(self) -> None:
        pass
