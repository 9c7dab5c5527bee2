"""All that SQL stores share: the rows, and what is done with them. A subclass brings the connection."""

import json
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from string import Template
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, Unpack
from zlib import crc32

from ratoon.errors import Damaged, RatoonError, StoreError
from ratoon.ledger.mail import count_queued
from ratoon.ledger.records import NO_TAGS, Row, Tags
from ratoon.stores.forking import ForkAware
from ratoon.stores.large_values import Needed, Unreadable, pack_row, pack_without_large, read_packed, unpack_rows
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
    listed_roles,
    name_of,
    not_found,
    taken_over,
    thread_id_of,
)
from ratoon.values.codec import NONE
from ratoon.values.packing import pack

T = TypeVar("T")
_ROW_RECORDS, _ROW_BYTES = 4096, 16 * 2**20
_DIGESTS_AT_ONCE = 32
_INFO_COLUMNS = ", ".join(
    ["name, id, workflow, created_at, updated_at", *Head._fields, "posted, queued, user_id, labels, priority"]
)
_CHANGES = (
    "add_records", "consume", "dequeue", "add_mail", "add_request", "head", "tag", "forget_tags", "add_tag",
    "save_snapshot", "release",
)  # fmt: skip
_COMMON = 2000
"""A search counts up to this many threads for each of its tests, to begin with the rarest."""
_Packed: TypeAlias = tuple[list[tuple[int, bytes]], Needed]
"""A batch's rows, each with the seq of its last record, and the large values that they need."""


