"""The nodes inside a node, as far as they are declared."""

from collections.abc import Iterator
from typing import Any

from ratoon.nodes.base import BaseNode
from ratoon.nodes.walker import plan_of


def nodes_and_tools_in(node: BaseNode[Any]) -> Iterator[BaseNode[Any]]:
    """Itself, a workflow's steps, an agent's tools and team, and the node that a tool stands for."""
    yield node
    inner: list[BaseNode[Any]] = list(plan.nodes.values()) if (plan := plan_of(node)) else []
    if type(node).__module__.startswith("ratoon.agents."):
        held = vars(node)
        inner += [*held.get("tools", {}).values(), *held.get("sub_agents", ()), *filter(None, [held.get("_node")])]
    for each in inner:
        yield from nodes_and_tools_in(each)
