"""The engine's own tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """It begins on the loop's next turn, even where an eager task factory would run it before it is known."""
    return asyncio.Task(work)
