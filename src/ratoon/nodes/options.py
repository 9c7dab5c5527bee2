"""The options that every kind of node takes, and how each becomes part of what the engine runs.

A new option gets a line in `Options` and in `Policies`, and its behaviour a file in `engine/policies`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict

from ratoon.engine.call import Call
from ratoon.engine.clock import Span
from ratoon.engine.context import Node
from ratoon.engine.execution import Settings
from ratoon.engine.policies.cache import Cache, CachePolicy
from ratoon.engine.policies.retry import RetryConfig, check_count
from ratoon.engine.policies.throttle import Rate, Throttle
from ratoon.engine.policies.timeout import within_timeout
from ratoon.engine.policies.undo import Undo
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.errors import UsageError, near_misses
from ratoon.nodes.function_body import FunctionBody
from ratoon.nodes.limit_names import LimitName
from ratoon.nodes.parallel import for_each_item
from ratoon.nodes.parameters import Parameter, arguments_for, check_arguments
from ratoon.nodes.schemas import with_input_schema, with_output_schema
from ratoon.values.conversion import NodeConverter


class Options(TypedDict, total=False):
    """See `node`. A workflow has its own `max_concurrency`, so that is added below.

    `output_schema` is a named parameter instead, since an agent's means something more.
    """

    input_schema: Any
    rerun_on_resume: bool
    retry_config: RetryConfig | None
    timeout: Span | None
    on_error: Callable[..., Any] | None
    undo: "Callable[..., Any] | Node[Any, Any] | None"
    rate_limit: Rate | None
    cache: CachePolicy | None
    queue: str | None
    parallel_worker: bool
    max_parallel_workers: int | None


class NodeOptions(Options, total=False):
    max_concurrency: int | None


SCHEMAS = ("input_schema", "output_schema")
OPTION_NAMES = dict.fromkeys([*NodeOptions.__annotations__, *SCHEMAS])


@dataclass(frozen=True)
class Policies:
    """A node's options, checked, except the three that are attributes of the node itself."""

    input_schema: Any = None
    output_schema: Any = None
    on_error: Callable[..., Any] | None = None
    undo: Any = None
    max_concurrency: int | None = None
    rate_limit: Rate | None = None
    cache: CachePolicy | None = None
    queue: str | None = None
    parallel_worker: bool = False
    max_parallel_workers: int | None = None
    throttle: Throttle | None = None
    """Copies of a node share it, and so share its limits."""

    def changed(self, options: Mapping[str, Any], node: Any) -> "Policies":
        check_known(options, OPTION_NAMES, "A node")
        new, name = replace(self, **options), node.name
        if "max_concurrency" in options or "rate_limit" in options:
            limits = new.max_concurrency, new.rate_limit
            new = replace(new, throttle=Throttle(*limits, LimitName(node, limits)))
        for option in SCHEMAS:
            if isinstance(schema := getattr(new, option), Mapping | str | list | tuple | int | float):
                raise UsageError(f"{option} of {name!r} is a type, such as a pydantic model, not {schema!r}.")
        if not isinstance(new.cache, CachePolicy | None):
            raise UsageError(f"cache of {name!r} is a CachePolicy, not {new.cache!r}.")
        if new.on_error is not None and (not callable(new.on_error) or isinstance(new.on_error, Node)):
            raise UsageError(f"on_error of {name!r} is a function such as `def handle(error)`, not {new.on_error!r}.")
        if new.undo is not None and (
            isinstance(new.undo, type) or not (callable(new.undo) or isinstance(new.undo, Node))
        ):
            raise UsageError(f"undo of {name!r} is a function such as `def release(node_input)`, not {new.undo!r}.")
        if new.undo is not None and new.cache:
            raise UsageError(
                f"{name!r} has both an undo and a cache, so one thread could undo a result that others use. Cache "
                "the part that changes nothing, as a node of its own."
            )
        if new.queue is not None and not (isinstance(new.queue, str) and new.queue.isprintable() and new.queue.strip()):
            raise UsageError(f"queue of {name!r} is a name such as 'gpu', not {new.queue!r}.")
        if new.parallel_worker is not True and (new.parallel_worker or new.max_parallel_workers is not None):
            raise UsageError(f"{name!r} needs parallel_worker=True, not {new.parallel_worker!r}, to map a list.")
        check_count("max_parallel_workers", new.max_parallel_workers, optional=True)
        return new

    def applied_to(self, bare: Runnable, timeout: float | None) -> Runnable:
        """With `parallel_worker`, the other options are for each item."""
        bare = self._with_schemas(bare)
        node, outer = bare, [self.throttle.around] if self.throttle else []
        if self.cache:
            key = FunctionBody(self.cache.key).parameters if callable(self.cache.key) else []
            outer.insert(0, Cache(self.cache, partial(_cache_key, self.cache.key, key)).around)
            node = replace(node, check_input=partial(_check_with_key, bare, key))
        if self.on_error:
            handler = FunctionBody(self.on_error, takes_error=True).runnable(node.name)
            handler = self._with_schemas(replace(handler, rerun_on_resume=handler.has_context))
            binds, has_context = (*node.binds, *handler.binds), node.has_context or handler.has_context
            node = replace(node, on_error=handler, binds=tuple(dict.fromkeys(binds)), has_context=has_context)
        if self.undo is not None:  # The undo may read any of the state that the call was given.
            node = replace(node, undo=Undo(self.undo), has_context=True)
        if outer or timeout or self.queue:
            inner = (partial(within_timeout, timeout),) if timeout else ()
            node = replace(node, outer_policies=tuple(outer), inner_policies=inner, queue=self.queue)
        return for_each_item(node, self.max_parallel_workers) if self.parallel_worker else node

    def _with_schemas(self, node: Runnable) -> Runnable:
        if self.output_schema is not None:
            convert = NodeConverter(self.output_schema)
            node = with_output_schema(node, lambda: convert)
        return node if self.input_schema is None else with_input_schema(node, NodeConverter(self.input_schema))


def check_known(options: Mapping[str, Any], known: Mapping[str, Any], who: str) -> None:
    if unknown := [option for option in options if option not in known]:
        raise UsageError(f"{who} has no option {unknown[0]!r}. {near_misses(unknown[0], known)}")


def _cache_key(key: Any, parameters: list[Parameter], call: Call) -> Any:
    return key(**arguments_for(call, parameters)) if callable(key) else key


def _check_with_key(node: Runnable, key: list[Parameter], spec: CallSpec, path: str, settings: Settings) -> None:
    check_arguments(key, spec.input, spec.cells, path)
    if node.check_input:
        node.check_input(spec, path, settings)
