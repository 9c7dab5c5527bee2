"""Tools. Each is a node whose input is a dict of arguments, so it can also stand in edges or be a child."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ratoon.agents.arguments import Arguments, read_docstring, signature_type
from ratoon.engine.call import Substitute
from ratoon.engine.context import Context
from ratoon.engine.policies.retry import RetryConfig
from ratoon.errors import UsageError
from ratoon.graph.edges import START
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import as_node
from ratoon.nodes.function import FunctionNode
from ratoon.nodes.parameters import Parameter
from ratoon.nodes.workflow import Workflow
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema
from ratoon.values.codec import decode
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.outward import has_fields, jsonable, revealed

Confirmation = bool | Callable[..., bool]
REFUSED = {"error": "The user refused this tool call, so it did not run."}


class BaseTool(BaseNode[Any]):
    """Subclass it and write `call`::

        class Search(BaseTool):
            def __init__(self, index: Index) -> None:
                super().__init__("search", "Finds documents.", parameters=Query)
                self.index = index

            async def call(self, ctx: Context, arguments: Query) -> list[str]:
                return await self.index.find(arguments.text)

    `parameters` is a pydantic model, dataclass or TypedDict, or a JSON Schema. With `require_confirmation`,
    which may be a function of the arguments, a person is asked first. A tool that asks or calls children
    runs again from the top after a pause.
    """

    lays_input_over_state = False  # A model chooses the arguments, and must not pass one off as state.

    def __init__(
        self,
        name: str,
        description: str | None = None,
        *,
        parameters: Any = None,
        require_confirmation: Confirmation = False,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(
            name, description=description, rerun_on_resume=True, retry_config=retry_config, timeout=timeout
        )
        if not isinstance(require_confirmation, bool) and not callable(require_confirmation):
            raise UsageError(f"require_confirmation of {name!r} is a bool or a function, not {require_confirmation!r}.")
        self._parameters, self.require_confirmation = parameters, require_confirmation

    async def call(self, ctx: Context, arguments: Any) -> Any:
        """The tool's work. Raise pydantic-ai's `ModelRetry` to tell the model what went wrong instead of failing."""
        raise UsageError(f"{type(self).__name__} has no body. Write `async def call(self, ctx, arguments)`.")

    @cached_property
    def arguments(self) -> Arguments:
        nothing = {"type": "object", "properties": {}, "additionalProperties": False}
        return Arguments(self._parameters or nothing, self.name)

    @property
    def input_type(self) -> Any:
        return dict[str, Any]

    def traced_as(self) -> tuple[str, dict[str, Any]]:
        return traced_as_tool(self.name)

    def explained(self) -> str | None:
        """What a model is told about it."""
        return self.description

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        super().check_input(blob, cells, schema, path, substitute)
        self._fitted(decode(blob), path)

    def _fitted(self, node_input: Any, path: str) -> tuple[Any, Any]:
        """The arguments for `call`, and as a person is shown them."""
        given = shown = {} if node_input is None else node_input
        if type(given) is not self._parameters and has_fields(given):  # An agent's structured output, say.
            shown = jsonable(given)
            # Arguments that only a JSON Schema describes are bound for another program, such as an MCP server.
            given = shown if isinstance(self._parameters, dict) else revealed(given, by_alias=False)
        try:
            return self.arguments.converted(given), shown
        except Unfit as error:
            raise UsageError(f"{path} got unfit arguments: {error}.") from None

    async def run(self, ctx: Context, node_input: Any) -> Any:
        arguments, shown = self._fitted(node_input, ctx.node_path)
        if await self._needs_confirmation(arguments) and not await confirmed(ctx, self.name, shown):
            return REFUSED
        return await self.call(ctx, arguments)

    async def _needs_confirmation(self, arguments: Any) -> bool:
        if isinstance(self.require_confirmation, bool):
            return self.require_confirmation
        needed: Any = self.require_confirmation(**self._by_name(arguments))
        return bool(await needed if inspect.isawaitable(needed) else needed)

    def _by_name(self, arguments: Any) -> dict[str, Any]:
        return arguments if isinstance(arguments, dict) else vars(arguments)


class FunctionTool(BaseTool):
    """A function as a tool. A model fills all of its parameters but `ctx`, as its annotations and docstring say."""

    def __init__(
        self,
        func: Callable[..., Any],
        require_confirmation: Confirmation = False,
        *,
        name: str | None = None,
        description: str | None = None,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None:
        self._function: FunctionNode[Any] = FunctionNode(func, name=name, parameter_binding="node_input")
        super().__init__(
            self._function.name,
            description or self._function.description,
            require_confirmation=require_confirmation,
            retry_config=retry_config,
            timeout=timeout,
        )
        self.func = func
        # One that cannot see `resume_inputs` has the answer to its RequestInput as its output.
        self.rerun_on_resume = self._function.has_context or require_confirmation is not False

    @cached_property
    def arguments(self) -> Arguments:
        return _of_signature(self._function, self._function.description)

    def explained(self) -> str | None:
        return read_docstring(self.description)[0]

    async def call(self, ctx: Context, arguments: Any) -> Any:
        function = self._function
        named = {p.name: ctx if p.source == "context" else p.default for p in function.parameters} | arguments
        return await function.inline(ctx, named)

    def _by_name(self, arguments: Any) -> dict[str, Any]:
        return {**{p.name: p.default for p in self._function.parameters if not p.required}, **arguments}


class NodeTool(BaseTool):
    """Any other node as a tool. It takes what the node's input takes, or what its first function binds."""

    def __init__(self, node: BaseNode[Any]) -> None:
        first = node
        while isinstance(first, Workflow) and (starts := first.graph.successors(START, None)):
            first = first.nodes[starts[0]]
        super().__init__(node.name, node.description or first.description)
        self._node, self._first = node, first

    @cached_property
    def arguments(self) -> Arguments:
        hint, first = self._node.input_type, self._first
        self._key: str | None = None
        if isinstance(first, FunctionNode) and not first.workers and not any(map(_is_input, first.parameters)):
            return _of_signature(first, first.description)
        if hint is not Any and (whole := Arguments(hint, self.name)).schema.get("properties"):
            return whole
        self._key = "input"
        notes = {"input": read_docstring(first.description)[1].get("node_input", "")}
        wrapped = Parameter("input", "field", Converter(str if hint is Any else hint), inspect.Parameter.empty, False)
        return Arguments(signature_type(self.name, [wrapped], notes), self.name)

    def explained(self) -> str | None:
        return read_docstring(self.description)[0]

    async def call(self, ctx: Context, arguments: Any) -> Any:
        return await ctx.run_node(self._node, arguments[self._key] if self._key else arguments)


