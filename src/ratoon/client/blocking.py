"""Runs a coroutine from code that is not async."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, TypeVar

T = TypeVar("T")


def _is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Where a loop is running already, as in a notebook, the coroutine gets a thread and a loop of its own."""
    with _second_interrupt_kills() as arm:
        if _is_in_a_loop():
            arm()
            return _on_another_thread(coroutine)

        async def main() -> T:
            arm()  # Only now, because asyncio sets its handler only in place of Python's default.
            return await coroutine

        try:
            return asyncio.run(main())
        except asyncio.CancelledError:
            if getcoroutinestate(coroutine) != CORO_CREATED:
                raise
            # asyncio forgets that it was Ctrl-C, if that came just as it had set its handler.
            coroutine.close()
            raise KeyboardInterrupt from None


@contextmanager
def _second_interrupt_kills() -> Iterator[Callable[[], None]]:
    """Gives a function that wraps the handler of SIGINT, so that the signal after the first ends the process.

    An exception would not do: a node can catch it, and both asyncio and Python's exit wait for nodes that do not stop.
    A prompt or a notebook is never killed, and a program with a handler of its own keeps it.
    """
    before = signal.getsignal(signal.SIGINT)
    is_asyncios = isinstance(getattr(getattr(before, "func", None), "__self__", None), asyncio.Runner)
    is_standard = before is signal.default_int_handler or is_asyncios
    if not is_standard or hasattr(sys, "ps1") or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    first: Any = before

    def interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with suppress(AttributeError, OSError, RuntimeError, ValueError):  # A kill would lose what is buffered.
            sys.stdout.flush()
        first(number, frame)

    def arm() -> None:
        nonlocal first
        first = signal.signal(signal.SIGINT, interrupt)

    try:
        yield arm
    finally:
        if signal.getsignal(signal.SIGINT) in (interrupt, signal.SIG_DFL):
            signal.signal(signal.SIGINT, before)


def _on_another_thread(coroutine: Coroutine[Any, Any, T]) -> T:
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
