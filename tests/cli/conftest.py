import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest
from preloading import COMMAND, preloaded

HEADER = "import asyncio, os, sys, time\nfrom dataclasses import dataclass\nfrom ratoon import *\n"


class Shell:
    """Runs the real command in an empty folder."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("RATOON_")} | {
            "TERM": "xterm"
        }
        self.started = []

    def app(self, source, name="app.py"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(HEADER + dedent(source), encoding="utf-8")

    def __call__(self, *arguments, code=0, **options):
        return self.execute([sys.executable, "-P", "-m", "ratoon", *arguments], code, **options)

    def json(self, name, *arguments, **options):
        return json.loads(self(name, "--json", *arguments, **options).stdout)

    def paste(self, printed, code=0):
        """Runs the last command that a message offers."""
        return self.execute(["bash", "-c", printed.strip().splitlines()[-1]], code)

    def execute(self, command, code, input=""):
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, input=input, capture_output=True, encoding="utf-8", timeout=60
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def start(self, *arguments, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, "-m", "ratoon", *arguments]
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **streams))
        return self.started[-1]


@pytest.fixture
def ratoon(tmp_path, request):
    shell = Shell(tmp_path)
    with preloaded(*request.node.get_closest_marker("preloaded", pytest.mark.preloaded(*COMMAND)).args):
        yield shell
    for process in shell.started:
        with process:
            process.kill()
