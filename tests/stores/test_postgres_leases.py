"""Who owns a thread in PostgreSQL, when its process blocks, freezes, dies or has the wrong time."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from postgres import sql

from ratoon import Context, Runner, ThreadBusy, node
from ratoon.stores.lease import Heartbeat

OWNER = """
import os, signal, sys, time
url, fault, skew = sys.argv[1:]
true_time = time.time
time.time = lambda: true_time() + float(skew)
from ratoon import Context, Runner, ThreadBusy, node

def freeze():
    print("frozen", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)  # The signal may reach another thread first.

def freeze_in_the_next_transaction(store):
    execute_many = store.execute_many

    def frozen(sql, rows):
        del store.execute_many
        if fault == "in a transaction":
            freeze()
        else:
            with (connection := store._local.connection).pipeline():
                if fault == "in a pipeline":
                    store.execute("SELECT 1").fetchall()
                connection.pgconn.send_flush_request()
                connection.pgconn.flush()
                freeze()
        execute_many(sql, rows)

    store.execute_many = frozen

async def step(node_input):
    print(node_input, flush=True)
    if node_input == 1 and fault == "blocks":
        input()
    if node_input == 1 and fault == "in a call":
        freeze()
    return "old"

@node(rerun_on_resume=True)
async def app(ctx: Context):
    first = [await ctx.run_node(step, n) for n in range(2)]
    if fault == "between calls":
        freeze()
    if fault in ("in a transaction", "in a pipeline", "after a flush"):
        freeze_in_the_next_transaction(runner.store)
        await ctx.ask("Recording a question takes a transaction.")
    return [*first, await ctx.run_node(step, 2)]

runner = Runner(app, store=url)
try:
    print(runner.run_sync(None, thread_id="t").status)
except ThreadBusy:
    print("taken over")
"""


async def step(node_input):
    return "new"


@node(rerun_on_resume=True)
async def app(ctx: Context):
    return [await ctx.run_node(step, n) for n in range(3)]


@pytest.fixture
def owner(postgres_url, monkeypatch):
    """owner(fault): a process that runs the thread t, and has started its second call."""
    processes = []

    def start(fault, lease=1, skew=0):
        monkeypatch.setenv("RATOON_LEASE", str(lease))
        argv = [sys.executable, "-c", OWNER, postgres_url, fault, str(skew)]
        processes.append(process := subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert [process.stdout.readline() for _ in range(2)] == ["0\n", "1\n"]
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


def resume(url):
    return Runner(app, store=url).resume_sync("t").output


def take_over(url):
    while True:
        with suppress(ThreadBusy):
            return resume(url)
        time.sleep(0.1)


def everything(url):
    return [sql(url, f"SELECT * FROM ratoon.{table} ORDER BY 1") for table in ("threads", "ledger", "snapshots")]


@pytest.mark.parametrize("skew", [0, -86400])
def test_a_node_that_blocks_the_loop_keeps_the_lease_whatever_its_clock_says(owner, postgres_url, skew):
    process = owner("blocks", lease=3, skew=skew)
    time.sleep(3.5)
    with pytest.raises(ThreadBusy):
        resume(postgres_url)
    assert process.communicate("\n", timeout=60)[0] == "2\ncompleted\n"


def test_a_clock_that_is_ahead_takes_nothing_over(owner, postgres_url, monkeypatch):
    owner("blocks", lease=60)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 86400)
    with pytest.raises(ThreadBusy):
        resume(postgres_url)


@pytest.mark.parametrize(
    ("fault", "kept"),
    [("in a call", 1), ("between calls", 2), ("in a transaction", 2), ("in a pipeline", 2), ("after a flush", 2)],
)
def test_a_frozen_owner_that_was_taken_over_writes_nothing_and_starts_no_call(owner, postgres_url, fault, kept):
    process = owner(fault, skew=86400)
    assert process.stdout.readline() == "frozen\n"
    assert take_over(postgres_url) == ["old"] * kept + ["new"] * (3 - kept)
    before = everything(postgres_url)
    os.kill(process.pid, signal.SIGCONT)
    assert process.communicate(timeout=60)[0] == "taken over\n"
    assert everything(postgres_url) == before


def test_a_thread_whose_owner_was_killed_on_this_machine_resumes_at_once(owner, postgres_url):
    process = owner("blocks", lease=600)
    process.kill()
    process.wait()
    assert resume(postgres_url) == ["old", "new", "new"]


def test_a_lease_is_in_doubt_after_the_machine_has_slept(monkeypatch):
    heartbeat = Heartbeat(600, lambda name: None)
    awake, true_time = heartbeat.term(), time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 601)  # The monotonic clock stands still in a sleep.
    assert (awake, heartbeat.term()) == (1, 0)
    heartbeat.stop()


FORGETFUL = """
import asyncio, sys
from ratoon import Runner

async def one():
    return 1

runner = Runner(one, store=sys.argv[1])
print(asyncio.run(runner.run(None)).output)
"""


def test_a_program_that_never_closes_its_runner_exits_in_silence(postgres_url):
    argv = [sys.executable, "-W", "error::ResourceWarning", "-c", FORGETFUL, postgres_url]
    done = subprocess.run(argv, env=os.environ | {"RATOON_LEASE": "600"}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


LEAVING = """
import asyncio, sys
from ratoon import Context, Runner

began = asyncio.Event()

async def one(ctx: Context):
    ctx.idempotency_key  # The turn is on record from here on.
    await asyncio.sleep(0)
    began.set()
    await asyncio.Event().wait()

loop = asyncio.new_event_loop()
run = loop.create_task(Runner(one, store=sys.argv[1]).run(thread_id="t"))
loop.run_until_complete(began.wait())
"""


def test_nobody_waits_for_the_lease_of_a_process_that_exited_without_giving_it_up(postgres_url):
    environment = os.environ | {"RATOON_LEASE": "600"}
    subprocess.run([sys.executable, "-c", LEAVING, postgres_url], env=environment, check=True, capture_output=True)
    assert Runner(node(lambda: 1, name="one"), store=postgres_url).resume_sync("t").output == 1
