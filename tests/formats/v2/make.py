"""How the two stores were made, by ratoon 0.2.0. They stand for users' stores, so they are never made again."""

import asyncio
import os
import sqlite3
import sys
from contextlib import closing, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from ratoon import NodeFailed, Runner
from ratoon.testing import ScriptedModel, ToolCall

os.chdir(Path(__file__).parent)
if Path("store.db").exists():
    sys.exit("store.db exists. A new format gets a folder of its own.")

# Under a relative name, since a failure's traceback is stored with the names of its files.
app = sys.modules["format2_app"] = ModuleType("format2_app")
SourceFileLoader(app.__name__, "format2_app.py").exec_module(app)


async def fill(store):
    async with Runner(app.shop, store=store) as shop:
        dear, cheap = app.Order(price=200, scan=app.SCAN), app.Order(price=5, scan=b"")
        for thread_id in ("paused", "to cancel"):
            paused = await shop.run(dear, thread_id=thread_id, user="ann", labels={"plan": "gold"})
        await shop.resume("to cancel", {paused.questions[0].id: True}, by="maria")
        await shop.submit(cheap, thread_id="paused", if_busy="queue", request_id="second")
        with suppress(NodeFailed):
            await shop.run(cheap, thread_id="undone", user="bob")

    async with Runner(app.watch, store=store) as watch:
        paused = await watch.run(thread_id="cycle")
        for value in range(app.ROUNDS):
            paused = await watch.resume("cycle", {paused.questions[0].id: value})
        await watch.prune(0)

    model = ScriptedModel(["Hello.", ToolCall("refund", {"amount": 40})])
    async with Runner(app.clerk, store=store, model=model) as clerk:
        await clerk.run("Hi.", thread_id="chat", user="ann", state={"user:name": "Ann"})
        await clerk.run("My money back, please.", thread_id="chat")


for name, environment in {"store.db": {}, "encrypted.db": {"RATOON_KEY": app.KEY}}.items():
    os.environ.update(environment)
    with TemporaryDirectory() as folder:
        asyncio.run(fill(path := Path(folder, name)))
        with closing(sqlite3.connect(path)) as db:
            db.execute("VACUUM INTO ?", (name,))
