"""Google ADK's `Workflow`. Its state has no reducers, so the chat writes the whole list each time."""

import asyncio
from typing import Any

from google.adk import Context, Event, Runner, Workflow
from google.adk.events import RequestInput
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.workflow import node
from google.genai import types

from benchmarks.trial import ANSWER, STEPS_PER_RUN, Trial, messages

STORES = ("memory", "sqlite")
GO = types.Part(text="go")


def runner_of(trial: Trial, workflow: Workflow, service: Any = None) -> Runner:
    service = service or (InMemorySessionService() if trial.store == "memory" else SqliteSessionService(trial.location))
    return Runner(node=workflow, app_name="benchmark", session_service=service)


async def new_session(runner: Runner, **state: Any) -> str:
    return (await runner.session_service.create_session(app_name="benchmark", user_id="user", state=state)).id


async def last_output(runner: Runner, session: str, part: types.Part = GO) -> Any:
    output = None
    message = types.Content(role="user", parts=[part])
    async for event in runner.run_async(user_id="user", session_id=session, new_message=message):
        output = event.output if event.output is not None else output
    return output


async def timed(trial: Trial, workflow: Workflow, **state: Any) -> Any:
    runner = runner_of(trial, workflow)
    session = await new_session(runner, **state)
    with trial.clock():
        return await last_output(runner, session)


def cycle(step: Any, key: str) -> Workflow:
    async def end(ctx: Context) -> Any:
        return ctx.state[key]

    step = node(step)
    return Workflow(name="cycle", edges=[("START", step), (step, {"again": step, "done": end})])


def counter(trial: Trial, steps: int) -> Workflow:
    async def step(count: int) -> Event:
        return Event(state={"count": trial.work(count + 1)}, route="again" if count + 1 < steps else "done")

    return cycle(step, "count")


def parent_of(trial: Trial, *, gathered: bool = False, asks: bool = False) -> Workflow:
    @node
    async def leaf(node_input: int) -> int:
        return trial.work(node_input)

    @node(rerun_on_resume=False)
    async def ask() -> Any:
        yield RequestInput(message="Go on?", interrupt_id="question")

    @node(rerun_on_resume=True)
    async def parent(ctx: Context) -> Any:
        if gathered:
            total = sum(await asyncio.gather(*(ctx.run_node(leaf, i) for i in range(trial.calls))))
        else:
            total = sum([await ctx.run_node(leaf, i) for i in range(trial.calls)])
        return [total, await ctx.run_node(ask)] if asks else total

    return Workflow(name="family", edges=[("START", parent)])


async def loop(trial: Trial) -> int:
    return await timed(trial, counter(trial, trial.calls), count=0)


async def chat(trial: Trial) -> list[str]:
    texts = messages(trial.calls)

    async def step(ctx: Context, count: int) -> Event:
        update = {"count": trial.work(count + 1), "messages": [*ctx.state["messages"], texts[count]]}
        return Event(state=update, route="again" if count + 1 < trial.calls else "done")

    return await timed(trial, cycle(step, "messages"), count=0, messages=[])


async def children(trial: Trial) -> int:
    return await timed(trial, parent_of(trial))


async def fanout(trial: Trial) -> int:
    return await timed(trial, parent_of(trial, gathered=True))


async def resume(trial: Trial) -> list[Any]:
    workflow = parent_of(trial, asks=True)
    first = runner_of(trial, workflow)
    await last_output(first, session := await new_session(first))
    second = runner_of(trial, workflow, first.session_service if trial.store == "memory" else None)
    answer = types.FunctionResponse(id="question", name="adk_request_input", response={"result": ANSWER})
    with trial.clock():
        return await last_output(second, session, types.Part(function_response=answer))


async def runs(trial: Trial) -> list[int]:
    runner = runner_of(trial, counter(trial, STEPS_PER_RUN))
    sessions = [await new_session(runner, count=0) for _ in range(trial.calls // STEPS_PER_RUN)]
    with trial.clock():
        return await asyncio.gather(*(last_output(runner, session) for session in sessions))
