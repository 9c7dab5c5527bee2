"""Real processes and real files."""

import asyncio
import operator
import os
import sqlite3
import subprocess
import sys
import time
from typing import Annotated, TypedDict

import pytest
from preloading import COMMAND

from ratoon import Context, Runner, StoreError, Workflow, node
from ratoon.stores.in_memory import MemoryStore

APP = """
import asyncio, os, resource, signal, sys
from ratoon import Context, RatoonError, Runner, node

command, store, fault = sys.argv[1:]
if fault == "full disk":
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

async def effect(ctx: Context, node_input: int):
    with open("effects", "a") as log:
        print(node_input, ctx.idempotency_key, file=log)
    if str(node_input) == fault:
        os.kill(os.getpid(), signal.SIGKILL)
    while os.path.exists("hold"):
        await asyncio.sleep(0.01)
    return [node_input, os.urandom(30_000)]

@node(rerun_on_resume=True)
async def total(ctx: Context):
    return sum([(await ctx.run_node(effect, n))[0] for n in range(20)])

runner = Runner(total, store=store)
try:
    print((runner.run_sync(thread_id="t") if command == "run" else runner.resume_sync("t")).output)
except RatoonError as error:
    print(type(error).__name__)
"""

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="uses signals and resource limits"),
    pytest.mark.preloaded(*COMMAND),
]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    processes = []

    def start(command, fault="none"):
        argv = [sys.executable, "app.py", command, "ledger.db", fault]
        processes.append(subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def said(process):
    return process.communicate(timeout=60)[0].strip()


def effects(tmp_path):
    return [line.split() for line in (tmp_path / "effects").read_text().splitlines()]


@pytest.mark.parametrize("die_at", [0, 13])
def test_a_kill_repeats_only_the_call_in_flight_under_the_same_key(start, tmp_path, die_at):
    assert start("run", str(die_at)).wait(60) == -9
    assert said(start("resume")) == "190"
    assert [int(n) for n, _ in effects(tmp_path)] == sorted([*range(20), die_at])
    assert len({key for _, key in effects(tmp_path)}) == 20
    assert not list((tmp_path / "ledger.db-owners").iterdir())


def test_a_second_process_runs_nothing_and_sees_the_call_that_has_started(start, tmp_path):
    (tmp_path / "hold").touch()
    first = start("run")
    while not (tmp_path / "effects").exists():
        time.sleep(0.01)
    assert said(start("resume")) == "ThreadBusy"
    store = Runner(print, store=tmp_path / "ledger.db").store
    assert "effect" in store.read(store.find("t").key, 0)[-1]
    (tmp_path / "hold").unlink()
    assert (said(first), len(effects(tmp_path))) == ("190", 20)


def test_a_full_disk_stops_the_run_and_leaves_it_resumable(start, tmp_path):
    assert said(start("run", "full disk")) == "StoreError"
    assert 1 < len(effects(tmp_path)) < 20
    assert said(start("resume")) == "190"
    assert len(effects(tmp_path)) == 21


def test_a_store_failure_cannot_be_caught_and_the_same_runner_resumes(tmp_path):
    calls = []

    async def big():
        calls.append("big")
        return "x" * 100_000

    @node(rerun_on_resume=True)
    async def p(ctx: Context):
        if not calls:
            runner.store.execute("PRAGMA max_page_count = 1")
        try:
            await ctx.run_node(big)
        except Exception:
            await ctx.run_node(lambda: calls.append("fallback"))

    runner = Runner(p, store=tmp_path / "ledger.db")
    with pytest.raises(StoreError, match="full"):
        runner.run_sync(thread_id="t")
    runner.store.execute("PRAGMA max_page_count = 100000")
    assert (runner.resume_sync("t").status, calls) == ("completed", ["big", "big"])


def test_waiting_for_another_connections_lock_leaves_the_loop_free(tmp_path):
    runner = Runner(lambda: "done", store=tmp_path / "ledger.db")
    runner.run_sync()
    other = sqlite3.connect(tmp_path / "ledger.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")

    async def main():
        run = asyncio.create_task(runner.run())
        await asyncio.sleep(0.1)
        assert not run.done()
        other.close()
        return await run

    assert asyncio.run(main()).output == "done"


def test_calls_that_finish_together_share_a_commit_across_threads():
    class Counting(MemoryStore):
        commits = 0

        def commit(self, *arguments):
            self.commits += 1
            return super().commit(*arguments)

    async def leaf(node_input):
        return node_input

    async def main():
        runner = Runner(node(leaf, parallel_worker=True), store=store)
        await asyncio.gather(*(runner.run(list(range(50))) for _ in range(20)))

    store = Counting()
    asyncio.run(main())
    assert store.commits < 20


def test_storage_grows_with_what_is_written(tmp_path):
    class State(TypedDict):
        log: Annotated[list[str], operator.add]
        document: str

    @node(rerun_on_resume=True)
    async def talk(ctx: Context):
        for n in range(60):
            ctx.state["log"] = [f"{n:<10000}"]
            await ctx.ask("More?")

    async def main():
        async with Runner(Workflow("w", [("START", talk)], state_schema=State), store=tmp_path / "ledger.db") as runner:
            result = await runner.run(thread_id="t", state={"document": "x" * 1_000_000})
            while result.questions:
                assert result == await runner.get("t")
                result = await runner.resume("t", {result.questions[0].id: "yes"})

    asyncio.run(main())
    assert (tmp_path / "ledger.db").stat().st_size < 1_000_000 + 3 * 600_000
