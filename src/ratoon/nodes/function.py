"""A function as a node, and `node`, which makes one or gives any node other options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, Unpack, overload

from ratoon.engine.context import Async, In, Out, P, S, Sync, T, Takes, TheirAgent, U, Unchecked, Untyped
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError
from ratoon.graph.targets import name_of
from ratoon.nodes.base import BaseNode, copy_of_node, policies_of, runnable_of
from ratoon.nodes.function_body import FunctionBody
from ratoon.nodes.options import NodeOptions, check_known
from ratoon.nodes.parameters import Binding, Parameter, returned_model
from ratoon.nodes.schemas import with_output_schema
from ratoon.values.conversion import NodeConverter
from ratoon.values.fingerprint import brief

N = TypeVar("N", bound=BaseNode[Any])
_EachItem = BaseNode[list[Any], Sequence[Any]]
adapters: list[Callable[[Any], BaseNode[Any] | None]] = []
"""Each makes a node of another library's object, if it knows the kind."""


class FunctionNode(BaseNode[Out, In]):
    """What `node` makes of a function; see there for the options. The function itself is `func`."""

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameter_binding: Binding = "state",
        output_schema: Any = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        if not callable(func) or isinstance(func, type | BaseNode):
            raise UsageError(f"A node is a function or a BaseNode, not {brief(func)}. {_instead_of(func)}")
        description = description or (inspect.getdoc(func) if inspect.isroutine(func) else None)
        self.func, self.parameter_binding, self._body = func, parameter_binding, FunctionBody(func, parameter_binding)
        name = name_of(func) if name is None else name
        super().__init__(name, description=description, output_schema=output_schema, **options)

    if not TYPE_CHECKING:  # A type checker should go on flagging the call.

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            raise UsageError(
                f"{self.name!r} is a node, so it cannot be called. Write `await ctx.run_node({self.name}, value)`, "
                f"or `{self.name}.func(...)` for the bare function, which is not recorded."
            )

    def _as_runnable(self) -> Runnable:
        plain = self._body.runnable(self.name)
        if self._policies.output_schema is None and returned_model(func := self.func) is not None:
            plain = with_output_schema(plain, cache(lambda: _converter_of(returned_model(func))))
        return replace(plain, lays_input_over_state=not plain.takes_input, fills=plain.binds)

    def _input_annotation(self) -> Any:
        if self.parameter_binding == "node_input":
            return dict[str, Any]
        return next((p.convert.annotation for p in self._body.parameters if p.source == "input" and p.convert), Any)


def _converter_of(model: Any) -> NodeConverter | None:
    return None if model in (None, Any) else NodeConverter(model)


def parameters_of_node(given: BaseNode[Any]) -> list[Parameter] | None:
    """Those of a function node, if they are what says which input it takes."""
    if not isinstance(given, FunctionNode) or policies_of(given).parallel_worker:
        return None
    sources = {each.source for each in given._body.parameters}
    is_by_schema = policies_of(given).input_schema is not None and ("input" in sources or "state" not in sources)
    return None if is_by_schema else given._body.parameters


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


class FunctionOptions(NodeOptions, total=False):
    name: str | None
    description: str | None
    parameter_binding: Binding
    output_schema: Any


class Decorator(Protocol):
    @overload
    def __call__(self, func: N, /) -> N: ...
    @overload
    def __call__(self, func: Untyped, /) -> FunctionNode[Any]: ...
    @overload
    def __call__(self, func: Takes[Async[T], U], /) -> FunctionNode[T, U]: ...
    @overload
    def __call__(self, func: Unchecked[P, Async[T], S], /) -> FunctionNode[T]: ...
    @overload
    def __call__(self, func: Takes[Sync[T], U], /) -> FunctionNode[T, U]: ...
    @overload
    def __call__(self, func: Unchecked[P, Sync[T], S], /) -> FunctionNode[T]: ...


@overload
def node(*, parallel_worker: Literal[True], **options: Any) -> Callable[[Any], _EachItem]: ...  # type: ignore[overload-overlap]
@overload
def node(func: Any, *, parallel_worker: Literal[True], **options: Any) -> _EachItem: ...
@overload
def node(func: None = None, **options: Unpack[FunctionOptions]) -> Decorator: ...
@overload
def node(func: N, **options: Unpack[FunctionOptions]) -> N: ...
@overload
def node(func: TheirAgent, **options: Unpack[FunctionOptions]) -> BaseNode[Any]: ...
@overload
def node(func: Untyped, **options: Unpack[FunctionOptions]) -> FunctionNode[Any]: ...
@overload
def node(func: Takes[Async[T], U], **options: Unpack[FunctionOptions]) -> FunctionNode[T, U]: ...
@overload
def node(func: Unchecked[P, Async[T], S], **options: Unpack[FunctionOptions]) -> FunctionNode[T]: ...
@overload
def node(func: Takes[Sync[T], U], **options: Unpack[FunctionOptions]) -> FunctionNode[T, U]: ...
@overload
def node(func: Unchecked[P, Sync[T], S], **options: Unpack[FunctionOptions]) -> FunctionNode[T]: ...
def node(func: Any = None, **options: Any) -> Any:
    """Makes a node of a function, as a decorator or a call. Given a node, it makes a copy with these options.

    - `name`: the name in paths and edges, if not the function's. `description` says what it does.
    - `input_schema` and `output_schema`: types by which its input and its output are validated and converted.
    - `rerun_on_resume`: after a pause, run again from the top. Needed for `ctx.run_node` and `ctx.ask`.
    - `retry_config`, and `timeout` for each attempt, in seconds or as a timedelta.
    - `on_error`: a function that runs once the retries are spent. What it returns is the node's result.
    - `undo`: a function that gets a finished call's output, if a call above it fails for good or the turn is cancelled.
    - `max_concurrency`, and `rate_limit` in calls per second or as `(calls, period)`: across the process or fleet.
    - `cache`: a `CachePolicy`, to reuse results across threads.
    - `queue`: in a fleet, run on the workers of that queue.
    - `parallel_worker`: take a list and run once per item, `max_parallel_workers` at a time.
    - `parameter_binding="node_input"`: take parameters from a mapping input instead of from state.
    """
    check_known(options, FunctionOptions.__annotations__, "node()")
    if func is None:
        return lambda func: node(func, **options)
    if not isinstance(func := _adapted(func) or func, BaseNode):
        return FunctionNode(func, **options)
    options = {option: value for option, value in options.items() if value is not None}
    if "parameter_binding" in options:
        if not isinstance(func, FunctionNode):
            raise UsageError(f"parameter_binding is for functions, and {func.name!r} is none.")
        options["_body"] = FunctionBody(func.func, options["parameter_binding"])
    return copy_of_node(func, **options)


def _adapted(given: Any) -> BaseNode[Any] | None:
    return next(filter(None, (adapt(given) for adapt in adapters)), None)


def as_node(given: Any) -> BaseNode[Any]:
    made = given if isinstance(given, BaseNode) else _adapted(given) or FunctionNode(given)
    runnable_of(made)  # A subclass may have skipped the base's initialiser, or set options after it.
    return made
