"""Which bodies are known to do nothing but make calls. Only those run in a rerun without being asked for."""

import sys
from typing import Any

from ratoon.agents.agent import ModelNode
from ratoon.agents.confirmation import Decision, confirmation_message
from ratoon.agents.tools import BaseTool, NodeTool
from ratoon.engine.call import Call
from ratoon.errors import RatoonError
from ratoon.ledger.conversation import DECIDED
from ratoon.ledger.recorded import ASK, BEFORE_TOOL, SHORTEN, UNDO
from ratoon.nodes.base import policies_of, runnable_of
from ratoon.nodes.joins import JoinNode
from ratoon.testing.past import PastCall
from ratoon.values.codec import decode


def _is_a(source: object, module: str, name: str) -> bool:
    """For the classes of modules that import pydantic-ai, which a workflow without agents is spared."""
    return isinstance(source, getattr(sys.modules.get(f"ratoon.agents.{module}"), name, ()))


def is_model_request(call: Call) -> bool:
    return _is_a(getattr(call.node.start, "__self__", None), "requests", "_Request")


def is_before_tool(call: Call) -> bool:
    return call.node.name == BEFORE_TOOL and call.node.source is None


def is_tool_of_agent(call: Call) -> bool:
    is_in_agent = call.parent is not None and isinstance(call.parent.node.source, ModelNode)
    return is_in_agent and call.spec.has_sub_branch and not is_before_tool(call)


def acts_itself(call: Call) -> bool:
    """A tool does, whatever else it calls. So does an undo, and a function that has one."""
    is_tool = isinstance(call.node.source, BaseTool) or _is_a(call.node.source, "adopted_tools", "_ToolCall")
    return is_tool or call.node.undo is not None or call.spec.run_id == UNDO


def only_computes(call: Call) -> bool:
    """Whether it is one of ratoon's own that neither acts nor calls."""
    return isinstance(call.node.source, JoinNode) or _is_a(call.node.source, "team", "Transfer")


def only_calls(call: Call) -> bool:
    """Whether its body is ratoon's own: that of a graph, a parallel worker, an agent, or a node as a tool."""
    node, source = call.node, call.node.source
    if source is None:
        return False
    if node.find or (policies_of(source).parallel_worker and node.start is runnable_of(source).start):
        return True
    if isinstance(source, ModelNode):
        return node.name == SHORTEN != source.name or type(source).run.__module__.startswith("ratoon.")
    return type(source) is NodeTool


def confirmation_of(record: PastCall) -> PastCall | None:
    message = confirmation_message(record.name)
    asked = (each for each in reversed(record.children) if each.name == ASK)
    return next((each for each in asked if decode(each.input, plain=True)[0] == message), None)


def decision_in(record: PastCall) -> Decision | None:
    """What a person said to a recorded tool call."""
    if (question := confirmation_of(record)) and question.output:
        return Decision.of(decode(question.output), decode(question.input, plain=True)[1])
    kept = next((decode(each.output) for each in record.children if each.name == DECIDED and each.output), None)
    return Decision(**kept) if kept else None


def is_confirmed_alike(call: Call, record: PastCall) -> bool:
    """A tool that asks where it did not, or no longer asks, does not do what the record says."""
    tool: Any = call.node.source
    if not isinstance(tool, BaseTool) or type(tool) is BaseTool or not record.has_result:
        return True
    needed: object = tool.require_confirmation
    if callable(rule := tool.require_confirmation):
        try:
            needed = rule(**tool._by_name(tool._fitted(decode(call.spec.input), call.path)[0]))
        except RatoonError:  # The arguments do not fit, so the rule is never asked.
            return True
        except Exception:
            return record.failure is not None
        if hasattr(needed, "close"):  # An async rule may ask a service, so it is not run.
            needed.close()
            return True
    was_asked = decision_in(record) is not None
    if needed is False and _is_a(tool, "toolsets", "ToolOfToolset"):  # Such a tool says so only as it runs.
        return True
    question = confirmation_of(record)
    is_unknown = callable(needed) or (call.node.queue and not record.children)
    return bool(is_unknown) or (bool(needed) == was_asked and (question is None or question.to == tool.to))
