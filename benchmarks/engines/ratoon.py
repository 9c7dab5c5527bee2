"""ratoon, on its default settings."""

import asyncio
import operator
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict
from uuid import uuid4

from benchmarks.trial import ANSWER, STEPS_PER_RUN, Trial, messages
from ratoon import END, Context, Event, Runner, RunResult, Workflow, node

STORES = ("memory", "sqlite", "postgres")


class Chat(TypedDict):
    count: int
    messages: Annotated[list[str], operator.add]


async def nothing() -> None:
    pass


@asynccontextmanager
async def runner_of(trial: Trial, workflow: Any, **options: Any) -> AsyncIterator[Runner]:
    """A store is created by its first run, so one is made here, before any clock starts."""
    async with Runner(workflow, store=trial.location, **options) as runner:
        await Runner(nothing, store=runner.store).run()
        yield runner


async def timed(trial: Trial, workflow: Any, node_input: Any = None, **options: Any) -> RunResult:
    async with runner_of(trial, workflow) as runner:
        with trial.clock():
            return await runner.run(node_input, **options)


def cycle(step: Any, steps: int, **options: Any) -> Workflow:
    return Workflow("cycle", [("START", step, {"again": step, "done": END})], max_steps=steps, **options)


def counter(trial: Trial, steps: int) -> Workflow:
    async def step(count: int) -> Event:
        return Event(state={"count": trial.work(count + 1)}, route="again" if count + 1 < steps else "done")

    return cycle(step, steps)


def leaf_of(trial: Trial) -> Any:
    async def leaf(node_input: int) -> int:
        return trial.work(node_input)

    return leaf


def parent_of(child: Any, calls: int, *, gathered: bool = False, asks: bool = False) -> Workflow:
    @node(rerun_on_resume=True)
    async def parent(ctx: Context) -> Any:
        if gathered:
            total = sum(await asyncio.gather(*(ctx.run_node(child, i) for i in range(calls))))
        else:
            total = sum([await ctx.run_node(child, i) for i in range(calls)])
        return [total, await ctx.ask("Go on?")] if asks else total

    return Workflow("family", [("START", parent)])


async def loop(trial: Trial) -> int:
    return (await timed(trial, counter(trial, trial.calls), state={"count": 0})).state["count"]


async def chat(trial: Trial) -> list[str]:
    texts = messages(trial.calls)

    async def step(count: int) -> Event:
        update = {"count": trial.work(count + 1), "messages": [texts[count]]}
        return Event(state=update, route="again" if count + 1 < trial.calls else "done")

    return (await timed(trial, cycle(step, trial.calls, state_schema=Chat), state={"count": 0})).state["messages"]


async def children(trial: Trial) -> int:
    return (await timed(trial, parent_of(leaf_of(trial), trial.calls))).output


async def fanout(trial: Trial) -> int:
    return (await timed(trial, parent_of(leaf_of(trial), trial.calls, gathered=True))).output


async def resume(trial: Trial) -> list[Any]:
    workflow = parent_of(leaf_of(trial), trial.calls, asks=True)
    async with runner_of(trial, workflow) as first:
        paused = await first.run()
    async with Runner(workflow, store=first.store if trial.store == "memory" else trial.location) as second:
        with trial.clock():
            return (await second.resume(paused.thread_id, {paused.questions[0].id: ANSWER})).output


async def runs(trial: Trial) -> list[int]:
    ids = [uuid4().hex for _ in range(trial.calls // STEPS_PER_RUN)]
    async with runner_of(trial, counter(trial, STEPS_PER_RUN)) as runner:
        with trial.clock():
            results = await asyncio.gather(*(runner.run(thread_id=each, state={"count": 0}) for each in ids))
    return [result.state["count"] for result in results]
