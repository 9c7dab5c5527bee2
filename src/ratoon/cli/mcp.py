"""`mcp`: an app's workflows as the tools of an MCP server."""

import asyncio
import os

from ratoon.cli import exits
from ratoon.cli.apps import load_tops
from ratoon.cli.options import App, Model, Store
from ratoon.cli.output import reserve_stdout
from ratoon.errors import RatoonError, UsageError


def mcp(app: App, store: Store = None, model: Model = None) -> None:
    """Offer the workflows as MCP tools, over stdin and stdout."""
    try:
        from ratoon.server.mcp import serve
    except ModuleNotFoundError as error:
        raise UsageError(f"`ratoon mcp` needs the extra `ratoon[mcp]`: {error}") from None
    from ratoon.server.desk import Desk

    with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n") as out:
        reserve_stdout()  # Before the app is loaded, since it may print even then.
        desk = Desk(load_tops(app), store, True, (), {"model": model, "grace": exits.GRACE})
        try:  # asyncio.run would wait for a node that will not stop.
            asyncio.new_event_loop().run_until_complete(serve(desk, out))
        except* RatoonError as group:  # The transport's task group wraps it.
            raise group.exceptions[0] from None
