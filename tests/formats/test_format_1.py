"""A store that ratoon 0.1.0 wrote goes on under today's code, in SQLite and after a copy to PostgreSQL."""

import asyncio
import datetime as dt
import importlib
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import get_args
from zlib import crc32

import msgpack
import pytest
from preloading import POSTGRES

from ratoon import Agent, History, InvalidAnswer, RequestInput, Runner, Threads, node
from ratoon.ledger import records
from ratoon.testing import Clock, ScriptedModel
from ratoon.values.codec import encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.forms import BY_CODE
from ratoon.values.packing import BIG_INT

pytestmark = pytest.mark.preloaded(*POSTGRES)

FOLDER = Path(__file__).parent / "v1"
STATUSES = {
    "paused": "paused",
    "answered": "paused",
    "completed": "completed",
    "failed": "failed",
    "sleeping": "paused",
    "cancelled": "cancelled",
    "chat é": "completed",
    "values": "paused",
    "agent": "paused",
}


@pytest.fixture
def app(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("format1_app")
    module.ran.clear()
    return module


@pytest.fixture
def file(tmp_path):
    return str(shutil.copy(FOLDER / "store.db", tmp_path))


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, file):
    if request.param == "sqlite":
        return file
    url = request.getfixturevalue("postgres_url")
    subprocess.run([sys.executable, "-m", "ratoon", "copy", file, url], check=True, capture_output=True)
    return url


def test_every_thread_goes_on_and_repeats_no_finished_work(app, store):
    def runner(workflow, **options):
        return Runner(workflow, store=store, **options)

    def work_done():
        done, app.ran[:] = app.ran[:], []
        return done

    async def main():
        async with Threads(store) as threads:
            assert {each.thread_id: each.status for each in await threads.threads()} == STATUSES

        async with runner(app.approval) as approval:
            ids = {each.message: each.id for each in (await approval.get("paused")).questions}
            done = await approval.resume("paused", {ids["Send it?"]: {"approved": True}, ids["Who signs?"]: "legal"})
            assert done.output == {"review": [10, 20, True, ""], "sign": "legal"}
            assert done.state == {"log": ["reviewed", "signing"]}
            assert (await approval.resume("answered")).output == {"review": [10, 20, True, "early"], "sign": "sales"}
            assert work_done() == []

        async with runner(app.payment) as payment:
            assert (await payment.run(3, thread_id="completed", request_id="order 3")).output == "charged 30"
            assert "The bank is down." in (await payment.get("failed")).error
            assert (await payment.resume("failed")).output == "charged 40"
            assert work_done() == ["charge"]

        async with runner(app.reminder, clock=(clock := Clock(app.BEGAN))) as reminder:
            clock.advance(days=2)
            assert (await reminder.resume("sleeping")).wake_at == app.BEGAN + dt.timedelta(days=3)
            clock.advance(days=1)
            assert (await reminder.resume("sleeping")).output == (app.BEGAN, ("unused", 1))
            assert (await reminder.run(thread_id="cancelled")).status == "paused"

        async with runner(app.chat) as chat:
            assert (await chat.run("turn 9", thread_id="chat é")).state == {"log": [f"turn {n + 1}" for n in range(9)]}

        async with runner(app.keep) as keep:
            (question,) = (await keep.get("values")).questions
            done = await keep.resume("values", {question.id: True})
            assert repr(done.output) == repr((app.VALUES, app.VALUES, True))
            assert repr(done.state["kept"]) == repr(app.VALUES)
            assert work_done() == []

        async with runner(app.clerk, model=(model := ScriptedModel(["It is on its way."]))) as clerk:
            (question,) = (await clerk.get("agent")).questions
            assert (await clerk.resume("agent", {question.id: True})).output == "It is on its way."
            assert work_done() == ["refund 40"]
            (request,) = model.requests
            assert "order 7 cost 40" in repr(request.messages)

    asyncio.run(main())


@pytest.mark.parametrize("hooks", [{}, {"before_tool": lambda *_: None, "after_tool": lambda *_: None}])
def test_a_confirmation_that_was_asked_as_yes_or_no_is_answered(app, file, hooks):
    model = ScriptedModel([lambda request: request.prompt])
    clerk = Agent("clerk", "Help with orders.", tools=app.clerk.tools.values(), model=model, **hooks)

    async def main():
        async with Runner(clerk, store=file) as runner:
            (question,) = (await runner.get("agent")).questions
            with pytest.raises(InvalidAnswer):
                await runner.resume("agent", {question.id: {"approved": True, "arguments": {"amount": 15}}})
            assert app.ran == []
            return await runner.resume("agent", {question.id: True})

    assert (asyncio.run(main()).output, app.ran) == ("refunded", ["refund 40"])


