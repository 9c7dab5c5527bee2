"""Durable agent workflows: they pause for people, survive being killed, and repeat no finished work."""

from ratoon.agents.adopted import PydanticAgent
from ratoon.agents.agent import Agent
from ratoon.agents.history import History
from ratoon.agents.hooks import PendingRequest
from ratoon.agents.mcp import MCPServer
from ratoon.agents.tools import BaseTool, FunctionTool
from ratoon.client.messages import ChatMessage
from ratoon.client.runner import Runner
from ratoon.client.threads import Threads
from ratoon.engine.budget import Budget
from ratoon.engine.context import Context
from ratoon.engine.policies.cache import CachePolicy
from ratoon.engine.policies.retry import RetryConfig
from ratoon.engine.results import Event, NodeOutput, RequestInput
from ratoon.errors import (
    GraphError,
    InvalidAnswer,
    LimitExceeded,
    NodeFailed,
    NodeNotFound,
    NodeTimeoutError,
    NotAllowed,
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
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.results import Question, RunResult, Usage
from ratoon.ledger.tree import CallError, CallTree, StateWrite
from ratoon.nodes.base import BaseNode
from ratoon.nodes.function import FunctionNode, node
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.workflow import SubgraphNode, Workflow
from ratoon.stores.protocol import Store, ThreadInfo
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
    "Budget",
    "CachePolicy",
    "CallError",
    "CallTree",
    "ChatMessage",
    "Context",
    "Edge",
    "Event",
    "FunctionNode",
    "FunctionTool",
    "GraphError",
    "History",
    "InvalidAnswer",
    "JoinNode",
    "LimitExceeded",
    "MCPServer",
    "NodeFailed",
    "NodeNotFound",
    "NodeOutput",
    "NodeTimeoutError",
    "NotAllowed",
    "PendingRequest",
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
    "StateWrite",
    "Store",
    "StoreError",
    "StreamEvent",
    "SubgraphNode",
    "ThreadBusy",
    "ThreadInfo",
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
