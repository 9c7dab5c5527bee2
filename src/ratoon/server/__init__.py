"""The HTTP API and the inspector. Needs the extra `ratoon[server]`."""

from ratoon.core.errors import UsageError

try:
    from ratoon.server.app import create_app
except ModuleNotFoundError as error:
    raise UsageError(f"The server needs the extra `ratoon[server]`: {error}") from None

__all__ = ["create_app"]
