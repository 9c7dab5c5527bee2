"""The command. A section is a module with `run(options)`, and one entry in `SECTIONS`."""

import argparse
import os
import platform
import shutil
import sqlite3
from contextlib import ExitStack
from importlib import import_module

from benchmarks.compare import ENGINES
from benchmarks.database import is_server_url, own_database
from benchmarks.trial import STEPS_PER_RUN, WORKLOADS

SECTIONS = {
    "apps": "workloads shaped like applications, on ratoon, LangGraph and DBOS",
    "compare": "six workloads on ratoon and its peers (the default)",
    "growth": "whether costs stay flat as work grows",
    "width": "the paths that the six workloads miss",
    "fleet": "worker processes on the server of --postgres",
    "http": "requests, event streams and list pages of a server process",
    "pages": "every table of docs/speed.md, those of PostgreSQL only with --postgres",
}
STORES = ["memory", "sqlite", "postgres"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times ratoon, and checks every result.")
    add = parser.add_argument
    add("sections", nargs="*", help="; ".join(f"{name}: {about}" for name, about in SECTIONS.items()))
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="for apps, compare and growth")
    add("--stores", nargs="+", choices=STORES, help="default: memory and sqlite, and postgres with --postgres")
    add("--postgres", metavar="URL", help="a server on which to make a database, which is dropped at the end")
    add("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    add("--calls", type=int, default=1000, help="the size of a workload; other sizes scale with it (default: 1000)")
    add("--scale", type=float, default=1, help="multiplies the usual sizes of apps (default: 1)")
    add("--cpu", action="store_true", help="in apps and compare, count CPU time, which a busy machine disturbs less")
    add("--repeats", type=int, default=3, help="samples for a median; long runs get fewer (default: 3)")
    add("--timeout", type=float, default=30, help="seconds for one sample in apps and compare (default: 30)")
    add("--peers-python", metavar="PATH", help="a Python with benchmarks/peers.txt installed (default: made with uv)")
    parser.set_defaults(urls={})  # For each kind of store on a server, the URL of its database.
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"the sections are {', '.join(SECTIONS)}, not {', '.join(sorted(unknown))}")
    options.stores = options.stores or [store for store in STORES if store != "postgres" or options.postgres]
    if not options.postgres and ("postgres" in options.stores or "fleet" in options.sections):
        parser.error("the postgres store and the fleet section need --postgres URL")
    if options.postgres and not is_server_url(options.postgres):
        parser.error("--postgres takes postgresql://USER@HOST/DATABASE, without a dbname parameter")
    if options.calls < 1 or options.calls % STEPS_PER_RUN:
        parser.error(f"--calls must be a positive multiple of {STEPS_PER_RUN}")
    if options.repeats < 1 or options.timeout <= 0 or options.scale <= 0:
        parser.error("--repeats, --scale and --timeout must be positive")
    if options.peers_python:
        if not (found := shutil.which(options.peers_python)):
            parser.error(f"--peers-python: {options.peers_python} is not a program")
        options.peers_python = os.path.abspath(found)
    return options


def main() -> None:
    options = parse()
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{system}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}\n", flush=True)
    with ExitStack() as stack:
        if options.postgres:
            options.urls["postgres"] = stack.enter_context(own_database(options.postgres))
        for section in options.sections or ["compare"]:
            import_module(f"benchmarks.{section}").run(options)


if __name__ == "__main__":
    main()