def test_the_store_can_be_read_as_the_manual_says_and_holds_every_form(app, file):
    with closing(sqlite3.connect(file)) as db:
        assert db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone() == (0x52544F4F, 1)
        for table in ("snapshots", "mail", "requests", "cache"):
            assert db.execute(f"SELECT * FROM {table}").fetchall(), table
        (key,) = db.execute("SELECT id FROM threads WHERE name = ?", [b"values"]).fetchone()
        rows = [row for (row,) in db.execute("SELECT records FROM ledger WHERE id >> 32 = ? ORDER BY id", [key])]
    assert all(crc32(row[4:]).to_bytes(4) == row[:4] for row in rows)
    kind, _, _, number, _, workflow, value, *_ = msgpack.unpackb(rows[0][4:])[0]
    assert (kind, number, workflow) == (0, 1, "keep")
    assert fingerprint(value) == fingerprint(encode(app.VALUES))
    codes = set()
    msgpack.unpackb(value, ext_hook=lambda code, _: codes.add(code), unicode_errors="surrogatepass")
    assert codes == {*range(16), *range(32, 38)}


def test_the_manual_lists_every_kind_of_record_and_every_form():
    manual = (FOLDER.parents[2] / "docs/format.md").read_text("utf-8")
    kinds = {cls.__name__: kind for kind, cls in enumerate(get_args(records.Record))}
    listed = re.findall(r"^\| (\d+) \| ([A-Z]\w+) \|", manual.partition("## Mail")[0], re.M)
    assert {name: int(number) for number, name in listed} == kinds
    values = (FOLDER.parents[2] / "docs/format/values.md").read_text("utf-8")
    forms = re.findall(r"^\| (\d+) \|", manual.partition("## Values")[2] + values, re.M)
    assert set(map(int, forms)) == {BIG_INT, *BY_CODE}


def test_the_store_is_one_file_and_names_no_folder_of_the_machine_that_made_it():
    assert [each.name for each in FOLDER.glob("store.db*")] == ["store.db"]
    assert set(re.findall(rb'File "([^"]*)"', (FOLDER / "store.db").read_bytes())) == {b"format1_app.py"}


def test_a_paused_chat_goes_on_and_its_old_turns_are_summarised(app, tmp_path):
    model = ScriptedModel(["Refunded.", "Eight orders cost 40 each.", "You are welcome."])
    clerk = Agent("clerk", "Help.", tools=app.clerk.tools.values(), history=History(max_tokens=1000))
    store = shutil.copy(FOLDER / "chat.db", tmp_path)

    async def main():
        async with Runner(clerk, store=store, model=model) as runner:
            (question,) = (await runner.get("chat")).questions
            assert (await runner.resume("chat", {question.id: True})).output == "Refunded."
            assert (await runner.run("Thanks. " * 450, thread_id="chat")).output == "You are welcome."
            return await runner.messages("chat")

    said = asyncio.run(main())
    resumed, summarised, last = (repr(request.messages) for request in model.requests)
    assert app.ran == ["refund 40"]
    assert all("order 0 cost 40" in each and "order 7 cost 40" in each for each in (resumed, summarised))
    assert ("Eight orders" in last, "order 0" in last) == (True, False)
    assert (len(said), said[0].content, said[17].content) == (20, "What did order 0 cost?", "Refunded.")


def test_what_a_node_added_before_its_request_counts_once(monkeypatch):
    billed = []

    def bill(balance):
        billed.append(balance)

    @node(rerun_on_resume=True)
    async def debit(ctx):
        ctx.state["balance"] -= 10
        await ctx.run_node(bill)
        return None if ctx.resume_inputs else RequestInput("Go on?")

    runner = Runner(debit, store="memory")
    with monkeypatch.context() as format_1:
        format_1.setattr("ratoon.engine.questions.Requested", lambda *fields: records.Requested(*fields[:4]))
        (question,) = runner.run_sync(thread_id="t", state={"balance": 100}).questions
    assert runner.resume_sync("t").state == {"balance": 90}
    assert runner.resume_sync("t", {question.id: True}).state == {"balance": 90}
    assert billed == [90]
