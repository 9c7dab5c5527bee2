"""Workers in the test's own process."""

import asyncio
from contextlib import asynccontextmanager

from ratoon import Worker


@asynccontextmanager
async def working(workflow, store, *queues, **options):
    worker = Worker([workflow], store=store, queues=queues or ["default"], grace=0, **options)
    running = asyncio.create_task(worker.run())
    await worker.ready.wait()
    try:
        yield
    finally:
        worker.stop()
        await running


async def until(look):
    """Returns the first true thing that it sees."""
    async with asyncio.timeout(30):
        while not (seen := await look()):
            await asyncio.sleep(0.02)
    return seen
