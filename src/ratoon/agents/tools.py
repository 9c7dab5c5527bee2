"""Tools. Each is a node whose input is a dict of arguments, so it can also stand in edges or be a child."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from types import GenericAlias
from typing import Any, Unpack, cast

from ratoon.agents.arguments import Arguments, read_docstring, signature_type
from ratoon.agents.confirmation import REFUSED, Decision, checked_role, confirmed, is_confirmation, must_ask
from ratoon.agents.tool_names import set_apart
from ratoon.agents.tool_runs import current_run
from ratoon.engine.call import Call
from ratoon.engine.child_calls import OnlyArguments
from ratoon.engine.context import Context, call_of, is_context
from ratoon.engine.dry_run import hold_back_tool
from ratoon.engine.outputs import collect_all
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode, copy_of_node, input_type_of, policies_of, runnable_of
from ratoon.nodes.function import FunctionNode, parameters_of_node
from ratoon.nodes.function_body import FunctionBody
from ratoon.nodes.options import NodeOptions
from ratoon.nodes.parameters import Parameter, parameters_of
from ratoon.nodes.walker import plan_of
from ratoon.values.codec import decode
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.outward import fields_of, has_fields, jsonable, revealed

Confirmation = bool | Callable[..., bool]
_TOOL_CONTEXT = "tool_context"


class BaseTool(BaseNode[Any]):
    """Subclass it and write `call`::

        class Search(BaseTool):
            def __init__(self, index: Index) -> None:
                super().__init__("search", "Finds documents.", parameters=Query)
                self.index = index

            async def call(self, ctx: Context, arguments: Query) -> list[str]:
                return await self.index.find(arguments.text)

    `parameters` is a pydantic model, dataclass or TypedDict, or a JSON Schema. With `require_confirmation`,
    which may be a function of the arguments, a person is asked first: one with the role `to`, if that is given. A
    tool that asks or calls children runs again from the top after a pause. The calls of one reply run one at a time,
    unless it is `parallel`.
    """

    parallel = False
    to: str | None = None
    _full_name: str | None = None
    """Its name where it comes from, if that may differ from the node's."""
    _strict: bool | None = None

    def __init__(
        self,
        name: str,
        description: str | None = None,
        *,
        parameters: Any = None,
        require_confirmation: Confirmation = False,
        to: str | None = None,
        parallel: bool = False,
        **options: Unpack[NodeOptions],
    ) -> None:
        super().__init__(name, description=description, **options)
        if not isinstance(require_confirmation, bool) and not callable(require_confirmation):
            raise UsageError(f"require_confirmation of {name!r} is a bool or a function, not {require_confirmation!r}.")
        if checked_role(name, to):
            if require_confirmation is False:
                raise UsageError(f"The tool {name!r} has to={to!r}, but asks nobody. Add `require_confirmation=True`.")
            self.to = to
        self._parameters, self.require_confirmation = parameters, require_confirmation
        if parallel:
            self.parallel = True

    async def call(self, ctx: Context, arguments: Any) -> Any:
        """The tool's work. Raise pydantic-ai's `ModelRetry` to tell the model what went wrong instead of failing."""
        raise UsageError(f"{type(self).__name__} has no body. Write `async def call(self, ctx, arguments)`.")

    @cached_property
    def _arguments(self) -> Arguments:
        nothing = {"type": "object", "properties": {}, "additionalProperties": False}
        return Arguments(self._parameters or nothing, self.name)

    def _input_annotation(self) -> Any:
        return dict[str, Any]

    def _as_runnable(self) -> Runnable:
        def check_input(spec: CallSpec, path: str, _: object) -> None:
            self._fitted(decode(spec.input), path)

        return replace(tool_runnable(super()._as_runnable()), check_input=check_input)

    def _explained(self) -> str | None:
        """What a model is told about it."""
        return self.description

    def _takes_turns(self) -> bool:
        """Whether it can see state, and so must wait for the calls before it."""
        return not self.parallel

    def _fitted(self, node_input: Any, path: str) -> tuple[Any, Any]:
        """The arguments for `call`, and as a person is shown them."""
        given = shown = {} if node_input is None else node_input
        if type(given) is not self._parameters and has_fields(given):  # An agent's structured output, say.
            shown = jsonable(given)
            # Arguments that only a JSON Schema describes are bound for another program, such as an MCP server.
            given = shown if isinstance(self._parameters, dict) else revealed(given, by_alias=False)
        try:
            return self._arguments.converted(given), shown
        except Unfit as error:
            raise UsageError(f"{path} got unfit arguments: {error}.") from None

    async def run(self, ctx: Context, node_input: Any) -> Any:
        arguments, shown = self._fitted(node_input, ctx.node_path)
        rule = self.require_confirmation
        needed = rule if isinstance(rule, bool) else lambda: rule(**self._by_name(arguments))
        if await must_ask(call := call_of(ctx), self.name, needed):
            decision = await self._confirm(call, shown, node_input)
            if not decision.approved:
                return refusal(decision)
            if decision.arguments is not None:
                arguments = self._arguments.edited(decision.arguments, node_input)
        await hold_back_tool(call)
        return await self.call(ctx, arguments)

    async def _confirm(self, call: Call, shown: Any, original: Any = None) -> Decision:
        earlier = dropwhile(
            lambda each: not is_confirmation(each, self.name), call.record.children if call.record else ()
        )
        has_begun = any(not is_confirmation(each, self.name) for each in earlier)
        decision = await confirmed(call, self.name, shown, self._arguments, self.to, has_begun, original)
        if not decision.approved:
            call.forgo_undo()
        if (run := current_run.get()) and run.call and run.call.id == call.id:
            run.decision = decision
        return decision

    def _by_name(self, arguments: Any) -> dict[str, Any]:
        return arguments if isinstance(arguments, dict) else vars(arguments)


