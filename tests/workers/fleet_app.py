"""What the tests' workers run. Nodes note their runs in a file, and wait for other files to appear."""

import asyncio
import operator
import os
import signal
from pathlib import Path
from typing import Annotated, TypedDict

from ratoon import Event, RetryConfig, Workflow, node


def note(*words):
    with Path(os.environ["FLEET_FOLDER"], "notes").open("a") as file:
        file.write(" ".join(map(str, [*words, os.getpid()])) + "\n")


def is_open(gate):
    return Path(os.environ["FLEET_FOLDER"], gate).exists()


async def passed(gate):
    while not is_open(gate):
        await asyncio.sleep(0.02)


def only(function):
    return Workflow(function.__name__, [("START", node(function, rerun_on_resume=True))])


@only
def double(node_input: int):
    return 2 * node_input


@only
async def talk(ctx, node_input):
    answer = await ctx.ask("Go?", response_schema=bool)
    message = await ctx.receive("news")
    await ctx.sleep(node_input or 0)
    return [answer, message]


@only
async def listen(ctx, node_input: int):
    return [await ctx.receive("news") for _ in range(node_input)]


def first(ctx):
    note("first", ctx.thread_id)


async def held(ctx):
    note("held", ctx.thread_id)
    await passed("gate")


def last(ctx):
    note("last", ctx.thread_id)
    return "done"


steps = Workflow("steps", [("START", first, held, last)])


@only
async def poison():
    await passed("poison")
    await asyncio.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


class Log(TypedDict):
    log: Annotated[list, operator.add]


@node(queue="gpu")
async def heavy(ctx, node_input: int):
    note("heavy", node_input)
    await passed("gate")
    ctx.state["log"] = [node_input]
    ctx.state["log"] = [-node_input]
    return [ctx.node_path, ctx.thread_id]


@node(rerun_on_resume=True)
async def fan(ctx, node_input: int):
    return await asyncio.gather(*(ctx.run_node(heavy, n + 1) for n in range(node_input)))


spread = Workflow("spread", [("START", fan)], state_schema=Log)


@node(queue="gpu")
def judge(node_input: int, limit: int):
    note("judge")
    return Event(output=node_input, route="big" if node_input > limit else "small", state={"judged": True})


def big(node_input, judged):
    return ["big", node_input, judged]


def small():
    return "small"


routed = Workflow("routed", [("START", judge, {"big": big, "small": small})])


@node(queue="gpu", parallel_worker=True)
async def square(node_input: int):
    note("square", node_input)
    await passed("gate")
    return node_input**2


mapped = Workflow("mapped", [("START", square)])


@node(queue="gpu", retry_config=RetryConfig(max_attempts=2, initial_delay=0.01))
def brittle(node_input: int):
    note("brittle", node_input)
    if node_input and not is_open("mended"):
        raise ValueError("broken")
    return node_input


@only
async def fragile(ctx, node_input: int):
    fine = await ctx.run_node(brittle, 0)
    return [fine, *await asyncio.gather(*(ctx.run_node(brittle, n + 1) for n in range(node_input)))]


@node(queue="gpu", rerun_on_resume=True)
async def middle(ctx):
    await ctx.run_node(first)
    return await ctx.run_node(fan, 1)


@only
async def nested(ctx):
    return await ctx.run_node(middle)


@only
async def impatient(ctx):
    async def fail():
        await passed("fail")
        if not is_open("mended"):
            raise ValueError("broken")

    return (await asyncio.gather(ctx.run_node(middle), ctx.run_node(fail)))[0]


async def work(ctx, node_input: int):
    """Every run gives another token, so the ledger shows which one was recorded."""
    note("work", ctx.thread_id, node_input, token := os.urandom(6).hex())
    if ctx.thread_id == "t0":  # So that at least one blow meets a call in flight.
        await passed("struck")
    await asyncio.sleep(0.05)
    return token


far_work = node(work, name="far_work", queue="gpu")


def witness(ctx, node_input):
    """It runs only once the calls that gave these tokens are recorded."""
    note("witness", ctx.thread_id, *node_input)


@only
async def ordeal(ctx):
    tokens = [await ctx.run_node(work, 0)]
    await ctx.run_node(witness, tokens)
    tokens += await asyncio.gather(ctx.run_node(work, 1), ctx.run_node(work, 2), ctx.run_node(far_work, 3))
    await ctx.run_node(witness, tokens)
    await ctx.sleep(1.2)
    message = await ctx.receive("news")
    return [message, *tokens, await ctx.run_node(work, 4)]
