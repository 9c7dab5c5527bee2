"""Writes and reads sealed rows, with the large values that they refer to, once the keyring allows it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ratoon.errors import Damaged, StoreError
from ratoon.ledger.records import Row
from ratoon.stores.database import Database
from ratoon.stores.keyring import Keyring
from ratoon.stores.large_values import Needed, Unreadable, pack_row, unpack_rows
from ratoon.stores.protocol import StandIn, ThreadInfo
from ratoon.stores.rows import large_columns, opened_large, thread_info
from ratoon.stores.seals import OVERHEAD, Kind
from ratoon.values.codec import NONE

T = TypeVar("T")
_DIGESTS_AT_ONCE = 32
_QUERY_OF = {"ledger": "read", "mail": "mail", "large": "snapshot"}


class SealedRows(Database):
    """The part of a SQL store that knows what is in a column."""

    keyring: Keyring

    def damaged(self, how: str) -> StoreError:
        return Damaged(f"The store {self} is damaged: {how}. Restore it from a backup.")

    def _keep(self, key: int, needed: Needed) -> None:
        """The transaction has locked the thread's row, so nobody else adds or removes its values meanwhile."""
        seal = self.keyring.seal
        named = {seal.blind(digest, "digest", key): value for digest, value in needed.items()}
        kept = {name for (name,) in self._by_digest("has_large", list(named), key)}
        for name, value in named.items():
            if name not in kept:
                self.execute(self.queries["add_large"], (key, name, *large_columns(seal, key, value)))

    def _row(self, key: int, item: Row, kind: Kind, place: int) -> bytes:
        """Packs it, and stores the large values in it."""
        data = pack_row(item, needed := Needed())
        self._keep(key, needed)
        return self.keyring.seal.close(data, kind, place)

    def _mail_row(self, key: int, number: int, item: Row) -> tuple[int, bytes]:
        return key << 32 | number, self._row(key, item, "mail", key << 32 | number)

    def _by_digest(self, query: str, digests: list[bytes], *before: int) -> Iterator[Any]:
        for at in range(0, len(digests), _DIGESTS_AT_ONCE):
            some = digests[at : at + _DIGESTS_AT_ONCE]
            yield from self.execute(
                self.queries[query].format(digests=",".join("?" * len(some))), (*before, *some)
            ).fetchall()

    def _large_rows(self, key: int, digests: list[bytes], shorter_than: int) -> Iterator[Any]:
        seal = self.keyring.seal
        named = {seal.blind(digest, "digest", key): digest for digest in digests}
        for row in self._by_digest("read_large", list(named), shorter_than + OVERHEAD * seal.encrypts, key):
            yield opened_large(seal, key, named[row[0]], row)

    def _read(self, kind: Kind, key: int, *arguments: int, stand_in: StandIn | None = None) -> list[tuple[Any, Any]]:
        return self._reading(lambda: self._unpacked(kind, key, *arguments, stand_in=stand_in), [])

    def _unpacked(
        self, kind: Kind, key: int, *arguments: int, stand_in: StandIn | None = None
    ) -> list[tuple[Any, Any]]:
        """Each row that is found, with what its last column holds. Its first column is its place."""
        query, opened = _QUERY_OF[kind], self.keyring.seal.open
        rows = self.execute(self.queries[query], arguments).fetchall()
        while rows:
            try:
                # One array of all the rows is much quicker to unpack than each by itself.
                each = [NONE if row[-1] is None and kind == "large" else opened(row[-1], kind, row[0]) for row in rows]
                whole = b"".join([b"\xdd", len(rows).to_bytes(4), *each])
                return list(zip(rows, unpack_rows(whole, partial(self._large_rows, key), stand_in), strict=True))
            except Unreadable as error:
                # The thread may have been deleted or pruned between the two reads.
                before, rows = rows, self.execute(self.queries[query], arguments).fetchall()
                if rows == before:
                    raise self.damaged(str(error)) from None
        return []

    def _select(self, sql: str, *arguments: Any) -> list[Any]:
        return self._reading(lambda: self.execute(sql, arguments).fetchall(), [])

    def _reading(self, work: Callable[[], T], if_missing: T) -> T:
        if not (self.keyring.may_read or self.keyring.admit_reader(self)):
            return if_missing
        return self.reading(work, if_missing)

    def _info(self, row: Sequence[Any]) -> ThreadInfo:
        return thread_info(self.keyring.seal, row)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise self.damaged(str(error)) from None
