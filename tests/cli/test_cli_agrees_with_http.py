"""The command line and the HTTP API stand on one service, so they say the same of a thread."""

from fastapi.testclient import TestClient

from ratoon import Context, node
from ratoon.server import create_app

APP = """
@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?")
"""


@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?")


def test_an_answered_thread_is_running_and_an_unanswered_one_paused_in_both(ratoon):
    ratoon.app(APP)
    ratoon("run", "app.py:approve", "--thread", "asking", "--store", "s.db", code=3)
    (question,) = ratoon.json("run", "app.py:approve", "--thread", "answered", "--store", "s.db", code=3)["questions"]
    ratoon("answer", "answered", f"{question['id']}=yes", "--store", "s.db")

    app = create_app(approve, store=ratoon.folder / "s.db", token="t", run_threads=False)
    with TestClient(app, headers={"Authorization": "Bearer t"}) as client:
        for thread_id, status, questions in [("answered", "running", 0), ("asking", "paused", 1)]:
            (listed,) = ratoon.json("ls", "--status", status, "--store", "s.db")
            (served,) = client.get("/api/threads", params={"status": status}).json()["threads"]
            assert (listed["thread_id"], listed["status"], listed["open_questions"]) == (thread_id, status, questions)
            assert (served["thread_id"], served["status"], served["questions"]) == (thread_id, status, questions)
            assert ratoon.json("show", thread_id, "--store", "s.db")["status"] == status
            assert client.get(f"/api/threads/{thread_id}").json()["status"] == status
    assert ratoon("ls", "--store", "s.db").stdout.splitlines()[1].split()[:3] == ["answered", "approve", "running"]
