"""A shop's help desk for many customers at once. A large refund waits for a manager.

    python examples/shop.py   # needs ratoon[server], and prints a key for each of ann, bob and the manager mia
    curl -H "Authorization: Bearer $KEY" --json '{"input": "refund kettle"}' 'http://127.0.0.1:8642/api/threads?wait=9'

It understands "call me NAME" and "refund ITEM", and needs no model. docs/how-to/many-users.md explains it.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request

from ratoon import Context, Event, Workflow, node
from ratoon.server import User, create_app

PEOPLE = [User("ann"), User("bob"), User("mia", roles=["managers"])]
KEYS = {secrets.token_urlsafe(16): person for person in PEOPLE}
NEEDS_A_MANAGER = 20


@dataclass
class Database:
    """It stands for yours."""

    orders: dict[tuple[str | None, str], int]
    """By customer and item, the dollars paid."""
    refunds: dict[str, int] = field(default_factory=dict)

    def refund(self, customer: str | None, item: str, key: str) -> int:
        if key not in self.refunds:
            self.refunds[key] = self.orders.pop((customer, item), 0)
        return self.refunds[key]


@asynccontextmanager
async def deps() -> AsyncIterator[Database]:
    yield Database({("ann", "kettle"): 39, ("ann", "mug"): 8, ("bob", "grinder"): 89})


def authenticate(request: Request) -> User | None:
    return KEYS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def understand(node_input: str) -> Event:
    for command in ("call me", "refund"):
        if node_input.startswith(f"{command} "):
            return Event(output=node_input.removeprefix(command).strip(), route=command)
    return Event(route="other")


def remember(ctx: Context, node_input: str) -> str:
    ctx.state["user:name"] = node_input
    return f"Hello, {node_input}."


def greet(ctx: Context) -> str:
    return f"How can I help, {ctx.state.get('user:name', ctx.user)}?"


def price(ctx: Context[Database], node_input: str) -> int | None:
    return ctx.deps.orders.get((ctx.user, node_input))


def pay(ctx: Context[Database], node_input: str) -> int:
    return ctx.deps.refund(ctx.user, node_input, ctx.idempotency_key)


@node(rerun_on_resume=True)
async def refund(ctx: Context, node_input: str) -> str:
    if (dollars := await ctx.run_node(price, node_input)) is None:
        return f"You have no {node_input} to return."
    if dollars >= NEEDS_A_MANAGER and ctx.labels.get("plan") != "gold":
        case = {"customer": ctx.user, "item": node_input, "dollars": dollars}
        if not await ctx.ask("Refund this?", payload=case, response_schema=bool, to="managers"):
            return "Sorry, we cannot refund that."
    return f"We have refunded ${await ctx.run_node(pay, node_input)}."


desk = Workflow("desk", [("START", understand), (understand, {"call me": remember, "refund": refund, "other": greet})])


def shop(**options: Any) -> FastAPI:
    return create_app(desk, deps=deps, authenticate=authenticate, **options)


if __name__ == "__main__":
    app = shop()
    print(*(f"{person.id}: {key}" for key, person in KEYS.items()), f"admin: {app.state.token}", sep="\n", flush=True)
    uvicorn.run(app, port=8642, timeout_graceful_shutdown=5)
