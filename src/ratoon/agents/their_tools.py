"""What ratoon needs to know of one pydantic-ai tool, whichever kind of agent has it."""

from inspect import isawaitable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import ToolsetTool

from ratoon.agents.arguments import Arguments


def arguments_of(tool: ToolsetTool[Any]) -> Arguments:
    """A function's are checked by its own validator. That of any other tool lets everything through."""
    validator = tool.args_validator if function_of(tool) else None
    return Arguments(tool.tool_def.parameters_json_schema, tool.tool_def.name, validator)


def takes_context(tool: ToolsetTool[Any] | None) -> bool:
    return bool(getattr(function_of(tool), "takes_ctx", False))


async def validate(tool: ToolsetTool[Any], arguments: dict[str, Any], ctx: RunContext[Any]) -> dict[str, Any]:
    """The arguments for `call_tool`. The tool's `args_validator` may raise `ModelRetry` or `ApprovalRequired`."""
    validated: dict[str, Any] = arguments_of(tool).converted(arguments)
    if (check := tool.args_validator_func) is not None and isawaitable(checking := check(ctx, **validated)):
        await checking
    return validated


def function_of(tool: Any) -> Any:
    """Its `FunctionSchema`, if it is a function."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return getattr(getattr(tool, "call_func", None), "__self__", None)
