"""A model with an instruction, as a node."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import TypeVar

from ratoon.agents.mcp import MCPServer, is_mcp
from ratoon.agents.prompts import filled, placeholders
from ratoon.agents.retries import AgentRetries
from ratoon.agents.tools import BaseTool, as_tool
from ratoon.engine.call import Substitute
from ratoon.engine.context import Context
from ratoon.engine.policies.retry import RetryConfig, check_count
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema

if TYPE_CHECKING:
    from pydantic_ai.models import Model

T = TypeVar("T", default=str)
Mode = Literal["single_turn", "chat"]


class ModelNode(BaseNode[T]):
    """What ratoon's agents and pydantic-ai's have in common as nodes."""

    waits_for_lanes = False

    def traced_as(self) -> tuple[str, dict[str, Any]]:
        return f"invoke_agent {self.name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.name}

    def check_options(self) -> None:
        super().check_options()
        self.rerun_on_resume = True
        if self.retry_config is not None:
            self.retry_config = AgentRetries(**asdict(self.retry_config))


class Agent(ModelNode[T]):
    """Sends its input to a model, runs the tools that the model calls, and outputs the reply::

        grader = Agent("grader", "Grade this essay on {topic}.", output_schema=Grade)

    `{key}` in the instruction is filled from state, and `{key?}` may be missing. `output_key` also writes
    the output to state. With `mode="chat"` it sees the thread's earlier messages on its branch. Each request
    and each tool call is a child in the ledger, so none that finished is made again.
    """

    @overload
    def __init__(
        self: "Agent[T]",
        name: str,
        instruction: str,
        *,
        output_schema: type[T],
        model: "str | Model | None" = None,
        description: str | None = None,
        output_key: str | None = None,
        tools: Iterable[Any] = (),
        mode: Mode = "single_turn",
        model_settings: Mapping[str, Any] | None = None,
        max_requests: int = 50,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        instruction: str,
        *,
        output_schema: Any = None,
        model: "str | Model | None" = None,
        description: str | None = None,
        output_key: str | None = None,
        tools: Iterable[Any] = (),
        mode: Mode = "single_turn",
        model_settings: Mapping[str, Any] | None = None,
        max_requests: int = 50,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        instruction: str,
        *,
        output_schema: Any = None,
        model: "str | Model | None" = None,
        description: str | None = None,
        output_key: str | None = None,
        tools: Iterable[Any] = (),
        mode: Mode = "single_turn",
        model_settings: Mapping[str, Any] | None = None,
        max_requests: int = 50,
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(name, description=description, retry_config=retry_config, timeout=timeout)
        check_count("max_requests", max_requests)
        for option, value, fits, wanted in (
            ("instruction", instruction, isinstance(instruction, str), "text"),
            ("mode", mode, mode in ("single_turn", "chat"), "'single_turn' or 'chat'"),
            ("output_key", output_key, isinstance(output_key, str | None), "a state key"),
            ("output_schema", output_schema, not isinstance(output_schema, dict | str), "a type"),
            ("model_settings", model_settings, isinstance(model_settings, Mapping | None), "a dict"),
            ("tools", tools, isinstance(tools, Iterable) and not isinstance(tools, str), "a list"),
        ):
            if not fits:
                raise UsageError(f"The agent {name!r} takes {wanted} as its {option}, not {value!r}.")
        self.instruction, self.model, self.mode, self.max_requests = instruction, model, mode, max_requests
        self.output_schema, self.output_key = None if output_schema is str else output_schema, output_key
        self.model_settings = dict(model_settings or {})
        self.binds = placeholders(instruction)
        given = list(tools)
        self.servers = [each if isinstance(each, MCPServer) else MCPServer(each) for each in given if is_mcp(each)]
        self.tools = self.by_name(as_tool(each) for each in given if not is_mcp(each))

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        super().check_input(blob, cells, schema, path, substitute)
        filled(self.instruction, dict.fromkeys(cells, ""), path)

    async def run(self, ctx: Context, node_input: Any) -> Any:
        from ratoon.agents.loop import converse

        output = await converse(self, ctx, node_input)
        if self.output_key is not None:
            ctx.state[self.output_key] = output
        return output

    def by_name(self, tools: Iterable[BaseTool]) -> dict[str, BaseTool]:
        named: dict[str, BaseTool] = {}
        for tool in tools:
            if named.setdefault(tool.name, tool) is not tool:
                raise UsageError(
                    f"The agent {self.name!r} has two tools named {tool.name!r}. Rename one with "
                    "`FunctionTool(func, name=...)`, `node(..., name=...)` or `MCPServer(..., prefix=...)`."
                )
        return named
