"""The HTTP API and the inspector, which need the extra `ratoon[server]`, and the MCP server, which does not."""

from typing import TYPE_CHECKING, Any

from ratoon.errors import UsageError

if TYPE_CHECKING:
    from ratoon.server.access import User
    from ratoon.server.app import create_app
    from ratoon.server.hosting import Host as Host  # Not public: `ratoon serve` takes it from here.

__all__ = ["User", "create_app"]


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "Host"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ratoon.server.access import User
        from ratoon.server.app import create_app
        from ratoon.server.hosting import Host
    except ModuleNotFoundError as error:
        raise UsageError(f"The server needs the extra `ratoon[server]`: {error}") from None
    return {"Host": Host, "User": User, "create_app": create_app}[name]
