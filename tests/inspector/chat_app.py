"""A team that chats, with a tool that needs nobody's leave, one that needs the user's, and one for managers."""

from ratoon import Agent, FunctionTool


def find_order(number: int) -> dict:
    return {"number": number, "item": "kettle"}


def refund(number: int) -> str:
    return f"Refunded order {number}."


def write_off(number: int) -> str:
    return f"Wrote off order {number}."


billing = Agent(
    "billing",
    "Handle payments.",
    tools=[
        FunctionTool(refund, require_confirmation=True),
        FunctionTool(write_off, require_confirmation=True, to="managers"),
    ],
)
support = Agent("support", "Help the customer.", tools=[find_order], sub_agents=[billing])
