"""How records, large values, memory and a thread's summary become the columns of a SQL store, and come back."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ratoon.errors import StoreError
from ratoon.ledger.records import NO_TAGS, Row, Tags
from ratoon.stores.large_values import Needed, Unreadable, pack_row, pack_without_large
from ratoon.stores.protocol import Batch, Head, ThreadInfo, name_of, thread_id_of
from ratoon.stores.seals import OVERHEAD, Seal
from ratoon.values.large import Large
from ratoon.values.packing import pack, unpack

_ROW_RECORDS, _ROW_BYTES = 4096, 16 * 2**20
INFO_COLUMNS = ", ".join(
    ["name, id, workflow, created_at, updated_at", *Head._fields, "posted, queued, user_id, labels, priority"]
)
Packed: TypeAlias = tuple[list[tuple[int, bytes]], Needed]
"""A batch's rows of the ledger, each with its id, and the large values that they need."""


def single_row(seal: Seal, records: list[Row], place: int) -> bytes | None:
    """If the records make one row, and need no large value."""
    if not 0 < len(records) <= _ROW_RECORDS or (data := pack_without_large(records)) is None or len(data) > _ROW_BYTES:
        return None
    return seal.close(data, "ledger", place)


def packed(seal: Seal, batch: Batch) -> Packed:
    needed: Needed = {}
    return list(_rows(seal, batch.records, batch.lease.thread.key << 32 | batch.seq, needed)), needed


def _rows(seal: Seal, records: list[Row], last: int, needed: Needed) -> Iterator[tuple[int, bytes]]:
    """A database limits the size of a row, so big ones are halved."""
    if len(records) <= _ROW_RECORDS and (len(data := pack_row(records, needed)) <= _ROW_BYTES or len(records) == 1):
        if records:
            yield last, seal.close(data, "ledger", last)
        return
    data, half = b"", len(records) // 2  # Or each level of halving would keep its own packed copy.
    yield from _rows(seal, records[:-half], last - half, needed)
    yield from _rows(seal, records[-half:], last, needed)


def large_columns(seal: Seal, key: int, value: Large) -> tuple[bytes, int, bytes]:
    """`parts`, `first_byte` and `packed`. They need no checksum, since the digest covers them."""
    data, parts = value.packed, value.digests_of_parts
    if not seal.encrypts:
        return parts, data[0], data
    return seal.close(data[:1] + parts, "parts", key, value.digest), 0, seal.close(data, "packed", key, value.digest)


def opened_large(seal: Seal, key: int, digest: bytes, row: Sequence[Any]) -> Sequence[Any]:
    """A row of the query `read_large`, as it would be without encryption."""
    if not seal.encrypts:
        return row
    _, parts, _, length, data = row
    head = seal.open(parts, "parts", key, digest)
    return digest, head[1:], head[0], length - OVERHEAD, data and seal.open(data, "packed", key, digest)


def memory_key(seal: Seal, holder: bytes, key: str) -> bytes:
    return seal.blind(pack([holder, key]), "memory") if seal.encrypts else name_of(key)


def memory_columns(seal: Seal, holder: bytes, key: str, value: bytes) -> tuple[bytes, bytes, bytes]:
    """A program can make a key's name from what a user said, so that is hidden too."""
    column = memory_key(seal, holder, key)
    return holder, column, seal.close(pack([key, value]) if seal.encrypts else value, "memory", 0, column + holder)


def opened_memory(seal: Seal, holder: bytes, column: bytes, sealed: bytes) -> tuple[str, bytes]:
    data = seal.open(sealed, "memory", 0, column + holder)
    key, value = unpack(data) if seal.encrypts else (thread_id_of(column), data)
    return key, value


def head_columns(seal: Seal, key: int, head: Head) -> Head:
    """Why a thread could not be replayed may quote its values."""
    if head.misfit is None or not seal.encrypts:
        return head
    return head._replace(misfit=b64encode(seal.close(name_of(head.misfit), "misfit", key)).decode())


def thread_info(seal: Seal, row: Sequence[Any]) -> ThreadInfo:
    """From a row that begins with `INFO_COLUMNS`."""
    name, key, workflow, created_at, updated_at = row[:5]
    head, (posted, queued, user, labels, priority) = Head(*row[5:15]), row[15:20]
    if head.misfit is not None and seal.encrypts:
        head = head._replace(misfit=_opened_misfit(seal, key, head.misfit))
    tags = (
        Tags(user and thread_id_of(user), json.loads(labels or "{}"), priority)
        if user or labels or priority
        else NO_TAGS
    )
    return ThreadInfo(thread_id_of(name), key, workflow, created_at, updated_at, head, posted, queued, tags)


def _opened_misfit(seal: Seal, key: int, text: str) -> str:
    try:
        return thread_id_of(seal.open(b64decode(text), "misfit", key))
    except (StoreError, Unreadable, ValueError):  # One thread must not keep a whole list from being shown.
        return "The reason cannot be decrypted."
