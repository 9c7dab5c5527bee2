"""A workflow as data, for clients that draw it or make a form for it."""

from typing import Any

from ratoon.agents.agent import ModelNode
from ratoon.agents.tools import BaseTool
from ratoon.graph.edges import DEFAULT_ROUTE
from ratoon.nodes.base import BaseNode, input_type_of
from ratoon.nodes.inputs import needs_input
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.walker import Plan, plan_of
from ratoon.nodes.workflow import Workflow
from ratoon.server.shapes import GraphNode, GraphShape, WorkflowShape
from ratoon.values.conversion import Converter

_KINDS: dict[type, Any] = {
    Workflow: "workflow",
    JoinNode: "join",
    ModelNode: "agent",
    BaseTool: "tool",
    BaseNode: "node",
}


def described(root: BaseNode[Any]) -> WorkflowShape:
    state = root.state_schema if isinstance(root, Workflow) else None
    return {
        **_node(root),
        "input_schema": json_schema(input_type_of(root)),
        "needs_input": needs_input(root),
        "chats": _chats(root, is_root=True),
        "state_schema": json_schema(state) if state else None,
    }


def json_schema(hint: Any) -> dict[str, Any] | None:
    """None where anything will do, or where the type has no JSON form."""
    try:
        return None if hint is Any else Converter(hint).adapter.json_schema()
    except (TypeError, RuntimeError):
        return None


def _chats(node: BaseNode[Any], *, is_root: bool) -> bool:
    if isinstance(node, ModelNode):
        return node._chats_if(is_root=is_root)
    return any(_chats(each, is_root=False) for each in plan.nodes.values()) if (plan := plan_of(node)) else False


def _node(node: BaseNode[Any]) -> GraphNode:
    kind = next(kind for cls, kind in _KINDS.items() if isinstance(node, cls))
    graph = _graph(plan) if (plan := plan_of(node)) else None
    return {"name": node.name, "kind": kind, "description": node.description, "graph": graph}


def _graph(plan: Plan) -> GraphShape:
    return {
        "nodes": [_node(each) for each in plan.nodes.values()],
        "edges": [
            {"source": source, "target": target, "route": "default" if route == DEFAULT_ROUTE else route}
            for source, target, route in plan.graph.links
        ],
    }
