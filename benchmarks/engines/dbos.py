"""DBOS. It has no graphs, no shared state and no memory store: a cycle is a Python loop over steps."""

import asyncio
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from dbos import DBOS, DBOSClient, SetWorkflowID

from benchmarks.trial import ANSWER, STEPS_PER_RUN, Trial, messages

STORES = ("sqlite", "postgres")

# Workflows are registered once for the process, so they find the trial here.
current: Trial
texts: list[str] = []


@DBOS.step()
async def step(value: Any) -> Any:
    return current.work(value)


@DBOS.workflow()
async def count_to(steps: int) -> int:
    count = 0
    while count < steps:
        count = await step(count + 1)
    return count


@DBOS.workflow()
async def gather_all(calls: int) -> int:
    return sum(await asyncio.gather(*(step(i) for i in range(calls))))


@DBOS.workflow()
async def one_by_one(calls: int) -> int:
    return sum([await step(i) for i in range(calls)])


@DBOS.workflow()
async def talk(calls: int) -> list[str]:
    return [await step(text) for text in texts]


@DBOS.workflow()
async def ask_after(calls: int) -> list[Any]:
    total = sum([await step(i) for i in range(calls)])
    if multiprocessing.parent_process():
        os._exit(0)  # A waiting workflow stays in its process, so only a new process replays it.
    return [total, await DBOS.recv_async()]


def url_of(trial: Trial) -> str:
    return f"sqlite:///{trial.location}" if trial.store == "sqlite" else trial.location


@contextmanager
def configured(trial: Trial) -> Iterator[None]:
    global current
    current = trial
    DBOS(config={"name": "benchmark", "system_database_url": url_of(trial), "log_level": "ERROR"})
    try:
        yield
    finally:
        DBOS.destroy()


async def timed(trial: Trial, workflow: Any, *others: Any) -> Any:
    with configured(trial):
        DBOS.launch()
        with trial.clock():
            return await workflow(trial.calls, *others)


async def loop(trial: Trial) -> int:
    return await timed(trial, count_to)


async def chat(trial: Trial) -> list[str]:
    texts[:] = messages(trial.calls)
    return await timed(trial, talk)


async def children(trial: Trial) -> int:
    return await timed(trial, one_by_one)


async def fanout(trial: Trial) -> int:
    return await timed(trial, gather_all)


def run_to_question(trial: Trial, workflow_id: str, worked: Any) -> None:
    def work(value: Any) -> Any:
        worked.value += 1
        return value

    trial.work = work
    with configured(trial), SetWorkflowID(workflow_id):
        DBOS.launch()
        asyncio.run(ask_after(trial.calls))


async def resume(trial: Trial) -> list[Any]:
    """Launching is what recovers a workflow, so it is on the clock."""
    spawn, workflow_id = multiprocessing.get_context("spawn"), uuid4().hex
    worked = spawn.Value("i", 0)
    first = spawn.Process(target=run_to_question, args=(trial, workflow_id, worked))
    first.start()
    first.join()
    trial.worked = worked.value
    client = DBOSClient(system_database_url=url_of(trial))
    await client.send_async(workflow_id, ANSWER)
    client.destroy()
    with configured(trial), trial.clock():
        DBOS.launch()
        handle = await DBOS.retrieve_workflow_async(workflow_id)
        return await handle.get_result(polling_interval_sec=0.01)


async def runs(trial: Trial) -> list[int]:
    with configured(trial):
        DBOS.launch()
        with trial.clock():
            return await asyncio.gather(*(count_to(STEPS_PER_RUN) for _ in range(trial.calls // STEPS_PER_RUN)))
