"""The workloads of `shapes` on LangGraph, on its default settings, with `DeltaChannel` for the lists that grow."""

from itertools import pairwise
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt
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
