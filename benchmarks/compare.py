"""The same workloads on ratoon and on its peers, with nodes that do no work."""

import sqlite3
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from statistics import median

from benchmarks.database import connect
from benchmarks.processes import Worker, peers_python
from benchmarks.shapes import SHAPES
from benchmarks.tables import figure, show
from benchmarks.trial import new_trial

ENGINES = {"ratoon": "ratoon", "langgraph": "LangGraph", "burr": "Burr", "adk": "ADK", "dbos": "DBOS"}

WARM_UP_CALLS = 10
# A peer is repeated until it has had this long, and only while it is within this factor of the fastest peer.
PEER_SECONDS, CONTENDER = 1, 2


@dataclass
class Cell:
    samples: list[float] = field(default_factory=list)
    stored_bytes: int = 0
    absent: str = ""

    @property
    def micros(self) -> float:
        return median(self.samples)


Row = dict[str, Cell]


def bare_insert(calls: int) -> float:
    """The µs that the disk takes for one durable commit: the floor for calls that depend on each other."""
    with new_trial("sqlite", calls) as trial, closing(sqlite3.connect(trial.location, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (value BLOB);")
        with trial.clock():
            for _ in range(calls):
                db.execute("INSERT INTO t VALUES (?)", (bytes(80),))
    return trial.micros


def bare_commit(calls: int, url: str) -> float:
    """The same floor on PostgreSQL, with the round trip."""
    with new_trial("postgres", calls, url) as trial, connect(url) as db:
        db.execute("CREATE TABLE t (value bytea)")
        with trial.clock():
            for _ in range(calls):
                db.execute("INSERT INTO t VALUES (%s)", (bytes(80),))
    return trial.micros


def fastest_peer(row: Row) -> str | None:
    timed = [engine for engine, cell in row.items() if engine != "ratoon" and not cell.absent]
    return min(timed, key=lambda engine: row[engine].micros, default=None)


def is_worth_repeating(engine: str, row: Row, calls: int) -> bool:
    cell = row[engine]
    if cell.absent or engine == "ratoon":
        return not cell.absent
    return sum(cell.samples) * calls / 1e6 < PEER_SECONDS and cell.micros < CONTENDER * row[fastest_peer(row)].micros


@contextmanager
def workers_of(options: Namespace, engines: list[str], suffix: str = "") -> Iterator[dict[str, Worker]]:
    theirs = peers_python(options.peers_python) if set(engines) - {"ratoon"} else ""
    with ExitStack() as stack:
        yield {
            engine: stack.enter_context(
                closing(Worker(sys.executable if engine == "ratoon" else theirs, engine + suffix, options.timeout))
            )
            for engine in engines
        }


def measure(workers: dict[str, Worker], workload: str, store: str, calls: int, options: Namespace) -> Row:
    """The engines take turns, so that a slow spell of the disk falls on all of them."""
    row = {engine: Cell() for engine in workers}
    request = {"workload": workload, "store": store, "url": options.urls.get(store)}
    for engine, cell in row.items():
        cell.absent = workers[engine].measure(calls=min(calls, WARM_UP_CALLS), **request).get("absent", "")
    for repeat in range(options.repeats):
        for engine, cell in row.items():
            if is_worth_repeating(engine, row, calls) if repeat else not cell.absent:
                reply = workers[engine].measure(calls=calls, **request)
                cell.absent = reply.get("absent", "")
                if not cell.absent:
                    cell.samples.append(reply["cpu_seconds" if options.cpu else "seconds"] / calls * 1e6)
                    cell.stored_bytes = reply["stored_bytes"]
    return row


def exit_if_failed(rows: Iterable[Row]) -> None:
    if any(cell.absent == "failed" for row in rows for cell in row.values()):
        sys.exit("An engine failed or gave a wrong result. Its traceback is above.")


def standing(row: Row) -> list[str]:
    peer, ours = fastest_peer(row), row.get("ratoon")
    if not peer or not ours or ours.absent:
        return ["", ""]
    return [ENGINES[peer], f"{row[peer].micros / ours.micros:.1f}x"]


def show_disk(rows: dict[tuple[str, str], Row], options: Namespace) -> None:
    lines = []
    for store, label, floor in (
        ("sqlite", "bare synchronous=FULL insert", lambda: bare_insert(options.calls)),
        ("postgres", "bare PostgreSQL commit", lambda: bare_commit(options.calls, options.urls["postgres"])),
    ):
        if ("children", store) in rows:
            samples = [floor() for _ in range(options.repeats)]
            lines.append([label, f"{figure(median(samples))} µs ({figure(min(samples))} to {figure(max(samples))})"])
    for engine, cell in rows.get(("chat", "sqlite"), {}).items():
        if not cell.absent:
            lines.append([f"chat's store, {ENGINES[engine]}", f"{cell.stored_bytes / 1e6:.2f} MB"])
    if lines:
        show("On disk", ["measure", "value"], lines)


def run(options: Namespace) -> None:
    rows: dict[tuple[str, str], Row] = {}
    with workers_of(options, options.engines) as workers:
        for store in options.stores:
            for workload in (name for name in options.workloads if name not in SHAPES):
                print(f"measuring {workload} on {store}", file=sys.stderr)
                rows[workload, store] = measure(workers, workload, store, options.calls, options)
    show(
        f"µs per call, {options.calls:,} calls",
        ["workload", "store", *map(ENGINES.get, workers), "fastest peer", "ratio"],
        [
            [*key, *(cell.absent or figure(cell.micros) for cell in row.values()), *standing(row)]
            for key, row in rows.items()
        ],
    )
    show_disk(rows, options)
    exit_if_failed(rows.values())
