"""Workflows that go wrong, wait or branch, each in one way."""

import asyncio
import operator
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field, SecretStr
from pydantic_ai.exceptions import ToolFailed

from ratoon import END, Agent, Context, NodeFailed, NodeOutput, RetryConfig, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall

world = {"is_down": True, "price": 1}


class Order(BaseModel):
    city: str = "Cork"
    items: Annotated[list[str], operator.add] = []
    api_key: str = Field("key-1234", exclude=True)
    password: SecretStr = SecretStr("open-sesame")


def pick(ctx: Context):
    ctx.state["items"] = ["kettle"]
    ctx.state["city"] = "Galway"


def quote(ctx: Context, city: str, items: list[str], api_key: str, password: SecretStr):
    ctx.state["items"] = ["box"]
    ctx.state["city"] = city.upper()
    ctx.route = "far" if city == "Galway" else "near"


def ship(city: str, items: list[str]):
    return f"{'+'.join(items)} to {city}"


order = Workflow("order", [("START", pick, quote), (quote, {"far": ship, "near": ship})], state_schema=Order)


@node(retry_config=RetryConfig(max_attempts=2, initial_delay=0), on_error=lambda: "from the cache")
def fetch(ctx: Context):
    raise ConnectionError(f"Down at attempt {ctx.attempt_count}.")


def charge():
    if world["is_down"]:
        raise ConnectionError("The bank is down.")
    return "paid"


def notify():
    raise OSError("No mail today.")


@node(rerun_on_resume=True)
async def pay(ctx: Context):
    try:
        return await ctx.run_node(charge)
    except NodeFailed:
        with suppress(NodeFailed):
            await ctx.run_node(notify)
        await ctx.now()
        raise


def price(node_input: int):
    return node_input


@node(rerun_on_resume=True)
async def drift(ctx: Context):
    paid = await ctx.run_node(price, world["price"])
    await ctx.ask("Go on?", response_schema=bool)
    return f"Paid {paid}."


def leave():
    return NodeOutput().with_goto("aside")


def aside():
    return "aside"


def inner_step():
    return NodeOutput().with_goto_parent("leave")


jumps = Workflow(
    "jumps",
    [("START", Workflow("inner", [("START", inner_step, END)]), leave, END), (aside, END)],
    nodes=[aside],
)


async def scan(node_input: int):
    return 1 / node_input


@node(rerun_on_resume=True)
async def scans(ctx: Context):
    await asyncio.gather(*(ctx.run_node(scan, n) for n in range(50)), return_exceptions=True)


@node(rerun_on_resume=True)
async def patient(ctx: Context):
    return await asyncio.gather(ctx.receive("paid"), ctx.sleep(86_400))


@node(rerun_on_resume=True)
async def echo(ctx: Context, node_input: str):
    return await ctx.ask("Which?") if node_input == "ask" else f"Said {node_input}."


def release(node_input: str):
    return f"released {node_input}"


@node(undo=release)
def reserve():
    return "seat 7"


def weather(city: str):
    return f"Rain in {city}."


def wipe():
    return "wiped"


def guard(ctx: Context, name: str, arguments: dict):
    if name == "wipe":
        raise ToolFailed("Nobody may wipe.")


def workflows():
    world.update(is_down=True, price=1)
    calls = [ToolCall("weather", {"city": "Cork"}), ToolCall("wipe"), ToolCall("teleport")]
    return [
        order,
        fetch,
        pay,
        drift,
        jumps,
        scans,
        patient,
        echo,
        Workflow("booking", [("START", reserve, charge)]),
        Agent("desk", model=ScriptedModel([calls, "It rains."]), tools=[weather, wipe], before_tool=guard),
        Agent("mute", "Be brief.", model=ScriptedModel([ValueError("No such model.")])),
    ]
