"""How store.db was made, by ratoon 0.1.0. It stands for users' stores, so it is never made again."""

import os
import sqlite3
import sys
from contextlib import closing, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ratoon import NodeFailed, Runner
from ratoon.client.blocking import block_on
from ratoon.testing import Clock, ScriptedModel, ToolCall

os.chdir(Path(__file__).parent)
STORE = Path("store.db")
if STORE.exists():
    sys.exit("store.db exists. A new format gets a folder of its own.")

# Under a relative name, since a failure's traceback is stored with the names of its files.
app = sys.modules["format1_app"] = ModuleType("format1_app")
SourceFileLoader(app.__name__, "format1_app.py").exec_module(app)


def runner(workflow, **options):
    return Runner(workflow, store=STORE, clock=Clock(app.BEGAN), **options)


async def make():
    async with runner(app.approval) as approval:
        await approval.run(thread_id="paused")
        paused = await approval.run(thread_id="answered")
        answers = {"Send it?": {"approved": True, "note": "early"}, "Who signs?": "sales"}
        await approval.answer("answered", {each.id: answers[each.message] for each in paused.questions})
    async with runner(app.payment) as payment:
        await payment.run(3, thread_id="completed", request_id="order 3")
        app.outages.add("bank")
        with suppress(NodeFailed):
            await payment.run(4, thread_id="failed")
    async with runner(app.reminder) as reminder:
        await reminder.run(thread_id="sleeping")
        await reminder.send("sleeping", "note", ("unused", 1))
        await reminder.run(thread_id="cancelled")
        await reminder.cancel("cancelled")
    async with runner(app.chat) as chat:
        for turn in range(1, 9):
            await chat.run(f"turn {turn}", thread_id="chat é")
    async with runner(app.keep) as keep:
        await keep.run(app.VALUES, thread_id="values")
    model = ScriptedModel([ToolCall("look_up", {"order": 7}), ToolCall("refund", {"amount": 40})])
    async with runner(app.clerk, model=model) as clerk:
        await clerk.run("Refund order 7.", thread_id="agent")


block_on(make())
with closing(sqlite3.connect(STORE)) as db:
    db.execute("VACUUM")
Path("store.db-owners").rmdir()
