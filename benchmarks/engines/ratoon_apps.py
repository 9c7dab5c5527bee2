"""The workloads of `shapes` on ratoon, on its default settings."""

import operator
from typing import Annotated, Any, TypedDict

from pydantic import BaseModel
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks import shapes
from benchmarks.engines.ratoon import STORES as STORES
from benchmarks.engines.ratoon import cycle, runner_of, timed
from benchmarks.trial import Trial, text_of
from ratoon import Agent, Context, Event, Workflow, node


class Message(BaseModel):
    speaker: str
    text: str


class Dicts(TypedDict):
    messages: Annotated[list[dict[str, str]], operator.add]


class Models(TypedDict):
    messages: Annotated[list[Message], operator.add]


class Table(TypedDict):
    rows: list[dict[str, Any]]
    count: int
    total: int


def route(trial: Trial, done: int) -> str:
    return "again" if done < trial.calls else "done"


async def messages(trial: Trial) -> list[dict[str, str]]:
    async def step(messages: list[dict[str, str]]) -> Event:
        new = trial.work(shapes.message(len(messages)))
        return Event(state={"messages": [new]}, route=route(trial, len(messages) + 1))

    return (await timed(trial, cycle(step, trial.calls, state_schema=Dicts), state={"messages": []})).state["messages"]


async def models(trial: Trial) -> list[dict[str, str]]:
    async def step(messages: list[Message]) -> Event:
        new = trial.work(Message(**shapes.message(len(messages))))
        return Event(state={"messages": [new]}, route=route(trial, len(messages) + 1))

    result = await timed(trial, cycle(step, trial.calls, state_schema=Models), state={"messages": []})
    return [dict(each) for each in result.state["messages"]]


async def rows(trial: Trial) -> int:
    async def step(rows: list[dict[str, Any]], count: int, total: int) -> Event:
        row = trial.work(rows[shapes.row_number(count)])
        return Event(state={"count": count + 1, "total": total + row["id"]}, route=route(trial, count + 1))

    state = {"rows": shapes.table(), "count": 0, "total": 0}
    return (await timed(trial, cycle(step, trial.calls, state_schema=Table), state=state)).state["total"]


async def rounds(trial: Trial) -> int:
    @node(rerun_on_resume=True)
    async def review(ctx: Context, count: int, total: int) -> Event:
        answer = trial.work(await ctx.ask(f"Round {count}?"))
        return Event(state={"count": count + 1, "total": total + answer}, route=route(trial, count + 1))

    async with runner_of(trial, cycle(review, trial.calls)) as runner:
        with trial.clock():
            result = await runner.run(state={"count": 0, "total": 0})
            for number in range(trial.calls):
                result = await runner.resume(result.thread_id, {result.questions[0].id: number})
    return result.state["total"]


async def document(trial: Trial) -> bool:
    async def step(node_input: str) -> str:
        return trial.work(node_input)

    text, steps = text_of(shapes.TEXT_BYTES), [node(step, name=f"n{i}") for i in range(trial.calls)]
    return (await timed(trial, Workflow("chain", [("START", *steps)], max_steps=trial.calls), text)).output == text


async def agent(trial: Trial) -> list[str]:
    async def lookup(order: int) -> str:
        """Finds an order."""
        return trial.work(shapes.order_status(order))

    async def answer(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        last, turn = messages[-1].parts[-1], len(messages) // 4
        if isinstance(last, ToolReturnPart):
            part = TextPart(shapes.agent_reply(turn, last.content))
        else:
            part = ToolCallPart("lookup", {"order": turn}, f"call_{turn}")
        # Without a usage, FunctionModel counts the words of the whole history.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    clerk = Agent("clerk", "Help with orders.", model=FunctionModel(answer), tools=[lookup], mode="chat")
    async with runner_of(trial, clerk) as runner:
        with trial.clock():
            return [(await runner.run(f"Where is order {i}?", thread_id="chat")).output for i in range(trial.calls)]


async def threads(trial: Trial) -> list[str]:
    async def parse(node_input: str) -> int:
        return trial.work(int(node_input))

    async def price(node_input: int) -> int:
        return node_input * 2

    async def report(node_input: int) -> str:
        return f"total {node_input}"

    async with runner_of(trial, Workflow("order", [("START", parse, price, report)])) as runner:
        with trial.clock():
            return [(await runner.run(str(i))).output for i in range(trial.calls)]
