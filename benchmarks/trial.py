"""One timed and checked run of a workload. The peers' environment imports this too, so it needs no package."""

import asyncio
import gc
import random
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.database import empty
from benchmarks.shapes import SHAPES

STEPS_PER_RUN = 10
ANSWER = "yes"


def messages(count: int) -> list[str]:
    """1 KB each. They differ, so that no store gains from sharing them."""
    source = random.Random(0)
    return [source.randbytes(512).hex() for _ in range(count)]


def text_of(length: int) -> str:
    return random.Random(0).randbytes(length // 2).hex()


def total(count: int) -> int:
    return sum(range(count))


# Each workload's right result, for a number of calls.
WORKLOADS: dict[str, Callable[[int], Any]] = {
    "loop": lambda calls: calls,
    "children": total,
    "fanout": total,
    "resume": lambda calls: [total(calls), ANSWER],
    "runs": lambda calls: [STEPS_PER_RUN] * (calls // STEPS_PER_RUN),
    "chat": messages,
} | {name: shape.result for name, shape in SHAPES.items()}


class WrongResult(Exception):
    """A time means nothing if the work was not done."""


def check(what: str, got: Any, expected: Any) -> None:
    if got != expected:
        raise WrongResult(f"{what} is {got!r:.200}, not {expected!r:.200}.")


@dataclass
class Trial:
    store: str
    """The kind of store."""
    location: str
    """`memory`, the path of a file that does not exist yet, or the URL of an empty database."""
    calls: int
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    worked: int = 0
    stored_bytes: int = 0

    def work(self, value: Any) -> Any:
        """The body of every node. Counting shows a call that was skipped, or repeated on resume."""
        self.worked += 1
        return value

    @contextmanager
    def clock(self) -> Iterator[None]:
        gc.collect()
        start, cpu_start = time.perf_counter(), time.process_time()
        yield
        self.seconds, self.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start

    @property
    def micros(self) -> float:
        return self.seconds / self.calls * 1e6


Workload = Callable[[Trial], Coroutine[Any, Any, Any]]


@contextmanager
def new_trial(store: str, calls: int, url: str | None = None) -> Iterator[Trial]:
    if url:
        empty(url)
    with tempfile.TemporaryDirectory(prefix="ratoon-benchmark-") as folder:
        trial = Trial(store, url or (str(Path(folder, "store.db")) if store == "sqlite" else store), calls)
        yield trial
        trial.stored_bytes = sum(file.stat().st_size for file in Path(folder).glob("store.db*") if file.is_file())


def checked(workload: Workload, store: str, calls: int, url: str | None = None, like: str | None = None) -> Trial:
    """Runs a workload on a new store. Its result is that of its namesake in `WORKLOADS`, or of `like`."""
    name = like or workload.__name__
    with new_trial(store, calls, url) as trial:
        check(f"The result of {name}", asyncio.run(workload(trial)), WORKLOADS[name](calls))
        check(f"The number of calls in {name}", trial.worked, calls)
    return trial
