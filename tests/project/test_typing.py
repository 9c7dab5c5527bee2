"""What a type checker sees of outputs and inputs. Each `type: ignore` is an error that it must find."""

import os
import subprocess
import sys

OUTPUTS = """
from typing import Any, assert_type
from ratoon import BaseNode, Context, Event, node

def plain(node_input: str) -> int: return 1
async def later() -> list[str]: return []
def wrapped() -> Event: return Event()

@node
async def bare() -> float: return 1

@node(timeout=1)
def configured() -> bytes: return b""

async def parent(ctx: Context, custom: BaseNode[bool]) -> None:
    assert_type(await ctx.run_node(plain, "a"), int)
    assert_type(await ctx.run_node(later), list[str])
    assert_type(await ctx.run_node(bare), float)
    assert_type(await ctx.run_node(configured), bytes)
    assert_type(await ctx.run_node(node(bare, name="other")), float)
    assert_type(await ctx.run_node(custom), bool)
    assert_type(await ctx.run_node(wrapped), Any)
    assert_type(await ctx.run_node("by_name"), Any)
    assert_type(await ctx.ask("Go?", response_schema=bool), bool)

node(plain, timeuot=1)  # type: ignore[call-overload]
"""

INPUTS = """
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, assert_type
from ratoon import *
from ratoon.testing import Harness

@dataclass
class Order:
    number: int

def count(node_input: str) -> int: return 1
async def ship(ctx: Context, node_input: Order, carrier: str = "post") -> bytes: return b""
async def total(node_input: list[float], rate: float) -> float: return 1
async def maybe(node_input: int | None = None) -> str: return ""
async def from_state(ctx: Context, topic: str) -> str: return ""
async def only_context(ctx: Context) -> str: return ""
def third(ctx: Context, topic: str, node_input: int) -> str: return ""
def by_keyword(topic: str, *, node_input: int) -> str: return ""
def parse(node_input: dict[str, Any]) -> Order: return Order(1)
def loose(node_input: Any) -> Order: return Order(1)
class Scale(BaseNode[float]): ...
def pick(node_input: Literal["a", "b"]) -> str: return ""
def no_input() -> str: return ""
def wrapped(node_input: int) -> Event: return Event()

@node(timeout=timedelta(seconds=1))
async def decorated(ctx: Context, node_input: int) -> str: return ""

@node(parallel_worker=True)
async def each(node_input: int) -> str: return ""

@node(parameter_binding="node_input")
def add(a: int, b: int) -> int: return a + b

flow = Workflow[int]("w", [("START", count)], on_error=lambda error: 0, cache=CachePolicy(timedelta(days=1)))

async def outputs() -> None:
    assert_type(Runner(flow), Runner[int])
    assert_type(await Runner(count).run("a"), RunResult[int])
    assert_type((await Runner(ship).resume("t")).output, bytes)
    assert_type(Runner(decorated).run_sync(1).output, str)
    assert_type(Runner(wrapped).run_sync(1).output, Any)
    assert_type(Runner(Workflow("w", [])).run_sync().output, Any)
    assert_type(Runner(SubgraphNode(flow)).run_sync().output, int)
    assert_type(Runner(Agent("a", "i", output_schema=Order)).run_sync().output, Order)
    assert_type(Runner(Agent("a", "i", queue="q")).run_sync().output, str)
    assert_type(Harness(flow).play_sync().output, int)
    assert_type((await Harness(ship).play()).output, bytes)
    assert_type(await Threads().info("t"), ThreadInfo)
    assert_type(await Threads().history("t"), CallTree | None)
    Worker([flow], store=Runner(flow).store, grace=timedelta(seconds=5))
    store: Store = Runner(flow).store

async def right(ctx: Context, anything: Any, scale: BaseNode[float, float]) -> None:
    assert_type(await ctx.run_node(count, "a"), int)
    assert_type(await ctx.run_node(ship, Order(1)), bytes)
    assert_type(await ctx.run_node(ship, {"number": 1}), bytes)
    assert_type(await ctx.run_node(total, [1, 2]), float)
    assert_type(await ctx.run_node(total, []), float)
    assert_type(await ctx.run_node(maybe), str)
    assert_type(await ctx.run_node(maybe, 1), str)
    assert_type(await ctx.run_node(from_state), str)
    assert_type(await ctx.run_node(from_state, {"topic": "a"}), str)
    assert_type(await ctx.run_node(decorated, 1, run_id="a"), str)
    assert_type(await ctx.run_node(add, {"a": 1, "b": 2}), int)
    assert_type(await ctx.run_node(flow, "a"), int)
    assert_type(await ctx.run_node(scale, 1), float)
    assert_type(await ctx.run_node(Agent("a", "i"), "hello"), str)
    assert_type(await ctx.run_node(node(from_state), "unused"), str)
    assert_type(await ctx.run_node(only_context, 3), str)
    assert_type(await ctx.run_node(third, 3), str)
    assert_type(await ctx.run_node(by_keyword, 3), str)
    assert_type(await ctx.run_node(parse, {"a": 1}), Order)
    assert_type(await ctx.run_node(loose, 1), Order)
    assert_type(await ctx.run_node(Scale("s"), 1), float)
    await ctx.run_node(no_input, 3)
    await ctx.run_node(pick, "a")
    await ctx.run_node(node(pick), "a")
    assert_type(await ctx.run_node(node(total), [1]), float)
    await ctx.run_node(lambda node_input: node_input, 3)
    assert_type(await ctx.run_node(count, anything), int)
    assert_type(await ctx.run_node(each, [1, 2]), list[Any])
    assert_type(node(flow, name="other"), Workflow[int])
    await ctx.run_node("by_name", 1)
    await ctx.run_node(FunctionTool(count), {"node_input": "a"})

async def wrong(ctx: Context, scale: BaseNode[float, float]) -> None:
    await ctx.run_node(count, 1)  # type: ignore
    await ctx.run_node(ship, "order")  # type: ignore
    await ctx.run_node(total, 1.5)  # type: ignore
    await ctx.run_node(decorated, "a")  # type: ignore
    await ctx.run_node(node(count, name="other"), 1)  # type: ignore
    await ctx.run_node(pick, "c")  # type: ignore
    await ctx.run_node(count, ["a"])  # type: ignore
    await ctx.run_node(scale, "a")  # type: ignore
    await ctx.run_node(each, 1)  # type: ignore
"""

