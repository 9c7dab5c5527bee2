"""Gives values that are too deep or too large at every place that takes one, in a process with little memory."""

import asyncio
import gc
import resource
from dataclasses import dataclass
from typing import Any

from ratoon import END, Event, LimitExceeded, RequestInput, Runner, Workflow, node


@dataclass
class Box:
    inner: Any


def nested(wrap, levels=100_000):
    value = None
    for _ in range(levels):
        value = wrap(value)
    return value


def excessive():
    cyclic = {}
    cyclic["self"] = [cyclic]
    yield "cyclic", [cyclic]
    yield "lists", nested(lambda inner: [inner])
    yield "dicts", [nested(lambda inner: {"k": inner})]
    yield "tuples", [nested(lambda inner: (inner,))]
    yield "objects", [nested(Box)]
    yield "doubling", nested(lambda inner: [inner, inner], 60)
    yield "a terabyte", ["x" * 2**20] * 2**20


def run(body, *arguments, **options):
    return Runner(node(body, name="body", rerun_on_resume=True), store="memory").run(*arguments, **options)


async def echo(node_input: list):
    return node_input


async def ask(ctx):
    return await ctx.ask("Which?", response_schema=list)


async def places(value):
    async def change_in_place(ctx):
        ctx.state["items"].append(value)

    async def change_and_call(ctx):
        ctx.state["items"].append(value)
        await ctx.run_node(echo, [])

    runner = Runner(node(ask, rerun_on_resume=True), store="memory")
    (question,) = (await runner.run(thread_id="t")).questions
    return {
        "input": lambda: run(echo, value),
        "given state": lambda: run(echo, [], state={"key": value}),
        "output": lambda: run(lambda: value),
        "written state": lambda: run(lambda: Event(state={"key": value})),
        "changed state": lambda: run(change_in_place, state={"items": []}),
        "changed state before a call": lambda: run(change_and_call, state={"items": []}),
        "a child's input": lambda: run(lambda ctx: ctx.run_node(echo, value)),
        "a child's mapping": lambda: run(lambda ctx: ctx.run_node(lambda key: None, {"key": value})),
        "payload": lambda: run(lambda ctx: ctx.ask("Go?", payload=value)),
        "a request's payload": lambda: run(lambda: RequestInput(message="Go?", payload=value)),
        "default": lambda: run(lambda ctx: ctx.ask("Go?", timeout=1, default=value)),
        "event": lambda: run(lambda ctx: ctx.emit("name", value)),
        "answer": lambda: runner.resume("t", {question.id: value}),
        "an answer's state": lambda: runner.resume("t", {question.id: []}, state={"key": value}),
        "message": lambda: runner.send("t", "topic", value),
    }


@node(rerun_on_resume=True)
async def descend(ctx):
    await ctx.run_node(descend)


async def spin():
    return Event(route="again")


async def expect_refusal(what, attempt):
    try:
        await attempt
        print(f"{what}: accepted")
    except LimitExceeded:
        print("refused")
    except Exception as error:
        print(f"{what}: {type(error).__name__}: {error!s:.200}")


async def main():
    await expect_refusal("calls", Runner(descend, store="memory").run())
    endless = Workflow("w", [("START", spin, {"again": spin, "never": END})])
    await expect_refusal("steps", Runner(endless, store="memory").run())
    for kind, value in excessive():
        for place, attempt in (await places(value)).items():
            await expect_refusal(f"{kind} as {place}", attempt())
            if len(value) > 2:  # The cap is for one refusal. Its error holds a few large lists until it is collected.
                gc.collect()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
    asyncio.run(main())
