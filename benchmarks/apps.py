"""Workloads shaped like applications, on ratoon and on the peers that can express them."""

import sys
from argparse import Namespace

from benchmarks.compare import ENGINES, Row, exit_if_failed, measure, workers_of
from benchmarks.shapes import SHAPES
from benchmarks.tables import figure, show

WITH_APPS = ("ratoon", "langgraph", "dbos")


def lead(row: Row) -> str:
    ours, theirs = row.get("ratoon"), row.get("langgraph")
    return f"{theirs.micros / ours.micros:.1f}x" if ours and theirs and not (ours.absent or theirs.absent) else ""


def sizes_of(options: Namespace) -> dict[str, int]:
    return {name: max(2, round(SHAPES[name].size * options.scale)) for name in options.workloads if name in SHAPES}


def run(options: Namespace) -> None:
    engines = [engine for engine in options.engines if engine in WITH_APPS]
    sizes = sizes_of(options)
    rows: dict[tuple[str, str], Row] = {}
    with workers_of(options, engines, "_apps") as workers:
        for store in options.stores:
            for name, size in sizes.items():
                print(f"measuring {name} on {store}", file=sys.stderr)
                rows[name, store] = measure(workers, name, store, size, options)
    titles = {name: SHAPES[name].title.format(f"{size:,}") for name, size in sizes.items()}
    names = [ENGINES[engine] for engine in engines]
    for store in options.stores:
        lines = []
        for name, size in sizes.items():
            times = [cell.absent or figure(cell.micros * size / 1e3) for cell in rows[name, store].values()]
            lines.append([titles[name], *times, lead(rows[name, store])])
        show(f"ms for the whole workload, on {store}", ["workload", *names, "LangGraph over ratoon"], lines)
    if "sqlite" in options.stores:
        lines = [
            [title, *(cell.absent or f"{cell.stored_bytes / 1e6:.2f}" for cell in rows[name, "sqlite"].values())]
            for name, title in titles.items()
        ]
        show("MB stored, on sqlite", ["workload", *names], lines)
    exit_if_failed(rows.values())
