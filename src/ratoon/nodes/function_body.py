"""Runs a user's function as the body of a call: on the event loop if it is async, and else on a thread."""

import asyncio
import inspect
import os
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import cache, cached_property, partial
from time import monotonic
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.children import ThreadJob
from ratoon.engine.holdings import may_hold
from ratoon.engine.outputs import collect, collect_all
from ratoon.engine.runnable import Body, Runnable
from ratoon.nodes.parameters import Binding, Parameter, arguments_for, check_arguments, parameters_of


class FunctionBody:
    """Owns what is known of a function's signature. For an `on_error` handler, one parameter takes the error."""

    def __init__(self, func: Callable[..., Any], binding: Binding = "state", *, takes_error: bool = False) -> None:
        self.func, self._binding = func, binding
        tests = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        self._is_async = any(test(each) for test in tests for each in (func, type(func).__call__))
        # Annotations may name what the module defines further down, so only names are read for now.
        self._sources = {each.name: each.source for each in parameters_of(func, binding)}
        binds = [key for key, source in self._sources.items() if source == "state"]
        self._error = ("error" if "error" in binds else next(iter(binds), None)) if takes_error else None
        self.has_context = "context" in self._sources.values()

    @cached_property
    def parameters(self) -> list[Parameter]:
        found = parameters_of(self.func, self._binding)
        return [replace(each, source="error") if each.name == self._error else each for each in found]

    def runnable(self, name: str) -> Runnable:
        return Runnable(
            name,
            self.start,
            has_context=self.has_context,
            binds=tuple(key for key, source in self._sources.items() if source == "state" and key != self._error),
            takes_input="input" in self._sources.values() or self._binding == "node_input",
            holder=self.func if may_hold(self.func) else None,
            check_input=lambda spec, path, _: check_arguments(self.parameters, spec.input, spec.cells, path),
        )

    def start(self, call: Call, named: dict[str, Any] | None = None) -> Body:
        """With the arguments that the call supplies, or else these."""
        parameters = self.parameters
        named = arguments_for(call, parameters) if named is None else named
        ordered = [named.pop(p.name) for p in parameters if p.positional] if named and parameters[0].positional else ()
        if self._is_async:
            return self.func(*ordered, **named)  # type: ignore[no-any-return]
        return on_thread(call, partial(self.func, *ordered, **named))


@cache
def _pool() -> ThreadPoolExecutor:
    """It is wider than asyncio's own, whose few threads would cap a fan-out."""
    return ThreadPoolExecutor(128, thread_name_prefix="ratoon")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


_left_running: "dict[str, Future[Any]]" = {}
"""By idempotency key, the bodies that timed out or were cancelled. A thread cannot be stopped."""


async def on_thread(call: Call, body: Callable[[], Any]) -> Any:
    call.set_thread_job(job := ThreadJob(monotonic()))
    try:
        if _left_running and not call.attempt.error and (earlier := _left_running.get(call.key)):
            await asyncio.wait([asyncio.wrap_future(earlier)])
        job.future = _pool().submit(copy_context().run, _run_sync, call, job, body)
        result, error = await asyncio.wrap_future(job.future)
    finally:
        call.set_thread_job(None)
        if job.future.running() and not call.attempt.error:
            _left_running[key := call.key] = job.future
            job.future.add_done_callback(lambda _: _left_running.pop(key, None))
    if error is not None:
        raise error
    # A lambda, or a decorator's sync wrapper, may hand back an async body.
    if inspect.isasyncgen(result):
        return await collect_all(call, result)
    return await result if isinstance(result, Coroutine) else result


def _run_sync(call: Call, job: ThreadJob, body: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Returns the error, because a future drops the traceback of a TimeoutError and cannot hold StopIteration."""
    job.began_at = monotonic()
    try:
        result = body()
        return _drained(call, result) if isinstance(result, Generator) else result, None
    except BaseException as error:
        return None, error


def _drained(call: Call, items: Generator[Any, None, Any]) -> Any:
    with closing(items):
        try:
            while not call.stopped:
                collect(call, next(items))
        except StopIteration as end:
            return end.value
    return None
