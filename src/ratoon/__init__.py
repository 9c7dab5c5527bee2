"""Durable agent workflows: they pause for people, survive being killed, and repeat no finished work."""

from ratoon.agents.adopted import PydanticAgent
from ratoon.agents.agent import Agent
from ratoon.agents.mcp import MCPServer
from ratoon.agents.tools import BaseTool, FunctionTool
from ratoon.client.runner import Runner
from ratoon.client.threads import Threads
from ratoon.engine.context import Context
from ratoon.engine.policies.cache import CachePolicy
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import (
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
from ratoon.graph.edges import DEFAULT_ROUTE, END, START, Edge
from ratoon.graph.targets import Event, NodeOutput, RequestInput
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.results import Question, RunResult, Usage
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import node
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.workflow import SubgraphNode, Workflow
from ratoon.values.forms import register_type
from ratoon.workers.schedule import Schedule
from ratoon.workers.worker import Worker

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
