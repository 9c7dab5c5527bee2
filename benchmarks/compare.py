"""The same workloads on ratoon and on its peers, against the ratios that ratoon aims for."""

import sqlite3
import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import median

from benchmarks.database import connect
from benchmarks.processes import Worker, peers_python
from benchmarks.tables import figure, show, verdict
from benchmarks.trial import new_trial

ENGINES = {"ratoon": "ratoon", "langgraph": "LangGraph", "burr": "Burr", "adk": "ADK", "dbos": "DBOS"}

# How many times faster than the fastest peer.
TARGETS = {
    "memory": {"loop": 2.5, "children": 30, "fanout": 20, "resume": 25, "runs": 2.5, "chat": 12},
    "sqlite": {"loop": 3, "children": 3, "fanout": 25, "resume": 25, "runs": 20, "chat": 3.5},
    "postgres": {"children": 2.5, "fanout": 15, "runs": 10},
}
MOST_INSERTS_PER_CHILD = 1.5
MOST_CHAT_BYTES_PER_CALL = 2_000
WARM_UP_CALLS = 20
# A peer is repeated until it has had this long, and only while it is within this factor of the fastest peer.
PEER_SECONDS, CONTENDER = 3, 2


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


def measure(workers: dict[str, Worker], workload: str, store: str, options: Namespace, inserts: list[float]) -> Row:
    """The engines take turns, so that a slow spell of the disk falls on all of them."""
    row = {engine: Cell() for engine in workers}
    request = {"workload": workload, "store": store, "url": options.urls.get(store)}
    for engine, cell in row.items():
        cell.absent = workers[engine].measure(calls=WARM_UP_CALLS, **request).get("absent", "")
    for repeat in range(options.repeats):
        for engine, cell in row.items():
            if is_worth_repeating(engine, row, options.calls) if repeat else not cell.absent:
                reply = workers[engine].measure(calls=options.calls, **request)
                cell.absent = reply.get("absent", "")
                if not cell.absent:
                    cell.samples.append(reply["micros"])
                    cell.stored_bytes = reply["stored_bytes"]
        if (workload, store) == ("children", "sqlite"):
            inserts.append(bare_insert(options.calls))
        elif (workload, store) == ("children", "postgres"):
            inserts.append(bare_commit(options.calls, options.urls[store]))
    return row


def standing(workload: str, store: str, row: Row) -> list[str]:
    peer, ours, target = fastest_peer(row), row.get("ratoon"), TARGETS.get(store, {}).get(workload)
    if not peer or not ours or ours.absent:
        return ["", "", "", ""]
    ratio = row[peer].micros / ours.micros
    return [ENGINES[peer], f"{ratio:.1f}x", *([f"{target}x", verdict(ratio >= target)] if target else ["", ""])]


def show_disk(rows: dict[tuple[str, str], Row], floors: dict[str, list[float]], calls: int) -> None:
    lines = []
    for store, label in (("postgres", "bare PostgreSQL commit"), ("sqlite", "bare synchronous=FULL insert")):
        if samples := floors.get(store):
            spread = f"{figure(min(samples))} to {figure(max(samples))}"
            lines.append([label, f"{figure(median(samples))} µs ({spread})", "", ""])
    if (inserts := floors.get("sqlite")) and (ours := rows["children", "sqlite"].get("ratoon")) and not ours.absent:
        ratio, most = ours.micros / median(inserts), MOST_INSERTS_PER_CHILD
        lines.append(["a child against that insert", f"{ratio:.2f}x", f"{most}x", verdict(ratio <= most)])
    for engine, cell in rows.get(("chat", "sqlite"), {}).items():
        most = MOST_CHAT_BYTES_PER_CALL * calls
        goal = [f"{most / 1e6:g} MB", verdict(cell.stored_bytes <= most)] if engine == "ratoon" else ["", ""]
        if not cell.absent:
            lines.append([f"chat's store, {ENGINES[engine]}", f"{cell.stored_bytes / 1e6:.2f} MB", *goal])
    if lines:
        show("On disk", ["measure", "value", "at most", "result"], lines)


def run(options: Namespace) -> None:
    rows: dict[tuple[str, str], Row] = {}
    floors: dict[str, list[float]] = {store: [] for store in options.stores}
    theirs = peers_python(options.peers_python) if set(options.engines) - {"ratoon"} else ""
    with ExitStack() as stack:
        workers = {
            engine: Worker(sys.executable if engine == "ratoon" else theirs, engine, options.timeout)
            for engine in options.engines
        }
        for worker in workers.values():
            stack.callback(worker.close)
        for store in options.stores:
            for workload in options.workloads:
                print(f"measuring {workload} on {store}", file=sys.stderr)
                rows[workload, store] = measure(workers, workload, store, options, floors[store])
    show(
        f"µs per call, {options.calls:,} calls",
        ["workload", "store", *map(ENGINES.get, workers), "fastest peer", "ratio", "target", "result"],
        [
            [*key, *(cell.absent or figure(cell.micros) for cell in row.values()), *standing(*key, row)]
            for key, row in rows.items()
        ],
    )
    show_disk(rows, floors, options.calls)
    if any(cell.absent == "failed" for row in rows.values() for cell in row.values()):
        sys.exit("An engine failed or gave a wrong result. Its traceback is above.")
