import os
import subprocess
import sys

PROGRAM = """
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


def test_a_type_checker_sees_what_a_child_returns(request, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # The project's root has mypy's settings. The program uses no other library, and reading those takes mypy long.
    options = "--follow-imports=silent", "--no-site-packages", f"--cache-dir={os.devnull}"
    command = [sys.executable, "-m", "mypy", *options, program]
    checked = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
    assert checked.returncode == 0, checked.stdout + checked.stderr