def traced_as_tool(name: str) -> tuple[str, dict[str, Any]]:
    return f"execute_tool {name}", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}


async def confirmed(ctx: Context, tool: str, arguments: Any) -> bool:
    return await ctx.ask(f"Allow the tool {tool}?", payload=arguments, response_schema=bool)


def as_tool(given: Any) -> BaseTool:
    node = as_node(given)
    if isinstance(node, FunctionNode) and not node.workers:
        options = {"retry_config": node.retry_config, "timeout": node.timeout}
        tool: BaseTool = FunctionTool(node.func, name=node.name, **options)  # type: ignore[arg-type]
        tool.throttle = node.throttle  # One limit, whether an agent calls the node or anything else does.
        tool.set_policy({"on_error": node.policy.get("on_error"), "cache": node.policy.get("cache")})
    else:
        tool = node if isinstance(node, BaseTool) else NodeTool(node)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
        raise UsageError(
            f"Providers refuse the tool name {tool.name!r}. Use up to 64 ASCII letters, digits, '_' and '-'."
        )
    return tool


def _is_input(parameter: Parameter) -> bool:
    return parameter.source == "input"


def _of_signature(function: FunctionNode[Any], docstring: str | None) -> Arguments:
    filled = [parameter for parameter in function.parameters if parameter.source != "context"]
    return Arguments(signature_type(function.name, filled, read_docstring(docstring)[1]), function.name)
