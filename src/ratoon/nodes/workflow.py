"""Nodes made of edges."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from ratoon.engine.call import Body, Call, Substitute
from ratoon.engine.policies.retry import RetryConfig, check_count
from ratoon.errors import GraphError, NodeNotFound, UsageError, near_misses
from ratoon.graph.boundary import Boundary
from ratoon.graph.edges import START, Edges, links_of
from ratoon.graph.graph import Graph
from ratoon.graph.mermaid import Inner, mermaid
from ratoon.graph.targets import Target, target_names
from ratoon.nodes.base import BaseNode
from ratoon.nodes.decorator import as_node
from ratoon.nodes.joins import JoinNode
from ratoon.nodes.walker import Walker
from ratoon.state.cells import Cells
from ratoon.state.schema import Schema, schema_of


class Workflow(BaseNode[Any]):
    """A graph of nodes, and itself a node::

        Workflow("triage", [("START", classify, {"bug": fix, DEFAULT_ROUTE: reply})])

    `nodes` lists those that no edge reaches, for `goto` and for `run_node` by name. `max_concurrency` limits
    how many of its nodes run at once, and `max_steps` how many it runs in all. It pauses with a question at every
    arrival at a node of `interrupt_before`, and after each run of one of `interrupt_after`.
    """

    def __init__(
        self,
        name: str,
        edges: Edges,
        *,
        nodes: Iterable[Any] = (),
        description: str | None = None,
        state_schema: type[Any] | None = None,
        max_concurrency: int | None = None,
        max_steps: int = 10_000,
        interrupt_before: Iterable[Target] = (),
        interrupt_after: Iterable[Target] = (),
        retry_config: RetryConfig | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(
            name, description=description, rerun_on_resume=True, retry_config=retry_config, timeout=timeout
        )
        check_count("max_concurrency", max_concurrency, optional=True)
        check_count("max_steps", max_steps)
        if isinstance(nodes, str) or not isinstance(nodes, Iterable):
            raise GraphError(f"nodes is a list, not {nodes!r}.")
        self.state_schema, self.max_concurrency, self.max_steps = state_schema, max_concurrency, max_steps
        self.nodes: dict[str, BaseNode[Any]] = {}
        self._given: dict[Any, str] = {}
        links, listed = links_of(edges, self._add), [self._add(each) for each in nodes]
        if unknown := [each for each in listed if each not in self.nodes]:
            raise GraphError(f"nodes= lists nodes or functions, not a name such as {unknown[0]!r}.")
        joins = [name for name, each in self.nodes.items() if isinstance(each, JoinNode)]
        self.graph = Graph(name, links, self.nodes, listed, joins)
        self.interrupt_before, self.interrupt_after = self._known(interrupt_before), self._known(interrupt_after)
        self.impatient = {
            name: join
            for name in joins
            if isinstance(join := self.nodes[name], JoinNode) and (join.quorum or join.patience)
        }
        """The joins that may go on without some of their branches."""
        self.boundary = Boundary(None if state_schema is None else schema_of(state_schema))
        self.binds = tuple(dict.fromkeys(key for each in self.nodes.values() for key in each.binds))

    @property
    def input_type(self) -> Any:
        first = (self.nodes[name].input_type for name in self.graph.successors(START, None))
        return next((hint for hint in first if hint is not Any), Any)

    def start(self, call: Call) -> Body:
        return Walker(self, call).run()

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        super().check_input(blob, cells, schema, path, substitute)
        cells, schema = self.boundary.enter(cells, schema)
        for name in self.graph.successors(START, None):
            if name not in self.interrupt_before:  # There an answer may still bring the state that it lacks.
                first = substitute(self.nodes[name]) if substitute else self.nodes[name]
                first.check_input(blob, cells, schema, f"{path}/{name}@1", substitute)

    def find(self, name: str) -> BaseNode[Any]:
        if name not in self.nodes:
            raise NodeNotFound(
                f"The workflow {self.name!r} has no node {name!r}. {near_misses(name, self.nodes)} "
                "List a node that no edge reaches in `nodes=`."
            )
        return self.nodes[name]

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart, with its subgraphs."""
        return mermaid(self.graph, _inner(self))

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.to_mermaid()}```"

    def cache_parts(self) -> list[Any]:
        links, pauses = [tuple(link) for link in self.graph.links], [self.interrupt_before, self.interrupt_after]
        return [self.nodes, links, pauses, self.state_schema, self.boundary.described()]

    def _known(self, given: Iterable[Target]) -> frozenset[str]:
        named = [given] if isinstance(given, str | BaseNode) or callable(given) else given
        names = [
            self._given.get(each, name) if callable(each) else name
            for each in named
            for name in target_names(each) or ()
        ]
        if unknown := [name for name in names if name not in self.nodes]:
            raise GraphError(
                f"{self.name!r} has no node {unknown[0]!r} to interrupt at. {near_misses(unknown[0], self.nodes)}"
            )
        return frozenset(names)

    def _add(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        key = given if callable(given) and isinstance(given, Hashable) else id(given)
        if key not in self._given:
            try:
                made = as_node(given)
            except UsageError as error:
                raise GraphError(f"In the workflow {self.name!r}: {error}") from None
            if self.nodes.setdefault(made.name, made) is not made:
                raise GraphError(
                    f"The workflow {self.name!r} has two nodes named {made.name!r}. Use one object for both, "
                    f'or rename one: `node({made.name}, name="{made.name}_2")`.'
                )
            self._given[key] = made.name
        return self._given[key]


class SubgraphNode(Workflow):
    """A workflow as a node of another, with its state keys renamed.

    `inputs` maps the parent's keys to its own, and `outputs` its own to the parent's. With `isolated`, it
    sees and hands back only those.
    """

    shares_state = False

    def __init__(
        self,
        workflow: Workflow,
        *,
        name: str | None = None,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        isolated: bool = False,
    ) -> None:
        if not isinstance(workflow, Workflow) or isinstance(workflow, SubgraphNode):
            raise GraphError(f"SubgraphNode takes a Workflow, not {workflow!r}.")
        vars(self).update(vars(workflow), name=workflow.name if name is None else name)
        self.set_policy({})  # It must not share the workflow's cached results.
        self.boundary = Boundary(workflow.boundary.schema, inputs, outputs, isolated)
        self.binds = self.boundary.outer_keys(workflow.binds)


def nodes_within(root: BaseNode[Any]) -> Iterator[BaseNode[Any]]:
    """The declared nodes below this one, at any depth."""
    for each in root.nodes.values() if isinstance(root, Workflow) else ():
        yield each
        yield from nodes_within(each)


def _inner(workflow: Workflow) -> Inner:
    def inside(name: str) -> tuple[Graph, Inner] | None:
        return (found.graph, _inner(found)) if isinstance(found := workflow.nodes[name], Workflow) else None

    return inside
