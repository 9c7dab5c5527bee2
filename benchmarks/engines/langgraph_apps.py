"""The workloads of `shapes` on LangGraph, on its default settings, with `DeltaChannel` for the lists that grow."""

import operator
from itertools import pairwise
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from benchmarks import shapes
from benchmarks.engines.langgraph import STORES as STORES
from benchmarks.engines.langgraph import Count, cycle, extend, new_thread, saver_of, timed
from benchmarks.trial import Trial, text_of


class Message(BaseModel):
    speaker: str
    text: str


class Dicts(TypedDict):
    messages: Annotated[list[dict[str, str]], DeltaChannel(extend)]


class Models(TypedDict):
    messages: Annotated[list[Message], DeltaChannel(extend)]


class Total(Count):
    total: int


class Table(Total):
    rows: list[dict[str, Any]]


class Document(TypedDict):
    text: str


class Order(TypedDict):
    given: str
    number: int
    report: str


class Billing(Count):
    invoice: shapes.Invoice


class Inner(Count):
    """Without the log's reducer, or each level would add the whole log to its parent's again."""

    log: list[int]


class Log(Count):
    log: Annotated[list[int], operator.add]


class Scores(TypedDict):
    items: list[int]
    scores: Annotated[dict[str, int], operator.or_]


class Clerk(BaseChatModel):
    """A model that looks up one order in each turn."""

    @property
    def _llm_type(self) -> str:
        return "clerk"

    def bind_tools(self, tools: Any, **options: Any) -> "Clerk":
        return self

    def _generate(self, messages: list[BaseMessage], *others: Any, **options: Any) -> ChatResult:
        last, turn = messages[-1], (len(messages) - 1) // 4  # The first is the instruction.
        if isinstance(last, ToolMessage):
            reply = AIMessage(shapes.agent_reply(turn, last.content))
        else:
            reply = AIMessage("", tool_calls=[{"name": "lookup", "args": {"order": turn}, "id": f"call_{turn}"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages: list[BaseMessage], *others: Any, **options: Any) -> ChatResult:
        return self._generate(messages)  # The default would hop to a thread.


def chain(schema: type, steps: list[Any], saver: Any = None) -> Any:
    graph, names = StateGraph(schema), [f"n{i}" for i in range(len(steps))]
    for name, step in zip(names, steps, strict=True):
        graph.add_node(name, step)
    for edge in pairwise([START, *names]):
        graph.add_edge(*edge)
    return graph.compile(checkpointer=saver)


async def conversation(trial: Trial, schema: type, kind: type) -> list[dict[str, str]]:
    async def step(state: Any) -> Any:
        return {"messages": [trial.work(kind(**shapes.message(len(state["messages"]))))]}

    async def route(state: Any) -> str:
        return "step" if len(state["messages"]) < trial.calls else END

    graph = StateGraph(schema).add_node("step", step).add_edge(START, "step").add_conditional_edges("step", route)
    async with saver_of(trial) as saver:
        result = await timed(trial, graph.compile(checkpointer=saver), {"messages": []})
    return [dict(each) for each in result["messages"]]


async def messages(trial: Trial) -> list[dict[str, str]]:
    return await conversation(trial, Dicts, dict)


async def models(trial: Trial) -> list[dict[str, str]]:
    return await conversation(trial, Models, Message)


async def rows(trial: Trial) -> int:
    async def step(state: Table) -> Total:
        row = trial.work(state["rows"][shapes.row_number(state["count"])])
        return {"count": state["count"] + 1, "total": state["total"] + row["id"]}

    async with saver_of(trial) as saver:
        state = {"rows": shapes.table(), "count": 0, "total": 0}
        return (await timed(trial, cycle(Table, step, trial.calls, saver), state))["total"]


async def rounds(trial: Trial) -> int:
    async def review(state: Total) -> Total:
        answer = trial.work(interrupt(f"Round {state['count']}?"))
        return {"count": state["count"] + 1, "total": state["total"] + answer}

    async with saver_of(trial) as saver:
        graph, thread = cycle(Total, review, trial.calls, saver), new_thread(trial)
        with trial.clock():
            result = await graph.ainvoke({"count": 0, "total": 0}, thread)
            for number in range(trial.calls):
                result = await graph.ainvoke(Command(resume=number), thread)
    return result["total"]


async def document(trial: Trial) -> bool:
    async def step(state: Document) -> Document:
        return {"text": trial.work(state["text"])}

    text = text_of(shapes.TEXT_BYTES)
    async with saver_of(trial) as saver:
        return (await timed(trial, chain(Document, [step] * trial.calls, saver), {"text": text}))["text"] == text


async def agent(trial: Trial) -> list[str]:
    async def lookup(order: int) -> str:
        """Finds an order."""
        return trial.work(shapes.order_status(order))

    async with saver_of(trial) as saver:
        clerk = create_agent(Clerk(), [lookup], system_prompt="Help with orders.", checkpointer=saver)
        thread, replies = new_thread(trial), []
        with trial.clock():
            for i in range(trial.calls):
                result = await clerk.ainvoke({"messages": [("user", f"Where is order {i}?")]}, thread)
                replies.append(result["messages"][-1].content)
    return replies


async def threads(trial: Trial) -> list[str]:
    async def parse(state: Order) -> Any:
        return {"number": trial.work(int(state["given"]))}

    async def price(state: Order) -> Any:
        return {"number": state["number"] * 2}

    async def report(state: Order) -> Any:
        return {"report": f"total {state['number']}"}

    async with saver_of(trial) as saver:
        graph = chain(Order, [parse, price, report], saver)
        with trial.clock():
            return [(await graph.ainvoke({"given": str(i)}, new_thread(trial)))["report"] for i in range(trial.calls)]


async def invoices(trial: Trial) -> shapes.Invoice:
    async def step(state: Billing) -> Billing:
        return {"invoice": trial.work(shapes.charged(state["invoice"])), "count": state["count"] + 1}

    async with saver_of(trial) as saver:
        state = {"invoice": shapes.invoice(), "count": 0}
        return (await timed(trial, cycle(Billing, step, trial.calls, saver), state))["invoice"]


async def form(trial: Trial) -> list[int]:
    def filler(number: int) -> Any:
        async def fill(state: Any) -> Any:
            return {keys[number + 1]: trial.work(state[keys[number]] + 1)}

        return fill

    keys = [f"key{i}" for i in range(trial.calls + 1)]
    async with saver_of(trial) as saver:
        graph = chain(TypedDict("Form", dict.fromkeys(keys, int)), list(map(filler, range(trial.calls))), saver)
        result = await timed(trial, graph, dict.fromkeys(keys, 0))
    return [result[key] for key in keys]


async def nested(trial: Trial) -> list[int]:
    async def note(state: Count) -> Any:
        return {"log": [trial.work(state["count"])]}

    async def advance(state: Count) -> Count:
        return {"count": state["count"] + 1}

    async def route(state: Count) -> str:
        return "inner" if state["count"] < trial.calls else END

    inner: Any = note
    for _ in range(3):
        inner = chain(Inner, [inner])
    graph = StateGraph(Log).add_sequence([("inner", inner), advance]).add_edge(START, "inner")
    async with saver_of(trial) as saver:
        compiled = graph.add_conditional_edges("advance", route).compile(checkpointer=saver)
        thread = new_thread(trial) | {"recursion_limit": 2 * trial.calls + 10}
        return (await timed(trial, compiled, {"count": 0}, thread))["log"]


async def tokens(trial: Trial) -> list[str]:
    async def step(state: Count) -> Count:
        write = get_stream_writer()
        for word in shapes.WORDS:
            write(word)
        return {"count": trial.work(state["count"] + 1)}

    async with saver_of(trial) as saver:
        graph = cycle(Count, step, trial.calls, saver)
        with trial.clock():
            return [word async for word in graph.astream({"count": 0}, new_thread(trial), stream_mode="custom")]


async def scores(trial: Trial) -> dict[str, int]:
    async def spread(state: Scores) -> list[Send]:
        return [Send("score", item) for item in state["items"]]

    async def score(item: int) -> Any:
        return {"scores": {f"item {item}": trial.work(item * 2)}}

    graph = StateGraph(Scores).add_node(score).add_conditional_edges(START, spread)
    async with saver_of(trial) as saver:
        return (await timed(trial, graph.compile(checkpointer=saver), {"items": list(range(trial.calls))}))["scores"]
