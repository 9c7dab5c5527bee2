"""A model with an instruction, as a node."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast, overload

from typing_extensions import TypeVar

from ratoon.agents.history import History
from ratoon.agents.hooks import Hook, HookOptions, Hooks
from ratoon.agents.mcp import MCPServer, is_toolset
from ratoon.agents.members import Team
from ratoon.agents.nesting import nodes_and_tools_in
from ratoon.agents.prompts import filled, placeholders
from ratoon.agents.retries import AgentRetries
from ratoon.agents.tool_kinds import as_tool
from ratoon.agents.tools import tools_by_name
from ratoon.engine.call import Call
from ratoon.engine.context import Context, call_of
from ratoon.engine.policies.retry import check_count
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode, copy_of_node, policies_of
from ratoon.nodes.options import NodeOptions
from ratoon.state.cells import arguments_in, public_keys

if TYPE_CHECKING:
    from pydantic_ai.models import Model

T = TypeVar("T", default=str)
Mode = Literal["single_turn", "chat"]
Instruction = str | Callable[[Context], str | Awaitable[str | None] | None]


class ModelNode(BaseNode[T]):
    """What ratoon's agents and pydantic-ai's have in common as nodes."""

    mode: Mode | None
    history: History

    def _set_chat_options(self, mode: Mode | None, history: History | None) -> None:
        if mode not in ("single_turn", "chat", None):
            raise UsageError(f"The agent {self.name!r} takes 'single_turn' or 'chat' as its mode, not {mode!r}.")
        if not isinstance(history, History | None):
            raise UsageError(f"The agent {self.name!r} takes a `History(...)` as its history, not {history!r}.")
        self.mode, self.history = mode, history or History()

    def _chats(self, ctx: Context) -> bool:
        return self._chats_if(is_root="/" not in ctx.node_path)

    def _chats_if(self, *, is_root: bool) -> bool:
        return self.mode == "chat" if self.mode else is_root or bool(getattr(self, "sub_agents", ()))

    def _as_runnable(self) -> Runnable:
        span = f"invoke_agent {self.name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.name}
        retry = AgentRetries(**asdict(self.retry_config))._delay_after if self.retry_config else None
        plain = super()._as_runnable()
        return replace(
            plain, rerun_on_resume=True, waits_for_lanes=False, paces_requests=True, retry=retry, span=lambda: span
        )


class _AgentOptions(NodeOptions, HookOptions, total=False):
    model: "str | Model | None"
    description: str | None
    output_key: str | None
    tools: Iterable[Any]
    mode: Mode | None
    history: History | None
    sub_agents: "Iterable[Agent[Any]]"
    model_settings: Mapping[str, Any] | None
    max_requests: int


class Agent(ModelNode[T]):
    """Sends its input to a model, runs the tools that the model calls, and outputs the reply::

        grader = Agent("grader", "Grade this essay on {topic}.", output_schema=Grade)

    `{key}` in the instruction is filled from state, and `{key?}` may be missing. `output_key` also writes
    the output to state. The instruction may also be a function of `ctx`. Each request and each tool call is a
    child in the ledger, so none that finished is made again.

    With `mode="chat"` it sees the thread's earlier messages on its branch, and adds its own. That is the default for a
    runner's root, and for an agent that can hand the conversation to its `sub_agents`.
    """

    _is_one_item = False
    """See `for_one_item`."""

    @overload
    def __init__(
        self, name: str, instruction: Instruction = "", *, output_schema: type[T], **options: Unpack[_AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, instruction: Instruction = "", *, output_schema: None = None, **options: Unpack[_AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[Any]",
        name: str,
        instruction: Instruction = "",
        *,
        output_schema: Any,
        **options: Unpack[_AgentOptions],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        instruction: Instruction = "",
        *,
        output_schema: Any = None,
        model: "str | Model | None" = None,
        description: str | None = None,
        output_key: str | None = None,
        tools: Iterable[Any] = (),
        mode: Mode | None = None,
        history: History | None = None,
        sub_agents: "Iterable[Agent[Any]]" = (),
        model_settings: Mapping[str, Any] | None = None,
        max_requests: int = 50,
        before_model: Hook | Sequence[Hook] | None = None,
        after_model: Hook | Sequence[Hook] | None = None,
        before_tool: Hook | Sequence[Hook] | None = None,
        after_tool: Hook | Sequence[Hook] | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        super().__init__(name, description=description, **options)
        check_count("max_requests", max_requests)
        for option, value, fits, wanted in (
            ("instruction", instruction, isinstance(instruction, str) or callable(instruction), "text or a function"),
            ("sub_agents", sub_agents, isinstance(sub_agents, Iterable), "a list"),
            ("output_key", output_key, isinstance(output_key, str | None), "a state key"),
            ("output_schema", output_schema, not isinstance(output_schema, dict | str), "a type"),
            ("model_settings", model_settings, isinstance(model_settings, Mapping | None), "a dict"),
            ("tools", tools, isinstance(tools, Iterable) and not isinstance(tools, str), "a list"),
        ):
            if not fits:
                raise UsageError(f"The agent {name!r} takes {wanted} as its {option}, not {value!r}.")
        self.instruction, self.model, self.max_requests = instruction, model, max_requests
        self._set_chat_options(mode, history)
        self.output_schema, self.output_key = None if output_schema is str else output_schema, output_key
        self.model_settings = dict(model_settings or {})
        self._hooks = Hooks.of(
            name, before_model=before_model, after_model=after_model, before_tool=before_tool, after_tool=after_tool
        )
        given = list(tools)
        self._servers = [each if isinstance(each, MCPServer) else MCPServer(each) for each in given if is_toolset(each)]
        self.tools = tools_by_name(name, [as_tool(each) for each in given if not is_toolset(each)])
        if self._hooks.after_tool:
            self._refuse_what_cannot_be_hidden()
        self.sub_agents = tuple(map(self._checked_member, sub_agents))
        if self.sub_agents:
            Team(self)  # It refuses members that do not fit together.

    def _refuse_what_cannot_be_hidden(self) -> None:
        for name, each in ((name, each) for name, tool in self.tools.items() for each in nodes_and_tools_in(tool)):
            if queue := policies_of(each).queue:
                why, option = f"runs on the queue {queue!r}, in a thread whose history shows it", "queue"
            elif isinstance(each, ModelNode) and each._chats_if(is_root=False):
                why, option = "chats, so the conversation keeps it", "mode" if each.mode else "sub_agents"
            else:
                continue
            raise UsageError(
                f"The agent {self.name!r} has after_tool, which cannot hide the result of its tool {name!r}: "
                f"{each.name!r} {why}. Change the result in the tool itself and drop the hook, or drop `{option}=`."
            )

    def _checked_member(self, given: object) -> "Agent[Any]":
        if not isinstance(given, Agent) or policies_of(given).queue or policies_of(given).parallel_worker:
            raise UsageError(
                f"The sub_agents of {self.name!r} are ratoon Agents without a queue or parallel_worker, but one is "
                f"{given!r}. Put any other node in `tools=`."
            )
        return given

    def _as_runnable(self) -> Runnable:
        def check_input(spec: CallSpec, path: str, _: object) -> None:
            shared = (key for key in keys if key.startswith(("user:", "app:")))  # They are read once the turn begins.
            filled(text(), dict.fromkeys([*public_keys(spec.cells), *arguments_in(spec.cells), *shared], ""), path)

        def text() -> str:
            """Not kept in a variable: replay knows an instruction that was made for the call by its one holder."""
            return self.instruction if isinstance(self.instruction, str) else ""

        keys, plain = placeholders(text()), super()._as_runnable()
        return replace(plain, binds=keys, fills=keys, takes_upstream=not keys, check_input=check_input)

    async def run(self, ctx: Context, node_input: Any) -> Any:
        from ratoon.agents.loop import converse

        output = await converse(self, ctx, node_input)
        if self.output_key is not None and not self._keeps_only_last(call_of(ctx)):
            ctx.state[self.output_key] = output
        return output

    def _ends_with_text(self, ctx: Context) -> bool:
        """Whether its call ends after a reply without tool calls, with no user's code and no server in between."""
        is_whole_body = type(self).run is Agent.run and call_of(ctx).node.source is self
        return is_whole_body and self.output_schema is None and not self._servers

    @cached_property
    def _runnable(self) -> Runnable:
        async def with_last_kept(call: Call) -> Any:
            outputs = await cast(Awaitable[list[Any]], whole.start(call))
            if outputs and self._keeps_only_last(call):
                call.open_scope()[cast(str, self.output_key)] = outputs[-1]
            return outputs

        whole = super()._runnable
        return replace(whole, start=with_last_kept) if self.output_key and policies_of(self).parallel_worker else whole

    def _keeps_only_last(self, call: Call) -> bool:
        """Whether `output_key` gets a parallel worker's last output. With a reducer, each item adds its own."""
        if not (self.output_key and (self._is_one_item or policies_of(self).parallel_worker)):
            return False
        return not call.spec.schema.field(self.output_key, call.path).reducer


def for_one_item(node: BaseNode[Any], **changes: Any) -> BaseNode[Any]:
    """A copy without `parallel_worker`, for where the list has been split already, as on the node's queue."""
    policies = policies_of(node)
    if isinstance(node, Agent) and node.output_key and policies.parallel_worker:
        changes["_is_one_item"] = True  # Or every item would write the key, and they would conflict.
    return copy_of_node(node, replace(policies, parallel_worker=False), **changes)
