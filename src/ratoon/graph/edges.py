"""Edges as users write them, read into a flat list."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias

from ratoon.errors import GraphError
from ratoon.graph.targets import Routes, Target, routes_of
from ratoon.ledger.records import Route

START: Final = "START"
END: Final = "END"
DEFAULT_ROUTE: Final = "__DEFAULT__"


@dataclass(frozen=True, slots=True)
class Edge:
    """The long form of one edge. With a `route`, or a list of them, it is followed only for those."""

    from_node: Target
    to_node: Target
    route: Routes | None = None


Stage: TypeAlias = Target | Sequence[Target] | Mapping[Any, Target | Sequence[Target]]
Edges: TypeAlias = Sequence[Edge | Sequence[Stage]]


class Link(NamedTuple):
    source: str
    target: str
    route: Route | None


def links_of(edges: Edges, name_of: Callable[[Any], str]) -> list[Link]:
    """Each edge once, in declared order. `name_of` is shown every node."""
    if not isinstance(edges, list | tuple):
        raise GraphError(f'edges is a list such as `[("START", first, second)]`, not {edges!r}.')
    return list(dict.fromkeys(link for entry in edges for link in _read(entry, name_of)))


def _read(entry: Any, name_of: Callable[[Any], str]) -> Iterator[Link]:
    if isinstance(entry, Edge):
        source, target = name_of(entry.from_node), name_of(entry.to_node)
        yield from (Link(source, target, r) for r in ([None] if entry.route is None else _routes(entry.route)))
        return
    if not isinstance(entry, list | tuple) or len(entry) < 2:
        raise GraphError(
            f"Each entry of edges is an Edge or a tuple of two or more steps, not {entry!r}. "
            'Write `edges=[("START", first, second)]`.'
        )
    if isinstance(entry[0], Mapping):
        raise GraphError('A chain cannot begin with routes. Put the node that chooses first: `(pick, {"a": a})`.')
    sources = _names(entry[0], name_of)
    for stage in entry[1:]:
        if not sources:
            raise GraphError(f"Nothing can follow END, but {stage!r} does.")
        targets = list(_targets(stage, name_of))
        yield from (Link(source, target, route) for source in sources for route, target in targets)
        sources = [target for _, target in targets if target != END]


def _targets(stage: Any, name_of: Callable[[Any], str]) -> Iterable[tuple[Route | None, str]]:
    if not isinstance(stage, Mapping):
        return [(None, name) for name in _names(stage, name_of)]
    if not stage:
        raise GraphError("A mapping of routes is empty.")
    return [(r, name) for key, to in stage.items() for r in _routes(key) for name in _names(to, name_of)]


def _routes(key: Any) -> tuple[Route, ...]:
    if not (routes := routes_of(key)):
        raise GraphError(f'A route is a str, int, bool or Enum, not {key!r}. Write `{{"route": node}}`.')
    return routes


def _names(stage: Any, name_of: Callable[[Any], str]) -> list[str]:
    if not isinstance(stage, list | tuple):
        return [name_of(stage)]
    if not stage:
        raise GraphError("A fan-out is empty. Use END to stop a branch.")
    return [name_of(each) for each in stage]
