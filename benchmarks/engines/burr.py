"""Apache Burr, with a persister. A child is a sub-application.

There is no `resume`: Burr halts only between actions, so a parent cannot ask after its children and go on.
"""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any
from uuid import uuid4

from burr.core import ApplicationBuilder, ApplicationContext, State, action, default, expr
from burr.core.graph import GraphBuilder
from burr.core.parallelism import MapStates
from burr.core.persistence import AsyncInMemoryPersister, InMemoryPersister, SQLitePersister
from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

from benchmarks.trial import STEPS_PER_RUN, Trial, messages

STORES = ("memory", "sqlite")


@action(reads=[], writes=[])
def end(state: State) -> State:
    return state


@contextmanager
def persister_of(trial: Trial) -> Iterator[Any]:
    if trial.store == "memory":
        yield InMemoryPersister()
    else:
        # MapStates runs its children on threads.
        with SQLitePersister(trial.location, connect_kwargs={"check_same_thread": False}) as persister:
            persister.initialize()
            yield persister


def builder(graph: Any, persister: Any, **state: Any) -> ApplicationBuilder:
    return (
        ApplicationBuilder()
        .with_graph(graph)
        .with_entrypoint("step")
        .with_state(**state)
        .with_state_persister(persister)
        .with_identifiers(app_id=uuid4().hex, partition_key="benchmark")
    )


def cycle(step: Any, steps: int) -> Any:
    transitions = ("step", "step", expr(f"count < {steps}")), ("step", "end", default)
    return GraphBuilder().with_actions(step=step, end=end).with_transitions(*transitions).build()


def single(step: Any) -> Any:
    return GraphBuilder().with_actions(step=step).with_transitions().build()


def counter(trial: Trial, steps: int) -> Any:
    @action(reads=["count"], writes=["count"])
    def step(state: State) -> State:
        return state.update(count=trial.work(state["count"] + 1))

    return cycle(step, steps)


def leaf_of(trial: Trial) -> Any:
    @action(reads=["value"], writes=["result"])
    def leaf(state: State) -> State:
        return state.update(result=trial.work(state["value"]))

    return leaf


def timed(trial: Trial, graph: Any, last: str, **state: Any) -> State:
    with persister_of(trial) as persister:
        application = builder(graph, persister, **state).build()
        with trial.clock():
            return application.run(halt_after=[last])[2]


async def loop(trial: Trial) -> int:
    return timed(trial, counter(trial, trial.calls), "end", count=0)["count"]


async def chat(trial: Trial) -> list[str]:
    texts = messages(trial.calls)

    @action(reads=["count"], writes=["count", "messages"])
    def step(state: State) -> State:
        return state.update(count=trial.work(state["count"] + 1)).append(messages=texts[state["count"]])

    return timed(trial, cycle(step, trial.calls), "end", count=0, messages=[])["messages"]


async def children(trial: Trial) -> int:
    child = single(leaf_of(trial))

    @action(reads=[], writes=["total"])
    def parent(state: State, __context: ApplicationContext) -> State:
        children = (builder(child, __context.state_persister, value=i).build() for i in range(trial.calls))
        return state.update(total=sum(each.run(halt_after=["step"])[2]["result"] for each in children))

    return timed(trial, single(parent), "step", total=0)["total"]


async def fanout(trial: Trial) -> int:
    leaf = leaf_of(trial)

    class Parent(MapStates):
        reads = property(lambda self: [])
        writes = property(lambda self: ["total"])

        def action(self, state: State, inputs: dict[str, Any]) -> Any:
            return leaf

        def states(self, state: State, context: ApplicationContext, inputs: dict[str, Any]) -> Iterator[State]:
            return (state.update(value=i) for i in range(trial.calls))

        def reduce(self, state: State, states: Iterator[State]) -> State:
            return state.update(total=sum(each["result"] for each in states))

    return timed(trial, single(Parent()), "step", total=0)["total"]


async def runs(trial: Trial) -> list[int]:
    graph = counter(trial, STEPS_PER_RUN)
    async with AsyncExitStack() as stack:
        persister = AsyncInMemoryPersister()
        if trial.store == "sqlite":
            persister = await stack.enter_async_context(AsyncSQLitePersister.from_values(trial.location))
            await persister.initialize()
        applications = [await builder(graph, persister, count=0).abuild() for _ in range(trial.calls // STEPS_PER_RUN)]
        with trial.clock():
            results = await asyncio.gather(*(each.arun(halt_after=["end"]) for each in applications))
    return [state["count"] for _, _, state in results]
