"""All that SQL stores share: the rows, and what is done with them. A subclass brings the connection."""

import json
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any, Unpack

from ratoon.errors import RatoonError, StoreError
from ratoon.ledger.mail import count_queued
from ratoon.ledger.records import Row
from ratoon.stores.forking import ForkAware
from ratoon.stores.keyring import Keyring
from ratoon.stores.large_values import read_packed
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
    StandIn,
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
from ratoon.stores.rows import (
    Packed,
    head_columns,
    memory_columns,
    memory_key,
    opened_memory,
    packed,
    single_row,
)
from ratoon.stores.sealed_rows import SealedRows
from ratoon.stores.searching import ROLE_SIZE, TAG_SIZE, index_entries, role_entries, search

_CHANGES = (
    "add_records", "consume", "dequeue", "add_mail", "add_request", "head", "tag", "forget_tags", "add_tag",
    "save_snapshot", "release",
)  # fmt: skip


class SqlStore(Store, SealedRows, ForkAware):
    """Owns the set of leases that this object holds. A subclass owns the connection."""

    def __init__(self) -> None:
        super().__init__()
        self.name: str | None = None
        """What `owner` last gave. Reading it does not make this object an owner."""
        self._held: set[tuple[int, int]] = set()
        self.keyring = Keyring(os.environ.get("RATOON_KEY"))
        self.watch_forks()

    def after_fork(self, *, in_child: bool) -> None:
        """The child starts afresh, and owns none of the parent's threads."""
        if in_child:
            self._held.clear()

    @abstractmethod
    def owner(self) -> str:
        """The name under which this store object owns threads."""

    @abstractmethod
    def is_present(self, owner: str) -> bool:
        """Whether the store object of that name is still alive."""

    def may_be_due(self, key: int) -> None:
        """This transaction has given the thread a reason to run. A store with a queue acts on that."""

    def hold(self, lease: Lease, held: bool) -> None:
        """Notes that this object has taken a thread, or has let it go."""
        (self._held.add if held else self._held.discard)((lease.thread.key, lease.epoch))

    def holds_any(self) -> bool:
        return bool(self._held)

    def as_append(self, batch: Batch) -> tuple[Any, ...] | None:
        """The arguments of the query `append`, if the batch is no more than one row."""
        key, last = batch.lease.thread.key, batch.lease.thread.key << 32 | batch.seq
        if batch.has_extras or (row := single_row(self.keyring.seal, batch.records, last)) is None:
            return None
        return last, row, key, batch.lease.epoch, self.name, last - len(batch.records)

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> Committed:
        if not self.keyring.may_write:
            self.keyring.admit_writer(self)
        arguments = self.as_append(batches[0]) if len(batches) == 1 and not jobs else None
        if arguments and self.writing(lambda: self.execute(self.queries["append"], arguments).rowcount, 1):
            return {}, []
        rows = [packed(self.keyring.seal, batch) for batch in batches]
        claimed: list[Lease] = []

        def work() -> Committed:
            while claimed:  # By a try that did not commit.
                self.hold(claimed.pop(), False)
            fenced, results = self._write(batches, rows), []
            for job in jobs:
                results.append(result := attempt(job))
                claimed.extend([result] if isinstance(result, Lease) else ())
            return fenced, results

        try:
            outcome = self.writing(work, 2)
        except BaseException:
            for lease in claimed:
                self.abandon(lease)
            raise
        for batch in batches:
            if batch.release:
                self.hold(batch.lease, False)
        return outcome

    def _write(self, batches: Sequence[Batch], rows: list[Packed]) -> dict[Lease, RatoonError]:
        """Each kind of change goes in one round, however many threads there are."""
        fenced: dict[Lease, RatoonError] = {}
        if not batches:
            return fenced
        keys = ",".join(f"{batch.lease.thread.key:d}" for batch in batches)
        sql, seal = self.queries["owned"].format(keys=keys) + self.for_update, self.keyring.seal
        if found := self.execute(sql, (self.name,)).fetchall():
            self.keyring.check_stamp(self, found[0][-1])
        owned = {(key, epoch): (last - (key << 32) if last else 0, *rest) for key, epoch, last, *rest, _ in found}
        changes: dict[str, list[Sequence[Any]]] = {name: [] for name in _CHANGES}
        replies, now = [], time.time()
        for batch, (its_rows, needed) in zip(batches, rows, strict=True):
            if (key := batch.lease.thread.key, batch.lease.epoch) not in owned:
                fenced[batch.lease] = taken_over(batch.lease)
                continue
            last, posted, queued, addressed = owned[key, batch.lease.epoch]
            if not _follows(batch, last, posted):
                fenced[batch.lease] = self._lost_commits(batch.lease)
                changes["release"].append((key, batch.lease.epoch))
                self.may_be_due(key)
                continue
            changes["add_records"] += its_rows
            if needed:
                self._keep(key, needed)
            if not batch.has_extras:
                continue
            changes["consume"] += [(key << 32 | number,) for number in batch.consumed]
            changes["add_mail"] += [self._mail_row(key, number, item) for number, item in batch.returned]
            changes["add_request"] += [
                (key, seal.blind(name_of(name), "request", key), turn) for name, turn in batch.requests
            ]
            if batch.head:
                changes["head"].append((*head_columns(seal, key, batch.head), now, key))
                if batch.head.addressed != addressed:
                    changes["forget_tags"] += [(key, ROLE_SIZE)] if addressed else []
                    changes["add_tag"] += [(tag, key) for tag in role_entries(roles_in(batch.head.addressed))]
            if batch.dequeued:
                changes["dequeue"].append((batch.dequeued, key))
            if tags := batch.tags:
                user = None if tags.user is None else name_of(tags.user)
                changes["tag"].append((user, json.dumps(tags.labels) if tags.labels else None, tags.priority, key))
                changes["forget_tags"] += [(key, TAG_SIZE)] if batch.lease.thread.head.turn else []
                changes["add_tag"] += [(tag, key) for tag in index_entries(tags.user, tags.labels)]
            if snapshot := batch.snapshot:
                place = key << 32 | snapshot.seq
                large = self._row(key, snapshot.large, "large", place) if snapshot.large else None
                changes["save_snapshot"].append((key, snapshot.seq, seal.close(snapshot.state, "state", place), large))
            if batch.release:
                changes["release"].append((key, batch.lease.epoch))
                if has_queue := queued > batch.dequeued:
                    self.left_with_queue.add(key)
                if has_queue or not (batch.head and batch.head.status in ("completed", "cancelled", "failed")):
                    self.may_be_due(key)
            replies += [batch.reply] if batch.reply else []
        for name, arguments in changes.items():
            self.execute_many(self.queries[name], arguments)
        for key, item in replies:
            self._post(key, [item], None)
        return fenced

    def claim(self, thread_id: str, workflow: str | None) -> Lease:
        queries, name = self.queries, name_of(thread_id)
        if workflow and (made := self.create(name, workflow)):
            lease = Lease(ThreadInfo(thread_id, made[0], workflow, made[1], made[1], Head()), 1)
            if (lease.thread.key, 1) in self._held:
                lease = self._take(lease.thread, 1)
        elif found := self.execute(queries["find"] + self.for_update, (name,)).fetchall():
            if self._is_owned(row := found[0], self.is_present):
                raise busy(thread_id)
            self.keyring.check_thread(self, row[1])
            if not (thread := self._info(row)).head.turn:
                if workflow is None:
                    raise not_found(thread_id, self)
                thread = replace(thread, workflow=workflow)
            lease = self._take(thread, row[-1] + 1)
        elif workflow:  # It was removed between the two statements.
            return self.claim(thread_id, workflow)
        else:
            raise not_found(thread_id, self)
        self.hold(lease, True)
        return lease

    def create(self, name: bytes, workflow: str) -> tuple[int, float] | None:
        """Makes the thread as this object's, unless it is there. Returns its key and the time."""
        now = time.time()
        made = self.execute(self.queries["create"], (name, workflow, now, now, self.owner(), name, APP)).fetchall()
        self.has_app_memory |= bool(made and made[0][1])
        return (made[0][0], now) if made else None

    def _take(self, thread: ThreadInfo, epoch: int) -> Lease:
        # A failover may have lost a claim that this process still acts on. That one must not pass for the new one.
        while (thread.key, epoch) in self._held:
            epoch += 1
        taken = self.execute(self.queries["claim"], (self.owner(), epoch, thread.workflow, thread.key, APP))
        self.has_app_memory |= bool(taken.fetchall()[0][0])
        return Lease(thread, epoch)

    def _lost_commits(self, lease: Lease) -> StoreError:
        return StoreError(
            f"The store {self} has lost the last commits of the thread {lease.thread.thread_id!r}, as it can in a "
            "failover to a replica that lags. This executor stopped. A resume goes on from what was kept."
        )

    def find(self, thread_id: str) -> ThreadInfo | None:
        found = [self._info(row) for row in self._select(self.queries["find"], name_of(thread_id))]
        return found[0] if found and found[0].head.turn else None

    def read(self, key: int, after: int) -> list[Row]:
        return self.read_lazily(key, after, None)

    def read_lazily(self, key: int, after: int, stand_in: StandIn | None) -> list[Row]:
        if not (rows := self._read("ledger", key, key << 32 | after, key + 1 << 32, stand_in=stand_in)):
            return []
        records = list(chain.from_iterable([part for _, part in rows]))
        first = rows[0][0][0] - len(rows[0][1]) - (key << 32)
        if first > after or first + len(records) != rows[-1][0][0] - (key << 32):
            raise self.damaged("some records of a thread are missing")
        return records[after - first :]

    def snapshot(self, key: int) -> Snapshot | None:
        return self.snapshot_lazily(key, None)

    def snapshot_lazily(self, key: int, stand_in: StandIn | None) -> Snapshot | None:
        for (place, state, _), large in self._read("large", key, key, stand_in=stand_in):
            with self._reporting_damage():
                return Snapshot(place - (key << 32), self.keyring.seal.open(state, "state", place), large or ())
        return None

    def large(self, key: int, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        def fetch(wanted: list[bytes], shorter_than: int) -> list[Any]:
            return self._reading(lambda: list(self._large_rows(key, wanted, shorter_than)), [])

        with self._reporting_damage():
            return read_packed(digests, fetch)

    def threads(self, *, limit: int = 50, **only: Unpack[ThreadFilter]) -> list[ThreadInfo]:
        return list(map(self._info, self._reading(lambda: search(self, limit, only), [])))

    def post(self, key: int, items: Sequence[Row], expected: int | None) -> int:
        self.keyring.check_thread(self, key)
        return self._post(key, items, expected)

    def _post(self, key: int, items: Sequence[Row], expected: int | None) -> int:
        given = len(items), count_queued(items), key, expected, *self.keyring.same_stamp
        if not (found := self.execute(self.queries["post"], given).fetchall()):
            stamps = self.execute(self.queries["stamp"]).fetchall()
            self.keyring.check_stamp(self, stamps[0][0] if stamps else None)
            return 0
        first: int = found[0][0] - len(items) + 1
        for number, item in enumerate(items, first):
            self.execute(self.queries["add_mail"], self._mail_row(key, number, item))
        self.may_be_due(key)
        return first

    def mail(self, key: int, after: int) -> list[tuple[int, Row]]:
        rows = self._read("mail", key, key << 32 | after, key + 1 << 32)
        return [(place - (key << 32), item) for (place, _), item in rows]

    def posted(self, keys: Sequence[int]) -> dict[int, int]:
        return dict(self._select(self.queries["posted"].format(keys=",".join(f"{key:d}" for key in keys))))

    def due(self, now: float, after: int = 0, limit: int = DUE_AT_ONCE) -> list[ThreadInfo]:
        def work() -> list[ThreadInfo]:
            found: list[ThreadInfo] = []
            last, is_present = after, cache(self.is_present)
            while len(found) < limit:
                rows = self.execute(self.queries["due"].format(after=last, limit=limit), (now,)).fetchall()
                free = [self._info(row) for row in rows if not self._is_owned(row, is_present)]
                found += [thread for thread in free if thread.head.turn and thread.status_at(now) == "running"]
                if len(rows) < limit:
                    break
                last = rows[-1][1]
            return found[:limit]

        return self._reading(work, [])

    def calls_of(self, key: int) -> list[ThreadInfo]:
        return [self._info(row) for row in self._select(self.queries["calls_of"], key)]

    def request(self, key: int, request_id: str) -> int:
        def work() -> list[Any]:
            name = self.keyring.seal.blind(name_of(request_id), "request", key)
            return self.execute(self.queries["request"], (key, name)).fetchall()

        found: list[tuple[int]] = self._reading(work, [])
        return found[0][0] if found else 0

    def cached(self, key: bytes, now: float) -> bytes | None:
        def work() -> bytes | None:
            seal = self.keyring.seal
            for (entry,) in self.execute(self.queries["cached"], (seal.blind(key, "cache"), now)).fetchall():
                with self._reporting_damage(), suppress(StoreError):  # One under a retired key is made again.
                    return seal.open(entry, "cache", 0, key)
            return None

        return self._reading(work, None)

    def cache(self, key: bytes, node: str, entry: bytes, expires: float | None, user: str | None = None) -> None:
        seal = self.keyring.seal
        row = seal.blind(key, "cache"), node, seal.close(entry, "cache", 0, key), expires, user and name_of(user)
        self.execute(self.queries["cache"], (*row, *self.keyring.same_stamp))

    def memory(self, user: str | None) -> dict[str, bytes]:
        return self._opened_memory(self._select(self.queries["memory"], APP, holder_of("user:", user)))

    def users_with_memory(self) -> list[str]:
        return [thread_id_of(holder) for (holder,) in self._select(self.queries["holders"], APP)]

    def remember(self, user: str | None, keys: Sequence[str], merge: Merge, batch: Batch | None) -> None:
        seal, holders = self.keyring.seal, {key: holder_of(key, user) for key in keys}
        if lock := self.queries.get("lock_memory"):
            self.execute_many(lock, [(holder,) for holder in sorted({*holders.values()})])
        places = [(holder, memory_key(seal, holder, key)) for key, holder in holders.items()]
        found = [row for place in places for row in self.execute(self.queries["recall"], place).fetchall()]
        merged = merge(self._opened_memory(found))
        if batch and (fenced := self._write([batch], [packed(seal, batch)])):
            raise fenced[batch.lease]
        rows = [memory_columns(seal, holders[key], key, blob) for key, blob in merged.items()]
        self.execute_many(self.queries["remember"], rows)

    def _opened_memory(self, rows: list[Any]) -> dict[str, bytes]:
        with self._reporting_damage():
            return dict(opened_memory(self.keyring.seal, *row) for row in rows)

    def forget(self, user: str) -> None:
        for table, column in {"memory": "holder", "cache": "user_id"}.items():
            self.execute(self.queries["delete_by_thread"].format(table=table, column=column), (name_of(user),))
        for row in self.execute(self.queries["unbegun"] + self.for_update).fetchall():
            if not self._is_owned(row, self.is_present):
                self._erase(row[1])

    def evict(self, node: str | None) -> int:
        return self.execute(self.queries["evict"], (node,)).rowcount

    def delete(self, thread_id: str) -> None:
        lease = self.claim(thread_id, None)
        self._erase(lease.thread.key)
        self.hold(lease, False)

    def prune(self, cutoff: float, workflow: str | None, now: float) -> int:
        self.execute(self.queries["expire_cache"], (now,))
        old = self.execute(self.queries["old"], (cutoff, workflow)).fetchall()
        return sum(self._erase(key) for (key,) in old)

    def rewrite(self, thread: ThreadInfo, records: list[Row], snapshot: Snapshot, calls: Sequence[int]) -> int:
        lease, queries = self.claim(thread.thread_id, None), self.queries
        batch = Batch(lease, len(records), records, snapshot=snapshot, release=True)
        owned = self.execute(queries["owned"].format(keys=lease.thread.key), (self.name,))
        key, _, last, *_ = owned.fetchall()[0]
        if (key, last) == (thread.key, key << 32 | len(records)):
            self.execute(queries["delete_rows"].format(table="ledger"), (key << 32, key + 1 << 32))
            # Its large values go too, and those that its records and its mail still need are stored again.
            mail = self._unpacked("mail", key, key << 32, key + 1 << 32)
            self.execute(queries["delete_by_thread"].format(table="large_values", column="thread"), (key,))
            for (place, _), item in mail:
                self._row(key, item, "mail", place)
        else:
            batch, calls = Batch(lease, 0, [], release=True), ()
        self._write([batch], [packed(self.keyring.seal, batch)])
        self.hold(lease, False)
        return sum(map(self._erase, calls))

    def _is_owned(self, row: Sequence[Any], is_present: Callable[[str], bool]) -> bool:
        """A row still names an owner that has died, or that could not commit its release."""
        key, owner, epoch = row[1], *row[-2:]
        return owner is not None and ((key, epoch) in self._held if owner == self.name else is_present(owner))

    def _erase(self, key: int) -> int:
        """With the threads of its queued calls. Returns how many threads that makes."""
        keys = [key, *(row[1] for row in self.execute(self.queries["calls_of"], (key,)).fetchall())]
        # The threads' own rows first: that waits for an owner's commit, and refuses its next.
        columns = {
            "threads": "id",
            "snapshots": "thread",
            "requests": "thread",
            "large_values": "thread",
            "tags": "thread",
        }
        for table, column in columns.items():
            self.execute_many(self.queries["delete_by_thread"].format(table=table, column=column), [(k,) for k in keys])
        for table in ("ledger", "mail"):
            self.execute_many(self.queries["delete_rows"].format(table=table), [(k << 32, k + 1 << 32) for k in keys])
        return len(keys)


def _follows(batch: Batch, last: int, posted: int) -> bool:
    """Whether the store still has all that the batch rests on: the records before it, and the mail that was seen."""
    if max((batch.head.seen if batch.head else 0, *batch.consumed)) > posted:
        return False
    return not batch.seq or batch.seq - len(batch.records) == last  # With no seq, the ledger was not even read.
