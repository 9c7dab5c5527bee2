"""Workflows that between them show all that the inspector draws."""

import asyncio
import operator
import threading
from typing import Annotated, Literal, TypedDict

from pydantic import BaseModel, Field
from pydantic_ai.models.function import FunctionModel

from ratoon import END, Agent, Context, JoinNode, NodeOutput, RetryConfig, Workflow, node

may_finish = threading.Event()
"""While a test keeps this clear, the model dawdles halfway through its reply."""
may_finish.set()


async def reply(messages, info):
    for word in ["The ", "clause ", "is ", "fair, "]:
        await asyncio.sleep(0.04)
        yield word
    while not may_finish.is_set():
        await asyncio.sleep(0.05)
        yield "…"
    yield "but it needs a cap on liability."


class Contract(BaseModel):
    title: str
    clauses: list[str] = Field(description="Each gets a review of its own.")
    law: Literal["Irish", "German"] = "Irish"
    value: int | None = None


class Review(TypedDict, total=False):
    title: str
    risks: Annotated[list[str], operator.add]


reviewer = Agent(
    "reviewer", "Review this clause of {title}.", model=FunctionModel(stream_function=reply, model_name="demo")
)


async def intake(ctx: Context, node_input: Contract):
    await asyncio.sleep(0.05)
    ctx.state["title"] = node_input.title
    return node_input.clauses


@node(rerun_on_resume=True)
async def supervise(ctx: Context, node_input: list[str]):
    return await asyncio.gather(*(ctx.run_node(reviewer, clause) for clause in node_input))


@node(retry_config=RetryConfig(initial_delay=0.05, jitter=0))
async def registry(ctx: Context):
    await asyncio.sleep(0.04)
    if ctx.attempt_count == 1:
        raise ConnectionError("The registry is busy.")
    return "active"


async def sanctions(ctx: Context):
    await asyncio.sleep(0.15)
    ctx.state["risks"] = ["No cap on liability"]
    return "clear"


@node(rerun_on_resume=True)
async def sign_off(ctx: Context, node_input: dict, title: str):
    payload = {"contract": title, "screening": node_input["screening"], "notes": node_input["supervise"]}
    if await ctx.ask("Send this review to the client?", payload=payload, response_schema=bool):
        ctx.route = "approved"
        return title
    return NodeOutput().with_goto("escalate")


def send(node_input: str):
    return f"Sent the review of {node_input}."


def escalate():
    return "Escalated."


screening = Workflow("screening", [("START", registry, sanctions)])
review = Workflow(
    "review",
    [
        ("START", intake, (supervise, screening), JoinNode(name="collect"), sign_off),
        (sign_off, {"approved": send}),
        (send, END),
    ],
    nodes=[escalate],
    state_schema=Review,
)


async def square(node_input: int):
    return node_input**2


@node(rerun_on_resume=True)
async def squares(ctx: Context, node_input: int):
    return sum(await asyncio.gather(*(ctx.run_node(square, n) for n in range(node_input))))


class Refund(BaseModel):
    amount: int = Field(gt=0)
    reason: str = "goodwill"


@node(rerun_on_resume=True)
async def refund(ctx: Context, node_input: str):
    return await ctx.ask(node_input, payload={node_input: [node_input]}, response_schema=Refund)


tried = set()


def deliver(ctx: Context):
    if ctx.thread_id not in tried:
        tried.add(ctx.thread_id)
        raise TimeoutError("The printer did not answer.")
    return "Delivered."


WORKFLOWS = [review, Workflow("wide", [("START", squares)]), refund, Workflow("delivery", [("START", deliver)])]
