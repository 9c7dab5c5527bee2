"""Durable agent workflows: they pause for people, survive being killed, and repeat no finished work."""

from ratoon.agents.adopted import PydanticAgent
from ratoon.agents.agent import Agent
from ratoon.agents.mcp import MCPServer
from ratoon.agents.tools import BaseTool, FunctionTool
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
from ratoon.fleet.schedule import Schedule
from ratoon.fleet.worker import Worker
from ratoon.graph.edges import DEFAULT_ROUTE, END, START, Edge
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import node
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.workflow import SubgraphNode, Workflow
from ratoon.runner import Runner
from ratoon.runtime.cache import CachePolicy
from ratoon.runtime.context import Context
from ratoon.runtime.retry import RetryConfig
from ratoon.threads import Threads

__all__ = [
    "DEFAULT_ROUTE",
    "END",
    "START",
    "Agent",
    "BaseNode",
    "BaseTool",
    "CachePolicy",
    "Context",
    "Edge",
    "Event",
    "FunctionNode",
    "FunctionTool",
    "GraphError",
    "InvalidAnswer",
    "JoinNode",
    "LimitExceeded",
    "MCPServer",
    "NodeFailed",
    "NodeNotFound",
    "NodeOutput",
    "NodeTimeoutError",
    "PydanticAgent",
    "Question",
    "RatoonError",
    "ReplayDivergence",
    "RequestInput",
    "RetryConfig",
    "RunResult",
    "Runner",
    "Schedule",
    "StateConflict",
    "StoreError",
    "StreamEvent",
    "SubgraphNode",
    "ThreadBusy",
    "ThreadNotFound",
    "Threads",
    "UnknownRouteTarget",
    "UnsupportedValue",
    "Usage",
    "UsageError",
    "Worker",
    "Workflow",
    "node",
    "register_type",
]
