"""Timers, mail, requests and events, where the executor is another process and may be killed."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest
from preloading import POSTGRES

from ratoon import ThreadNotFound
from ratoon.client.threads import Threads

APP = """
import asyncio, os, signal, sys
from ratoon import Context, Runner, node

store, how, request, fault = sys.argv[1:]

async def handle(node_input):
    if str(node_input) == fault:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.002)
    return node_input

@node(rerun_on_resume=True)
async def app(ctx: Context, node_input):
    if node_input == "sleep":
        return await ctx.sleep(1000)
    if node_input == "ask":
        return await asyncio.gather(ctx.ask("ok?"), ctx.receive("in", 60))
    return [await ctx.run_node(handle, await ctx.receive("in", 60)) for _ in range(node_input)]

result = Runner(app, store=store).run_sync(int(how) if how.isdigit() else how, thread_id="t", request_id=request)
print(result.status, result.output)
"""

pytestmark = [pytest.mark.skipif(os.name != "posix", reason="uses signals"), pytest.mark.preloaded(*POSTGRES)]


@pytest.fixture
def start(store):
    if not isinstance(store, str):
        pytest.skip("Processes cannot share memory.")
    processes = []

    def start(how, request="r", fault="none"):
        argv = [sys.executable, "-c", APP, store, how, request, fault]
        processes.append(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def said(process):
    return process.communicate(timeout=60)[0].strip()


def outside(store, step):
    """Does the step once the thread exists."""

    async def main():
        async with Threads(store) as threads, asyncio.timeout(60):
            while True:
                try:
                    await threads.info("t")
                    return await step(threads)
                except ThreadNotFound:
                    await asyncio.sleep(0.01)

    return asyncio.run(main())


async def send_all(threads, values=range(20)):
    for value in values:
        await threads.send("t", "in", value)


async def deadline(threads):
    while not (root := await threads.history("t")) or not root.children:
        await asyncio.sleep(0.01)
    return root.children[0].until


def test_a_repeated_request_goes_on_after_kills_and_uses_each_message_once(start, store):
    first = start("18", fault="5")
    outside(store, send_all)
    assert (first.wait(60), start("18", fault="11").wait(60)) == (-signal.SIGKILL, -signal.SIGKILL)
    assert {said(each) for each in [start("18"), start("18")]} == {f"completed {list(range(18))}"}
    assert said(start("2", "next")) == "completed [18, 19]"


def test_events_are_followed_from_another_process_without_gap_or_repeat(start, store):
    async def follow(threads):
        sending, heard = asyncio.create_task(send_all(threads)), []
        while not heard or heard[-1].path != "app@1" or heard[-1].kind != "output":
            async for event in threads.events("t", after=heard[-1].seq if heard else 0):
                heard.append(event)
                if len(heard) % 7 == 0:
                    break
        await sending
        return heard, [event async for event in threads.events("t")]

    start("20")
    heard, stored = outside(store, follow)
    assert (heard, len(heard)) == (stored, 42)


def test_an_executor_picks_up_an_answer_from_another_process(start, store):
    async def answer(threads):
        while not (questions := await threads.questions("t")):
            await asyncio.sleep(0.01)
        await threads.answer("t", {questions[0].id: "yes"})
        await send_all(threads, [1])

    process = start("ask")
    outside(store, answer)
    assert said(process) == "completed ['yes', 1]"


@pytest.mark.parametrize("killed", [False, True])
def test_a_sleep_keeps_its_deadline_and_is_cancelled_from_outside(start, store, killed):
    process = start("sleep")
    until = outside(store, deadline)
    if killed:
        process.kill()
        process.wait()
    assert outside(store, lambda threads: threads.cancel("t")).status == "cancelled"
    assert outside(store, deadline) == until
    assert said(start("sleep") if killed else process) == "cancelled None"
    assert said(start("0", "next")) == "completed []"


FORKING = """
import os, sys
from ratoon import Runner

runner = Runner(lambda: os.getpid(), store=sys.argv[1])
runner.run_sync()
if (child := os.fork()) == 0:
    sys.exit(runner.run_sync(thread_id="child").output != os.getpid())
results = [runner.run_sync().output for _ in range(5)]
assert os.waitpid(child, 0)[1] == 0
assert (results, runner.resume_sync("child").output) == ([os.getpid()] * 5, child)
"""


def test_a_runner_that_was_used_before_a_fork_works_on_both_sides(store):
    if not isinstance(store, str) or not hasattr(os, "fork"):
        pytest.skip("needs a store that processes share, and fork")
    subprocess.run([sys.executable, "-c", FORKING, store], check=True, timeout=60)
