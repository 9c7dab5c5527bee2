"""Undo through the command and the HTTP API."""

import time

from fastapi.testclient import TestClient

from ratoon import RequestInput, Workflow, node
from ratoon.server import User, create_app

APP = """
deps = "notes"

def note(ctx, text):
    with open(ctx.deps, "a") as file:
        print(text, file=file)

def release(ctx: Context, node_input):
    if os.path.exists(f"die at {node_input}"):
        os.remove(f"die at {node_input}")
        os._exit(9)
    note(ctx, f"release {node_input}")

def approve():
    return RequestInput("Go on?")

seat, meal = (node(lambda what=what: what, name=what, undo=release) for what in ("seat", "meal"))
root_agent = Workflow("trip", [("START", seat, meal, approve)])
"""


def test_a_cancel_without_the_app_says_how_to_undo_and_that_survives_a_kill(ratoon):
    ratoon.app(APP)
    ratoon("run", "app.py", "--thread", "t", code=3)
    assert "cancel APP t" in ratoon("cancel", "t").stderr
    (ratoon.folder / "die at seat").touch()
    ratoon("cancel", "app.py", "t", code=9)
    assert "is cancelled" in ratoon("cancel", "app.py", "t").stderr
    assert (ratoon.folder / "notes").read_text().splitlines() == ["release meal", "release seat"]
    shown = ratoon("show", "t").stdout
    assert "undone" in shown
    assert "release@undo" in shown


def test_a_server_undoes_a_cancelled_thread_and_shows_that(tmp_path):
    released = []
    reserve = node(lambda: "4A", name="reserve", undo=lambda node_input: released.append(node_input))
    trip = Workflow("trip", [("START", reserve, lambda: RequestInput("Go on?"))])
    app = create_app([trip], store=tmp_path / "ledger.db", token="word")
    with TestClient(app, headers={"Authorization": "Bearer word"}) as client:
        assert client.post("/api/threads?wait=30", json={"thread_id": "t"}).json()["status"] == "paused"
        assert client.post("/api/threads/t/cancel", json={}).is_success
        assert client.get("/api/threads/t?wait=30").json()["status"] == "cancelled"
        call = client.get("/api/threads/t/history").json()["children"][0]
        assert (call["status"], call["output"], call["children"][0]["run_id"]) == ("undone", "4A", "undo")
    assert released == ["4A"]


def test_a_user_cannot_delete_a_thread_to_keep_what_it_has_reserved(store):
    released = []
    reserve = node(lambda: "4A", name="reserve", undo=lambda node_input: released.append(node_input))
    trip = Workflow("trip", [("START", reserve, lambda: RequestInput("Go on?"))])
    with TestClient(create_app([trip], store=store, authenticate=lambda request: User("ann"))) as client:
        assert client.post("/api/threads?wait=30", json={"thread_id": "t"}).json()["status"] == "paused"
        assert client.delete("/api/threads/t").status_code == 409
        assert client.post("/api/threads/t/cancel", json={}).is_success
        assert client.get("/api/threads/t?wait=30").json()["status"] == "cancelled"
        assert released == ["4A"]
        assert any(client.delete("/api/threads/t").status_code == 204 or time.sleep(0.1) for _ in range(300))


def test_a_cancel_with_an_input_queued_says_that_it_cancelled_the_turn(ratoon):
    ratoon.app(APP)
    ratoon("run", "app.py", "--thread", "t", code=3)
    ratoon("submit", "app.py", "--thread", "t", "--if-busy", "queue")
    assert "has had its turn cancelled" in ratoon("cancel", "app.py", "t").stderr
