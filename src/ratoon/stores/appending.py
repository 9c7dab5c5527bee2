"""An append to PostgreSQL that the event loop sends itself.

A server nearby answers sooner than two hops between threads take. So the loop waits for a moment, as it does for
SQLite, and leaves a slow answer to a thread. On any trouble the commit is made again in the usual way, which is safe
because an append can be repeated.
"""

import select
from collections.abc import Callable, Sequence
from time import perf_counter

import psycopg
from psycopg.pq import ExecStatus, Format

from ratoon.stores.connections import Connection

CAN_POLL = hasattr(select, "poll")
_APPEND = b"SELECT ratoon.append($1, $2, $3, $4, $5, $6)"


class SentAppend:
    """Owns a connection until the answer is in."""

    def __init__(self, connection: Connection, arguments: Sequence[object], done: Callable[[float], None]) -> None:
        """`done` gets the seconds that it took, and takes the connection back."""
        self._server, self._done, self._began = connection.pgconn, done, perf_counter()
        self._arguments: Sequence[object] | None = arguments
        self._is_committed = self._has_ended = False

    def wait(self, seconds: float | None) -> bool:
        """Whether it is committed. If that is still unknown after so long, ask again."""
        if not self._has_ended:
            self._has_ended = True
            try:
                self._has_ended = self._exchange(None if seconds is None else perf_counter() + seconds)
            except psycopg.Error:
                self._is_committed = False
            finally:
                if self._has_ended:
                    self._done(perf_counter() - self._began)
        return self._has_ended and self._is_committed

    def _exchange(self, deadline: float | None) -> bool:
        """Returns whether the server has said all. Its result comes before it commits, and an error may follow."""
        server, poll = self._server, select.poll()
        if arguments := self._arguments:
            values = [each if isinstance(each, bytes) else str(each).encode() for each in arguments]
            formats = [Format.BINARY if isinstance(each, bytes) else Format.TEXT for each in arguments]
            self._arguments = None
            server.send_query_params(_APPEND, values, param_formats=formats)
        while True:
            while server.is_busy():
                poll.register(server.socket, select.POLLIN | select.POLLOUT if server.flush() else select.POLLIN)
                if not poll.poll(None if deadline is None else max(0, deadline - perf_counter()) * 1000):
                    return False
                server.consume_input()
            if (result := server.get_result()) is None:
                return True
            self._is_committed = result.status == ExecStatus.TUPLES_OK and result.ntuples == 1