class FunctionTool(BaseTool):
    """A function as a tool. A model fills all of its parameters but `ctx`, as its annotations and docstring say.

    One that takes `ctx` waits for the calls before it in a reply, unless it is `parallel`.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        require_confirmation: Confirmation = False,
        *,
        to: str | None = None,
        name: str | None = None,
        description: str | None = None,
        parallel: bool = False,
        **options: Unpack[NodeOptions],
    ) -> None:
        function: FunctionNode[Any] = FunctionNode(func, name=name)
        super().__init__(
            function.name,
            description or function.description,
            require_confirmation=require_confirmation,
            to=to,
            parallel=parallel,
            **options,
        )
        self.func, self._docstring, self._body = func, function.description, FunctionBody(func, "node_input")

    def _as_runnable(self) -> Runnable:
        # One that cannot see `resume_inputs` has the answer to its RequestInput as its output.
        reruns = self._has_context or self.require_confirmation is not False
        return replace(super()._as_runnable(), rerun_on_resume=reruns)

    @property
    def _has_context(self) -> bool:
        return self._body.has_context or any(p.name == _TOOL_CONTEXT for p in parameters_of(self.func, "node_input"))

    def _takes_turns(self) -> bool:
        return not self.parallel and any(map(_is_context, self._body.parameters))

    @cached_property
    def _arguments(self) -> Arguments:
        return _of_signature(self.name, self._body.parameters, self._docstring)

    def _explained(self) -> str | None:
        return _without_parameters(self.description)

    async def call(self, ctx: Context, arguments: Any) -> Any:
        named = {p.name: ctx if _is_context(p) else p.default for p in self._body.parameters} | arguments
        body: Any = self._body.start(call := call_of(ctx), named)
        return await (collect_all(call, body) if isinstance(body, AsyncIterator) else body)

    def _by_name(self, arguments: Any) -> dict[str, Any]:
        return {**{p.name: p.default for p in self._body.parameters if not p.required}, **arguments}


class NodeTool(BaseTool):
    """Any other node as a tool. It takes the node's input or, without a schema, what its first function binds."""

    def __init__(self, node: BaseNode[Any]) -> None:
        way_in = [node]
        while (plan := plan_of(way_in[-1])) and plan.first_nodes:
            way_in.append(plan.first_nodes[0])
        first = way_in[-1]
        super().__init__(node.name, node.description or first.description)
        self._node, self._first = node, first
        self._has_schema = any(policies_of(each).input_schema is not None for each in way_in)

    @cached_property
    def _arguments(self) -> Arguments:
        hint, first = input_type_of(self._node), self._first
        self._input_key: str | None = None
        if isinstance(self._node, BaseTool):  # Only a parallel worker is wrapped.
            hint = GenericAlias(list, self._node._arguments.annotation)
        parameters = parameters_of_node(first)
        self._binds = parameters is not None and all(p.source != "input" for p in parameters)
        if self._binds and not self._has_schema:
            return _of_signature(first.name, parameters or [], first.description)
        if hint is not Any and (whole := Arguments(hint, self.name)).schema.get("properties"):
            return whole
        self._input_key = "input"
        notes = {"input": read_docstring(first.description)[1].get("node_input", "")}
        wrapped = Parameter("input", "field", Converter(str if hint is Any else hint), inspect.Parameter.empty, False)
        return Arguments(signature_type(self.name, [wrapped], notes), self.name)

    def _explained(self) -> str | None:
        return _without_parameters(self.description)

    def _takes_turns(self) -> bool:
        return _uses_state(self._node, self._first)

    async def call(self, ctx: Context, arguments: Any) -> Any:
        if self._binds and self._has_schema:  # Parameters are bound from a dict, and not from the schema's class.
            fitted = fields_of(arguments) if has_fields(arguments) else {}
            arguments = decode(call_of(ctx).spec.input)
            if filled := {key: fitted[key] for key in runnable_of(self._first).fills if key in fitted}:
                arguments = {**(arguments if isinstance(arguments, dict) else fitted), **filled}
        # A model chose them, and must not pass one off as state.
        given: Any = OnlyArguments(arguments[self._input_key] if self._input_key else arguments)
        return await ctx.run_node(self._node, given, use_as_output=True)


