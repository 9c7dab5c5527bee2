"""The engine, the SQLite store and the command line need nothing that only POSIX systems have."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, sys  # asyncio takes what its own platform has.

for name in ("fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty", "readline"):
    sys.modules[name] = None
for name in ("fork", "register_at_fork", "getuid", "geteuid", "killpg", "setsid", "lockf", "fdatasync", "pread"):
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE", "SIGUSR1", "SIGWINCH", "alarm", "setitimer"):
    delattr(signal, name)
del asyncio.SelectorEventLoop.add_signal_handler

from ratoon.cli import main
main()
"""
APP = """
from ratoon import RequestInput, Workflow

def double(node_input: int):
    return node_input * 2

def confirm(node_input):
    return RequestInput(message=f"Is it {node_input}?", response_schema=bool, interrupt_id="sure")

workflow = Workflow("w", [("START", double, confirm)])
"""


def test_a_thread_pauses_and_goes_on_with_posix_modules_blocked(tmp_path):
    def ratoon(*arguments, code=0):
        command = [sys.executable, "-c", PROGRAM, *arguments, "--store", "store.db"]
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    (tmp_path / "app.py").write_text(APP)
    answer = ratoon("run", "app.py", "21", "--thread", "t", code=3).partition("--answer ")[2].split()[0]
    assert ratoon("resume", "app.py", "t", "--answer", answer) == "true\n"
    assert "Is it 42?" in ratoon("show", "t")
