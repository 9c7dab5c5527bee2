"""Deps that must be opened and closed, such as a pool of connections. Whatever runs for long does that, on its loop."""

import inspect
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from ratoon.client.runner import Runner


@asynccontextmanager
async def entered_deps(deps: Any, runners: Iterable[Runner] = ()) -> AsyncIterator[Any]:
    """Gives what nodes get as `ctx.deps`, and hands it to the runners.

    An async context manager is entered, and so is a function with `@asynccontextmanager`. Anything else is a value.
    What is open already, and must not be entered again, goes in `contextlib.nullcontext`.
    """
    if inspect.isfunction(deps) and hasattr(deps, "__wrapped__") and inspect.isasyncgenfunction(inspect.unwrap(deps)):
        deps = deps()
    async with deps if isinstance(deps, AbstractAsyncContextManager) else nullcontext(deps) as value:
        if value is not None:
            for runner in runners:
                runner._configure(deps=value)
        yield value
