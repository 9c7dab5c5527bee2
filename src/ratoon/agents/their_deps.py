"""What a pydantic-ai toolset finds in `ctx.deps`: the runner's deps if it names a type of its own, else the context."""

from collections.abc import Iterable
from inspect import signature, unwrap
from types import SimpleNamespace
from typing import Any, TypeVar, get_args, get_type_hints

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from ratoon.agents.their_tools import function_of
from ratoon.engine.context import Context, is_context


def toolset_takes_deps(toolset: AbstractToolset[Any]) -> bool:
    """It says so as `FunctionToolset[Deps]()` does, or by one of its functions."""
    leaves: list[Any] = []
    toolset.apply(leaves.append)
    hints = [getattr(each, "__orig_class__", None) for each in (toolset, *leaves)]
    tools = (tool for each in leaves if isinstance(each, FunctionToolset) for tool in each.tools.values())
    return _takes_deps([*hints, *(_first_hint(tool.function) for tool in tools if tool.takes_ctx)], False)


def tool_takes_deps(tool: Any, otherwise: bool) -> bool:
    schema = function_of(tool)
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
