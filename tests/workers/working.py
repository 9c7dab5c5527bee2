"""Workers in the test's own process."""

import asyncio
from contextlib import asynccontextmanager

from ratoon import Worker
from ratoon.stores import store_at
from ratoon.workers.local import LocalWorker


@asynccontextmanager
async def working(workflow, store, *queues):
    if str(store).startswith("postgres"):
        worker = Worker([workflow], store=store, queues=queues or ["default"], grace=0)
    else:
        worker = LocalWorker([workflow], store=store_at(store), grace=0)
    running = asyncio.create_task(worker.run())
    await worker.ready.wait()
    try:
        yield
    finally:
        worker.stop()
        await running
        worker.crew.store.close()


async def until(look):
    """Returns the first true thing that it sees."""
    async with asyncio.timeout(30):
        while not (seen := await look()):
            await asyncio.sleep(0.02)
    return seen
