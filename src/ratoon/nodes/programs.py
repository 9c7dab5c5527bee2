"""From a runner's arguments to what the runtime needs."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

from ratoon.engine.clock import Clock
from ratoon.engine.policies.retry import check_count
from ratoon.engine.program import Program
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError
from ratoon.ledger.recorded import Recorded
from ratoon.nodes.base import BaseNode, runnable_of
from ratoon.nodes.function import as_node
from ratoon.nodes.walker import plan_of
from ratoon.state.schema import OPEN, Schema
from ratoon.values.codec import MAX_DEPTH, Encoder


def program_of(
    workflow: Any, model: Any, clock: Clock | None, max_depth: int, max_value_bytes: int, max_value_depth: int
) -> tuple[BaseNode[Any], Program]:
    check_count("max_depth", max_depth)
    check_count("max_value_bytes", max_value_bytes)
    check_count("max_value_depth", max_value_depth)
    if max_value_depth > MAX_DEPTH:
        raise UsageError(f"max_value_depth is at most {MAX_DEPTH}, not {max_value_depth}.")
    if not isinstance(clock := clock or Clock(), Clock):
        raise UsageError(f"clock is a ratoon.testing.Clock, not {clock!r}.")
    plan = plan_of(root := as_node(workflow))
    shares_state = not (plan and plan.is_renamed)
    return root, Program(
        root=runnable_of(root),
        schema=(plan.boundary.schema if plan and shares_state else None) or OPEN,
        shares_state=shares_state,
        shape=(lambda: plan.shape) if plan else None,
        encoder=Encoder(max_value_bytes, max_value_depth),
        max_depth=max_depth,
        model=model,
        clock=clock,
        resolve=_resolver(),
        longest_wait=clock._longest_wait,
    )


def schema_at(root: BaseNode[Any], schema: Schema, call: Recorded) -> Schema:
    """The schema that a call's writes must fit, as far as the declared nodes above it show that."""
    names = []
    above = call.parent
    while above is not None and above.parent is not None:
        names.append(above.name)
        above = above.parent
    return schema_under(root, schema, names[::-1])


def schema_under(root: BaseNode[Any], schema: Schema, names: Sequence[str]) -> Schema:
    graph: dict[str, BaseNode[Any]] = {root.name: root}
    for name in names:
        if plan := plan_of(graph.get(name)):
            graph, schema = plan.nodes, plan.boundary.schema_within(schema)
    return schema


def _resolver() -> Callable[[Any], Runnable]:
    """Reading a function's signature takes longer than calling it as a child, so it is done once."""
    of_function = lru_cache(256)(lambda function: runnable_of(as_node(function)))

    def resolve(given: Any) -> Runnable:
        if type(given) is FunctionType:
            return of_function(given)
        if type(given) is Runnable:
            return given
        if isinstance(given, BaseNode):
            return runnable_of(given)
        return of_function(given) if isinstance(given, Hashable) else runnable_of(as_node(given))

    return resolve
