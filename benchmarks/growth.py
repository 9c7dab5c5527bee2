"""Whether costs stay flat as work grows: more calls, nodes, state, turns and threads."""

import asyncio
import json
import subprocess
import sys
import time
from argparse import Namespace
from statistics import median

from benchmarks.apps import sizes_of
from benchmarks.compare import exit_if_failed, measure, workers_of
from benchmarks.engines import ratoon as ours
from benchmarks.http import clone
from benchmarks.processes import output_of, peers_python
from benchmarks.shapes import SHAPES
from benchmarks.tables import figure, show
from benchmarks.trial import Trial, Workload, check, checked, new_trial
from ratoon import Context, Event, JoinNode, Workflow, node

MOST_SECONDS = 10
"""For an application at ten times its size."""

# `ru_maxrss` would not do: on Linux a new process inherits its parent's peak.
GATHER = """
import pathlib, re
from benchmarks.engines.ratoon import fanout
from benchmarks.trial import checked
checked(fanout, {store!r}, {calls}, {url!r})
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
IMPORT = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


async def chain(trial: Trial) -> int:
    async def step(node_input: int) -> int:
        return trial.work(node_input + 1)

    nodes = [node(step, name=f"n{i}") for i in range(trial.calls)]
    return (await ours.timed(trial, Workflow("chain", [("START", *nodes)], max_steps=trial.calls), 0)).output


async def join(trial: Trial) -> int:
    leaf = ours.leaf_of(trial)
    branches = tuple(node(leaf, name=f"n{i}") for i in range(trial.calls))
    workflow = Workflow("wide", [("START", branches, JoinNode("join"))], max_steps=trial.calls + 1)
    return sum((await ours.timed(trial, workflow, 1)).output.values())


async def untouched_state(trial: Trial) -> int:
    """Storing the 10 MB once is on the clock."""
    state = {"count": 0, "untouched": "x" * 10_000 * trial.calls}
    return (await ours.timed(trial, ours.counter(trial, trial.calls), state=state)).state["count"]


async def turns(trial: Trial) -> list[float]:
    """For each turn, the µs from `run` to the start of its node."""
    waits: list[float] = []

    async def reply(count: int = 0) -> Event:
        waits.append((time.perf_counter() - start) * 1e6)
        return Event(state={"count": count + 1})

    async with ours.runner_of(trial, Workflow("talk", [("START", reply)])) as runner:
        for _ in range(trial.calls):
            start = time.perf_counter()
            result = await runner.run(thread_id="long")
    check("The number of turns", result.state["count"], trial.calls)
    return waits


async def fill(trial: Trial) -> None:
    """Makes two threads, of which `0` waits on a question."""

    @node(rerun_on_resume=True)
    async def review(ctx: Context, node_input: int) -> object:
        return node_input or await ctx.ask("Go on?")

    async with ours.runner_of(trial, review) as runner:
        for number in range(2):
            await runner.run(number, thread_id=str(number))


def micros(options: Namespace, workload: Workload, store: str, calls: int, like: str | None = None) -> float:
    repeats = max(1, min(options.repeats, options.repeats * 6 * options.calls // calls))
    return median(checked(workload, store, calls, options.urls.get(store), like).micros for _ in range(repeats))


def against(base: float, *others: float) -> list[str]:
    ratio = max(others) / base
    return [*map(figure, (base, *others)), f"{ratio:.2f}x"]


def show_applications(options: Namespace) -> None:
    rows, lines = [], []
    once = Namespace(**vars(options) | {"repeats": 1, "timeout": min(options.timeout, MOST_SECONDS)})
    with workers_of(once, ["ratoon"], "_apps") as workers:
        for name, size in sizes_of(options).items():
            rows += [measure(workers, name, "memory", calls, once) for calls in (size, size * 10)]
            cells = [row["ratoon"] for row in rows[-2:]]
            if any(cell.absent for cell in cells):
                figures = [*(cell.absent or figure(cell.micros) for cell in cells), ""]
            else:
                figures = against(*(cell.micros for cell in cells))
            lines.append([SHAPES[name].title.format(f"{size:,}"), *figures])
    if lines:
        show("µs per step of an application, in memory", ["workload", "this size", "ten times", "growth"], lines)
    exit_if_failed(rows)


def show_sizes(options: Namespace) -> None:
    sizes = [options.calls * factor for factor in (1, 10)]
    rows = [
        [name, store, *against(*(micros(options, getattr(ours, name), store, size) for size in sizes))]
        for store in options.stores
        for name in options.workloads
        if name != "chat" and name not in SHAPES  # The chat's reducer copies a list.
    ]
    header = ["workload", "store", *(f"{size:,}" for size in sizes), "growth"]
    show("µs per call by number of calls", header, rows)


def show_shapes(options: Namespace) -> None:
    calls, few, rows = options.calls, options.calls // 10, []
    for store in options.stores:
        for label, base, base_calls, workload in (
            (f"a chain of {calls:,} nodes, against {few:,}", chain, few, chain),
            (f"a join of {calls:,} branches, against {few:,}", join, few, join),
            (f"loop with {calls / 100:g} MB of untouched state, against none", ours.loop, calls, untouched_state),
        ):
            small, large = (micros(options, w, store, n, "loop") for w, n in ((base, base_calls), (workload, calls)))
            rows.append([label, store, *against(small, large)])
        with new_trial(store, max(calls, 20), options.urls.get(store)) as trial:
            waits = asyncio.run(turns(trial))
        label = f"the start of turn {len(waits):,}, against turn 10"
        rows.append([label, store, *against(median(waits[5:15]), median(waits[-10:]))])
    show("µs by shape", ["shape", "store", "small", "large", "growth"], rows)


def show_memory(options: Namespace) -> None:
    calls, rows = options.calls * 100, []
    for store in options.stores:
        script = GATHER.format(store=store, calls=calls, url=options.urls.get(store))
        peak = int(output_of(sys.executable, "-c", script)) * 1024 / 1e6
        rows.append([store, figure(peak)])
    show(f"Peak RSS of a gather of {calls:,}", ["store", "MB"], rows)


def command_millis(store: Trial, repeats: int, *command: str) -> float:
    samples = []
    for _ in range(repeats):
        with store.clock():
            printed = output_of(sys.executable, "-m", "ratoon", *command, "--json", "--store", store.location)
        samples.append(store.seconds * 1e3)
        check(f"Whether {command[0]} found anything", bool(json.loads(printed)), True)
    return median(samples)


def show_commands(options: Namespace) -> None:
    sizes, commands, columns = (10, options.calls * 100), (["ls"], ["inbox"], ["show", "0"]), []
    for size in sizes:
        with new_trial("sqlite", size) as trial:
            asyncio.run(fill(trial))
            clone(trial.location, b"0", size // 10)
            clone(trial.location, b"1", size - size // 10 - 2)
            columns.append([figure(command_millis(trial, options.repeats, *command)) for command in commands])
    rows = [[command[0], *times] for command, *times in zip(commands, *columns, strict=True)]
    show("ms for a whole command, on SQLite", ["command", *(f"{size:,} threads" for size in sizes)], rows)


def show_import(options: Namespace) -> None:
    def millis(python: str, statement: str) -> float:
        script = IMPORT.format(statement)
        samples = [float(output_of(python, "-c", script)) for _ in range(options.repeats + 1)]
        return median(samples[1:]) * 1e3  # The first may compile bytecode.

    own, rest = millis(sys.executable, "from ratoon import Runner, Workflow, node"), ["not measured"]
    if "langgraph" in options.engines:
        try:
            theirs = millis(peers_python(options.peers_python), "from langgraph.graph import StateGraph")
            rest = [figure(theirs)]
        except subprocess.CalledProcessError:
            rest[0] = "not installed"
    show("ms to import", ["ratoon", "LangGraph"], [[figure(own), *rest]])


def run(options: Namespace) -> None:
    checked(ours.loop, "memory", options.calls)  # A warm-up.
    show_sizes(options)
    show_shapes(options)
    if sys.platform == "linux":
        show_memory(options)
    if "sqlite" in options.stores:
        show_commands(options)
    show_import(options)
    show_applications(options)
