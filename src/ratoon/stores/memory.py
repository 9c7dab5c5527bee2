"""A store that lasts as long as the object. Values in it are encoded, exactly as on disk."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from ratoon.core.records import Record, Status
from ratoon.stores.protocol import Batch, Head, Job, Lease, Snapshot, Store, ThreadInfo, attempt, busy, not_found


@dataclass(slots=True)
class _Thread:
    info: ThreadInfo
    records: list[Record] = field(default_factory=list)
    snapshot: Snapshot | None = None
    epoch: int = 0
    owned: bool = False


class MemoryStore(Store):
    def __init__(self) -> None:
        self._by_id: dict[str, _Thread] = {}
        self._by_key: dict[int, _Thread] = {}
        self._keys = count(1)
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return "this runner's memory store"

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> tuple[list[Lease], list[Any]]:
        fenced = []
        with self._lock:
            for lease, _, records, head, snapshot, release in batches:
                thread = self._by_key.get(lease.thread.key)
                if thread is None or thread.epoch != lease.epoch or not thread.owned:
                    fenced.append(lease)
                    continue
                thread.records += records
                if head:
                    thread.info = replace(thread.info, head=head, updated_at=time.time())
                if snapshot:
                    thread.snapshot = snapshot
                if release:
                    thread.owned = False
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

    def read(self, key: int, after: int) -> list[Record]:
        return self._by_key[key].records[after:] if key in self._by_key else []

    def snapshot(self, key: int) -> Snapshot | None:
        return self._by_key[key].snapshot if key in self._by_key else None

    def threads(
        self,
        *,
        status: Status | None = None,
        workflow: str | None = None,
        asking: bool = False,
        before: int | None = None,
        limit: int = 50,
    ) -> list[ThreadInfo]:
        def wanted(info: ThreadInfo) -> bool:
            return (
                info.head.turn > 0
                and status in (None, info.status)
                and workflow in (None, info.workflow)
                and (not asking or info.head.questions > 0)
                and (before is None or info.key < before)
            )

        with self._lock:
            return list(islice(filter(wanted, (t.info for t in reversed(self._by_key.values()))), limit))

    def close(self) -> None:
        pass
