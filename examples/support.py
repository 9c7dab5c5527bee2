"""A support desk that remembers the conversation, looks up orders, and refunds one once you approve.

    export RATOON_MODEL=openai:gpt-5
    ratoon run examples/support.py "Where is order 1001?" --thread chat --state customer=c-1
    ratoon run examples/support.py "It came broken. Please refund it." --thread chat

The model must be able to call tools. The orders are samples, and a refund is only noted in the thread's state.
"""

from pydantic_ai import ToolFailed

from ratoon import Agent, Context, FunctionTool

ORDERS = {
    "c-1": {
        1001: {"item": "kettle", "price": "39.00", "status": "delivered"},
        1002: {"item": "teapot", "price": "24.50", "status": "in transit"},
    },
    "c-2": {2001: {"item": "grinder", "price": "89.00", "status": "delivered"}},
}


def lookup(ctx: Context, order: int) -> dict[str, str]:
    """Finds one of the customer's orders.

    Args:
        order: The order's number.
    """
    # The customer comes from state. As a parameter, it would be the model's to choose.
    found = ORDERS.get(ctx.state["customer"], {}).get(order)
    if found is None:
        raise ToolFailed(f"This customer has no order {order}.")
    return {**found, "status": "refunded"} if f"refund_{order}" in ctx.state else found


def refund(ctx: Context, order: int) -> str:
    """Pays back the full price of an order.

    Args:
        order: The order's number.
    """
    found = lookup(ctx, order)
    if found["status"] == "refunded":
        raise ToolFailed(f"Order {order} has been refunded already.")
    # Call your payment service here, with ctx.idempotency_key, so that a crash cannot make it pay twice.
    ctx.state[f"refund_{order}"] = found["price"]
    return f"Refunded {found['price']}."


desk = Agent(
    "desk",
    "You are a shop's support desk, talking to the customer {customer}. Look an order up before you speak of it. "
    "Refund only when the customer asks for it. Be brief.",
    tools=[lookup, FunctionTool(refund, require_confirmation=True)],
    mode="chat",
)
