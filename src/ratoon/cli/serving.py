"""`serve`: the HTTP API and the inspector, with a worker beside them."""

import os
from typing import Annotated, Any

import typer

from ratoon.cli.apps import load_work
from ratoon.cli.options import App, Direct, Model, Store
from ratoon.cli.output import say
from ratoon.cli.working import GRACE, log_as_text, run_until_signalled
from ratoon.errors import UsageError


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
        list[str] | None, typer.Option(metavar="KEY", help="A state key that AG-UI clients may write. Repeatable.")
    ] = None,
) -> None:
    """Serve the HTTP API and the inspector, and run the threads."""
    from ratoon.server import Host, create_app  # It needs the extra.

    given: dict[str, Any] = {"concurrency": concurrency, "direct": direct}
    options = {name: value for name, value in given.items() if value is not None}
    if no_worker and options:
        raise UsageError(f"--{next(iter(options))} is for the worker, so with --no-worker it would do nothing.")
    workflows, schedules = load_work(app)
    served = create_app(
        workflows,
        store=store,
        run_threads=not no_worker,
        schedules=schedules,
        client_state=client_state or (),
        model=model,
        grace=GRACE,
        **options,
    )
    hosted = Host(served, host, port)
    log_as_text(served.state.desk.addresses)
    # Browsers send no fragment, so the token reaches no proxy's log.
    fragment = "" if os.environ.get("RATOON_TOKEN", "").strip() else f"#token={served.state.token}"
    run_until_signalled(hosted.run(lambda: say(hosted.url + fragment)), hosted.stop, GRACE)
