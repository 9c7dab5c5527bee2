"""A workflow's shape: checked once, then asked where each result leads."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ratoon.errors import GraphError, UnknownRouteTarget, near_misses
from ratoon.graph.edges import DEFAULT_ROUTE, END, START, Link
from ratoon.ledger.records import Route, Steering


class Graph:
    def __init__(
        self, name: str, links: Sequence[Link], nodes: Collection[str], listed: Iterable[str], joins: Iterable[str]
    ) -> None:
        self.name, self.links, self.nodes = name, links, nodes
        self._out: dict[str, list[Link]] = {node: [] for node in (START, *nodes)}
        for link in links:
            self._check(link)
            self._out[link.source].append(link)
        if not self._out[START]:
            raise GraphError(f'The workflow {name!r} has no start. Begin a chain with it: `("START", first)`.')
        self._next = {node: _distinct(out) for node, out in self._out.items()}
        self.declared = _reachable([START], self._next)
        """The nodes that edges lead to. The others are reached by goto or by name."""
        known = _reachable([START, *listed], self._next)
        if lost := [node for node in nodes if node not in known]:
            raise GraphError(
                f"In the workflow {name!r} no edge from START leads to {lost[0]!r}. Connect it, or list it "
                f"for goto and run_node: `nodes=[{lost[0]}]`."
            )
        self._plain = {node: _distinct(k for k in out if k.route is None) for node, out in self._out.items()}
        self._routed: dict[str, dict[Route, list[str]]] = {}
        for node, out in self._out.items():
            for route in dict.fromkeys(link.route for link in out if link.route is not None):
                self._routed.setdefault(node, {})[route] = _distinct(k for k in out if k.route in (None, route))
        self.usual: dict[tuple[str, Steering | None], Sequence[str]] = {}
        """`successors` for a result with no route or one known route, worked out beforehand."""
        for node in nodes:
            for steering in (None, *(Steering((route,)) for route in self.routes(node))):
                self.usual[node, steering] = self.successors(node, steering)
        self.joins = {join: 1 << index for index, join in enumerate(joins)}
        """A bit for each join."""
        self.rank, self.reach = self._survey()
        self.binds: dict[str, tuple[str, ...]] = {}
        """The state keys that each node takes."""

    def note_binds(self, binds: dict[str, tuple[str, ...]]) -> None:
        """They are known only once the nodes are first used."""
        self.binds = binds

    def successors(self, node: str, steering: Steering | None, is_format_1: bool = False) -> Sequence[str]:
        """The nodes that follow a result. None do if its branch ends.

        In a turn that format 1 began, the default has been followed for each route that matched nothing.
        """
        routes, goto, _ = steering or (None, None, None)
        if goto is not None:
            return self.targets(goto, f"{node!r} goes to")
        routed = self._routed.get(node, {})
        if not routes or not routed:
            return routed.get(DEFAULT_ROUTE, self._plain[node])
        if len(routes) == 1 and routes[0] in routed:
            return routed[routes[0]]
        unknown = [route for route in routes if route not in routed]
        if unknown and DEFAULT_ROUTE not in routed and not self._only_loops(node):
            raise UnknownRouteTarget(
                f"{node!r} chose the route {unknown[0]!r}, which no edge of {self.name!r} has. "
                + near_misses(unknown[0], routed)
            )
        takes_default = len(unknown) == len(routes) or (is_format_1 and unknown)
        taken = {None, *routes, *([DEFAULT_ROUTE] if takes_default else [])}
        return _distinct(link for link in self._out[node] if link.route in taken)

    def _only_loops(self, node: str) -> bool:
        """Whether each of its routes leads back to it. Then a route without an edge is the way out."""
        ways = (_distinct(link for link in self._out[node] if link.route == route) for route in self._routed[node])
        return all(node in _reachable(targets, self._next) for targets in ways)

    def targets(self, names: Iterable[str], who: str) -> list[str]:
        for name in (names := list(dict.fromkeys(names))):
            if name != END and name not in self.nodes:
                raise UnknownRouteTarget(
                    f"{who} {name!r}, which is no node of {self.name!r}. {near_misses(name, self.nodes)} "
                    "List a node that no edge reaches in `nodes=`. Only `with_goto_parent` leaves a graph."
                )
        return [name for name in names if name != END]

    def leads_only_to(self, node: str, join: str) -> bool:
        """Whether every node that can follow this one, short of the join, is on the way there."""
        onward = {**self._next, join: []}
        return all(each == join or self.reach[each] & self.joins[join] for each in _reachable([node], onward))

    def is_last(self, node: str) -> bool:
        return not self._out[node]

    def routes(self, node: str) -> Collection[Route]:
        return self._routed.get(node, ())

    def _check(self, link: Link) -> None:
        if link.target == START or link.source == END:
            raise GraphError(f"An edge cannot lead from {link.source} to {link.target}.")
        if link.source == START and link.route is not None:
            raise GraphError('START cannot route. Put a node that chooses first: `("START", pick, {...})`.')
        for name in link[:2]:
            if name not in (START, END) and name not in self.nodes:
                raise GraphError(
                    f"An edge names {name!r}, which is no node of {self.name!r}. "
                    + near_misses(name, [START, END, *self.nodes])
                )

    def _survey(self) -> tuple[dict[str, int], dict[str, int]]:
        """A rank that grows along the edges, cycles aside, and the bits of the joins that each node can reach.

        A way round a cycle that the join itself lies on does not count: what comes that way is the next round.
        Gotos cannot be seen in advance. If a way to a join begins at a node that only a goto reaches, then any
        node without edges may be the one that goes there.
        """
        order = self._depth_first()
        rank = {node: index for index, node in enumerate(order)}
        onward = {node: [to for to in self._next[node] if rank[to] > rank[node]] for node in order}
        before: dict[str, list[str]] = {node: [] for node in order}
        for node in order:
            for target in self._next[node]:
                before[target].append(node)
        reach = dict.fromkeys(order, 0)
        for join, bit in self.joins.items():
            later = _reachable([join], onward)
            ways = {to: [n for n in sources if rank[to] > rank[n] or n not in later] for to, sources in before.items()}
            leading = _reachable(ways[join], ways)
            if leading - self.declared:
                jumpers = [n for n in order if not self._out[n] and n not in later and n not in self.joins]
                leading |= _reachable(jumpers, ways)
            for node in leading:
                reach[node] |= bit
        return rank, reach

    def _depth_first(self) -> list[str]:
        finished: list[str] = []
        seen: set[str] = set()
        stack = [("", iter(self._next))]
        while stack:
            if (node := next((each for each in stack[-1][1] if each not in seen), None)) is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(node)
                stack.append((node, iter(self._next[node])))
        return finished[-2::-1]


def _distinct(links: Iterable[Link]) -> list[str]:
    return list(dict.fromkeys(link.target for link in links if link.target != END))


def _reachable(starts: Iterable[str], onward: Mapping[str, Iterable[str]]) -> set[str]:
    queue = list(starts)
    seen = set(queue)
    for node in queue:
        for target in onward[node]:
            if target not in seen:
                seen.add(target)
                queue.append(target)
    return seen
