"""Files, ids, terminals and pipes as people have them."""

import fcntl
import json
import os
import pty
import shlex
import struct
import sys
import termios
from contextlib import suppress

import pytest

ASKING = """
    async def echo(node_input):
        return node_input

    @node(rerun_on_resume=True)
    async def review(ctx, node_input):
        text = await ctx.run_node(echo, node_input, run_id=f"id {ctx.thread_id}")
        return [text, await ctx.ask("Send it?", payload=text, response_schema=bool)]

    workflow = Workflow("w", [("START", review)])
"""
TYPED = """
    @node(rerun_on_resume=True)
    async def take(ctx, node_input: list, more: list = ()):
        return await ctx.ask("Which?", response_schema={"type": "array"})

    workflow = Workflow("w", [("START", take)])
"""


def test_files_with_a_bom_and_crlf_in_a_folder_with_spaces_and_accents(ratoon):
    ratoon.app(ASKING, app := "mes données/l'été 1.py")
    path = ratoon.folder / app
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (path.parent / "entrée.txt").write_text("né\nici", "utf-8-sig", newline="\r\n")
    store = "mes données/é #1?%20.db"
    paused = ratoon("run", app, "--input-file", "mes données/entrée.txt", "--store", store, code=3)
    assert json.loads(ratoon.paste(paused.stdout).stdout) == ["né\nici", True]
    assert (ratoon.folder / store).exists()


@pytest.mark.parametrize("name", ["-a b/c@1 '$(x)' \\ * 日本", "line\n\x1b[2J\u202e", os.fsdecode(b"caf\xe9")])
def test_the_printed_command_resumes_a_thread_and_run_id_of_any_text(ratoon, name):
    ratoon.app(ASKING)
    paused = ratoon("run", "app.py", "hi", f"--thread={name}", code=3)
    assert "\x1b" not in paused.stdout + paused.stderr
    assert json.loads(ratoon.paste(paused.stdout).stdout) == ["hi", True]
    call = ratoon.json("show", "--call", f"echo@id {name}", "--", name)["root"]
    assert (call["run_id"], call["output"]) == (f"id {name}", "hi")


def test_a_terminal_of_few_columns_keeps_ids_and_commands_whole(ratoon):
    ratoon.app(ASKING)
    ratoon.env["COLUMNS"], name = "5", "a-thread-with-a-long-id"
    for command in (["run", "app.py", "x" * 200, "--thread", name, "--no-ask"], ["ls"], ["inbox"], ["show", name]):
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 2, 5, 0, 0))
        process = ratoon.start(*command, stdin=terminal, stdout=terminal, stderr=terminal)
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", 0) as stream:  # Linux ends a terminal with an error.
            while more := stream.read(4096):
                shown += more
        assert process.wait() == (3 if command[0] == "run" else 0), shown
        assert (name if command == ["ls"] else f"{name} --answer ").encode() in shown


def test_every_command_does_its_work_when_nobody_reads_what_it_prints(ratoon):
    def unread(*arguments):
        reader, writer = os.pipe()
        os.close(reader)
        process = ratoon.start(*arguments, stdout=writer, stderr=writer)
        os.close(writer)
        return process.wait()

    ratoon.app(ASKING)
    assert unread("run", "app.py", "hi", "--thread", "t") == 3
    answer = f"{ratoon.json('inbox')[0]['id']}=yes"
    commands = [
        "--version", "ls", "inbox", "show t --json", "graph app.py", "check app.py", "send t topic",
        f"answer t {answer}", "resume app.py t --json", "events t", "fork app.py t --at review@1 --thread forked",
        "submit app.py hi --thread gone", "cancel gone", "delete gone", "prune --older-than 1d",
        "copy .ratoon/ratoon.db other.db",
    ]  # fmt: skip
    assert {each: code for each in commands if (code := unread(*each.split()))} == {}
    assert unread("show", "nobody") == 2
    copied = {each["thread_id"]: each["status"] for each in ratoon.json("ls", "--store", "other.db")}
    assert copied.keys() == {"t", "forked"}
    assert copied["t"] == "completed"


@pytest.mark.parametrize("source", ["/dev/zero", "- </dev/zero"])
def test_an_endless_input_file_is_refused_under_a_memory_cap(ratoon, source):
    ratoon.app(ASKING)
    script = f"ulimit -d 300000; {shlex.quote(sys.executable)} -m ratoon run app.py --input-file {source}"
    assert "larger than 67,108,864 bytes" in ratoon.execute(["bash", "-c", script], 2).stderr


@pytest.mark.parametrize("levels", [700, 100_000])
def test_json_that_is_too_deep_is_wrong_usage_wherever_it_is_given(ratoon, levels):
    ratoon.app(TYPED)
    whole = "[" * levels + "]" * levels
    deep = whole[:120_000]  # Linux takes no longer argument.
    (question,) = ratoon.json("run", "app.py", "[]", "--thread", "t", code=3)["questions"]
    for arguments in (
        ["run", "app.py", "--input-file", "-"],
        ["run", "app.py", "[]", "--state", f"more={deep}"],
        ["answer", "t", f"{question['id']}={deep}"],
        ["send", "t", "topic", deep, "--parse-json"],
    ):
        error = ratoon(*arguments, input=whole, code=2).stderr
        assert error.startswith("Error: ")
        assert len(error) < 500
