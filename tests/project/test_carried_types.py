"""What a type checker sees of outputs and inputs. Each `type: ignore` is an error that it must find."""

import os
import subprocess
import sys

PROGRAM = """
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
    await ctx.run_node(each, [1, 2])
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
"""


def test_a_type_checker_carries_outputs_and_checks_inputs(request, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    options = "--follow-imports=silent", "--no-site-packages", "--warn-unused-ignores", f"--cache-dir={os.devnull}"
    command = [sys.executable, "-m", "mypy", *options, program]
    checked = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
    assert checked.returncode == 0, checked.stdout + checked.stderr
