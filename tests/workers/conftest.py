import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fleet_app import first
from preloading import POSTGRES, preloaded

from ratoon import Runner, Workflow

APP = str(Path(__file__).with_name("fleet_app.py"))


class Fleet:
    """Real worker processes on one store."""

    def __init__(self, url, folder):
        self.url, self.folder, self.started = url, folder, []

    def launch(self, *options, app=APP, store=None):
        log = self.folder / f"worker-{len(self.started)}.log"
        with log.open("w") as file:
            command = [sys.executable, "-m", "ratoon", "worker", app, "--store", store or self.url, *options]
            self.started.append(worker := subprocess.Popen(command, stdout=file, stderr=file, cwd=self.folder))
        worker.log = log.read_text
        return worker

    def ready(self, *workers):
        for worker in workers:
            self.until(lambda worker=worker: "Ready" in worker.log() or worker.poll() is not None)
            assert "Ready" in worker.log()
        return workers

    def worker(self, *options, **more):
        return self.ready(self.launch(*options, **more))[0]

    def command(self, *arguments, code=0):
        command = [sys.executable, "-m", "ratoon", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, timeout=60)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def do(self, workflow, step):
        async def main():
            async with Runner(workflow, store=self.url) as runner, asyncio.timeout(240):
                return await step(runner)

        return asyncio.run(main())

    def submit(self, workflow, node_input=None, **options):
        return self.do(workflow, lambda runner: runner.submit(node_input, **options))

    def wait(self, workflow, thread_id):
        return self.do(workflow, lambda runner: runner.wait(thread_id))

    def statuses(self, workflow):
        """Those of the threads that are listed under that name."""
        return [
            each.status
            for each in self.do(
                Workflow("any", [("START", first)]), lambda it: it.threads(workflow=workflow, limit=1000)
            )
        ]

    def open(self, gate):
        (self.folder / gate).touch()

    def notes(self, kind=None):
        """The words of each note after its kind. The last is the id of the process that made it."""
        path = self.folder / "notes"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return lines if kind is None else [words[1:] for words in lines if words[0] == kind]

    def until(self, condition):
        deadline = time.monotonic() + 40
        while not condition():
            assert time.monotonic() < deadline, "It never happened."
            time.sleep(0.05)


@pytest.fixture
def fleet(postgres_url, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("RATOON_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FLEET_FOLDER", str(tmp_path))
    monkeypatch.setenv("RATOON_LEASE", "2")
    with preloaded(*POSTGRES):
        yield (fleet := Fleet(postgres_url, tmp_path))
    for worker in fleet.started:
        worker.kill()
        worker.wait()
        print(worker.log()[-3000:])