def _is_context(parameter: Parameter) -> bool:
    return parameter.source == "context" or parameter.name == _TOOL_CONTEXT


def _uses_state(node: BaseNode[Any], first: BaseNode[Any]) -> bool:
    """The parameters of the `first` function are the tool's arguments, unless it takes `node_input`."""
    if plan := plan_of(node):
        return any(_uses_state(each, first) for each in plan.nodes.values())
    if isinstance(node, BaseTool):
        return node._takes_turns()
    runnable, settings = runnable_of(node), vars(node)
    if (runnable.span and runnable.span()[1]["gen_ai.operation.name"]) != "invoke_agent":
        return runnable.has_context or bool(runnable.binds and (runnable.takes_input or node is not first))
    if "agent" in settings:
        return is_context(settings["agent"].deps_type)
    return settings.get("output_key") is not None or any(tool._takes_turns() for tool in settings["tools"].values())


def refusal(decision: Decision) -> dict[str, str]:
    return {"error": REFUSED} | ({"reason": decision.reason} if decision.reason else {})


@lru_cache(1024)
def _without_parameters(docstring: str | None) -> str | None:
    """Each call of an agent needs it, and parsing is slow."""
    return read_docstring(docstring)[0]


def tool_runnable(plain: Runnable) -> Runnable:
    def span() -> tuple[str, dict[str, Any]]:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": plain.name}
        if (run := current_run.get()) and run.call and run.call.node.name == plain.name and run.call_id:
            attributes["gen_ai.tool.call.id"] = run.call_id
        return f"execute_tool {plain.name}", attributes

    return replace(plain, rerun_on_resume=True, span=span)


def _of_signature(name: str, parameters: list[Parameter], docstring: str | None) -> Arguments:
    filled = [parameter for parameter in parameters if not _is_context(parameter)]
    return Arguments(signature_type(name, filled, read_docstring(docstring)[1]), name)


def tools_by_name(agent: str, tools: Sequence[BaseTool]) -> dict[str, BaseTool]:
    named: dict[str, BaseTool] = {}
    counts = Counter(tool.name for tool in tools)
    for tool in tools:
        if counts[tool.name] > 1 and tool._full_name and tool._full_name != tool.name:  # As `a.b` beside `a_b`.
            tool = cast(BaseTool, copy_of_node(tool, name=set_apart(tool.name, tool._full_name)))
        if named.setdefault(tool.name, tool) is not tool:
            raise UsageError(
                f"The agent {agent!r} has two tools named {tool.name!r}. Rename one with "
                "`FunctionTool(func, name=...)`, `node(..., name=...)` or `MCPServer(..., prefix=...)`."
            )
    return named
