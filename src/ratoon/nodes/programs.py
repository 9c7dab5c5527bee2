"""From a runner's arguments to what the runtime needs."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from ratoon.engine.clock import Clock
from ratoon.engine.policies.retry import check_count
from ratoon.engine.program import Program
from ratoon.errors import UsageError
from ratoon.ledger.history import Recorded
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import as_node
from ratoon.nodes.workflow import Workflow
from ratoon.state.cells import EMPTY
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
    root, encoder = as_node(workflow), Encoder(max_value_bytes, max_value_depth)
    schema = root.boundary.schema if isinstance(root, Workflow) and root.shares_state else None
    in_place = float("inf") if clock.in_place is None else clock.in_place
    return root, Program(root, schema or OPEN, encoder, max_depth, model, _remembering(), clock, in_place)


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
        if isinstance(found := graph.get(name), Workflow):
            graph, schema = found.nodes, found.boundary.enter(EMPTY, schema)[1]
    return schema


def _remembering() -> Callable[[Any], BaseNode[Any]]:
    """Reading a function's signature takes longer than calling it as a child, so it is done once."""
    cached = lru_cache(256)(as_node)
    return lambda function: cached(function) if isinstance(function, Hashable) else as_node(function)
