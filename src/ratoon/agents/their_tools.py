"""What ratoon needs to know of a pydantic-ai tool or toolset, whichever kind of agent has it."""

from collections.abc import Iterable
from inspect import isawaitable, signature, unwrap
from types import SimpleNamespace
from typing import Any, TypeVar, get_args, get_type_hints

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool

from ratoon.agents.arguments import Arguments
from ratoon.engine.context import Context, is_context


def arguments_of(tool: ToolsetTool[Any]) -> Arguments:
    """A function's are checked by its own validator. That of any other tool lets everything through."""
    validator = tool.args_validator if _function_of(tool) else None
    return Arguments(tool.tool_def.parameters_json_schema, tool.tool_def.name, validator)


def takes_context(tool: ToolsetTool[Any] | None) -> bool:
    return bool(getattr(_function_of(tool), "takes_ctx", False))


async def validate(tool: ToolsetTool[Any], arguments: dict[str, Any], ctx: RunContext[Any]) -> dict[str, Any]:
    """The arguments for `call_tool`. The tool's `args_validator` may raise `ModelRetry` or `ApprovalRequired`."""
    validated: dict[str, Any] = arguments_of(tool).converted(arguments)
    if (check := tool.args_validator_func) is not None and isawaitable(checking := check(ctx, **validated)):
        await checking
    return validated


def _function_of(tool: Any) -> Any:
    """Its `FunctionSchema`, if it is a function."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return getattr(getattr(tool, "call_func", None), "__self__", None)


def toolset_takes_deps(toolset: AbstractToolset[Any]) -> bool:
    """Whether its `ctx.deps` are the runner's deps, and not ratoon's context.

    It says so by naming a type for them, as `FunctionToolset[Deps]()` does, or in one of its functions.
    """
    leaves: list[Any] = []
    toolset.apply(leaves.append)
    hints = [getattr(each, "__orig_class__", None) for each in (toolset, *leaves)]
    tools = (tool for each in leaves if isinstance(each, FunctionToolset) for tool in each.tools.values())
    return _takes_deps([*hints, *(_first_hint(tool.function) for tool in tools if tool.takes_ctx)], False)


def tool_takes_deps(tool: Any, otherwise: bool) -> bool:
    schema = _function_of(tool)
    return _takes_deps([_first_hint(schema.function)] if getattr(schema, "takes_ctx", False) else [], otherwise)


def _first_hint(function: Any) -> Any:
    """That of its `RunContext`."""
    hint = next(iter(signature(function).parameters.values())).annotation
    if not isinstance(hint, str):
        return hint
    names = {"RunContext": RunContext, "Context": Context} | getattr(unwrap(function), "__globals__", {})
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": hint}), names)["it"]
    except NameError as error:  # A class that is local to a function is no `Context`.
        return RunContext[type(str(error.name), (), {})]  # type: ignore[misc]


def _takes_deps(hints: Iterable[Any], otherwise: bool) -> bool:
    """Each is like `RunContext[Deps]`, or says nothing."""
    named = (each for hint in hints for each in get_args(hint)[:1])
    telling = [each for each in named if each not in (Any, object, None, type(None)) and not isinstance(each, TypeVar)]
    return not all(map(is_context, telling)) if telling else otherwise
