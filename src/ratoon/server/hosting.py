"""The app on a port. Left to itself, uvicorn would wait at a stop for event streams that never end."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from ratoon.errors import UsageError
from ratoon.server.worker import ServerWorker

_DRAIN_TIMEOUT = 0.5
"""Seconds for responses to go out once the worker has stopped. A stream that is cut then resumes on reconnecting."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the caller."""
        yield


class Host:
    """Owns the listening socket, and the order in which the server and its worker start and stop."""

    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not host:
            raise UsageError("--host is empty. To listen on every address, give 0.0.0.0.")
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, TypeError) as error:
            raise UsageError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from None
        # Connections inherit it. asyncio sets it only on sockets that name their protocol, which this one does not.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{name}]' if family == socket.AF_INET6 else name}:{self._socket.getsockname()[1]}/"
        self._worker: ServerWorker = app.state.worker
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=1
        )
        self._server, self._stopping = _Server(config), asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, listening: Callable[[], None]) -> None:
        """Requests are still answered while the calls in flight finish, so that followers see those end."""
        await self._worker.service.threads(limit=1)  # A store that cannot be used is reported now.
        try:
            await self._worker.open()
            await self._serve(listening)
        finally:
            await self._worker.close()

    async def _serve(self, listening: Callable[[], None]) -> None:
        serving = asyncio.create_task(self._server.serve([self._socket]))
        serving.add_done_callback(lambda _: self.stop())
        listening()
        await self._stopping.wait()
        await self._worker.stop()
        self._server.should_exit = True
        await asyncio.wait([serving], timeout=_DRAIN_TIMEOUT)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await serving
