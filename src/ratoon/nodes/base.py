"""The class of all nodes."""

from collections.abc import AsyncIterator, Awaitable
from copy import copy
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Unpack
from weakref import WeakSet

from ratoon.engine.call import Call
from ratoon.engine.clock import Span
from ratoon.engine.context import Context, In, Node, Out
from ratoon.engine.holdings import may_hold
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.runnable import Body, Runnable
from ratoon.errors import UsageError
from ratoon.nodes.options import OPTION_NAMES, SCHEMAS, NodeOptions, Policies
from ratoon.values.codec import decode

_ATTRIBUTES = ("rerun_on_resume", "retry_config", "timeout")
_NOT_SETTINGS = frozenset({"retry_config", "timeout", "_policies", "_runnable", "_body", "_arguments", "_input_key"})
_NOT_HELD = _NOT_SETTINGS | {"name", "description", "rerun_on_resume"}
_queued: "WeakSet[BaseNode[Any]]" = WeakSet()


class BaseNode(Node[Out, In]):
    """Subclass it for a node that has settings of its own, and write `run`::

        class Scale(BaseNode[float]):
            def __init__(self, name: str, factor: float) -> None:
                super().__init__(name)
                self.factor = factor

            async def run(self, ctx: Context, node_input: float) -> float:
                return node_input * self.factor

    It takes the options of `node`. One node object serves every call and every thread, so keep what changes in
    `ctx.state`. A second type argument, as in `BaseNode[float, float]`, is that of the input.
    """

    name: str
    description: str | None = None
    rerun_on_resume: bool = False
    retry_config: RetryConfig | None = None
    timeout: Span | None = None
    input_schema: Any = None
    output_schema: Any = None
    _policies = Policies()

    def __init__(
        self, name: str, *, description: str | None = None, output_schema: Any = None, **options: Unpack[NodeOptions]
    ) -> None:
        self.name, self.description = name, description
        _set_options(self, {**options, "output_schema": output_schema})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', '')}>"

    def run(self, ctx: Context, node_input: Any) -> Awaitable[Any] | AsyncIterator[Any]:
        """The body: an `async def` that returns or yields whatever a function node may."""
        raise UsageError(f"{type(self).__name__} has no body. Write `async def run(self, ctx, node_input)`.")

    @cached_property
    def _runnable(self) -> Runnable:
        """What the engine runs. It is made at the first use, since a subclass may set options after `__init__`."""
        timeout = _check_attributes(self)
        bare = self._as_runnable()
        retry = bare.retry or (self.retry_config._delay_after if self.retry_config else None)
        bare = replace(bare, source=self, retry=retry, rerun_on_resume=bare.rerun_on_resume or self.rerun_on_resume)
        holder = bare.holder or (self if self._holds() else None)
        return replace(self._policies.applied_to(bare, timeout), holder=holder)

    def _as_runnable(self) -> Runnable:
        """The same without the node's options. Each kind of node has its own."""

        def start(call: Call) -> Body:
            body = self.run(Context(call), decode(call.draft.input or call.spec.input))
            if not isinstance(body, Awaitable | AsyncIterator):
                kind = type(self).__name__
                raise UsageError(f"{kind}.run is not async. Write `async def run(self, ctx, node_input)`.")
            return body

        return Runnable(self.name, start, has_context=True)

    def _holds(self) -> dict[str, Any]:
        """What may tell a call of it from that of another node with the same name."""
        if func := vars(self).get("func"):
            return {"func": func} if may_hold(func) else {}
        if plan := vars(self).get("_workflow_plan"):
            return dict(plan.nodes)
        if type(self).__module__.startswith("ratoon."):
            return {"instruction": self.instruction} if hasattr(self, "instruction") else {}
        return {key: value for key, value in vars(self).items() if key not in _NOT_HELD}

    def _input_annotation(self) -> Any:
        return Any

    def _cache_parts(self) -> list[Any]:
        """What its results depend on, besides its input and state: its code and its settings."""
        own = {key: value for key, value in vars(self).items() if key not in _NOT_SETTINGS}
        bodies = [vars(cls).get(name) for cls in type(self).__mro__ for name in ("run", "call")]
        written = (body for body in bodies if body and not body.__module__.startswith("ratoon."))
        return [own, self._policies.parallel_worker, *written]


def runnable_of(node: BaseNode[Any]) -> Runnable:
    return node._runnable


def policies_of(node: BaseNode[Any]) -> Policies:
    return node._policies


def input_type_of(node: BaseNode[Any]) -> Any:
    """The annotation that its input must fit. The CLI reads text by it."""
    if (hint := node._policies.input_schema) is None:
        hint = node._input_annotation()
    return list[hint] if node._policies.parallel_worker else hint  # type: ignore[valid-type]


def timeout_of(node: BaseNode[Any]) -> float | None:
    timeout = node.timeout.total_seconds() if isinstance(node.timeout, timedelta) else node.timeout
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
        raise UsageError(f"timeout of {node.name!r} is a number of seconds above 0, not {node.timeout!r}.")
    return timeout


def copy_of_node(node: BaseNode[Any], policies: Policies | None = None, **changes: Any) -> BaseNode[Any]:
    """With these attributes and options. Given `policies` in place of its own, no worker will look for it."""
    changed = copy(node)
    vars(changed).pop("_runnable", None)
    options = {name: changes.pop(name) for name in OPTION_NAMES if name in changes}
    vars(changed).update(changes)
    if policies is None:
        _set_options(changed, options)
    else:
        changed._policies = policies
    return changed


def queued_nodes(queue: str) -> list[BaseNode[Any]]:
    """Every node of this process with that queue. A child that only code calls cannot be found from a graph."""
    return [node for node in _queued if node._policies.queue == queue]


def _set_options(node: BaseNode[Any], options: dict[str, Any]) -> None:
    vars(node).update({name: options.pop(name) for name in _ATTRIBUTES if name in options})
    _check_attributes(node)
    if options := {name: value for name, value in options.items() if value is not None}:
        node._policies = node._policies.changed(options, node)
        vars(node).update({name: options[name] for name in SCHEMAS if name in options})
    if node._policies.queue:
        _queued.add(node)


def _check_attributes(node: BaseNode[Any]) -> float | None:
    """Returns its timeout in seconds."""
    if not hasattr(node, "name"):
        raise UsageError(f"{type(node).__name__} has no name. Call `super().__init__(name)` in its `__init__`.")
    name = node.name
    if not (isinstance(name, str) and name.isprintable() and name.strip()) or name in ("START", "END"):
        raise UsageError(f"{name!r} cannot be a node's name. Use printable text other than START and END.")
    if "/" in name or "@" in name or name[0] == "$":
        raise UsageError(f"A node's name has no '/' or '@' and does not start with '$', but {name!r} does.")
    if not isinstance(node.rerun_on_resume, bool):
        raise UsageError(f"rerun_on_resume of {name!r} is True or False, not {node.rerun_on_resume!r}.")
    if not isinstance(node.retry_config, RetryConfig | None):
        raise UsageError(f"retry_config of {name!r} is a RetryConfig, not {node.retry_config!r}.")
    return timeout_of(node)
