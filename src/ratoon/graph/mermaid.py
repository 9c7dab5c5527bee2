"""A graph as a Mermaid flowchart."""

from collections.abc import Callable, Iterator

from ratoon.graph.edges import DEFAULT_ROUTE, END, START
from ratoon.graph.graph import Graph

Inner = Callable[[str], "tuple[Graph, Inner] | None"]
"""Gives the graph inside a node, if it has one, and the same for that graph's nodes."""


def mermaid(graph: Graph, inner: Inner) -> str:
    return "\n".join(["flowchart TD", *_lines(graph, inner, "n", "    ")]) + "\n"


def _lines(graph: Graph, inner: Inner, prefix: str, indent: str) -> Iterator[str]:
    # Names are never used as ids: Mermaid reserves words such as `end`.
    names = [START, *graph.nodes, *([END] if any(link.target == END for link in graph.links) else [])]
    ids = {name: f"{prefix}{index}" for index, name in enumerate(names)}
    for name, key in ids.items():
        if name in (START, END):
            yield f"{indent}{key}([{_quoted(name)}])"
        elif inside := inner(name):
            yield f"{indent}subgraph {key} [{_quoted(name)}]"
            yield from _lines(*inside, f"{key}_", indent + "    ")
            yield f"{indent}end"
        else:
            yield f"{indent}{key}{{{{{_quoted(name)}}}}}" if name in graph.joins else f"{indent}{key}[{_quoted(name)}]"
    for source, target, route in graph.links:
        label = "" if route is None else f"|{_quoted('default' if route == DEFAULT_ROUTE else str(route))}|"
        yield f"{indent}{ids[source]} -->{label} {ids[target]}"


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " _-.," else f"#{ord(c)};" for c in text or " ") + '"'
