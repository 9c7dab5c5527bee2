"""A support desk. Triage answers questions about orders, and hands refunds to a specialist, whom you supervise.

    export RATOON_MODEL=openai:gpt-5
    ratoon run examples/support.py "Where is order 1001?" --thread chat --state customer=c-1
    ratoon run examples/support.py "It came like this. Please refund it." --attach kettle.jpg --thread chat

A refund waits for your answer, which is `yes`, `no`, or one of these:

    {"approved": true, "arguments": {"order": 1001, "dollars": 20}}
    {"approved": false, "reason": "Offer a new one first."}

The model must be able to call tools. The orders are samples, and a refund is only noted in the thread's state.
"""

import re
from typing import Any

from pydantic import PositiveInt
from pydantic_ai import ModelResponse, TextPart, ToolFailed

from ratoon import Agent, Context, FunctionTool

ORDERS = {
    "c-1": {
        1001: {"item": "kettle", "dollars": 39, "status": "delivered"},
        1002: {"item": "teapot", "dollars": 24, "status": "in transit"},
    },
    "c-2": {2001: {"item": "grinder", "dollars": 89, "status": "delivered"}},
}
CARD_NUMBER = re.compile(r"\d(?:[ -]?\d){12,18}")


def lookup(ctx: Context, order: int) -> dict[str, Any]:
    """Finds one of the customer's orders by its number."""
    # The customer comes from state. As a parameter, it would be the model's to choose.
    found = ORDERS.get(ctx.state["customer"], {}).get(order)
    if found is None:
        raise ToolFailed(f"This customer has no order {order}.")
    return {**found, "refunded": ctx.state.get(f"refunded_{order}", 0)}


def refund(ctx: Context, order: int, dollars: PositiveInt) -> str:
    """Pays back all or part of an order's price."""
    found = lookup(ctx, order)
    if dollars > (left := found["dollars"] - found["refunded"]):
        raise ToolFailed(f"Only ${left} of order {order} is left to refund.")
    # Call your payment service here, with ctx.idempotency_key, so that a crash cannot make it pay twice.
    ctx.state[f"refunded_{order}"] = found["refunded"] + dollars
    return f"Refunded ${dollars}."


def hide_card_numbers(ctx: Context, reply: ModelResponse) -> None:
    """A guard. It sees each reply before the customer does, and before the reply is stored."""
    for part in reply.parts:
        if isinstance(part, TextPart):
            part.content = CARD_NUMBER.sub("[card number]", part.content)


refunds = Agent(
    "refunds",
    "You settle refunds for the customer {customer}. Look the order up first. Hand anything else back. Be brief.",
    description="Refunds for orders that are broken, wrong or late.",
    tools=[lookup, FunctionTool(refund, require_confirmation=True)],
    after_model=hide_card_numbers,
)

desk = Agent(
    "desk",
    "You are a shop's support desk, talking to the customer {customer}. Look an order up before you speak of it. "
    "Be brief.",
    tools=[lookup],
    sub_agents=[refunds],
    after_model=hide_card_numbers,
)
