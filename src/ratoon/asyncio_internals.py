"""What a node's own tasks, its lanes, are doing between calls.

asyncio has no public way to ask what a task waits for, or whether its exception was ever read. This file
looks inside. Were those attributes to go, a pause would come sooner and nothing would break.
"""

import asyncio
from collections.abc import Container, Iterable
from types import FrameType
from typing import Any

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


def has_busy_lane(body: "asyncio.Task[Any]", in_calls: Container["asyncio.Task[Any]"]) -> bool:
    """Whether the body, or a task that it waits for, is doing something other than a call: a sleep, or I/O."""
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


def _awaited(task: "asyncio.Task[Any]") -> Iterable[Any] | None:
    waiter: Any = getattr(task, "_fut_waiter", ())
    if waiter == ():
        return ()
    if waiter is None or waiter.done():
        return None
    if (frame := _innermost(task.get_coro())) is None:
        return ()
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
    if module.startswith("ratoon."):
        # The runtime's own waits are for calls.
        return [waiter] if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children") else ()
    if not module.startswith("asyncio.") or name not in _WAITS_FOR:
        return [waiter]
    held = frame.f_locals.get(_WAITS_FOR[name] or "", ())
    return [held] if asyncio.isfuture(held) else getattr(held, "_tasks", held)


def _innermost(inner: Any) -> FrameType | None:
    while hasattr(getattr(inner, "cr_await", None), "cr_code"):
        inner = inner.cr_await
    frame: FrameType | None = getattr(inner, "cr_frame", None)
    if frame and frame.f_code.co_name == "absorb_all":  # The chain of awaits breaks off at a generator.
        items = frame.f_locals["items"]
        return _innermost(getattr(items, "ag_await", None)) or getattr(items, "ag_frame", None)
    return frame


def nobody_read(task: "asyncio.Task[Any]") -> bool:
    """Whether the task ended with an exception that has not been retrieved."""
    return task.done() and getattr(task, "_log_traceback", False)


def ended_with(task: "asyncio.Task[Any]", error: BaseException) -> bool:
    return task.done() and not task.cancelled() and task.exception() is error
