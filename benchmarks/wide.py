"""The app that `width` runs under the command line. It times itself, which leaves out the command's start."""

import asyncio
import time
from pathlib import Path

from ratoon import Context, Workflow, node


async def leaf(node_input: int) -> int:
    return node_input


@node(rerun_on_resume=True)
async def parent(ctx: Context, node_input: int, report: str) -> None:
    start = time.perf_counter()
    total = sum(await asyncio.gather(*(ctx.run_node(leaf, i) for i in range(node_input))))
    Path(report).write_text(f"{total} {time.perf_counter() - start}")


workflow = Workflow("wide", [("START", parent)])
