"""`worker`: a process that runs an app's threads until it is told to stop."""

import asyncio
import logging
import math
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

import typer

from ratoon.cli import exits
from ratoon.cli.apps import load_work
from ratoon.cli.options import App, Direct, Model
from ratoon.cli.text import safe
from ratoon.errors import UsageError
from ratoon.workers.dispatcher import DEFAULT_QUEUE, log
from ratoon.workers.worker import Worker

GRACE = 30.0


def worker(
    app: App,
    store: Annotated[
        str | None,
        typer.Option(metavar="PATH|URL", help="A file or a postgresql:// address. Else RATOON_STORE."),
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="How many threads at a time.")] = 20,
    queue: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Serve this queue. Repeatable. Workflows are on 'default'.")
    ] = None,
    direct: Direct = None,
    grace: Annotated[
        float, typer.Option(min=0, metavar="S", help="Seconds that calls get to finish at a stop.")
    ] = GRACE,
    model: Model = None,
) -> None:
    """Run submitted threads, wake sleeping ones, and fire schedules."""
    if not math.isfinite(grace):
        raise UsageError(f"--grace is a number of seconds, not {grace}.")
    workflows, schedules = load_work(app)
    one = Worker(
        workflows,
        store=store,
        concurrency=concurrency,
        queues=queue or [DEFAULT_QUEUE],
        schedules=schedules,
        direct=direct,
        grace=grace,
        model=model,
    )
    log_as_text(one.addresses)
    run_until_signalled(one.run(), one.stop, grace)


def run_until_signalled(work: Awaitable[None], end: Callable[[], None], grace: float) -> None:
    signals: list[int] = []
    loop = asyncio.new_event_loop()  # asyncio.run would wait for a node that will not stop.

    def stop() -> None:
        log.info("Stopping. Calls in flight get %g seconds to finish. A second signal leaves at once.", grace)
        end()

    def signalled(number: int, _: object) -> None:
        """Not a handler of the loop's, so that the second one works while a node blocks the loop."""
        if signals:
            exits.exit_now(exits.SIGNALLED + number)
        signals.append(number)
        loop.call_soon_threadsafe(stop)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signalled)
    loop.run_until_complete(work)
    log.info("Stopped.")


class _Text(logging.Formatter):
    """Only the first line of an entry starts at the margin, so that what it quotes cannot pass for another."""

    def __init__(self, addresses: Sequence[str]) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._addresses = addresses

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno > logging.INFO:  # Errors quote what they were given.
            for address in self._addresses:
                from ratoon.stores.connections import without_password  # It needs the extra.

                text = without_password(address, text)
        return safe(text).replace("\n", "\n    ")


def log_as_text(addresses: Sequence[str]) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Text(addresses))
    # procrastinate has a traceback for every lost connection, which the worker reports in one line.
    levels = {"ratoon": "INFO", "psycopg": "WARNING", "uvicorn": "WARNING", "procrastinate": "CRITICAL"}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
