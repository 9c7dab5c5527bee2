"""One thread's records are damaged, and the store's other threads are whole."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from ratoon import Context, Runner, Threads, node
from ratoon.client.service import ThreadService
from ratoon.server import create_app

APP = """
@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?", payload="marker")
"""
DAMAGE = {
    "gone": "DELETE FROM ledger WHERE id >> 32 = (SELECT min(id) >> 32 FROM ledger)",
    "hole": "DELETE FROM ledger WHERE id = (SELECT min(id) FROM ledger)",
    "noise": "UPDATE ledger SET {body} = x'c1c1' WHERE id = (SELECT min(id) FROM ledger)",
}


@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?", payload="marker")


@pytest.fixture(params=DAMAGE)
def store(request, tmp_path):
    async def fill():
        async with Runner(approve, store=path) as runner:
            for name in ("broken", "whole"):
                await runner.run(thread_id=name)
            await runner.send("broken", "topic")

    path = str(tmp_path / "store.db")
    asyncio.run(fill())
    with closing(sqlite3.connect(path)) as database, database:
        body = database.execute("SELECT * FROM ledger").description[-1][0]
        assert database.execute(DAMAGE[request.param].format(body=body)).rowcount
    return path


def test_commands_name_a_damaged_thread_and_go_on_with_the_others(ratoon, store):
    ratoon.app(APP)
    ratoon.env["RATOON_STORE"] = store
    inbox = ratoon("inbox", "--json")
    assert [each["thread_id"] for each in json.loads(inbox.stdout)] == ["whole"]
    assert "thread broken cannot be read" in inbox.stderr
    assert [each["thread_id"] for each in ratoon.json("check", "app.py:approve", code=1)["problems"]] == ["broken"]
    assert "is cancelled" in ratoon("cancel", "broken").stderr
    assert "1 thread" in ratoon("prune", "--older-than", "0s").stderr


@pytest.mark.parametrize("store", ["gone", "hole", "noise"], indirect=True)
def test_a_damaged_thread_is_not_moved_and_the_others_are(ratoon, store):
    moved = ratoon("copy", store, "other.db", "--move", code=1)
    assert moved.stdout.split() == ["whole"] and "Skipped broken" in moved.stderr
    ratoon("delete", "broken", "--store", store)


def test_the_server_lists_cancels_and_deletes_beside_a_damaged_thread(store):
    with TestClient(
        create_app([approve], store=store, token="word"), headers={"Authorization": "Bearer word"}
    ) as client:
        inbox = client.get("/api/inbox").json()
        assert [each["thread_id"] for each in inbox["questions"]] == ["whole"]
        assert [each["thread_id"] for each in inbox["unreadable"]] == ["broken"]
        assert len(client.get("/api/threads").json()["threads"]) == 2
        assert client.post("/api/threads/broken/cancel", json={}).json()["status"] == "cancelled"
        assert client.delete("/api/threads/broken").status_code == 204


def test_a_payload_whose_class_is_gone_hides_no_other_question(ratoon):
    ratoon.app("@dataclass\nclass Bill:\n    total: int\n" + APP.replace('"marker"', "Bill(3)"))
    store = str(ratoon.folder / "store.db")
    ratoon("run", "app.py:approve", "--thread", "old", "--store", store, code=3)
    Runner(approve, store=store).run_sync(thread_id="whole")
    assert [each["payload"] for each in ratoon.json("inbox", "--store", store)] == ["marker", {"total": 3}]
    with TestClient(
        create_app([approve], store=store, token="word"), headers={"Authorization": "Bearer word"}
    ) as client:
        inbox = client.get("/api/inbox").json()
        assert [each["thread_id"] for each in inbox["questions"] + inbox["unreadable"]] == ["whole", "old"]
        assert client.post("/api/threads/old/cancel", json={}).json()["status"] == "cancelled"


def test_a_thread_that_is_deleted_while_the_inbox_is_read_is_not_called_damaged(tmp_path):
    async def main():
        async with Runner(approve, store=tmp_path / "store.db") as runner, Threads(runner.store) as threads:
            await runner.run(thread_id="t")
            listed = await threads.threads(asking=True)
            await threads.delete("t")
            return await ThreadService(threads.store).inbox(listed)

    assert asyncio.run(main()) == ([], [])
