"""The class of all nodes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypedDict, Unpack
from weakref import WeakSet

from typing_extensions import TypeVar

from ratoon.engine.call import Body, Call, Runnable, Substitute
from ratoon.engine.context import Context
from ratoon.engine.policies.cache import Cache, CachePolicy
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.policies.throttle import Rate, Throttle
from ratoon.errors import UsageError, near_misses
from ratoon.nodes.parameters import arguments_for, check_arguments, parameters_of
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema
from ratoon.values.codec import decode

T_co = TypeVar("T_co", covariant=True, default=Any)


_NOT_SETTINGS = frozenset((
    "policy", "throttle", "results", "on_error", "is_plain", "retry_config", "timeout", "parameters", "arguments",
    "captured", "_given", "_key",
))  # fmt: skip


_TAKEN: dict[str, Any] = {
    "start": Callable,
    "results": Cache | None,
    "throttle": Throttle | None,
    "policy": dict,
    "binds": tuple,
}
"""Internal attributes with names that a subclass may well choose for its own, and the type that each must keep."""

_queued: "WeakSet[BaseNode[Any]]" = WeakSet()


class Policy(TypedDict, total=False):
    """Options that any node can have. See `node`."""

    on_error: Callable[..., Any] | None
    max_concurrency: int | None
    rate_limit: Rate | None
    cache: CachePolicy | None
    queue: str | None


class BaseNode(Runnable, Generic[T_co]):
    """Subclass it for a node that has settings of its own, and write `run`::

        class Scale(BaseNode[float]):
            def __init__(self, name: str, factor: float) -> None:
                super().__init__(name)
                self.factor = factor

            async def run(self, ctx: Context, node_input: float) -> float:
                return node_input * self.factor

    One node object serves every call and every thread, so keep what changes in `ctx.state`.
    """

    description: str | None = None
    queue: str | None = None
    policy: Policy = {}  # noqa: RUF012

    def __init__(
        self,
        name: str,
        *,
        description: str | None = None,
        rerun_on_resume: bool = False,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
        **policy: Unpack[Policy],
    ) -> None:
        self.name, self.description = name, description
        self.rerun_on_resume, self.retry_config, self.timeout = rerun_on_resume, retry_config, timeout
        self.set_policy(policy)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '')}>"

    @property
    def input_type(self) -> Any:
        """The annotation that its input must fit. The CLI reads text by it."""
        return Any

    def run(self, ctx: Context, node_input: Any) -> Awaitable[Any] | AsyncIterator[Any]:
        """The body: an `async def` that returns or yields whatever a function node may."""
        raise UsageError(f"{type(self).__name__} has no body. Write `async def run(self, ctx, node_input)`.")

    def start(self, call: Call) -> Body:
        body = self.run(Context(call), decode(call.input))
        if not isinstance(body, Awaitable | AsyncIterator):
            raise UsageError(f"{type(self).__name__}.run is not async. Write `async def run(self, ctx, node_input)`.")
        return body

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        if (cache := self.policy.get("cache")) and callable(cache.key):
            check_arguments(parameters_of(cache.key, "state"), blob, cells, path)

    def set_policy(self, policy: Policy) -> None:
        if unknown := [option for option in policy if option not in Policy.__annotations__]:
            raise UsageError(f"A node has no option {unknown[0]!r}. {near_misses(unknown[0], Policy.__annotations__)}")
        self.policy = self.policy | policy
        if policy.get("max_concurrency") is not None or policy.get("rate_limit") is not None:
            self.throttle = Throttle(self.policy.get("max_concurrency"), self.policy.get("rate_limit"))
        if (cache := self.policy.get("cache")) is not None:
            if not isinstance(cache, CachePolicy):
                raise UsageError(f"cache of {self.name!r} is a CachePolicy, not {cache!r}.")
            self.results = Cache(cache, _key_function(cache.key))
        if (handler := self.policy.get("on_error")) is not None:
            from ratoon.nodes.function import error_handler  # A handler is a function node, and that is a BaseNode.

            self.on_error = error_handler(handler, self.name)
            self.binds = tuple(dict.fromkeys([*self.binds, *self.on_error.binds]))
            self.has_context = self.has_context or self.on_error.has_context
        if (queue := self.policy.get("queue")) is not None:
            if not (isinstance(queue, str) and queue.isprintable() and queue.strip()):
                raise UsageError(f"queue of {self.name!r} is a name such as 'gpu', not {queue!r}.")
            self.queue = queue
            _queued.add(self)
        self.check_options()

    def cache_parts(self) -> list[Any]:
        """What its results depend on, besides its input and state: its code and its settings."""
        own = {key: value for key, value in vars(self).items() if key not in _NOT_SETTINGS}
        bodies = [vars(cls).get(name) for cls in type(self).__mro__ for name in ("run", "call")]
        return [own, *(body for body in bodies if body and not body.__module__.startswith("ratoon."))]

    def check_options(self) -> None:
        if not hasattr(self, "name"):
            raise UsageError(f"{type(self).__name__} has no name. Call `super().__init__(name)` in its `__init__`.")
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and name.strip()) or name in ("START", "END"):
            raise UsageError(f"{name!r} cannot be a node's name. Use printable text other than START and END.")
        if "/" in name or "@" in name or name[0] == "$":
            raise UsageError(f"A node's name has no '/' or '@' and does not start with '$', but {name!r} does.")
        if not isinstance(self.rerun_on_resume, bool):
            raise UsageError(f"rerun_on_resume of {name!r} is True or False, not {self.rerun_on_resume!r}.")
        if not isinstance(self.retry_config, RetryConfig | None):
            raise UsageError(f"retry_config of {name!r} is a RetryConfig, not {self.retry_config!r}.")
        if self.timeout is not None and not (type(self.timeout) in (int, float) and self.timeout > 0):
            raise UsageError(f"timeout of {name!r} is a number of seconds above 0, not {self.timeout!r}.")
        self.is_plain = self.timeout is None and self.throttle is None and self.results is None
        # This runs at each `run_node`, so the usual node is let through without the loop.
        if not (self.is_plain and callable(self.start) and type(self.policy) is dict and type(self.binds) is tuple):
            for attribute, kind in _TAKEN.items():
                if not isinstance(getattr(self, attribute), kind):
                    raise UsageError(
                        f"{type(self).__name__} sets `self.{attribute}`, which every node needs for itself. "
                        f"Use another name, such as `self._{attribute}`."
                    )


def _key_function(key: Any) -> Callable[[Call], Any]:
    if not callable(key):
        return lambda _: key
    parameters = parameters_of(key, "state")
    return lambda call: key(**arguments_for(call, parameters))


def queued_nodes(queue: str) -> list[BaseNode[Any]]:
    """Every node of this process with that queue. A child that only code calls cannot be found from a graph."""
    return [node for node in _queued if node.queue == queue]
