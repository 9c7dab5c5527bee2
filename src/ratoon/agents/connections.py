"""A client that the user made outlives the event loop of one `run_sync`, but its connections cannot."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any
from weakref import WeakSet


class KeptConnections:
    """Closes the connections that one loop has opened when that loop ends. Their clients stay usable."""

    def __init__(self) -> None:
        self._transports: WeakSet[Any] = WeakSet()
        # asyncio has no hook for a loop's end, except that it closes the async generators that have been started.
        self._closing = self._until_closed()
        with suppress(StopIteration):
            self._closing.asend(None).send(None)

    def add(self, sdk_client: Any) -> None:
        http = getattr(sdk_client, "_client", None) or getattr(sdk_client, "_async_httpx_client", None)
        for transport in (getattr(http, "_transport", None), *getattr(http, "_mounts", {}).values()):
            while hasattr(transport, "wrapped"):
                transport = transport.wrapped  # type: ignore[union-attr]
            if type(transport).__name__ == "AsyncHTTPTransport":  # Another kind may stay closed.
                self._transports.add(transport)

    async def _until_closed(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            for transport in list(self._transports):
                with suppress(Exception):
                    await transport.aclose()
