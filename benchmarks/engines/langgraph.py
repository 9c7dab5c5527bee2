"""LangGraph: its graph API for cycles, its functional API for children, and `DeltaChannel` for the chat."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict
from uuid import uuid4

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.trial import ANSWER, STEPS_PER_RUN, Trial, messages

STORES = ("memory", "sqlite", "postgres")


def extend(known: list[str], writes: Sequence[list[str]]) -> list[str]:
    return known + [message for write in writes for message in write]


class Count(TypedDict):
    count: int


class Chat(Count):
    messages: Annotated[list[str], DeltaChannel(extend)]


@asynccontextmanager
async def saver_of(trial: Trial) -> AsyncIterator[Any]:
    if trial.store == "memory":
        yield InMemorySaver()
    else:
        kind = AsyncSqliteSaver if trial.store == "sqlite" else AsyncPostgresSaver
        async with kind.from_conn_string(trial.location) as saver:
            await saver.setup()
            yield saver


def new_thread(trial: Trial) -> dict[str, Any]:
    return {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": trial.calls + 10}


def cycle(schema: type, step: Any, steps: int, saver: Any) -> Any:
    async def route(state: Count) -> str:  # Async, since a sync one would cost a hop to a thread.
        return "step" if state["count"] < steps else END

    graph = StateGraph(schema).add_node("step", step).add_edge(START, "step").add_conditional_edges("step", route)
    return graph.compile(checkpointer=saver)


def counter(trial: Trial, steps: int, saver: Any) -> Any:
    async def step(state: Count) -> Count:
        return {"count": trial.work(state["count"] + 1)}

    return cycle(Count, step, steps, saver)


def parent_of(trial: Trial, saver: Any, *, gathered: bool = False, asks: bool = False) -> Any:
    @task
    async def leaf(value: int) -> int:
        return trial.work(value)

    @entrypoint(checkpointer=saver)
    async def parent(calls: int) -> Any:
        if gathered:
            total = sum(await asyncio.gather(*(leaf(i) for i in range(calls))))
        else:
            total = sum([await leaf(i) for i in range(calls)])
        return [total, interrupt("Go on?")] if asks else total

    return parent


async def timed(trial: Trial, graph: Any, given: Any, thread: dict[str, Any] | None = None) -> Any:
    with trial.clock():
        return await graph.ainvoke(given, thread or new_thread(trial))


async def loop(trial: Trial) -> int:
    async with saver_of(trial) as saver:
        return (await timed(trial, counter(trial, trial.calls, saver), {"count": 0}))["count"]


async def chat(trial: Trial) -> list[str]:
    texts = messages(trial.calls)

    async def step(state: Count) -> Chat:
        return {"count": trial.work(state["count"] + 1), "messages": [texts[state["count"]]]}

    async with saver_of(trial) as saver:
        return (await timed(trial, cycle(Chat, step, trial.calls, saver), {"count": 0}))["messages"]


async def children(trial: Trial) -> int:
    async with saver_of(trial) as saver:
        return await timed(trial, parent_of(trial, saver), trial.calls)


async def fanout(trial: Trial) -> int:
    async with saver_of(trial) as saver:
        return await timed(trial, parent_of(trial, saver, gathered=True), trial.calls)


async def resume(trial: Trial) -> list[Any]:
    thread = new_thread(trial)
    async with saver_of(trial) as first:
        await parent_of(trial, first, asks=True).ainvoke(trial.calls, thread)
    async with saver_of(trial) as second:
        parent = parent_of(trial, first if trial.store == "memory" else second, asks=True)
        return await timed(trial, parent, Command(resume=ANSWER), thread)


async def runs(trial: Trial) -> list[int]:
    threads = [new_thread(trial) for _ in range(trial.calls // STEPS_PER_RUN)]
    async with saver_of(trial) as saver:
        graph = counter(trial, STEPS_PER_RUN, saver)
        with trial.clock():
            results = await asyncio.gather(*(graph.ainvoke({"count": 0}, thread) for thread in threads))
    return [result["count"] for result in results]
