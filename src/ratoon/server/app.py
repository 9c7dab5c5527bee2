"""Puts the server together."""

import os
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from ratoon.errors import UsageError
from ratoon.server import agui, api
from ratoon.server.access import Opened
from ratoon.server.errors import PROBLEMS, handle_errors
from ratoon.server.guard import Authenticate, RequestGuard
from ratoon.server.worker import ServerWorker
from ratoon.stores.protocol import Store
from ratoon.workers.schedule import Schedule


def create_app(
    workflows: Any,
    *,
    store: str | os.PathLike[str] | Store | None = None,
    token: str | None = None,
    authenticate: Authenticate | None = None,
    deps: Any = None,
    run_threads: bool = True,
    schedules: Iterable[Schedule] = (),
    allow_origins: Sequence[str] = (),
    client_state: Iterable[str] = (),
    client_topics: Iterable[str] = (),
    client_workflows: Iterable[str] | None = None,
    max_body_bytes: int = 64 * 2**20,
    **options: Any,
) -> FastAPI:
    """A FastAPI app that serves a workflow, or a list of them. Run it, or mount it in your own::

        inspector = create_app(workflow, token=...)
        app = FastAPI(lifespan=lambda _: inspector.router.lifespan_context(inspector))
        app.mount("/ratoon", inspector)

    `token` is an admin's. It defaults to RATOON_TOKEN, or else is made up and left in `app.state.token`.
    An API call without it needs `authenticate`, a function of the request, to return a `User`.
    `client_state` lists the state keys that users and AG-UI front ends may write, and `client_topics` the topics on
    which users may send. `client_workflows` names the workflows that users may start: by default all of `workflows`,
    but not those that only `schedules` have.
    `deps` may be an async context manager, which is open for as long as the app runs.
    It also runs the threads, unless `run_threads` is off. Other options are a `Worker`'s.
    """
    token = token if token is not None else os.environ.get("RATOON_TOKEN", "").strip() or secrets.token_urlsafe(24)
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("The server's token must be printable ASCII and not empty, since it travels in a header.")
    if not (authenticate is None or callable(authenticate)):
        raise UsageError("authenticate is a function that takes the request, and returns a User or None.")
    for option, given in (("client_topics", client_topics), ("client_workflows", client_workflows)):
        if isinstance(given, str):
            raise UsageError(f"{option} is a list: `{option}=[{given!r}]`.")
    roots = workflows if isinstance(workflows, list | tuple) else [workflows]
    worker = ServerWorker(roots, store, run_threads, schedules, deps=deps, **options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            await worker.open()
            yield
        finally:
            await worker.close()

    app = FastAPI(
        title="ratoon",
        version=version("ratoon"),
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # Those pages load their scripts from the network.
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.token, app.state.worker = token, worker
    names = list(worker.service.runners)[: len(dict.fromkeys(roots))]  # Those of the schedules come last.
    if client_workflows is not None:
        names = [worker.service.runner(name).workflow.name for name in dict.fromkeys(client_workflows)]
    opened = Opened(agui.client_keys(worker.service, client_state), frozenset(client_topics), tuple(names))
    # RequestGuard does the checking, before any body is read. This only declares the scheme in the OpenAPI document.
    declared: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))], "responses": PROBLEMS}
    app.include_router(api.router, prefix="/api", **declared)
    app.include_router(agui.router, prefix="/api", **declared)
    files = StaticFiles(directory=Path(__file__).parent / "static", html=True)
    app.add_route("/", files, include_in_schema=False)  # type: ignore[arg-type]
    app.mount("/assets", StaticFiles(directory=Path(__file__).parent / "static" / "assets"))
    handle_errors(app)
    app.add_middleware(RequestGuard, token, authenticate, worker, opened, allow_origins, max_body_bytes)
    return app
