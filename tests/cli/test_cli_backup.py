import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

APP = """
def pay():
    print("paid", file=open("payments", "a"))

def back_up():
    if not os.path.exists("copy.db"):
        import subprocess
        subprocess.run([sys.executable, "-m", "ratoon", "backup", "copy.db"], check=True)
    return "done"

workflow = Workflow("w", [("START", pay, back_up)])
"""


def query(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchone()[0]


def test_a_thread_that_was_running_resumes_from_the_backup(ratoon, tmp_path):
    ratoon.app(APP)
    ratoon("run", "app.py", "--thread", "t")
    assert [file.name for file in tmp_path.glob("*copy*")] == ["copy.db"] and not list(tmp_path.glob(".ratoon-*"))
    assert os.name != "posix" or (tmp_path / "copy.db").stat().st_mode & 0o777 == 0o600
    assert [thread["status"] for thread in ratoon.json("ls", "--store", "copy.db")] == ["running"]
    assert ratoon("resume", "app.py", "t", "--store", "copy.db").stdout == "done\n"
    assert (tmp_path / "payments").read_text() == "paid\n"


def test_a_backup_is_whole_while_another_process_writes(ratoon, tmp_path):
    program = "import ratoon\nrunner = ratoon.Runner(lambda: 'x' * 5000, store='s.db')\nrunner.run_sync()\n"
    program += "print(flush=True)\nwhile True: runner.run_sync()"
    writer = subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE)
    ratoon.started.append(writer)
    writer.stdout.readline()
    counts = []
    for name in ("first.db", "second.db"):
        ratoon("backup", name, "--store", "s.db")
        assert query(tmp_path / name, "PRAGMA integrity_check") == "ok"
        counts.append(query(tmp_path / name, "SELECT count(*) FROM threads"))
    assert 0 < counts[0] < counts[1] and writer.poll() is None


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["notes"], "notes is there already"),
        (["old.db"], "old.db-wal is there already"),
        (["nowhere/new.db"], "There is no folder nowhere"),
        (["new.db", "--store", "missing.db"], "There is no store"),
        (["new.db", "--store", "notes"], "not a ratoon store"),
        (["new.db", "--store", "memory"], "nothing to back up"),
    ],
)
def test_a_backup_that_cannot_be_made_says_why_and_changes_nothing(ratoon, tmp_path, arguments, says):
    ratoon.app("def work(): pass")
    ratoon("run", "app.py:work")
    for name in ("notes", "old.db-wal"):
        (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.iterdir())
    assert says in ratoon("backup", *arguments, code=2).stderr
    assert (sorted(tmp_path.iterdir()), (tmp_path / "notes").read_text()) == (before, "mine")


def test_postgresql_is_left_to_its_own_tools(ratoon, postgres):
    assert "pg_dump" in ratoon("backup", "new.db", "--store", postgres.url(), code=2).stderr
