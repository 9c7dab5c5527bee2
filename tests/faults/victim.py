"""The workflow that the faults strike. Each call notes in a file that it ran, where no fault can take that back."""

import asyncio
import json
import operator
import os
import time
from typing import Annotated, TypedDict

from ratoon import Event, JoinNode, ThreadNotFound, Workflow, node

LANES = "abc"
CALLS = 16
"""How many calls of one thread make a note."""
_BULK = "." * 3000
"""Results of some size, so that a thread spans many pages of the store."""


class State(TypedDict, total=False):
    log: Annotated[list[str], operator.add]


def note(*fact):
    with open(os.environ["FAULT_NOTES"], "a") as notes:
        notes.write(json.dumps(fact) + "\n")


def did(ctx, what):
    note("ran", ctx.node_path, ctx.idempotency_key)
    ctx.state["log"] = [what]


def plan(ctx, node_input):
    did(ctx, "plan")
    time.sleep(0.001)
    return node_input


async def step(ctx, node_input):
    note("ran", ctx.node_path, ctx.idempotency_key)
    await asyncio.sleep(os.urandom(1)[0] / 100_000)  # Lanes overtake each other differently in each process.
    return node_input[0] + "+" + node_input[1:] + _BULK


@node(rerun_on_resume=True)
async def lanes(ctx, node_input):
    async def lane(text):
        for _ in range(3):
            text = await ctx.run_node(step, text)
        return text.rstrip(".")

    return Event(output=await asyncio.gather(*map(lane, node_input)), state={"log": ["lanes"]})


async def count(ctx, node_input):
    did(ctx, "count")
    return len(node_input)


def double(ctx, node_input):
    did(ctx, "double")
    return node_input * 2


@node(rerun_on_resume=True)
async def approve(ctx, node_input):
    word = await ctx.ask("Which word?", payload=node_input, response_schema=str)
    sent = await asyncio.gather(*(ctx.run_node(step, lane + word) for lane in LANES))
    return node_input | {"sent": [each.rstrip(".") for each in sent]}


def close(ctx, node_input):
    did(ctx, "close")
    return node_input


inner = Workflow("inner", [("START", count, double)])
workflow = Workflow("order", [("START", plan, (lanes, inner), JoinNode("both"), approve, close)], state_schema=State)


def expected(word="yes"):
    output = {"lanes": ["a+++", "b+++", "c+++"], "inner": 6, "sent": [f"{lane}+{word}" for lane in LANES]}
    return [output, {"log": ["plan", "lanes", "count", "double", "close"]}]


async def _heard(events):
    async for event in events:
        if event.kind == "output":
            note("heard", event.path)
    return event.data


async def to_the_question(runner, thread_id):
    try:
        return await _heard(runner.stream_resume(thread_id))
    except ThreadNotFound:
        return await _heard(runner.stream(LANES, thread_id=thread_id))


async def to_the_end(runner, thread_id, word="yes"):
    """From wherever the thread stands."""
    result = await to_the_question(runner, thread_id)
    if result.status == "paused":
        result = await _heard(runner.stream_resume(thread_id, {result.questions[0].id: word}))
    return [result.output, result.state]


def to_the_end_sync(runner, thread_id):
    try:
        result = runner.resume_sync(thread_id)
    except ThreadNotFound:
        result = runner.run_sync(LANES, thread_id=thread_id)
    if result.status == "paused":
        result = runner.resume_sync(thread_id, {result.questions[0].id: "yes"})
    return [result.output, result.state]
