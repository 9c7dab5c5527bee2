"""Makes a tool of whatever an agent is given in `tools=`, other than a toolset."""

import sys
from typing import Any, cast

from ratoon.agents.tools import BaseTool, FunctionTool, NodeTool
from ratoon.nodes.base import copy_of_node, policies_of
from ratoon.nodes.function import FunctionNode, as_node, parameters_of_node


def as_tool(given: Any) -> BaseTool:
    if isinstance(given, getattr(sys.modules.get("langchain_core.tools.base"), "BaseTool", ())):
        from ratoon.agents.langchain_tools import LangChainTool

        return LangChainTool(given)
    node = as_node(given)
    if isinstance(node, FunctionNode) and parameters_of_node(node) is not None and not policies_of(node).queue:
        plain = FunctionTool(
            node.func,
            name=node.name,
            description=node.description,
            retry_config=node.retry_config,
            timeout=node.timeout,
        )
        # With the same policies, so that it has one limit whether an agent calls it or anything else does.
        return cast(BaseTool, copy_of_node(plain, policies_of(node)))
    return node if isinstance(node, BaseTool) and not policies_of(node).parallel_worker else NodeTool(node)
