"""The workloads of `shapes` on ratoon, on its default settings."""

import asyncio
import operator
import socket
from typing import Annotated, Any, TypedDict

import uvicorn
from pydantic import BaseModel
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks import shapes
from benchmarks.engines.ratoon import STORES as STORES
from benchmarks.engines.ratoon import cycle, runner_of, timed
from benchmarks.http import TOKEN, Client
from benchmarks.trial import Trial, check, text_of
from ratoon import END, Agent, Budget, Context, Event, History, Worker, Workflow, node
from ratoon.server import create_app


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


class Billing(TypedDict):
    invoice: shapes.Invoice
    count: int


class Log(TypedDict):
    count: int
    log: Annotated[list[int], operator.add]


class Scores(TypedDict):
    scores: Annotated[dict[str, int], operator.or_]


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


async def desk(trial: Trial) -> list[str]:
    """Every feature of a chat at once. In each turn one agent hands over to the other, which looks an order up."""
    card, turn = "4111-1111", 0

    async def lookup(order: int) -> str:
        """Finds an order."""
        return trial.work(shapes.order_status(order))

    async def answer(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        last = messages[-1].parts[-1]
        if not info.function_tools:
            part = TextPart("The customer has asked about orders.")  # A summary of older turns.
        elif not isinstance(last, ToolReturnPart):
            check("The photo", last.content[1].data, shapes.photo(turn))
            part = ToolCallPart("transfer_to_agent", {"agent_name": "triage" if turn % 2 else "orders"}, f"to_{turn}")
        elif last.tool_name != "lookup":
            part = ToolCallPart("lookup", {"order": turn}, f"call_{turn}")
        else:
            part = TextPart(f"{last.content} {card}")
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def look(*_: Any) -> None:
        """Allows everything."""

    async def redact(ctx: Context, reply: ModelResponse) -> str | None:
        return reply.text.replace(card, "[card]") if reply.text else None

    options = {"model": FunctionModel(answer), "tools": [lookup], "history": History(max_tokens=20_000)}
    options |= {"before_model": look, "after_model": redact, "before_tool": look, "after_tool": look}
    triage = Agent("triage", "Sort.", sub_agents=[Agent("orders", "Help with orders.", **options)], **options)
    replies = []
    async with runner_of(trial, triage, budget=Budget(tokens=10**9, requests=10**9)) as runner:
        with trial.clock():
            for turn in range(trial.calls):
                said = [f"Where is order {turn}?", BinaryContent(shapes.photo(turn), media_type="image/png")]
                replies.append((await runner.run(said, thread_id="chat")).output)
    return replies


def ordering(trial: Trial) -> Workflow:
    async def parse(node_input: str) -> int:
        return trial.work(int(node_input))

    async def price(node_input: int) -> int:
        return node_input * 2

    async def report(node_input: int) -> str:
        return f"total {node_input}"

    return Workflow("order", [("START", parse, price, report)])


async def threads(trial: Trial) -> list[str]:
    async with runner_of(trial, ordering(trial)) as runner:
        with trial.clock():
            return [(await runner.run(str(i))).output for i in range(trial.calls)]


async def invoices(trial: Trial) -> shapes.Invoice:
    async def step(invoice: shapes.Invoice, count: int) -> Event:
        update = {"invoice": trial.work(shapes.charged(invoice)), "count": count + 1}
        return Event(state=update, route=route(trial, count + 1))

    state = {"invoice": shapes.invoice(), "count": 0}
    return (await timed(trial, cycle(step, trial.calls, state_schema=Billing), state=state)).state["invoice"]


async def form(trial: Trial) -> list[int]:
    def filler(number: int) -> Any:
        async def fill(ctx: Context) -> None:
            ctx.state[keys[number + 1]] = trial.work(ctx.state[keys[number]] + 1)

        return node(fill, name=f"n{number}")

    keys = [f"key{i}" for i in range(trial.calls + 1)]
    edges, schema = [("START", *map(filler, range(trial.calls)))], TypedDict("Form", dict.fromkeys(keys, int))
    workflow = Workflow("form", edges, state_schema=schema, max_steps=trial.calls)
    result = await timed(trial, workflow, state=dict.fromkeys(keys, 0))
    return [result.state[key] for key in keys]


async def nested(trial: Trial) -> list[int]:
    async def note(count: int) -> Event:
        return Event(state={"log": [trial.work(count)]})

    async def advance(count: int) -> Event:
        return Event(state={"count": count + 1}, route=route(trial, count + 1))

    inner: Any = note
    for level in range(3):
        inner = Workflow(f"level{level}", [("START", inner)], state_schema=Log)
    edges = [("START", inner, advance, {"again": inner, "done": END})]
    workflow = Workflow("nested", edges, state_schema=Log, max_steps=2 * trial.calls)
    return (await timed(trial, workflow, state={"count": 0})).state["log"]


async def tokens(trial: Trial) -> list[str]:
    async def step(ctx: Context, count: int) -> Event:
        for word in shapes.WORDS:
            ctx.emit_token(word)
        return Event(state={"count": trial.work(count + 1)}, route=route(trial, count + 1))

    async with runner_of(trial, cycle(step, trial.calls)) as runner:
        with trial.clock():
            return [event.data async for event in runner.stream(state={"count": 0}) if event.kind == "token"]


async def scores(trial: Trial) -> dict[str, int]:
    @node(parallel_worker=True)
    async def score(node_input: int) -> Event:
        return Event(state={"scores": {f"item {node_input}": trial.work(node_input * 2)}})

    workflow = Workflow("scores", [("START", score)], state_schema=Scores)
    return (await timed(trial, workflow, list(range(trial.calls)))).state["scores"]


async def served(trial: Trial) -> list[int]:
    """The server and its client share this process."""

    async def reply(count: int = 0) -> Event:
        return Event(output=count + 1, state={"count": trial.work(count + 1)})

    app = create_app(Workflow("talk", [("START", reply)]), store=trial.location, token=TOKEN)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    # asyncio turns Nagle's delay off only on a socket that names its protocol.
    with socket.socket(proto=socket.IPPROTO_TCP) as listening:
        listening.bind(("127.0.0.1", 0))
        listening.listen()
        serving = asyncio.create_task(server.serve([listening]))
        client = await Client().open(listening.getsockname()[1])
        await client.call("/threads")
        with trial.clock():
            outputs = [(await client.run("talk", thread_id="long"))["output"] for _ in range(trial.calls)]
        client.writer.close()
        server.should_exit = True
        await serving
    return outputs


async def backlog(trial: Trial) -> list[str]:
    async with runner_of(trial, workflow := ordering(trial)) as runner:
        worker = Worker([workflow], store=runner.store)
        with trial.clock():
            ids = [await runner.submit(str(i)) for i in range(trial.calls)]
            working = asyncio.create_task(worker.run())
            outputs = [(await runner.wait(each)).output for each in ids]
        worker.stop()
        await working
    return outputs
