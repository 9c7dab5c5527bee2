"""Runs a coroutine from code that is not async."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Where a loop is running already, as in a notebook, the coroutine gets a thread and a loop of its own."""
    if not _is_in_a_loop():
        return asyncio.run(coroutine)
    started: Future[asyncio.Task[Any]] = Future()

    async def main() -> T:
        started.set_result(asyncio.current_task())  # type: ignore[arg-type]
        return await coroutine

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(copy_context().run, lambda: asyncio.run(main()))
        try:
            return running.result()
        except KeyboardInterrupt:
            task = started.result()
            with suppress(RuntimeError):  # The loop has closed by itself.
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
