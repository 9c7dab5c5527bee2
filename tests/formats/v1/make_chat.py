"""How chat.db was made, by ratoon 0.1.0. It stands for users' stores, so it is never made again."""

import asyncio
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from ratoon import Agent, FunctionTool, Runner
from ratoon.testing import ScriptedModel, ToolCall

STORE = Path(__file__).with_name("chat.db")
if STORE.exists():
    sys.exit("chat.db exists. A new format gets a folder of its own.")


async def look_up(order: int):
    return f"order {order} cost 40"


async def refund(amount: int):
    return "refunded"


async def make():
    replies = [reply for order in range(8) for reply in (ToolCall("look_up", {"order": order}), "It cost 40.")]
    model = ScriptedModel([*replies, ToolCall("refund", {"amount": 40})])
    clerk = Agent("clerk", "Help.", tools=[look_up, FunctionTool(refund, require_confirmation=True)], mode="chat")
    async with Runner(clerk, store=STORE, model=model) as runner:
        for order in range(8):
            await runner.run(f"What did order {order} cost?", thread_id="chat")
        await runner.run("Refund it.", thread_id="chat")


asyncio.run(make())
with closing(sqlite3.connect(STORE)) as db:
    db.execute("VACUUM")
STORE.with_name("chat.db-owners").rmdir()
