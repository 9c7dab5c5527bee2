import asyncio
import subprocess
import sys

import pytest
from preloading import COMMAND

from ratoon import Event, JoinNode, NodeFailed, NodeOutput, RetryConfig, Workflow, node

pytestmark = pytest.mark.preloaded(*COMMAND)


def broken(ctx):
    ctx.state["half"] = "done"
    raise ValueError(f"attempt {ctx.attempt_count}")


def test_the_handler_runs_once_the_retries_are_spent_and_may_go_elsewhere(chain):
    def escalate(node_input):
        return f"escalated {node_input}"

    def handle(error):
        return NodeOutput().with_output(error.message).with_goto("escalate")

    risky = node(broken, retry_config=RetryConfig(3, initial_delay=0), on_error=handle)
    done = chain(risky, node(lambda: "wrong", name="next"), nodes=[escalate]).run()
    assert (done.output, done.state) == ("escalated attempt 3", {})


@pytest.mark.steady
def test_a_generator_handles_a_timeout(chain):
    async def slow():
        yield "partial"
        await asyncio.sleep(30)

    def handle(error):
        yield Event(state={"why": type(error).__name__})
        yield "fallback"

    done = chain(node(slow, timeout=0.02, on_error=handle)).run()
    assert (done.output, done.state) == ("fallback", {"why": "NodeTimeoutError"})


@pytest.mark.parametrize("kind", ["parent", "subgraph"])
def test_a_handler_may_call_children_and_ask(chain, kind):
    ran = []

    def fetch(node_input):
        ran.append(node_input)
        return node_input

    async def parent(ctx):
        await ctx.run_node(fetch, "a")
        await ctx.run_node(broken)

    async def handle(ctx, error):
        return await ctx.run_node(fetch, "b"), await ctx.ask(error.message)

    inner = Workflow("inner", [("START", fetch, broken)]) if kind == "subgraph" else parent
    thread = chain(node(inner, rerun_on_resume=True, on_error=handle))
    assert thread.run("a").questions[0].message == "attempt 1"
    assert (thread.answer(1).output, ran) == (("b", 1), ["a", "b"])


def test_a_graph_whose_handler_failed_too_resumes_with_all_its_branches(chain):
    errors = [ValueError()]

    def flaky():
        if errors:
            raise errors.pop()
        return 2

    inner = Workflow("inner", [("START", (node(lambda: 1, name="one"), flaky), JoinNode("j", quorum=2))])
    thread = chain(node(inner, on_error=lambda error: 1 / 0))
    with pytest.raises(NodeFailed, match="ZeroDivision"):
        thread.run()
    assert thread.resume().output == {"one": 1, "flaky": 2}


APP = """
import os, sys, time
from ratoon import RetryConfig, Runner, node
from ratoon.engine.clock import Clock

first = sys.argv[1] == "first"
def handle(error):
    if not first and sys.argv[1] == "second":
        os.kill(os.getpid(), 9)
    return error.message

@node(retry_config=RetryConfig(2, initial_delay=1.5, jitter=0), on_error=handle)
def work(ctx):
    print(ctx.attempt_count, time.time(), flush=True)
    if first:
        Clock._back_off = lambda *_: os.kill(os.getpid(), 9)
    raise ValueError(f"attempt {ctx.attempt_count}")

runner = Runner(work, store="ledger.db")
print((runner.run_sync(thread_id="t") if first else runner.resume_sync("t")).output)
"""


def test_attempts_backoff_and_the_handlers_turn_survive_kills(tmp_path):
    first, second, third = [
        subprocess.run([sys.executable, "-c", APP, step], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        for step in ("first", "second", "third")
    ]
    assert (first.returncode, second.returncode, third.stdout) == (-9, -9, "attempt 2\n")
    (one, began), (two, went_on) = first.stdout.split(), second.stdout.split()
    assert (one, two) == ("1", "2")
    assert float(went_on) - float(began) >= 1.49
