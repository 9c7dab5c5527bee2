"""An engine's own process, so that no engine pays for another's heap, threads or packages.

It reads one JSON request a line, and answers each with one line.
"""

import json
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from benchmarks.trial import checked


def measure(engine: ModuleType, workload: str, store: str, calls: int, url: str | None) -> dict[str, Any]:
    if store not in engine.STORES or not hasattr(engine, workload):
        return {"absent": "n/a"}
    trial = checked(getattr(engine, workload), store, calls, url)
    return {"seconds": trial.seconds, "cpu_seconds": trial.cpu_seconds, "stored_bytes": trial.stored_bytes}


def main(name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an engine prints must not pass for a reply.
    try:
        engine = import_module(f"benchmarks.engines.{name}")
    except ModuleNotFoundError as error:
        print(f"{name}: {error}", file=sys.stderr)
        engine = None
    for line in sys.stdin:
        reply = measure(engine, **json.loads(line)) if engine else {"absent": "not installed"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
