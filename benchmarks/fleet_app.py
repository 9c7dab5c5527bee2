"""The fleet section's workflows, and the process of one worker.

It starts to work at the first line on stdin, answers every line with its CPU time, and stops when stdin ends.
"""

import asyncio
import sys
import time
from datetime import timedelta

from benchmarks.trial import STEPS_PER_RUN
from ratoon import Context, Worker, node

NODE_SECONDS = 0.05


async def stamp() -> tuple[float, float]:
    return time.time(), time.time()


async def pause(node_input: int) -> int:
    await asyncio.sleep(NODE_SECONDS)
    return node_input


@node(rerun_on_resume=True)
async def errands(ctx: Context) -> tuple[float, float]:
    began = time.time()
    for i in range(STEPS_PER_RUN):
        await ctx.run_node(pause, i)
    return began, time.time()


@node(rerun_on_resume=True)
async def parked(ctx: Context, node_input: str) -> object:
    return await (ctx.ask("Go on?") if node_input == "asks" else ctx.sleep(timedelta(days=30)))


async def main(url: str, concurrency: str) -> None:
    worker = Worker([stamp, errands, parked], store=url, concurrency=int(concurrency))
    print("loaded", flush=True)
    running = None
    while await asyncio.to_thread(sys.stdin.readline):
        running = running or asyncio.create_task(worker.run())
        print(time.process_time(), flush=True)
    worker.stop()
    if running:
        await running


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
