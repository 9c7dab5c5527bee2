"""The workflows whose threads are in store.db. They stand for a user's code, so they stay as they are."""

import operator
from decimal import Decimal
from typing import Annotated, TypedDict

from pydantic import BaseModel

from ratoon import END, Agent, Context, Event, FunctionTool, Workflow, node

KEY = "0123456789abcdef" * 4
SCAN = bytes(range(256)) * 100
ROUNDS = 40
ran = []
carrier = {"up": False}


class Order(BaseModel):
    price: Decimal
    scan: bytes


def release(node_input: str):
    ran.append(f"release {node_input}")


@node(undo=release)
def reserve(ctx: Context, node_input: Order) -> str:
    ran.append("reserve")
    ctx.state["user:orders"] = ctx.state.get("user:orders", 0) + 1
    return f"seat for {node_input.price}"


def ship(node_input: str) -> str:
    if not carrier["up"]:
        raise ConnectionError("The carrier is down.")
    return f"shipped {node_input}"


@node(rerun_on_resume=True)
async def sell(ctx: Context, node_input: Order):
    seat = await ctx.run_node(reserve, node_input)
    if node_input.price > 100:
        await ctx.ask("Sell it?", payload=node_input, to="managers")
        await ctx.ask("Is the address right?")
    return await ctx.run_node(ship, seat), node_input.scan


shop = Workflow("shop", [("START", sell)])


class Watched(TypedDict):
    seen: Annotated[list[int], operator.add]


@node(rerun_on_resume=True)
async def look(ctx: Context):
    value = await ctx.ask("What do you see?")
    ctx.state["app:last"] = value
    return Event(state={"seen": [value]}, route=value < ROUNDS)


watch = Workflow("watch", [("START", look, {True: look, False: END})], state_schema=Watched)


def refund(amount: int) -> str:
    """Pays money back."""
    ran.append(f"refund {amount}")
    return "paid"


clerk = Agent("clerk", "Help {user:name}.", tools=[FunctionTool(refund, require_confirmation=True, to="managers")])