def named_statements(file: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", (Path(__file__).parent / file).read_text("utf-8"), flags=re.M)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def shared_queries(schema: str) -> dict[str, str]:
    """Each table is named with its schema, because a search path would not last behind a connection pooler."""
    statements = named_statements("queries.sql")
    return {name: Template(sql).substitute(schema=schema, info=_INFO_COLUMNS) for name, sql in statements.items()}


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchall(self) -> list[Any]: ...


class SqlStore(Store, ForkAware):
    """Owns the set of leases that this object holds. A subclass owns the connection."""

    queries: ClassVar[dict[str, str]]
    contains = "instr({}, ?) > 0"
    searched = "instr(CAST(lower(name) AS BLOB), ?) > 0"
    for_update = ""
    """What locks the rows that a query finds, where a transaction does not lock the whole store."""

    def __init__(self) -> None:
        super().__init__()
        self.name: str | None = None
        """What `owner` last gave. Reading it does not make this object an owner."""
        self._held: set[tuple[int, int]] = set()
        self.watch_forks()

    def after_fork(self, *, in_child: bool) -> None:
        """The child starts afresh, and owns none of the parent's threads."""
        if in_child:
            self._held.clear()

    @abstractmethod
    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None: ...

    @abstractmethod
    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> Cursor:
        """Works only inside `reading` or `writing`."""

    @abstractmethod
    def reading(self, work: Callable[[], T], if_missing: T) -> T:
        """Does the work with a connection. It does not make a store that is not there."""

    @abstractmethod
    def writing(self, work: Callable[[], T], statements: int) -> T:
        """Does the work in a transaction. One statement is a transaction by itself, and quicker so."""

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

    def damaged(self, how: str) -> StoreError:
        return Damaged(f"The store {self} is damaged: {how}. Restore it from a backup.")

    def as_append(self, batch: Batch) -> tuple[Any, ...] | None:
        """The arguments of the query `append`, if the batch is no more than one row."""
        if batch.has_extras or not 0 < len(batch.records) <= _ROW_RECORDS:
            return None
        if (data := pack_without_large(batch.records)) is None or len(data) > _ROW_BYTES:
            return None
        key, last = batch.lease.thread.key, batch.lease.thread.key << 32 | batch.seq
        return last, _with_checksum(data), key, batch.lease.epoch, self.name, last - len(batch.records)

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> Committed:
        arguments = self.as_append(batches[0]) if len(batches) == 1 and not jobs else None
        if arguments and self.writing(lambda: self.execute(self.queries["append"], arguments).rowcount, 1):
            return {}, []
        rows = list(map(_packed, batches))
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

    def _write(self, batches: Sequence[Batch], rows: list[_Packed]) -> dict[Lease, RatoonError]:
        """Each kind of change goes in one round, however many threads there are."""
        fenced: dict[Lease, RatoonError] = {}
        if not batches:
            return fenced
        keys = ",".join(f"{batch.lease.thread.key:d}" for batch in batches)
        found = self.execute(self.queries["owned"].format(keys=keys) + self.for_update, (self.name,)).fetchall()
        owned = {(key, epoch): (last - (key << 32) if last else 0, posted) for key, epoch, last, posted, _ in found}
        queued = {key: count for key, *_, count in found}
        changes: dict[str, list[Sequence[Any]]] = {name: [] for name in _CHANGES}
        replies, now = [], time.time()
        for batch, (its_rows, needed) in zip(batches, rows, strict=True):
            if (key := batch.lease.thread.key, batch.lease.epoch) not in owned:
                fenced[batch.lease] = taken_over(batch.lease)
                continue
            if not _follows(batch, *owned[key, batch.lease.epoch]):
                fenced[batch.lease] = self._lost_commits(batch.lease)
                changes["release"].append((key, batch.lease.epoch))
                self.may_be_due(key)
                continue
            changes["add_records"] += [(key << 32 | seq, row) for seq, row in its_rows]
            if needed:
                self._keep(key, needed)
            if not batch.has_extras:
                continue
            changes["consume"] += [(key << 32 | number,) for number in batch.consumed]
            changes["add_mail"] += [(key << 32 | number, self._row(key, item)) for number, item in batch.returned]
            changes["add_request"] += [(key, name_of(name), turn) for name, turn in batch.requests]
            if batch.head:
                changes["head"].append((*batch.head, now, key))
            if batch.dequeued:
                changes["dequeue"].append((batch.dequeued, key))
            if tags := batch.tags:
                user = None if tags.user is None else name_of(tags.user)
                changes["tag"].append((user, json.dumps(tags.labels) if tags.labels else None, tags.priority, key))
                changes["forget_tags"] += [(key,)] if batch.lease.thread.head.turn else []
                changes["add_tag"] += [(tag, key) for tag in index_entries(tags.user, tags.labels)]
            if snapshot := batch.snapshot:
                large = self._row(key, snapshot.large) if snapshot.large else None
                changes["save_snapshot"].append((key, snapshot.seq, _with_checksum(snapshot.state), large))
            if batch.release:
                changes["release"].append((key, batch.lease.epoch))
                if has_queue := queued[key] > batch.dequeued:
                    self.left_with_queue.add(key)
                if has_queue or not (batch.head and batch.head.status in ("completed", "cancelled", "failed")):
                    self.may_be_due(key)
            replies += [batch.reply] if batch.reply else []
        for name, arguments in changes.items():
            self.execute_many(self.queries[name], arguments)
        for key, item in replies:
            self.post(key, [item], None)
        return fenced

    def _keep(self, key: int, needed: Needed) -> None:
        """The transaction has locked the thread's row, so nobody else adds or removes its values meanwhile."""
        kept = {digest for (digest,) in self._by_digest("has_large", list(needed), key)}
        for digest, value in needed.items():
            if digest not in kept:
                packed = value.packed
                self.execute(self.queries["add_large"], (key, digest, value.digests_of_parts, packed[0], packed))

    def _row(self, key: int, item: Row) -> bytes:
        """Packs it, and stores the large values in it."""
        data = pack_row(item, needed := Needed())
        self._keep(key, needed)
        return _with_checksum(data)

    def _by_digest(self, query: str, digests: list[bytes], *before: int) -> Iterator[Any]:
        for at in range(0, len(digests), _DIGESTS_AT_ONCE):
            some = digests[at : at + _DIGESTS_AT_ONCE]
            yield from self.execute(
                self.queries[query].format(digests=",".join("?" * len(some))), (*before, *some)
            ).fetchall()

    def _large_rows(self, key: int, digests: list[bytes], shorter_than: int) -> Iterator[Any]:
        return self._by_digest("read_large", digests, shorter_than, key)

    def _read(self, query: str, key: int, *arguments: int, stand_in: StandIn | None = None) -> list[tuple[Any, Any]]:
        return self.reading(lambda: self._unpacked(query, key, *arguments, stand_in=stand_in), [])

    def _unpacked(
        self, query: str, key: int, *arguments: int, stand_in: StandIn | None = None
    ) -> list[tuple[Any, Any]]:
        """Each row that the query finds, with what its last column holds."""
        rows = self.execute(self.queries[query], arguments).fetchall()
        while rows:
            # One array of all the rows is much quicker to unpack than each by itself.
            each = [NONE if row[-1] is None and query == "snapshot" else self._verified(row[-1]) for row in rows]
            whole = b"".join([b"\xdd", len(rows).to_bytes(4), *each])
            try:
                return list(zip(rows, unpack_rows(whole, partial(self._large_rows, key), stand_in), strict=True))
            except Unreadable as error:
                # The thread may have been deleted or pruned between the two reads.
                before, rows = rows, self.execute(self.queries[query], arguments).fetchall()
                if rows == before:
                    raise self.damaged(str(error)) from None
        return []

    def claim(self, thread_id: str, workflow: str | None) -> Lease:
        queries, name = self.queries, name_of(thread_id)
        if workflow and (made := self.create(name, workflow)):
            lease = Lease(ThreadInfo(thread_id, made[0], workflow, made[1], made[1], Head()), 1)
            if (lease.thread.key, 1) in self._held:
                lease = self._take(lease.thread, 1)
        elif found := self.execute(queries["find"] + self.for_update, (name,)).fetchall():
            if self._is_owned(row := found[0], self.is_present):
                raise busy(thread_id)
            if not (thread := _info(row)).head.turn:
                if workflow is None:
                    raise not_found(thread_id, self)
                thread = replace(thread, workflow=workflow)
            lease = self._take(thread, row[-1] + 1)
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
        found = [_info(row) for row in self._select(self.queries["find"], name_of(thread_id))]
        return found[0] if found and found[0].head.turn else None

    def read(self, key: int, after: int) -> list[Row]:
        return self.read_lazily(key, after, None)

    def read_lazily(self, key: int, after: int, stand_in: StandIn | None) -> list[Row]:
        if not (rows := self._read("read", key, key << 32 | after, key + 1 << 32, stand_in=stand_in)):
            return []
        records = list(chain.from_iterable([part for _, part in rows]))
        first = rows[0][0][0] - len(rows[0][1]) - (key << 32)
        if first > after or first + len(records) != rows[-1][0][0] - (key << 32):
            raise self.damaged("some records of a thread are missing")
        return records[after - first :]

    def snapshot(self, key: int) -> Snapshot | None:
        return self.snapshot_lazily(key, None)

    def snapshot_lazily(self, key: int, stand_in: StandIn | None) -> Snapshot | None:
        for (seq, state, _), large in self._read("snapshot", key, key, stand_in=stand_in):
            return Snapshot(seq, self._verified(state), large or ())
        return None

    def large(self, key: int, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        def fetch(wanted: list[bytes], shorter_than: int) -> list[Any]:
            return self.reading(lambda: list(self._large_rows(key, wanted, shorter_than)), [])

        try:
            return read_packed(digests, fetch)
        except Unreadable as error:
            raise self.damaged(str(error)) from None

    def threads(self, *, limit: int = 50, **only: Unpack[ThreadFilter]) -> list[ThreadInfo]:
        status, at = only.get("status"), only.get("at")
        given = {
            "status = ?": status if at is None or status != "running" else None,
            self.queries["counts_as_running"]: at if status == "running" else None,
            "posted <= seen AND (wake_at IS NULL OR wake_at > ?)": at if status == "paused" else None,
            "queued < ?": 1 if at is not None and status in ("completed", "cancelled") else None,
            "workflow = ?": only.get("workflow"),
            self.searched: name_of(search).lower() if (search := only.get("search")) else None,
            "addressed <> '' AND " + self.contains.format("addressed"): listed_roles([only.get("to")]) or None,
        }
        tests: list[tuple[str, Sequence[Any]]] = [(test, [value]) for test, value in given.items() if value is not None]
        tests += [("questions > 0", ())] if only.get("asking") else []
        tags, before = index_entries(only.get("user"), only.get("labels") or {}), only.get("before")

        def work() -> list[ThreadInfo]:
            first = self._rarest(tags, only)
            rest = [*tests, *((self.queries["has_tag"], [tag]) for tag in tags if tag is not first)]
            rest += [] if before is None else [("d.thread < ?" if first else "id < ?", [before])]
            sql = self.queries["tagged" if first else "threads"].format(filters="".join(f" AND {t}" for t, _ in rest))
            arguments = [*([first] if first else []), *(value for _, values in rest for value in values), limit]
            return [_info(row) for row in self.execute(sql, arguments).fetchall()]

        return self.reading(work, [])

    def _rarest(self, tags: Sequence[bytes], only: ThreadFilter) -> bytes | None:
        """The tag whose index leads through the fewest threads, or None if another index does better."""
        ways: list[tuple[bytes | None, str, Sequence[Any]]] = [(tag, "tags WHERE tag = ?", [tag]) for tag in tags]
        ways += [(None, "threads WHERE questions > 0", [])] if only.get("asking") else []
        ways += [(None, "threads WHERE status = ?", [only["status"]])] if only.get("status") else []
        if not tags or len(ways) == 1:
            return tags[0] if tags else None
        count = self.queries["count"].format
        return min(ways, key=lambda way: self.execute(count(rows=way[1]), [*way[2], _COMMON]).fetchall()[0][0])[0]

    def post(self, key: int, items: Sequence[Row], expected: int | None) -> int:
        if not (
            found := self.execute(self.queries["post"], (len(items), count_queued(items), key, expected)).fetchall()
        ):
            return 0
        first: int = found[0][0] - len(items) + 1
        for number, item in enumerate(items, first):
            self.execute(self.queries["add_mail"], (key << 32 | number, self._row(key, item)))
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
                free = [_info(row) for row in rows if not self._is_owned(row, is_present)]
                found += [thread for thread in free if thread.head.turn and thread.status_at(now) == "running"]
                if len(rows) < limit:
                    break
                last = rows[-1][1]
            return found[:limit]

        return self.reading(work, [])

    def calls_of(self, key: int) -> list[ThreadInfo]:
        return [_info(row) for row in self._select(self.queries["calls_of"], key)]

    def request(self, key: int, request_id: str) -> int:
        return next((row[0] for row in self._select(self.queries["request"], key, name_of(request_id))), 0)

    def cached(self, key: bytes, now: float) -> bytes | None:
        return next((self._verified(row[0]) for row in self._select(self.queries["cached"], key, now)), None)

    def cache(self, key: bytes, node: str, entry: bytes, expires: float | None, user: str | None = None) -> None:
        self.execute(self.queries["cache"], (key, node, _with_checksum(entry), expires, user and name_of(user)))

    def memory(self, user: str | None) -> dict[str, bytes]:
        found = self._select(self.queries["memory"], APP, holder_of("user:", user))
        return {thread_id_of(key): self._verified(value) for key, value in found}

    def remember(self, user: str | None, keys: Sequence[str], merge: Merge, batch: Batch) -> None:
        places = {key: (holder_of(key, user), name_of(key)) for key in keys}
        if lock := self.queries.get("lock_memory"):
            self.execute_many(lock, [(holder,) for holder in sorted({holder for holder, _ in places.values()})])
        found = {key: self.execute(self.queries["recall"], place).fetchall() for key, place in places.items()}
        merged = merge({key: self._verified(rows[0][0]) for key, rows in found.items() if rows})
        if fenced := self._write([batch], [_packed(batch)]):
            raise fenced[batch.lease]
        self.execute_many(self.queries["remember"], [(*places[k], _with_checksum(blob)) for k, blob in merged.items()])

    def forget(self, user: str) -> None:
        for table, column in {"memory": "holder", "cache": "user_id"}.items():
            self.execute(self.queries["delete_by_thread"].format(table=table, column=column), (name_of(user),))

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
        key, _, last, *_ = self.execute(queries["owned"].format(keys=lease.thread.key), (self.name,)).fetchall()[0]
        if (key, last) == (thread.key, key << 32 | len(records)):
            self.execute(queries["delete_rows"].format(table="ledger"), (key << 32, key + 1 << 32))
            # Its large values go too, and those that its records and its mail still need are stored again.
            mail = self._unpacked("mail", key, key << 32, key + 1 << 32)
            self.execute(queries["delete_by_thread"].format(table="large_values", column="thread"), (key,))
            for _, item in mail:
                self._row(key, item)
        else:
            batch, calls = Batch(lease, 0, [], release=True), ()
        self._write([batch], [_packed(batch)])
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

    def _select(self, sql: str, *arguments: Any) -> list[Any]:
        return self.reading(lambda: self.execute(sql, arguments).fetchall(), [])

    def _verified(self, sealed: bytes) -> bytes:
        if type(sealed) is not bytes or crc32(data := sealed[4:]).to_bytes(4) != sealed[:4]:
            raise self.damaged("a row of a thread does not match its checksum")
        return data


def _follows(batch: Batch, last: int, posted: int) -> bool:
    """Whether the store still has all that the batch rests on: the records before it, and the mail that was seen."""
    if max((batch.head.seen if batch.head else 0, *batch.consumed)) > posted:
        return False
    return not batch.seq or batch.seq - len(batch.records) == last  # With no seq, the ledger was not even read.


def _with_checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4) + data


def _packed(batch: Batch) -> _Packed:
    needed: Needed = {}
    return list(_rows(batch.records, batch.seq, needed)), needed


def _rows(records: list[Row], last: int, needed: Needed) -> Iterator[tuple[int, bytes]]:
    """Each row with the seq of its last record. A database limits the size of a row, so big ones are halved."""
    if len(records) <= _ROW_RECORDS and (len(data := pack_row(records, needed)) <= _ROW_BYTES or len(records) == 1):
        if records:
            yield last, _with_checksum(data)
        return
    data, half = b"", len(records) // 2  # Or each level of halving would keep its own packed copy.
    yield from _rows(records[:-half], last - half, needed)
    yield from _rows(records[-half:], last, needed)


def index_entries(user: str | None, labels: Mapping[str, str]) -> list[bytes]:
    """Digests, since an index takes only short entries. The user's comes first."""
    return [sha256(pack(each)).digest()[:16] for each in [*([] if user is None else [user]), *labels.items()]]


def _info(row: Sequence[Any]) -> ThreadInfo:
    name, key, workflow, created_at, updated_at = row[:5]
    posted, queued, user, labels, priority = row[15:20]
    tags = (
        Tags(user and thread_id_of(user), json.loads(labels or "{}"), priority)
        if user or labels or priority
        else NO_TAGS
    )
    return ThreadInfo(thread_id_of(name), key, workflow, created_at, updated_at, Head(*row[5:15]), posted, queued, tags)
