"""Connections to PostgreSQL: pooled, tried again when they are lost, and never shown with their password."""

import re
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool

from ratoon.errors import StoreError, UsageError
from ratoon.stores.committer import LOCK_TIMEOUT

T = TypeVar("T")
Connection = psycopg.Connection[Any]
_inherited: list[object] = []
_PASSWORD = re.compile(r"://[^:/]*:(.*)@|[?&](?:ssl)?password=([^&]*)", re.DOTALL)
_UNAMBIGUOUS = re.compile(r"\w+://([^@/?]*@)?[^@]*")
_NOT_RETRIED = (errors.DiskFull, errors.ProgramLimitExceeded, errors.InvalidPassword)
_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "10", "keepalives_interval": "3", "tcp_user_timeout": "20000"}


def without_password(url: str, text: str | None = None) -> str:
    """The address, or a text that may quote it, with the password masked."""
    found = [each for match in _PASSWORD.finditer(url) for each in match.groups() if each]
    if text is None:
        return _PASSWORD.sub(lambda match: match[0].replace(match[1] or match[2] or "***", "***"), url)
    # A password with an unescaped @ or / is cut apart by the parser, which then quotes the pieces.
    pieces = {piece for each in found for piece in (each, unquote(each), *re.split("[@/?#:&]", each)) if piece}
    for piece in sorted(pieces, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
    return text


def _parsed(url: str) -> dict[str, Any]:
    """A stray @ would send part of a password to the name server, and the parser's own errors quote the password."""
    if _UNAMBIGUOUS.fullmatch(url):
        with suppress(psycopg.ProgrammingError, UnicodeError):
            return psycopg.conninfo.conninfo_to_dict(url)
    raise UsageError(
        "The store's address is not of the form postgresql://user:password@host:port/database?option=value, with "
        "options that libpq knows. Inside a name or a password, write @ as %40, / as %2F, ? as %3F, & as %26 and % "
        "as %25. The address is not shown, because it may hold a password."
    )


def _give_back(pool: "ConnectionPool[Connection]", connection: Connection) -> None:
    """Closing it would do in any state, but the pool logs a warning for each connection that comes back closed."""
    if connection.info.transaction_status == TransactionStatus.INERROR:
        with suppress(psycopg.Error):
            connection.rollback()
    if connection.info.transaction_status != TransactionStatus.IDLE:
        connection.close()
    pool.putconn(connection)


class Connections:
    """Owns the pool, which it opens at the first use."""

    def __init__(self, url: str, prepare: Callable[[Connection], None]) -> None:
        self.url, self._prepare, self._given = url, prepare, _parsed(url)
        self._pool: ConnectionPool[Connection] | None = None
        self._lock, self._was_writable = threading.Lock(), False

    @property
    def is_open(self) -> bool:
        return self._pool is not None

    def use(self, work: Callable[[Connection], T], timeout: float = LOCK_TIMEOUT) -> T:
        """`work` may be called again after its connection was lost, so it must be safe to repeat."""
        began = time.monotonic()
        while True:
            try:
                pool = self._pool or self._open()
                connection = pool.getconn(timeout=min(2.0, timeout))
                try:
                    return work(connection)
                except errors.ReadOnlySqlTransaction:
                    pool.drain()  # They all lead to a server that has been demoted. New ones find its successor.
                    raise
                finally:
                    _give_back(pool, connection)
            except psycopg.Error as error:
                is_transient = isinstance(error, psycopg.OperationalError | errors.IdleInTransactionSessionTimeout)
                is_transient |= isinstance(error, errors.ReadOnlySqlTransaction) and self._was_writable
                waited = time.monotonic() - began
                if not is_transient or isinstance(error, _NOT_RETRIED) or self._pool is None or waited > timeout:
                    cause = without_password(self.url, " ".join(str(error).split()))
                    raise StoreError(
                        f"The store {without_password(self.url)} failed: {cause}. What it had committed is kept."
                    ) from None
                time.sleep(min(waited / 4, 0.25))

    def idle(self) -> tuple[Connection, Callable[[], None]] | None:
        """A connection that is free now, and what gives it back."""
        if pool := self._pool:
            with suppress(psycopg.Error):
                connection = pool.getconn(timeout=0.001)  # With 0 it does not even look.
                return connection, partial(_give_back, pool, connection)
        return None

    def options(self) -> dict[str, Any]:
        # A pooler may hand each statement to another server connection, where nothing has been prepared.
        defaults = _DEFAULTS | ({"target_session_attrs": "read-write"} if "," in self._given.get("host", "") else {})
        return {"prepare_threshold": None} | {key: value for key, value in defaults.items() if key not in self._given}

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool = None
                self._close()

    def disown(self) -> None:
        """In a forked child: leaves the connections open for the parent."""
        if self._pool is not None:
            self._close.detach()
            _inherited.append(self._pool)

    def _open(self) -> "ConnectionPool[Connection]":
        with self._lock:
            if self._pool is None:
                # By itself first. A pool would hide a wrong address or password behind its retries.
                with psycopg.connect(self.url, autocommit=True, **self.options()) as connection:
                    self._prepare(connection)
                    # One that never was is a mistake to report at once, not a failover to wait for.
                    self._was_writable |= connection.execute("SHOW transaction_read_only").fetchall() == [("off",)]
                options = {"autocommit": True, **self.options()}
                # It gives up on a connection soon, because its own waits between tries grow without a bound.
                self._pool = ConnectionPool(
                    self.url, kwargs=options, min_size=1, max_size=6, reconnect_timeout=1, open=True
                )
                self._close = weakref.finalize(self, self._pool.close)
            return self._pool
