"""A function as a node."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import closing
from contextvars import copy_context
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack

from ratoon.engine.call import Body, Call, Substitute
from ratoon.engine.context import Context, call_of
from ratoon.engine.outputs import absorb, absorb_all
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import UsageError
from ratoon.graph.targets import name_of
from ratoon.nodes.base import BaseNode, Policy, T_co
from ratoon.nodes.closures import captured_by
from ratoon.nodes.parallel import ParallelWorker
from ratoon.nodes.parameters import Binding, Parameter, arguments_for, check_arguments, parameters_of
from ratoon.nodes.thread_pool import pool
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema
from ratoon.values.fingerprint import brief


class FunctionNode(BaseNode[T_co]):
    """What `node` makes of a function; see there for the options. The function itself is `func`."""

    workers: ParallelWorker | None = None

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        name: str | None = None,
        rerun_on_resume: bool = False,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
        parallel_worker: bool = False,
        max_parallel_workers: int | None = None,
        parameter_binding: Binding = "state",
        **policy: Unpack[Policy],
    ) -> None:
        if not callable(func) or isinstance(func, type | BaseNode):
            raise UsageError(f"A node is a function or a BaseNode, not {brief(func)}. {_instead_of(func)}")
        if parameter_binding not in ("state", "node_input"):
            raise UsageError(f"parameter_binding is 'state' or 'node_input', not {parameter_binding!r}.")
        super().__init__(
            name_of(func) if name is None else name,
            description=inspect.getdoc(func) if inspect.isroutine(func) else None,
            rerun_on_resume=rerun_on_resume,
            retry_config=retry_config,
            timeout=timeout,
        )
        self.func, self.parameter_binding = func, parameter_binding
        self._is_async = any(
            test(each)
            for test in (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
            for each in (func, type(func).__call__)
        )
        # Annotations may name what the module defines further down, so only names are read for now.
        sources = {each.name: each.source for each in parameters_of(func, parameter_binding)}
        self.binds = tuple(key for key, source in sources.items() if source == "state")
        self.has_context = "context" in sources.values()
        self.takes_input = "input" in sources.values() or parameter_binding == "node_input"
        if isinstance(func, partial) or "<locals>" in getattr(func, "__qualname__", ""):
            self.captured = partial(captured_by, func)
        self.set_policy(policy)
        if parallel_worker or max_parallel_workers is not None:
            (worker := copy(self)).set_policy({})
            self.workers = ParallelWorker.checked(worker, parallel_worker, max_parallel_workers)
            self.rerun_on_resume = self.has_context = self.takes_input = True
            self.retry_config = self.timeout = self.on_error = self.throttle = self.results = self.queue = None
            self.is_plain = True

    if not TYPE_CHECKING:  # A type checker should go on flagging the call.

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            raise UsageError(
                f"{self.name!r} is a node, so it cannot be called. Write `await ctx.run_node({self.name}, value)`, "
                f"or `{self.name}.func(...)` for the bare function, which is not recorded."
            )

    @cached_property
    def parameters(self) -> list[Parameter]:
        return parameters_of(self.func, self.parameter_binding)

    @property
    def input_type(self) -> Any:
        if self.workers:
            return self.workers.input_type
        if self.parameter_binding == "node_input":
            return dict[str, Any]
        return next((p.convert.annotation for p in self.parameters if p.source == "input" and p.convert), Any)

    def start(self, call: Call) -> Body:
        if self.workers:
            return self.workers.start(call)
        return self._body(call, arguments_for(call, self.parameters))

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        super().check_input(blob, cells, schema, path, substitute)
        if self.workers:
            return self.workers.check_input(blob, cells, schema, path, substitute)
        check_arguments(self.parameters, blob, cells, path)

    async def inline(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        """Runs the function with these arguments as the body of the caller's own call."""
        body: Any = self._body(call := call_of(ctx), arguments)
        return await (absorb_all(call, body) if isinstance(body, AsyncIterator) else body)

    def _body(self, call: Call, named: dict[str, Any]) -> Body:
        parameters = self.parameters
        ordered = [named.pop(p.name) for p in parameters if p.positional] if named and parameters[0].positional else ()
        if self._is_async:
            return self.func(*ordered, **named)  # type: ignore[no-any-return]
        return _on_thread(call, partial(self.func, *ordered, **named))


def _instead_of(given: Any) -> str:
    """What somebody who gave this as a node most likely meant."""
    if isinstance(given, type):
        return "Make an instance of it." if issubclass(given, BaseNode) else "Wrap it in a function."
    if isinstance(given, BaseNode):
        return "It is a node already. To change its options, write `node(it, ...)`."
    if isinstance(given, str):
        return f"To name a node, write `@node(name={given!r})`."
    if isinstance(given, set):
        return "To fan out, write a tuple: `(first, second)`."
    return "Pass the function without calling it, as in `ctx.run_node(work, item)`."


def error_handler(function: Callable[..., Any], name: str) -> FunctionNode[Any]:
    """It takes the failed node's place, name and input. The error goes to `error`, or else to its first parameter."""
    if not callable(function) or isinstance(function, BaseNode):
        raise UsageError(f"on_error of {name!r} is a function such as `def handle(error)`, not {function!r}.")
    handler: FunctionNode[Any] = FunctionNode(function, name=name)
    handler.rerun_on_resume = handler.has_context
    takes = "error" if "error" in handler.binds else next(iter(handler.binds), None)
    handler.parameters = [replace(p, source="error") if p.name == takes else p for p in handler.parameters]
    handler.binds = tuple(key for key in handler.binds if key != takes)
    return handler


async def _on_thread(call: Call, body: Callable[[], Any]) -> Any:
    job = pool().submit(copy_context().run, _run_sync, call, body)
    call.let_finish = lambda: not job.cancel()
    try:
        result, error = await asyncio.wrap_future(job)
    finally:
        call.let_finish = None
    if error is not None:
        raise error
    # A lambda, or a decorator's sync wrapper, may hand back an async body.
    if inspect.isasyncgen(result):
        return await absorb_all(call, result)
    return await result if isinstance(result, Coroutine) else result


def _run_sync(call: Call, body: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Returns the error, because a future drops the traceback of a TimeoutError and cannot hold StopIteration."""
    try:
        result = body()
        return _drained(call, result) if isinstance(result, Generator) else result, None
    except BaseException as error:
        return None, error


def _drained(call: Call, items: Generator[Any, None, Any]) -> Any:
    with closing(items):
        try:
            while not call.stopped:
                absorb(call, next(items))
        except StopIteration as end:
            return end.value
    return None
