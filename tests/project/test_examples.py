import json
import os
import runpy
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from ratoon import Runner
from ratoon.testing import ScriptedModel, ToolCall

EXAMPLES = Path(__file__).parents[2] / "examples"
AUDIT = str(EXAMPLES / "audit.py")
RATOON = [sys.executable, "-m", "ratoon"]
SECRET = "AKIA" + "Z" * 16

# The audit, with a scan that notes each file, and hangs on some of them while the file "hold" exists.
WATCHED = f"""
import os, sys, time
sys.path.insert(0, {str(EXAMPLES)!r})
import audit
real, root_agent = audit.scan, audit.audit

def scan(node_input, root):
    with open("scanned", "a") as log:
        log.write(node_input + "\\n")
    while node_input.startswith("slow") and os.path.exists("hold"):
        time.sleep(0.05)
    return real(node_input, root)

audit.scan = scan
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RATOON_STORE", raising=False)


def ratoon(*arguments):
    done = subprocess.run([*RATOON, *arguments, "--json"], capture_output=True, text=True)
    return json.loads(done.stdout or "null")


def plant(files):
    for name, content in files.items():
        (path := Path("tree", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def audited(answer):
    (question,) = ratoon("run", AUDIT, "tree", "--thread", "t")["questions"]
    return ratoon("resume", AUDIT, "t", "--answer", f"{question['id']}={answer}")


def test_the_audit_escalates_a_secret_without_leaking_it_or_replacing_a_file():
    loose_end = b"# " + b"TODO\n"
    plant({".env": f"\r\nKEY={SECRET}".encode(), "a/b.py": b"\xff\n" + loose_end, "big.txt": b"x" * 2**21})
    plant({"image.png": b"\0" + loose_end, ".git/x": loose_end, "env/pyvenv.cfg": b"", "env/x.py": loose_end})
    os.mkfifo("tree/pipe")
    os.symlink("..", "tree/loop")
    Path("audit-report.md").write_text("mine")
    assert audited("yes")["output"] == "Wrote audit-report-2.md"
    assert Path("audit-report.md").read_text() == "mine"
    assert Path("audit-report-2.md").read_text().splitlines()[2:] == [
        "4 file(s), 3 finding(s). Possible secrets in 1 file(s): rotate them.",
        "",
        "- access token: `.env:2`",
        "- not read: over 1 MiB: `big.txt:1`",
        "- unfinished work: `a/b.py:2`",
    ]
    assert not any(SECRET.encode() in file.read_bytes() for file in Path(".ratoon").iterdir() if file.is_file())


def test_a_declined_audit_writes_nothing():
    plant({"a.py": b""})
    result = audited("no")
    assert (result["status"], result["state"]["verdict"]) == ("completed", "No secrets found.")
    assert not list(Path().glob("*.md"))


def test_a_killed_audit_repeats_no_finished_child():
    quick, slow = [f"quick{n}" for n in range(20)], ["slow1", "slow2"]
    plant(dict.fromkeys(quick + slow, b"text"))
    Path("watched.py").write_text(WATCHED)
    Path("hold").touch()

    def finished():
        shown = ratoon("show", "t", "--call", "supervise@1")
        return sum(call["status"] == "completed" for call in shown["root"]["children"]) if shown else 0

    with subprocess.Popen([*RATOON, "run", "watched.py", "tree", "--thread", "t"]) as process:
        try:
            while finished() < len(quick) or len(Path("scanned").read_text().split()) < len(quick + slow):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    Path("hold").unlink()
    assert ratoon("resume", "watched.py", "t")["status"] == "paused"
    assert Counter(Path("scanned").read_text().split()) == dict.fromkeys(quick, 1) | dict.fromkeys(slow, 2)


def scripted(example, name, replies):
    model = ScriptedModel(replies)
    return Runner(runpy.run_path(str(EXAMPLES / example))[name], store="memory", model=model), model


def test_the_essay_is_rewritten_with_the_feedback_until_it_passes():
    replies = ["First.", {"passed": False, "feedback": "Name the root."}, "Second.", {"passed": True, "feedback": ""}]
    runner, model = scripted("essay.py", "essay", replies)
    result = runner.run_sync("cane")
    assert (result.output, result.state["grade"].passed, result.usage.requests) == ("Second.", True, 4)
    assert "topic: cane" in model.requests[0].prompt and "topic: cane" in model.requests[1].instruction
    assert json.loads(model.requests[2].prompt) == {"draft": "First.", "feedback": "Name the root."}


def test_the_essay_stops_after_its_rounds_and_says_that_it_did_not_pass():
    runner, model = scripted("essay.py", "essay", ["Draft.", {"passed": False, "feedback": "Dull."}] * 5)
    assert "No draft of 2 passed" in runner.run_sync("cane", state={"rounds": 2}).output
    assert len(model.requests) == 4


TO_REFUNDS = ToolCall("transfer_to_agent", {"agent_name": "refunds"})


@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        (True, 39, "Refunded $39."),
        (False, None, "refused"),
        ({"approved": True, "arguments": {"order": 1001, "dollars": 20}}, 20, "Refunded $20."),
        ({"approved": True, "arguments": {"order": 1001, "dollars": 40}}, None, "Only $39"),
        ({"approved": False, "reason": "Offer a new one first."}, None, "Offer a new one first."),
    ],
)
def test_the_desk_hands_a_refund_to_a_specialist_who_pays_what_a_person_allows(answer, paid, told):
    asked = {"order": 1001, "dollars": 39}
    replies = [
        ToolCall("lookup", {"order": 1001}),
        "Delivered.",
        TO_REFUNDS,
        ToolCall("refund", asked),
        "Done.",
        "Bye.",
    ]
    runner, model = scripted("support.py", "desk", replies)
    assert runner.run_sync("Where is 1001?", thread_id="t", state={"customer": "c-1"}).output == "Delivered."
    paused = runner.run_sync("Refund it.", thread_id="t")
    assert paused.questions[0].payload == asked and "refunded_1001" not in paused.state
    assert "Where is 1001?" in str(model.requests[3].messages)
    assert runner.resume_sync("t", {paused.questions[0].id: answer}).state.get("refunded_1001") == paid
    assert told in model.requests[4].prompt
    runner.run_sync("Thanks.", thread_id="t")
    assert ["refund" in request.tools for request in model.requests] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("first", [[], [TO_REFUNDS]], ids=["triage", "specialist"])
def test_the_desk_repeats_no_card_number(first):
    runner, _ = scripted("support.py", "desk", [*first, "1001 was paid with 4111 1111 1111 1111."])
    assert runner.run_sync("Which card?", state={"customer": "c-1"}).output == "1001 was paid with [card number]."


def test_the_command_line_finds_the_desk_and_not_its_specialist():
    drawn = subprocess.run([*RATOON, "graph", EXAMPLES / "support.py"], capture_output=True, text=True)
    assert "desk" in drawn.stdout, drawn.stderr


def test_the_desk_does_not_show_another_customers_order():
    runner, model = scripted("support.py", "desk", [ToolCall("lookup", {"order": 2001}), "I cannot find it."])
    runner.run_sync("Where is 2001?", state={"customer": "c-1"})
    assert "no order 2001" in model.requests[1].prompt
