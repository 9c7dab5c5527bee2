"""`node`, which makes a node of a function or gives a node other options."""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any, Protocol, TypeVar, Unpack, overload

from ratoon.engine.context import Untyped
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import UsageError, near_misses
from ratoon.nodes.base import BaseNode, Policy
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.parallel import ParallelWorker
from ratoon.nodes.parameters import Binding

T = TypeVar("T")
adapters: list[Callable[[Any], BaseNode[Any] | None]] = []
"""Each makes a node of another library's object, if it knows the kind."""


class Options(Policy, total=False):
    name: str | None
    rerun_on_resume: bool
    retry_config: RetryConfig | None
    timeout: float | None
    parameter_binding: Binding


class ParallelOptions(Options, total=False):
    max_parallel_workers: int | None


class Decorator(Protocol):
    @overload
    def __call__(self, func: BaseNode[T], /) -> BaseNode[T]: ...
    @overload
    def __call__(self, func: Untyped, /) -> FunctionNode[Any]: ...
    @overload
    def __call__(self, func: Callable[..., Awaitable[T]], /) -> FunctionNode[T]: ...
    @overload
    def __call__(self, func: Callable[..., T], /) -> FunctionNode[T]: ...


@overload
def node(func: None = None, **options: Unpack[Options]) -> Decorator: ...
@overload
def node(func: BaseNode[T], **options: Unpack[Options]) -> BaseNode[T]: ...
@overload
def node(func: Untyped, **options: Unpack[Options]) -> FunctionNode[Any]: ...
@overload
def node(func: Callable[..., Awaitable[T]], **options: Unpack[Options]) -> FunctionNode[T]: ...
@overload
def node(func: Callable[..., T], **options: Unpack[Options]) -> FunctionNode[T]: ...
@overload
def node(
    func: None = None, *, parallel_worker: bool, **options: Unpack[ParallelOptions]
) -> Callable[[Any], BaseNode[Any]]: ...
@overload
def node(func: Any, *, parallel_worker: bool, **options: Unpack[ParallelOptions]) -> BaseNode[Any]: ...
def node(func: Any = None, **options: Any) -> Any:
    """Makes a node of a function, as a decorator or a call. Given a node, it makes a copy with these options.

    - `name`: the name in paths and edges, if not the function's.
    - `rerun_on_resume`: after a pause, run again from the top. Needed for `ctx.run_node` and `ctx.ask`.
    - `retry_config`, and `timeout` in seconds for each attempt.
    - `on_error`: a function that runs once the retries are spent. What it returns is the node's result.
    - `max_concurrency`, and `rate_limit` in calls per second or as `(calls, seconds)`: across the process.
    - `cache`: a `CachePolicy`, to reuse results across threads.
    - `queue`: in a fleet, run on the workers of that queue.
    - `parallel_worker`: take a list and run once per item, `max_parallel_workers` at a time.
    - `parameter_binding="node_input"`: take parameters from a mapping input instead of from state.
    """
    known = [*ParallelOptions.__annotations__, "parallel_worker"]
    if unknown := [option for option in options if option not in known]:
        raise UsageError(f"node() has no option {unknown[0]!r}. {near_misses(unknown[0], known)}")
    if func is None:
        return lambda func: node(func, **options)
    func = _adapted(func) or func
    if not isinstance(func, BaseNode):
        return FunctionNode(func, **options)
    options = {option: value for option, value in options.items() if value is not None}
    parallel, limit = options.pop("parallel_worker", False), options.pop("max_parallel_workers", None)
    changed = _changed(func, options)
    return ParallelWorker.checked(changed, parallel, limit) if parallel or limit is not None else changed


def _changed(original: BaseNode[Any], options: dict[str, Any]) -> BaseNode[Any]:
    if isinstance(workers := original.workers if isinstance(original, FunctionNode) else original, ParallelWorker):
        return ParallelWorker(_changed(workers.worker, options), workers.limit)  # Options are for each item.
    if "parameter_binding" in options:
        if not isinstance(original, FunctionNode):
            raise UsageError(f"parameter_binding is for functions, and {original.name!r} is none.")
        kept = {option: getattr(original, option) for option in Options.__annotations__.keys() - Policy.__annotations__}
        return FunctionNode(original.func, **{**kept, **original.policy, **options})
    changed = copy(original)
    policy: Any = {option: options.pop(option) for option in Policy.__annotations__ if option in options}
    vars(changed).update(options)
    changed.set_policy(policy)
    return changed


def _adapted(given: Any) -> BaseNode[Any] | None:
    return next(filter(None, (adapt(given) for adapt in adapters)), None)


def as_node(given: Any) -> BaseNode[Any]:
    if not isinstance(given, BaseNode):
        return _adapted(given) or FunctionNode(given)
    given.check_options()  # A subclass may have skipped the base's initialiser, or set options after it.
    return given
