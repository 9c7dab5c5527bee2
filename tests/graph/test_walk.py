import operator
import random
from typing import Annotated, TypedDict

import pytest

from ratoon.errors import UnknownRouteTarget
from ratoon.graph.edges import DEFAULT_ROUTE, links_of
from ratoon.graph.graph import Graph
from ratoon.graph.mermaid import mermaid
from ratoon.graph.walk import Walk
from ratoon.ledger.records import Steering
from ratoon.ledger.writes import Write
from ratoon.state.cells import EMPTY
from ratoon.state.schema import schema_of
from ratoon.values.codec import NONE, Encoder, encode


class Trail(TypedDict):
    trail: Annotated[list[str], operator.add]


def graph_of(*edges, joins=()):
    links = links_of(edges, str)
    nodes = dict.fromkeys(name for link in links for name in link[:2] if name not in ("START", "END"))
    return Graph("w", links, nodes, [], joins)


def walked(graph, chance):
    """The output and the trail, when steps finish in a random order."""
    walk = Walk(graph, schema_of(Trail), 10_000, Encoder(), "w")
    due = walk.start(NONE, EMPTY, None)
    while due:
        step = due.pop(chance.randrange(len(due)))
        output = step.input if step.node in graph.joins else encode(step.node)
        writes = [Write("trail", encode([step.node]), adds=True)]
        due += walk.advance(step, 1, output, writes, None, walk.successors(step.node, output, None))
    return walk.result(), walk.version(strict=True).cells["trail"].value


@pytest.mark.parametrize("seed", range(40))
def test_the_order_in_which_steps_finish_changes_nothing(seed):
    chance, names, edges = random.Random(seed), ["START"], []
    for name in "abcdefgh":
        edges += [(source, name) for source in chance.sample(names, min(len(names), chance.randint(1, 3)))]
        names.append(name)
    graph = graph_of(*edges, joins=chance.sample(names[1:], 4))
    first, *others = (walked(graph, chance) for _ in range(6))
    assert others == [first] * 5
    assert [first[1].count(join) for join in graph.joins] == [1] * 4


@pytest.mark.parametrize(("routes", "targets"), [(("x",), ["log", "b"]), (("y",), ["log", "c"]), (None, ["log", "c"])])
def test_an_edge_without_a_route_is_always_followed(routes, targets):
    graph = graph_of(("START", "a", "log"), ("a", {"x": "b", DEFAULT_ROUTE: "c"}))
    assert graph.successors("a", Steering(routes)) == targets


@pytest.mark.parametrize(
    ("edges", "routes", "targets"),
    [
        ([("a", "b")], ("label",), ["b"]),
        ([], ("label",), []),
        ([("a", {"again": "a"})], ("done",), []),
        ([("a", {"again": "a"}), ("a", "log")], ("done",), ["log"]),
        ([("a", {"again": ("b", "log"), "undo": "c"}), ("b", "a"), ("c", "b")], ("done",), []),
        ([("a", {"x": "b", DEFAULT_ROUTE: "c"})], ("x", "other"), ["b"]),
        ([("a", {"x": "b", DEFAULT_ROUTE: "c"})], ("one", "other"), ["c"]),
    ],
)
def test_a_route_that_has_no_edge_leads_on_where_that_is_clear(edges, routes, targets):
    assert list(graph_of(("START", "a"), *edges).successors("a", Steering(routes))) == targets


@pytest.mark.parametrize("edges", [{"x": "b"}, {"x": "a", "done": "END"}, {"x": "a", "done": "b"}])
@pytest.mark.parametrize("routes", [("dnoe",), ("x", "dnoe")])
def test_any_other_route_that_has_no_edge_is_an_error(edges, routes):
    with pytest.raises(UnknownRouteTarget, match="dnoe"):
        graph_of(("START", "a", edges)).successors("a", Steering(routes))


def test_a_diagram_shows_routes_and_joins_and_keeps_names_as_text():
    graph = graph_of(("START", 'a"]', {"<b>": "end", DEFAULT_ROUTE: "END"}), joins=["end"])
    assert [line.strip() for line in mermaid(graph, lambda name: None).splitlines()] == [
        "flowchart TD", 'n0(["START"])', 'n1["a#34;#93;"]', 'n2{{"end"}}', 'n3(["END"])', "n0 --> n1",
        'n1 -->|"#60;b#62;"| n2', 'n1 -->|"default"| n3',
    ]  # fmt: skip
