"""`worker`, `serve` and `mcp`: processes that run an app's threads until they are told to stop."""

import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import typer

from ratoon.cli import exits
from ratoon.cli.parsing.apps import LoadedApp
from ratoon.cli.parsing.arguments import App, Direct, Model, Store
from ratoon.cli.render.output import reserve_stdout, safe, say
from ratoon.errors import RatoonError, UsageError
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
    workflows, schedules = (loaded := LoadedApp(app)).work()
    one = Worker(
        workflows,
        store=store,
        concurrency=concurrency,
        queues=queue or [DEFAULT_QUEUE],
        schedules=schedules,
        direct=direct,
        grace=grace,
        model=model,
        deps=loaded.deps(),
    )
    log_as_text(one.addresses)
    run_until_signalled(one.run(), one.stop, grace)


def serve(
    app: App,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8642,
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    store: Store = None,
    model: Model = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Run no threads: other processes do.")] = False,
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many threads at a time. Else 200, or 20 on PostgreSQL.")
    ] = None,
    direct: Direct = None,
    client_state: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A state key that users and AG-UI may write. Repeatable.")
    ] = None,
    client_topic: Annotated[
        list[str] | None, typer.Option(metavar="TOPIC", help="A topic on which users may send. Repeatable.")
    ] = None,
    client_workflow: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A workflow that users may start. Repeatable.")
    ] = None,
) -> None:
    """Serve the HTTP API and the inspector, and run the threads."""
    from ratoon.server import Host, create_app  # It needs the extra.

    given: dict[str, Any] = {"concurrency": concurrency, "direct": direct}
    options = {name: value for name, value in given.items() if value is not None}
    if no_worker and options:
        raise UsageError(f"--{next(iter(options))} is for the worker, so with --no-worker it would do nothing.")
    workflows, schedules = (loaded := LoadedApp(app)).work()
    authenticate = loaded.setting("authenticate")
    served = create_app(
        workflows,
        store=store,
        run_threads=not no_worker,
        schedules=schedules,
        authenticate=authenticate,
        client_state=client_state or (),
        client_topics=client_topic or (),
        client_workflows=client_workflow or (loaded.for_users() if authenticate else None),
        model=model,
        deps=loaded.deps(),
        grace=GRACE,
        **options,
    )
    hosted = Host(served, host, port)
    log_as_text(served.state.worker.current.addresses)
    # Browsers send no fragment, so the token reaches no proxy's log.
    fragment = "" if os.environ.get("RATOON_TOKEN", "").strip() else f"#token={served.state.token}"
    run_until_signalled(hosted.run(lambda: say(hosted.url + fragment)), hosted.stop, GRACE)


def mcp(app: App, store: Store = None, model: Model = None) -> None:
    """Offer the workflows as MCP tools, over stdin and stdout."""
    try:
        from ratoon.server.mcp import serve as serve_mcp
    except ModuleNotFoundError as error:
        raise UsageError(f"`ratoon mcp` needs the extra `ratoon[mcp]`: {error}") from None
    from ratoon.server.worker import ServerWorker

    with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n") as out:
        reserve_stdout()  # Before the app is loaded, since it may print even then.
        loaded = LoadedApp(app)
        beside = ServerWorker(loaded.tops(), store, model=model, deps=loaded.deps(), grace=exits.GRACE)
        try:  # asyncio.run would wait for a node that will not stop.
            asyncio.new_event_loop().run_until_complete(serve_mcp(beside, out))
        except* RatoonError as group:  # The transport's task group wraps it.
            raise group.exceptions[0] from None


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


class _LogFormatter(logging.Formatter):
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
    handler.setFormatter(_LogFormatter(addresses))
    # procrastinate has a traceback for every lost connection, which the worker reports in one line.
    levels = {"ratoon": "INFO", "psycopg": "WARNING", "uvicorn": "WARNING", "procrastinate": "CRITICAL"}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
