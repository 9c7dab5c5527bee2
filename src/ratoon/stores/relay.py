"""Brings tokens from the process that runs a thread to those that listen to it, through two tables of PostgreSQL.

Not by NOTIFY, which takes 8,000 bytes, does not pass a pooler, and is not ordered with what a listener reads.
Tokens are sent before the next commit and fetched after each read of the ledger, so none comes after a later record.
While nobody listens, nothing here runs. A failure loses tokens, and never holds up a thread.
"""

import json
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

from ratoon.errors import StoreError
from ratoon.ledger.events import StreamEvent
from ratoon.stores.connections import Connections
from ratoon.stores.keyring import Keyring
from ratoon.stores.large_values import Unreadable
from ratoon.stores.lease import log
from ratoon.stores.protocol import name_of, thread_id_of

_PAUSE = 0.05
_QUIET_PAUSE, _QUIET_AFTER = 0.25, 2.0
_RENEW_AFTER = 5.0
"""A listener's row lasts three times as long."""
_TIMEOUT = 1.0


class TokenRelay:
    """Owns the tokens that are not sent yet, this process's listeners, and a thread that serves both."""

    def __init__(
        self,
        connections: Connections,
        queries: Mapping[str, str],
        keyring: Keyring,
        deliver: Callable[[str, StreamEvent], None],
    ) -> None:
        self.name = os.urandom(12).hex()
        self.is_wanted = False
        """Whether another process listened to any thread at this one's last transaction or heartbeat."""
        self._connections, self._queries, self._keyring, self._deliver = connections, queries, keyring, deliver
        self._unsent: list[tuple[str, StreamEvent]] = []
        self._listeners = Counter[tuple[int, str]]()
        self._thread_ids: dict[int, str] = {}
        self._fetched: dict[str, int] = {}
        """For each thread that this process is known to listen to, the id of the last row that it has."""
        self._changing, self._sending, self._fetching = threading.Lock(), threading.Lock(), threading.Lock()
        self._is_serving = False
        self._renewed_at = self._heard_at = 0.0

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent) or self._sending.locked()

    def offer(self, thread_id: str, token: StreamEvent) -> None:
        with self._changing:
            self._unsent.append((thread_id, token))
            self._keep_serving()

    def send(self) -> None:
        """Returns once all that was offered is in the table, or is dropped since nobody listens to its thread."""
        with self._sending:
            with self._changing:
                unsent, self._unsent = self._unsent, []
            by_name = defaultdict[bytes, list[Any]](list)
            for thread_id, each in unsent:
                by_name[name_of(thread_id)].append([each.kind, each.path, each.branch, each.data, each.name, each.seq])
            if by_name and (names := [row[0] for row in self._execute("listened_to", list(by_name), self.name)]):
                close = self._keyring.seal.close
                sealed = [close(json.dumps(by_name[name]).encode(), "tokens", 0, name) for name in names]
                self._execute("add_tokens", os.urandom(12), self.name, names, sealed)

    def announce(self, thread_id: str) -> None:
        self._execute("listen", [name_of(thread_id)], self.name, 3 * _RENEW_AFTER)

    @contextmanager
    def listen(self, key: int, thread_id: str) -> Iterator[None]:
        with self._changing:
            self._listeners[key, thread_id] += 1
            self._thread_ids[key], self._heard_at = thread_id, monotonic()
            self._keep_serving()
        try:
            yield
        finally:
            with self._changing:
                self._listeners[key, thread_id] -= 1
                if not self._listeners[key, thread_id]:
                    del self._listeners[key, thread_id], self._thread_ids[key]
                    self._fetched.pop(thread_id, None)

    def catch_up(self, key: int) -> None:
        """After records of that thread have been read."""
        if (thread_id := self._thread_ids.get(key)) is not None:
            self._heard_at = monotonic()
            self._fetch([thread_id])

    def close(self) -> None:
        with self._changing:
            self._unsent = []
        with self._sending, self._fetching:  # Or a statement that is on its way would open the pool again.
            pass

    def _keep_serving(self) -> None:
        if not self._is_serving:
            self._is_serving = True
            threading.Thread(target=self._serve, name="ratoon-tokens", daemon=True).start()

    def _serve(self) -> None:
        fetched_at = 0.0
        while True:
            self.send()
            if monotonic() - self._heard_at < _QUIET_AFTER or monotonic() - fetched_at > _QUIET_PAUSE:
                fetched_at = monotonic()
                self._fetch(None)
            sleep(_PAUSE)
            with self._changing:
                if not (self._unsent or self._listeners):
                    self._is_serving = False
                    return

    def _fetch(self, only: Sequence[str] | None) -> None:
        with self._fetching:
            with self._changing:
                listened = [*self._thread_ids.values()] if only is None else only
            is_due = only is None and monotonic() - self._renewed_at > _RENEW_AFTER
            if entering := [each for each in listened if is_due or each not in self._fetched]:
                self._enter(entering)
            if is_due and listened:
                self._renewed_at = monotonic()
                self._execute("forget_tokens")
            with self._changing:
                after = {name_of(each): self._fetched[each] for each in listened if self._fetched.get(each, -1) >= 0}
            rows = self._execute("tokens", list(after), list(after.values()), self.name) if after else []
            for number, name, sealed in rows:
                self._heard_at = monotonic()
                self._note(thread_id := thread_id_of(name), number)
                with suppress(StoreError, Unreadable):  # Its key is a newer one, which reading the thread reports.
                    for fields in json.loads(self._keyring.seal.open(sealed, "tokens", 0, name)):
                        self._deliver(thread_id, StreamEvent(*fields))

    def _enter(self, thread_ids: Sequence[str]) -> None:
        """A listener gets the tokens from now on. One that the store refuses stands at -1 until the next renewal."""
        latest = dict(self._execute("listen", list(map(name_of, {*thread_ids})), self.name, 3 * _RENEW_AFTER))
        for thread_id in thread_ids:
            if self._fetched.get(thread_id, -1) < 0:
                self._note(thread_id, latest.get(name_of(thread_id), -1))

    def _note(self, thread_id: str, number: int) -> None:
        with self._changing:
            if thread_id in self._fetched or thread_id in self._thread_ids.values():
                self._fetched[thread_id] = number

    def _execute(self, query: str, *arguments: Any) -> list[Any]:
        def work(connection: Any) -> list[Any]:
            cursor = connection.execute(self._queries[query], arguments or None)
            return cursor.fetchall() if cursor.description else []

        try:
            return self._connections.use(work, _TIMEOUT)
        except StoreError as error:
            log.debug("Tokens are not passed between processes. %s", error)
            return []
