"""The paths that the six workloads miss. Each is a workload that sums its calls' numbers, as `children` does."""

import os
import pty
import subprocess
import sys
import tempfile
import termios
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel

from benchmarks.engines import ratoon as ours
from benchmarks.processes import ENVIRONMENT, ROOT
from benchmarks.tables import figure, show
from benchmarks.trial import Trial, Workload, check, checked, messages
from ratoon import Agent, Context, RetryConfig, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall


class Order(BaseModel):
    number: int
    customer: str
    tags: list[str]


async def one_by_one(trial: Trial, child: Any) -> int:
    return (await ours.timed(trial, ours.parent_of(child, trial.calls))).output


async def passing(trial: Trial, child: Any, make: Callable[[int], Any], number: Callable[[Any], int]) -> int:
    """Each child takes a value that holds its number, and returns it."""

    @node(rerun_on_resume=True)
    async def parent(ctx: Context) -> int:
        return sum([number(await ctx.run_node(child, make(i))) for i in range(trial.calls)])

    return (await ours.timed(trial, parent)).output


async def sync_node(trial: Trial) -> int:
    def leaf(node_input: int) -> int:
        return trial.work(node_input)

    return await one_by_one(trial, leaf)


async def sync_generator(trial: Trial) -> int:
    def leaf(node_input: int) -> Iterator[int]:
        yield trial.work(node_input)

    return await one_by_one(trial, leaf)


async def async_generator(trial: Trial) -> int:
    async def leaf(node_input: int) -> AsyncIterator[int]:
        yield trial.work(node_input)

    return await one_by_one(trial, leaf)


async def models(trial: Trial) -> int:
    async def leaf(node_input: Order) -> Order:
        return trial.work(node_input)

    return await passing(trial, leaf, lambda i: Order(number=i, customer="acme", tags=["a", "b"]), lambda o: o.number)


async def carrying(trial: Trial, load: Any) -> int:
    async def leaf(node_input: Any) -> Any:
        return trial.work(node_input)

    return await passing(trial, leaf, lambda i: [i, load], lambda pair: pair[0])


async def large_text(trial: Trial) -> int:
    return await carrying(trial, "".join(messages(1000)))


async def large_table(trial: Trial) -> int:
    return await carrying(trial, [{"id": i, "text": f"{i:85}"} for i in range(10_000)])


async def subgraphs(trial: Trial) -> int:
    child = ours.leaf_of(trial)
    for level in range(3):
        child = Workflow(f"level{level}", [("START", child)])
    return await one_by_one(trial, child)


async def guarded(trial: Trial) -> int:
    return await one_by_one(trial, node(ours.leaf_of(trial), retry_config=RetryConfig(), timeout=60))


async def streamed(trial: Trial) -> int:
    async with ours.runner_of(trial, ours.parent_of(ours.leaf_of(trial), trial.calls)) as runner:
        with trial.clock():
            return sum([each.data async for each in runner.stream() if (each.kind, each.name) == ("output", "leaf")])


async def live_view(trial: Trial) -> int:
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    with tempfile.NamedTemporaryFile() as report, open(screen, "rb", buffering=0) as display:
        command = [sys.executable, "-m", "ratoon", "run", "benchmarks/wide.py", str(trial.calls)]
        command += ["--store", trial.location, "--state", f"report={report.name}"]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        drawn = b""
        with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT | {"TERM": "xterm"}, **streams) as process:
            os.close(terminal)
            with suppress(OSError):  # This is how Linux says that the other end has closed.
                while chunk := display.read(65536):
                    drawn += chunk
        check(f"The exit code after {drawn[-500:]!r}", process.returncode, 0)
        check("Whether the live view was drawn", b"\x1b[" in drawn and b"leaf" in drawn, True)
        total, seconds = Path(report.name).read_text().split()
    trial.seconds, trial.worked = float(seconds), trial.calls  # The total vouches for the other process's calls.
    return int(total)


async def agent(trial: Trial) -> int:
    seen: list[int] = []

    async def note(number: int) -> int:
        seen.append(trial.work(number))
        return number

    model = ScriptedModel([*(ToolCall("note", {"number": i}) for i in range(trial.calls)), "Done."])
    clerk = Agent("clerk", "Note each number.", model=model, tools=[note], max_requests=trial.calls + 1)
    check("The agent's reply", (await ours.timed(trial, clerk, "Go.")).output, "Done.")
    return sum(seen)


# Each path's workload, and its number of calls as a multiple of `--calls`.
PATHS: dict[str, tuple[Workload, float]] = {
    "async node, for reference": (ours.children, 1),
    "sync node": (sync_node, 1),
    "async generator": (async_generator, 1),
    "sync generator": (sync_generator, 1),
    "pydantic input and output": (models, 1),
    "1 MB of text, in and out": (large_text, 0.05),
    "1 MB in 10,000 dicts, in and out": (large_table, 0.01),
    "a node inside three subgraphs": (subgraphs, 1),
    "retries and a timeout set": (guarded, 1),
    "streaming with a listener": (streamed, 1),
    "a gather under the CLI's live view": (live_view, 10),
    "an agent's tool round": (agent, 0.1),
}


def run(options: Namespace) -> None:
    rows = []
    for label, (workload, share) in PATHS.items():
        calls, times = max(2, round(options.calls * share)), []
        for store in options.stores:
            sizes = [2] + [calls] * options.repeats
            _warm_up, *trials = (checked(workload, store, size, options.urls.get(store), "children") for size in sizes)
            times.append(figure(median(trial.micros for trial in trials)))
        rows.append([label, f"{calls:,}", *times])
    show("µs per call on other paths", ["path", "calls", *options.stores], rows)
