"""A case is a function that builds a workflow from either library's names, which it gets as `lib`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from benchmarks.adk_parity.sides import Script


@dataclass
class Case:
    build: Callable[[Any], Any]
    script: Script
    row: str | None = None
    """Where the two differ, the topic of the row in docs/migrating.md that says so."""
    expected: tuple[dict[str, Any], dict[str, Any]] | None = None


CASES: dict[str, Case] = {}


def alike(**script: Any) -> Callable[[Any], None]:
    return lambda build: CASES.update({build.__name__: Case(build, Script(**script))})


def differs(row: str, adk: dict[str, Any], ratoon: dict[str, Any], **script: Any) -> Callable[[Any], None]:
    return lambda build: CASES.update({build.__name__: Case(build, Script(**script), row, (adk, ratoon))})


class Order(BaseModel):
    count: int


def line(lib: Any, *nodes: Any, name: str = "line", **options: Any) -> Any:
    return lib.Workflow(name=name, edges=[("START", *nodes)], **options)


def gives(lib: Any, name: str, output: Any = None, **more: Any) -> Any:
    return lib.node(lambda: lib.Event(output=output, **more), name=name)


def marks(lib: Any, name: str) -> Any:
    """A node that leaves its name in state, so that it shows which ones ran."""
    return gives(lib, name, state={name: True})


def calling(lib: Any, body: Any, **options: Any) -> Any:
    return line(lib, lib.node(body, rerun_on_resume=True, **options))


def quickly(lib: Any, **options: Any) -> Any:
    return lib.RetryConfig(initial_delay=0.001, jitter=0, **options)


def echo(node_input):
    return node_input


def double(node_input: int):
    return 2 * node_input
