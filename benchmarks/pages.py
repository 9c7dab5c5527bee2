"""Every table of docs/speed.md, in the page's order. The README's table is part of the one for applications."""

import sys
import time
from argparse import Namespace
from importlib import import_module
from typing import Any

LOCAL: dict[str, Any] = {"stores": ["memory", "sqlite"]}
ON_SERVER = {"stores": ["postgres"], "workloads": ["children", "fanout", "runs"]}


def run(options: Namespace) -> None:
    parts = [("apps", LOCAL), ("compare", LOCAL)]
    if options.postgres:
        engines = [engine for engine in options.engines if engine in ("ratoon", "langgraph", "dbos")]
        parts += [("compare", ON_SERVER | {"engines": engines}), ("fleet", {})]
    failures = []
    for section, changes in [*parts, ("http", {}), ("growth", LOCAL), ("width", LOCAL)]:
        began = time.monotonic()
        try:
            import_module(f"benchmarks.{section}").run(Namespace(**vars(options) | changes))
        except SystemExit as failure:  # The other sections' tables are still worth having.
            failures.append(f"{section}: {failure}")
        print(f"{section} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if failures:
        sys.exit("\n".join(failures))
