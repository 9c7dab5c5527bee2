"""The app whose threads are in store.db. Its names, inputs and questions must stay as they are."""

import asyncio
import datetime as dt
import operator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from ratoon import (
    Agent,
    CachePolicy,
    Event,
    FunctionTool,
    JoinNode,
    NodeFailed,
    RequestInput,
    RetryConfig,
    Workflow,
    node,
    register_type,
)

BEGAN = dt.datetime(2025, 1, 1, tzinfo=dt.UTC)
ran = []
"""The work that was really done in this process."""
outages = set()


class Size(Enum):
    SMALL = "s"


class Access(Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int


@dataclass(frozen=True)
class Parcel:
    size: Size
    to: Point


class Verdict(BaseModel):
    approved: bool
    note: str = ""


register_type(Fraction, lambda f: (f.numerator, f.denominator), lambda pair: Fraction(*pair))

VALUES = [
    [None, True, -1, 2**64 - 1, -(10**30), 0.5, float("nan"), "é\0\ud800", b"\xff", {"a": [1]}],
    [(1, "a"), {1}, frozenset({2}), {(1, 2): "pair"}],
    dt.datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    dt.time(1, 2, 3, 4, dt.timezone(dt.timedelta(hours=2), "East")),
    [dt.date(2025, 1, 31), dt.timedelta(1, 2, 3), Decimal("1.10"), UUID(int=7)],
    [Path("a/b"), PurePosixPath("c/d"), PureWindowsPath("e/f")],
    [Fraction(1, 3), Verdict(approved=True), Access.READ | Access.WRITE, Parcel(Size.SMALL, Point(1, 2))],
    AnyUrl("https://example.com/"),
]


@node(cache=CachePolicy())
async def price(node_input: int):
    ran.append(f"price {node_input}")
    return node_input * 10


@node(retry_config=RetryConfig(max_attempts=2))
async def charge(node_input):
    ran.append("charge")
    if "bank" in outages:
        raise ConnectionError("The bank is down.")
    return f"charged {node_input}"


async def discount():
    ran.append("discount")
    raise LookupError("No such coupon.")


async def sample():
    ran.append("sample")
    return VALUES


@node(rerun_on_resume=True)
async def review(ctx):
    prices = await asyncio.gather(ctx.run_node(price, 1), ctx.run_node(price, 2, run_id="second/é"))
    try:
        await ctx.run_node(discount)
    except NodeFailed as failed:
        prices.append(failed.caused_by(LookupError))
    ctx.emit("priced", prices)
    verdict = await ctx.ask("Send it?", payload=prices, response_schema=Verdict)
    return Event(output=[*prices, verdict.note], state={"log": ["reviewed"]})


async def sign():
    ran.append("sign")
    yield Event(state={"log": ["signing"]})
    yield RequestInput(message="Who signs?")


@node(rerun_on_resume=True)
async def remind(ctx):
    began = await ctx.now()
    await ctx.sleep(dt.timedelta(days=3))
    return began, await ctx.receive("note")


@node(rerun_on_resume=True)
async def keep(ctx, node_input):
    ctx.state["kept"] = VALUES
    return node_input, await ctx.run_node(sample), await ctx.ask("Done?", response_schema=bool)


async def hear(node_input):
    return Event(output=node_input, state={"log": [node_input]})


async def look_up(order: int):
    """Finds an order."""
    ran.append("look_up")
    return f"order {order} cost 40"


async def refund(amount: int):
    """Pays money back."""
    ran.append(f"refund {amount}")
    return "refunded"


class State(TypedDict):
    log: Annotated[list[str], operator.add]


approval = Workflow("approval", [("START", (review, sign), JoinNode(name="both"))], state_schema=State)
payment = Workflow("payment", [("START", price, charge)])
reminder = Workflow("reminder", [("START", remind)])
chat = Workflow("chat", [("START", hear)], state_schema=State)
clerk = Agent("clerk", "Help with orders.", tools=[look_up, FunctionTool(refund, require_confirmation=True)])
