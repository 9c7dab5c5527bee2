"""`submit`, `resume --later`, `copy`, and what `worker` refuses."""

import json
import uuid

import fleet_app as app
import pytest
from postgres import sql

from ratoon import Runner

DOUBLE, TALK = f"{app.__file__}:double", f"{app.__file__}:talk"


def test_submit_prints_the_id_or_waits_for_the_result(fleet):
    store = ("--store", fleet.url)
    thread = fleet.command("submit", DOUBLE, "4", "--request-id", "r", *store).stdout.strip()
    again = json.loads(fleet.command("submit", DOUBLE, "4", "--request-id", "r", "--json", *store).stdout)
    assert again == {"thread_id": thread, "status": "running"}
    assert "is unfinished" in fleet.command("submit", DOUBLE, "4", "--thread", thread, *store, code=2).stderr
    fleet.worker()
    assert fleet.command("submit", DOUBLE, "21", "--wait", *store).stdout == "42\n"
    assert "--later" in fleet.command("submit", TALK, "--thread", "t", "--wait", *store, code=3).stdout
    (question,) = fleet.wait(app.talk, "t").questions
    fleet.do(app.talk, lambda runner: runner.send("t", "news", 1))
    fleet.command("resume", TALK, "t", "--later", "--answer", f"{question.id}=yes", *store)
    assert fleet.wait(app.talk, "t").output == [True, 1]
    assert "limit" in fleet.command("submit", f"{app.__file__}:steps", "--state", "limit", *store, code=2).stderr


def test_no_command_or_log_shows_the_password(fleet, postgres):
    user = f"user_{uuid.uuid4().hex}"
    sql(fleet.url, f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD 'hunter2'")
    url = fleet.url.replace("postgres@", f"{user}:hunter2@")
    worker = fleet.worker("--direct", url, store=url)
    said = [
        fleet.command("submit", TALK, "--thread", "t", "--wait", "--store", url, code=3),
        fleet.command("send", "t", "news", "--store", url),
        fleet.command("copy", url, "laptop.db"),
        fleet.command("worker", TALK, "--store", url.replace("hunter2", "hunter22"), code=2),
        fleet.command("worker", TALK, "--store", url, "--direct", url.replace("hunter2", "hunter22"), code=2),
    ]
    assert f"{user}:***@" in said[0].stdout
    assert "hunter2" not in worker.log() + "".join(each.stdout + each.stderr for each in said)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["worker", TALK, "--store", "a.db", "--queue", "gpu"], "need a postgresql:// store"),
        (["worker", TALK, "--store", "URL", "--queue", "gpus"], "no node with queue='gpus'"),
        (["submit", TALK, "--store", "memory"], "in memory"),
        (["resume", TALK, "t", "--later", "--model", "openai:any"], "would do nothing"),
        (["check", TALK, "--store", "typo.db"], "There is no store at"),
        (["copy", "typo.db", "URL"], "There is no store at"),
        (["copy", "URL", "URL"], "the same store"),
        (["copy", "URL", "memory", "--move"], "in memory"),
        (["copy", "URL", "a.db", "nobody"], "no thread 'nobody'"),
    ],
)
def test_wrong_usage_is_refused_with_its_reason(fleet, arguments, reason):
    assert reason in fleet.command(*[fleet.url if each == "URL" else each for each in arguments], code=2).stderr


def test_threads_travel_both_ways_with_their_questions_mail_and_request_ids(fleet):
    laptop = Runner(app.talk, store=fleet.folder / "laptop.db")
    (question,) = laptop.run_sync(thread_id="old").questions
    laptop.run_sync(thread_id="new", request_id="r")
    fleet.command("send", "old", "news", "hello", "--store", "laptop.db")
    assert fleet.command("copy", "laptop.db", fleet.url, "--move").stdout.split() == ["old", "new"]
    assert fleet.command("ls", "--json", "--store", "laptop.db").stdout.strip() == "[]"
    fleet.do(app.talk, lambda runner: runner.answer("old", {question.id: True}))
    fleet.command("copy", fleet.url, "laptop.db", "old")
    assert laptop.resume_sync("old").output == [True, "hello"]

    fleet.worker()
    assert fleet.wait(app.talk, "old").output == [True, "hello"]
    assert fleet.submit(app.talk, thread_id="new", request_id="r") == "new"
    assert fleet.wait(app.talk, "new").questions
    fleet.submit(app.steps, thread_id="busy")
    fleet.until(lambda: fleet.notes("held"))
    done = fleet.command("copy", fleet.url, "laptop.db", "--move", code=1)
    assert done.stdout.split() == ["new"]
    assert "Skipped old" in done.stderr and "Skipped busy" in done.stderr
    assert fleet.statuses("talk") == ["completed"]
    assert laptop.run_sync(thread_id="new", request_id="r").status == "paused"
