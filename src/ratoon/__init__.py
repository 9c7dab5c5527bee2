"""Durable agent workflows: they pause for people, survive being killed, and repeat no finished work."""

from ratoon.core.errors import (
    GraphError,
    InvalidAnswer,
    LimitExceeded,
    NodeFailed,
    NodeNotFound,
    NodeTimeoutError,
    RatoonError,
    ReplayDivergence,
    StateConflict,
    StoreError,
    ThreadBusy,
    ThreadNotFound,
    UnknownRouteTarget,
    UnsupportedValue,
    UsageError,
)
from ratoon.core.events import StreamEvent
from ratoon.core.forms import register_type
from ratoon.core.outputs import Event, NodeOutput, RequestInput
from ratoon.core.results import Question, RunResult, Usage
from ratoon.graph.edges import DEFAULT_ROUTE, END, START, Edge
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import node
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.workflow import JoinNode, SubgraphNode, Workflow
from ratoon.runner import Runner
from ratoon.runtime.context import Context
from ratoon.runtime.retry import RetryConfig

__all__ = [
    "DEFAULT_ROUTE",
    "END",
    "START",
    "BaseNode",
    "Context",
    "Edge",
    "Event",
    "FunctionNode",
    "GraphError",
    "InvalidAnswer",
    "JoinNode",
    "LimitExceeded",
    "NodeFailed",
    "NodeNotFound",
    "NodeOutput",
    "NodeTimeoutError",
    "Question",
    "RatoonError",
    "ReplayDivergence",
    "RequestInput",
    "RetryConfig",
    "RunResult",
    "Runner",
    "StateConflict",
    "StoreError",
    "StreamEvent",
    "SubgraphNode",
    "ThreadBusy",
    "ThreadNotFound",
    "UnknownRouteTarget",
    "UnsupportedValue",
    "Usage",
    "UsageError",
    "Workflow",
    "node",
    "register_type",
]
