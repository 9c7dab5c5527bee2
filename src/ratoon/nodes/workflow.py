"""Nodes made of edges."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

from ratoon.engine.call import Call
from ratoon.engine.context import In, Out
from ratoon.engine.execution import Settings
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import handed_back, with_output_fitted
from ratoon.engine.policies.retry import check_count
from ratoon.engine.runnable import CallSpec, Runnable, check_first
from ratoon.errors import GraphError, NodeNotFound, UsageError, near_misses
from ratoon.graph.boundary import Boundary
from ratoon.graph.edges import Edges, links_of
from ratoon.graph.graph import Graph
from ratoon.graph.mermaid import Inner, mermaid
from ratoon.graph.targets import Target, target_names
from ratoon.nodes.base import BaseNode, input_type_of, runnable_of
from ratoon.nodes.function import as_node
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.options import NodeOptions, Options
from ratoon.nodes.walker import Plan, Walker, plan_of
from ratoon.state.schema import Schema, applied, schema_of


class Workflow(BaseNode[Out, In]):
    """A graph of nodes, and itself a node::

        Workflow("triage", [("START", classify, {"bug": fix, DEFAULT_ROUTE: reply})])

    `nodes` lists those that no edge reaches, for `goto` and for `run_node` by name. `max_concurrency` limits
    how many of its nodes run at once, and `max_steps` how many it runs without a wait. It pauses with a question at
    every arrival at a node of `interrupt_before`, and after each run of one of `interrupt_after`. The other options
    are those of `node`. `Workflow[str](...)` tells a type checker what it outputs.
    """

    def __init__(
        self,
        name: str,
        edges: Edges,
        *,
        nodes: Iterable[Any] = (),
        description: str | None = None,
        state_schema: type[Any] | None = None,
        output_schema: Any = None,
        max_concurrency: int | None = None,
        max_steps: int = 10_000,
        interrupt_before: Iterable[Target] = (),
        interrupt_after: Iterable[Target] = (),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(name, description=description, output_schema=output_schema, **options)
        check_count("max_concurrency", max_concurrency, optional=True)
        check_count("max_steps", max_steps)
        if isinstance(nodes, str) or not isinstance(nodes, Iterable):
            raise GraphError(f"nodes is a list, not {nodes!r}.")
        found = _NodeNames(name)
        links, listed = links_of(edges, found.add), [found.add(each) for each in nodes]
        if unknown := [each for each in listed if each not in found.nodes]:
            raise GraphError(f"nodes= lists nodes or functions, not a name such as {unknown[0]!r}.")
        joins = [name for name, each in found.nodes.items() if isinstance(each, JoinNode)]
        graph = Graph(name, links, found.nodes, listed, joins)
        before, after = found.names_of(interrupt_before), found.names_of(interrupt_after)
        boundary = Boundary(None if state_schema is None else schema_of(state_schema))
        self.state_schema = state_schema
        self._workflow_plan = Plan(graph, found.nodes, boundary, before, after, max_concurrency, max_steps)
        if boundary.schema:
            _check_mappings(self._workflow_plan, boundary.schema)

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart, with its subgraphs."""
        return mermaid(self._workflow_plan.graph, _inner(self._workflow_plan))

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.to_mermaid()}```"

    def _as_runnable(self) -> Runnable:
        plan = self._workflow_plan

        def find(name: str) -> Runnable:
            if name not in plan.nodes:
                raise NodeNotFound(
                    f"The workflow {self.name!r} has no node {name!r}. {near_misses(name, plan.nodes)} "
                    "List a node that no edge reaches in `nodes=`."
                )
            return runnable_of(plan.nodes[name])

        def check_input(spec: CallSpec, path: str, settings: Settings) -> None:
            cells, schema = plan.boundary.enter(spec.cells, spec.schema)
            for first in plan.first_nodes:
                if first.name not in plan.interrupt_before:  # There an answer may still bring the state that it lacks.
                    is_same = cells is spec.cells and schema is spec.schema
                    inside = spec if is_same else replace(spec, cells=cells, schema=schema)
                    check_first(runnable_of(first), inside, f"{path}/{first.name}@1", settings)

        async def walk(call: Call) -> Outcome:
            if call.execution.unread and call.execution.store.remote:
                await call.execution.unread.read(plan.values_to_walk(call))
            outcome, outer = await Walker(plan, call).run(), call.spec.schema
            if outer.whole and outcome.writes:
                outer.validated(applied(call.cells, outcome.writes, outer), call.path)
            handed_back(call, outcome.writes)
            return with_output_fitted(call, outcome)

        first = [runnable_of(each) for each in plan.first_nodes]
        plan.graph.note_binds({name: runnable_of(each).binds for name, each in plan.nodes.items()})
        binds = dict.fromkeys(key for each in plan.nodes.values() for key in runnable_of(each).binds)
        return Runnable(
            self.name,
            walk,
            rerun_on_resume=True,
            has_context=True,
            hands_down_upstream=plan.needs_upstream,
            binds=plan.boundary.outer_keys(binds),
            lays_input_over_state=any(each.lays_input_over_state for each in first),
            fills=tuple(dict.fromkeys(key for each in first for key in each.fills)),
            find=find,
            check_input=check_input,
        )

    def _input_annotation(self) -> Any:
        return next((hint for hint in map(input_type_of, self._workflow_plan.first_nodes) if hint is not Any), Any)

    def _cache_parts(self) -> list[Any]:
        plan = self._workflow_plan
        links, pauses = [tuple(link) for link in plan.graph.links], [plan.interrupt_before, plan.interrupt_after]
        schemas = [self.state_schema, self.input_schema, self.output_schema]
        return [plan.nodes, links, pauses, schemas, plan.boundary.described(), self._policies.parallel_worker]


class SubgraphNode(Workflow[Out, In]):
    """A workflow as a node of another, with its state keys renamed.

    `inputs` maps the parent's keys to its own, and `outputs` its own to the parent's. With `isolated`, it
    sees and hands back only those. The other options are those of `node`.
    """

    def __init__(
        self,
        workflow: Workflow[Out, In],
        *,
        name: str | None = None,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        isolated: bool = False,
        output_schema: Any = None,
        description: str | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        if not isinstance(workflow, Workflow) or isinstance(workflow, SubgraphNode):
            raise GraphError(f"SubgraphNode takes a Workflow, not {workflow!r}.")
        vars(self).update({key: value for key, value in vars(workflow).items() if key != "_runnable"})
        name, description = workflow.name if name is None else name, description or workflow.description
        BaseNode.__init__(self, name, description=description, output_schema=output_schema, **options)
        boundary = Boundary(self._workflow_plan.boundary.schema, inputs, outputs, isolated)
        self._workflow_plan = replace(self._workflow_plan, boundary=boundary, is_renamed=True)


class _NodeNames:
    """Owns a workflow's nodes while its edges are read. A function that is named twice is one node."""

    def __init__(self, workflow: str) -> None:
        self._workflow = workflow
        self.nodes: dict[str, BaseNode[Any]] = {}
        self._given: dict[Any, str] = {}

    def add(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        key = given if callable(given) and isinstance(given, Hashable) else id(given)
        if key not in self._given:
            try:
                made = as_node(given)
            except UsageError as error:
                raise GraphError(f"In the workflow {self._workflow!r}: {error}") from None
            if self.nodes.setdefault(made.name, made) is not made:
                raise GraphError(
                    f"The workflow {self._workflow!r} has two nodes named {made.name!r}. Use one object for both, "
                    f'or rename one: `node({made.name}, name="{made.name}_2")`.'
                )
            self._given[key] = made.name
        return self._given[key]

    def names_of(self, given: Iterable[Target]) -> frozenset[str]:
        named = [given] if isinstance(given, str | BaseNode) or callable(given) else given
        names = [
            self._given.get(each, name) if callable(each) else name
            for each in named
            for name in target_names(each) or ()
        ]
        if unknown := [name for name in names if name not in self.nodes]:
            raise GraphError(
                f"{self._workflow!r} has no node {unknown[0]!r} to interrupt at. {near_misses(unknown[0], self.nodes)}"
            )
        return frozenset(names)


def _check_mappings(plan: Plan, schema: Schema) -> None:
    """A subgraph with a schema of its own has checked those below it."""
    for each in plan.nodes.values():
        if isinstance(each, Workflow):
            (boundary := each._workflow_plan.boundary).check_mappings(schema)
            if boundary.schema is None:
                _check_mappings(each._workflow_plan, boundary.schema_within(schema))


def nodes_within(root: BaseNode[Any]) -> Iterator[BaseNode[Any]]:
    """The declared nodes below this one, at any depth."""
    plan = plan_of(root)
    for each in plan.nodes.values() if plan else ():
        yield each
        yield from nodes_within(each)


def _inner(plan: Plan) -> Inner:
    def inside(name: str) -> tuple[Graph, Inner] | None:
        return (found.graph, _inner(found)) if (found := plan_of(plan.nodes[name])) else None

    return inside