SIGNATURES = """
import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, assert_type
from ratoon import *

X = TypeVar("X")
@dataclass
class Order:
    number: int
class Rush(Order): ...
class Row(TypedDict):
    a: int

def count(node_input: str) -> int: return 1
async def acount(ctx: Context, node_input: str) -> int: return 1
async def record(node_input: str) -> dict[str, Any]: return {}
def srecord(ctx: Context, topic: str) -> dict[str, Any]: return {}
async def arecord(ctx: Context, topic: str) -> dict[str, Any]: return {}
async def parse(node_input: dict[str, Any]) -> Order: return Order(1)
async def from_state(ctx: Context, topic: str) -> str: return ""
def third(ctx: Context, topic: str, node_input: int) -> str: return ""
def fourth(ctx: Context, a: str, b: str, node_input: int) -> str: return ""
async def late_keyword(ctx: Context, a: str, *, node_input: int, b: str) -> str: return ""
def positional(node_input: int, /) -> str: return ""
async def grid(node_input: list[list[float]]) -> float: return 1
def pair(node_input: tuple[list[float], Literal["a"]]) -> float: return 1
async def orders(node_input: list[Order]) -> int: return 1
def words(node_input: list[str] | None) -> int: return 1
def seq(node_input: Sequence[float]) -> int: return 1
def row(node_input: Row) -> int: return 1
def keyed(node_input: dict[int, float]) -> int: return 1
async def asks(node_input: int) -> str | RequestInput: return ""
def routes(node_input: int) -> str | Event: return ""
async def may_route(node_input: int) -> Event | None: return None
async def streams(node_input: int) -> AsyncIterator[Event]: yield Event()
def yields(node_input: int) -> Iterator[int]: yield 1
async def same(node_input: X) -> X: return node_input
def first(node_input: list[X]) -> X: return node_input[0]
async def anything(node_input: int) -> Any: return 1
def optional(node_input: int) -> str | None: ...
async def extra(ctx: Context, **rest: int) -> str: return ""
def starred(node_input: int, *rest: str, **more: str) -> str: return ""
class Service:
    async def fetch(self, node_input: int) -> bytes: return b""
    def __call__(self, ctx: Context, node_input: int) -> bytes: return b""
class Plain:
    async def __call__(self, topic: str) -> bytes: return b""

unnamed: Callable[[Context, int], Awaitable[str]]
dots: Callable[..., Awaitable[str]]

async def right(ctx: Context, x: Any, rush: list[Rush], b: bool) -> None:
    assert_type(await ctx.run_node(record, "a"), dict[str, Any])
    assert_type(await ctx.run_node(srecord, {"topic": x}), dict[str, Any])
    assert_type(await ctx.run_node(arecord, 1), dict[str, Any])
    assert_type(await ctx.run_node(parse, {}), Order)
    assert_type(await ctx.run_node(acount, x), int)
    assert_type(await ctx.run_node(from_state, "unused"), str)
    assert_type(await ctx.run_node(fourth, 1), str)
    assert_type(await ctx.run_node(late_keyword, 1), str)
    assert_type(await ctx.run_node(positional, 1), str)
    assert_type(await ctx.run_node(grid, [[1, 2]]), float)
    assert_type(await ctx.run_node(pair, ([1], "a")), float)
    assert_type(await ctx.run_node(orders, rush), int)
    assert_type(await ctx.run_node(node(orders), rush), int)
    assert_type(await ctx.run_node(orders, [{"number": 1}]), int)
    assert_type(await ctx.run_node(words, []), int)
    assert_type(await ctx.run_node(words, ("a", "b")), int)
    assert_type(await ctx.run_node(seq, (1, 2)), int)
    assert_type(await ctx.run_node(row, Row(a=1)), int)
    assert_type(await ctx.run_node(keyed, {1: 1}), int)
    assert_type(await ctx.run_node(asks, 1), str)
    assert_type(await ctx.run_node(routes, 1), str)
    assert_type(await ctx.run_node(may_route, 1), Any)
    assert_type(await ctx.run_node(streams, 1), Any)
    assert_type(await ctx.run_node(yields, 1), Any)
    assert_type(await ctx.run_node(anything, 1), Any)
    assert_type(await ctx.run_node(optional, 1), str | None)
    await ctx.run_node(same, 1)
    await ctx.run_node(first, [1])
    node(same)
    assert_type(await ctx.run_node(extra, "a"), str)
    assert_type(await ctx.run_node(starred, 1), str)
    assert_type(await ctx.run_node(Service().fetch, 1), bytes)
    assert_type(await ctx.run_node(Service(), 1), bytes)
    assert_type(await ctx.run_node(Plain(), 1), bytes)
    assert_type(await ctx.run_node(partial(third, topic="a"), 1), str)
    assert_type(await ctx.run_node(partial(from_state, topic="a")), str)
    assert_type(await ctx.run_node(unnamed, 1), str)
    assert_type(await ctx.run_node(dots, 1), str)
    await ctx.run_node(lambda: 1)
    await ctx.run_node(lambda node_input: len(node_input), "a")
    await ctx.run_node(lambda ctx, topic: topic + "a", 1)
    await ctx.run_node(lambda ctx: from_state(ctx, "a"))
    node(lambda node_input: node_input + 1, name="a")
    await ctx.run_node(count if b else acount, "a")
    for n in [node(count), node(record)]: await ctx.run_node(n, "a")
    assert_type(await asyncio.gather(*(ctx.run_node(acount, w) for w in "ab")), list[int])
    assert_type(await asyncio.create_task(ctx.run_node(count, "a")), int)
    assert_type(node(record), FunctionNode[dict[str, Any], str])
    assert_type(node(timeout=1)(parse), FunctionNode[Order, dict[str, Any]])
    assert_type(node(arecord), FunctionNode[dict[str, Any], Any])
    assert_type(node(third), FunctionNode[str, int])
    assert_type(Runner(record), Runner[dict[str, Any]])
    assert_type(Runner(asks), Runner[str])
    assert_type(Agent("a", "i", output_schema=int | None), Agent[Any])

async def wrong(ctx: Context) -> int:
    await ctx.run_node(third, "a")  # type: ignore
    await ctx.run_node(orders, [1])  # type: ignore
    await ctx.run_node(words, [1])  # type: ignore
    await ctx.run_node(words, "abc")  # type: ignore
    await ctx.run_node(grid, [["a"]])  # type: ignore
    await ctx.run_node(record, 1)  # type: ignore
    await ctx.run_node(node(record), 1)  # type: ignore
    await ctx.run_node(Service().fetch, "a")  # type: ignore
    await ctx.run_node(asks, "a")  # type: ignore
    await ctx.run_node(third, await ctx.run_node(third, 1))  # type: ignore
    text: str = await ctx.run_node(acount, "a")  # type: ignore
    text = await ctx.run_node(count, "a")  # type: ignore
    number: int = await ctx.run_node(from_state, "a")  # type: ignore
    return await ctx.run_node(acount, 1)  # type: ignore

async def where_a_type_is_expected(ctx: Context) -> dict[str, Any]:
    wide: float | None = await ctx.run_node(acount, "a")
    wide = await ctx.run_node(count, "a")
    print(await ctx.run_node(from_state, 1))
    ctx.state["a"] = await ctx.run_node(acount, await ctx.run_node(third, 1))
    declared: BaseNode[int, str] = node(acount)
    Workflow("w", [("START", node(count, name="a"), node(record), {"x": node(from_state), "y": node(same)})])
    assert_type(Runner(node(acount, timeout=1)), Runner[int])
    return await ctx.run_node(record, "a")
"""


def test_a_type_checker_carries_outputs_and_checks_inputs(request, tmp_path):
    for name, program in {"outputs": OUTPUTS, "inputs": INPUTS, "signatures": SIGNATURES}.items():
        (tmp_path / f"{name}.py").write_text(program)
    # The project's root has mypy's settings. The programs use no other library, and reading those takes mypy long.
    options = "--follow-imports=silent", "--no-site-packages", f"--cache-dir={os.devnull}"
    command = [sys.executable, "-m", "mypy", *options, tmp_path]
    checked = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
    assert checked.returncode == 0, checked.stdout + checked.stderr
