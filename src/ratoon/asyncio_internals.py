"""All that ratoon reads of asyncio's private attributes. tests/test_asyncio_internals.py fails when one goes.

asyncio has no public way to ask what a task waits for, whether its exception was ever read, or whether a loop is idle.
"""

import asyncio
from collections.abc import Container, Coroutine, Iterable
from types import FrameType
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Task: TypeAlias = asyncio.Task[Any]

# A task in one of these waits for other tasks, which the named local variable leads to.
_WAITS_FOR = {
    "TaskGroup.__aexit__": "self",
    "TaskGroup._aexit": "self",
    "_wait": "fs",
    "wait_for": "fut",
    "Lock.acquire": None,
    "Semaphore.acquire": None,
    "Queue.get": None,
    "Queue.put": None,
    "Queue.join": None,
}


def start_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """It begins on the loop's next turn, even where an eager task factory would run it before it is known."""
    return asyncio.Task(work)


def ready_callbacks(loop: asyncio.AbstractEventLoop) -> object:
    """Something that is true whenever the loop may have other work to do at once."""
    # uvloop does not show its queue, and a task factory may start tasks without queueing them.
    return bool(loop.get_task_factory()) or getattr(loop, "_ready", True)


def has_unread_error(task: Task) -> bool:
    """Whether the task ended with an exception that nobody has retrieved."""
    return task.done() and task._log_traceback


def ended_with(task: Task, error: BaseException) -> bool:
    return task.done() and not task.cancelled() and task.exception() is error


def is_busy(body: Task, in_calls: Container[Task]) -> bool:
    """Whether the task, or one that it waits for, is doing something other than a call: a sleep, or I/O."""
    queue: list[Any] = [body]
    seen: set[int] = set()
    for future in queue:
        if id(future) in seen or future.done() or future in in_calls:
            continue
        seen.add(id(future))
        if isinstance(future, asyncio.Task):
            if (awaited := _awaited(future)) is None:
                return True
            queue += awaited
        elif gathered := getattr(future, "_children", None):
            queue += gathered
        else:
            return True
    return False


def _awaited(task: Any) -> Iterable[Any] | None:
    if (waiter := task._fut_waiter) is None or waiter.done():
        return None
    if (frame := _innermost(task.get_coro())) is None:
        return ()
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
    if module.startswith("ratoon."):
        # The engine's own waits are for calls.
        return [waiter] if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children") else ()
    if not module.startswith("asyncio.") or name not in _WAITS_FOR:
        return [waiter]
    held = frame.f_locals.get(_WAITS_FOR[name] or "", ())
    return [held] if asyncio.isfuture(held) else getattr(held, "_tasks", held)


def _innermost(inner: Any) -> FrameType | None:
    while hasattr(getattr(inner, "cr_await", None), "cr_code"):
        inner = inner.cr_await
    frame: FrameType | None = getattr(inner, "cr_frame", None)
    if frame and frame.f_code.co_name == "collect_all":  # The chain of awaits breaks off at a generator.
        items = frame.f_locals["items"]
        return _innermost(getattr(items, "ag_await", None)) or getattr(items, "ag_frame", None)
    return frame
