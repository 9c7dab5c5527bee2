"""The app that the http section serves."""

import asyncio
import random
import time

from ratoon import Context, Workflow, node

TICKS = 3


async def double(node_input: int) -> int:
    return node_input * 2


async def now() -> float:
    return time.time()


async def cpu_seconds() -> float:
    return time.process_time()


@node(rerun_on_resume=True)
async def tick(ctx: Context, node_input: int) -> None:
    """After the answer, a call about once a second whose output is the time."""
    await ctx.ask("Go?", response_schema=bool)
    pauses = random.Random(node_input)
    for _ in range(TICKS):
        await asyncio.sleep(pauses.uniform(0.5, 1.5))
        await ctx.run_node(now)


doubling = Workflow("doubling", [("START", double)])
ticking = Workflow("ticking", [("START", tick)])
cpu = Workflow("cpu", [("START", cpu_seconds)])
