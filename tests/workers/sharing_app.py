"""An app whose workers share limits, and serve several users."""

import asyncio
import time
from contextlib import asynccontextmanager

from fleet_app import note, only, passed
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent, Workflow, node


@asynccontextmanager
async def deps():
    note("opened")
    yield "the pool"
    note("closed")


@node(max_concurrency=2)
async def scarce(ctx, node_input):
    note("in", ctx.thread_id)
    await passed(node_input)
    await asyncio.sleep(0.05)
    note("out", ctx.thread_id)


@only
async def crowd(ctx, node_input):
    note("here", ctx.thread_id)
    await ctx.run_node(scarce, node_input)


@node(rate_limit=(2, 3600))
def rare(node_input):
    note("rare")


async def reply(messages, info):
    note("request")
    return ModelResponse([TextPart("Done.")])


writer = Agent("writer", "Write.", model=FunctionModel(reply), rate_limit=(2, 3600))


@only
async def paced(ctx, node_input):
    note("here", ctx.thread_id)
    await ctx.run_node(writer if node_input == "request" else rare, "Go.")


@node(rate_limit=10)
def often():
    return time.time()


@node(max_concurrency=1, rerun_on_resume=True)
async def left(ctx, node_input):
    return await cross(ctx, right) if node_input else "left"


@node(max_concurrency=1, rerun_on_resume=True)
async def right(ctx, node_input):
    return await cross(ctx, left) if node_input else "right"


async def cross(ctx, other):
    note("holding")
    await passed("cross")
    return await ctx.run_node(other, False)


lefts, rights, oftens = (Workflow(f"{each.name}s", [("START", each)]) for each in (left, right, often))


@node(queue="desk", rerun_on_resume=True)
async def approve(ctx, node_input):
    return [node_input, ctx.user, ctx.labels["plan"], ctx.deps, await ctx.ask("Refund?", to="managers")]


@only
async def refund(ctx, node_input):
    if node_input == "refund":
        return await ctx.run_node(approve, node_input)
    note("turn", node_input, ctx.user)
    return ctx.deps
