"""The built inspector in a real browser, against a real server that has it mounted under a prefix."""

import shutil
import socket
import threading
from urllib.parse import quote

import httpx2
import inspector_app
import pytest
import uvicorn
from browsing import TOKEN
from fastapi import FastAPI
from halting import HaltingProvider
from playwright.sync_api import expect, sync_playwright

from ratoon.server import create_app

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def window(lacking):
    """A window costs far more than a tab. Playwright occupies the thread's event loop, so it lasts one module."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("The inspector's tests need chromium on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        context = browser.new_context(viewport={"width": 1440, "height": 900})
        context.new_page()  # The window would close with its last tab.
        yield context


@pytest.fixture
def workflows():
    """What the server runs. A module may have its own."""
    return inspector_app.WORKFLOWS


@pytest.fixture
def options():
    """More of the server's options. A module may have its own."""
    return {}


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr("ratoon.agents.pacing._paces", {})  # An earlier test's server may have had the same port.
    with HaltingProvider() as server:
        yield server
        server.may_go_on.set()
        server.shutdown()


@pytest.fixture
def url(tmp_path, workflows, options):
    inner = create_app(workflows, **{"store": tmp_path / "ledger.db", "token": TOKEN} | options)
    app = FastAPI(lifespan=lambda _: inner.router.lifespan_context(inner))
    app.mount("/tools/ratoon", inner)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = threading.Thread(target=server.run, args=([listener],))
        serving.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/tools/ratoon/"
        inspector_app.may_finish.set()
        server.should_exit = True
        serving.join()


@pytest.fixture
def refusals():
    """The HTTP statuses and network errors that a test brings about, which the browser logs as errors."""
    return []


@pytest.fixture
def page(window, url, refusals):
    """Every test also checks that no request leaves the app, and that the console shows no error."""
    requests, errors = [], []

    def requested(request):
        requests.append(request.url)

    window.on("request", requested)
    with window.new_page() as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack or str(error)))
        page.goto(f"{url}#token={TOKEN}")
        expect(page.get_by_role("heading", name="Threads", exact=True)).to_be_visible()
        yield page
        # A later test may get the same port.
        page.evaluate("localStorage.clear()")
    window.remove_listener("request", requested)
    assert [each for each in requests if not each.startswith(url) or TOKEN in each] == []
    assert [each for each in errors if not any(str(cause) in each for cause in refusals)] == []


@pytest.fixture
def http(url):
    """Another client of the same server."""
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx2.Client(base_url=f"{url}api", headers=headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def start(url, http):
    """start(workflow, thread_id, input): runs it to its first pause or its end, and gives its link."""

    def start(workflow, thread_id, given=None, **more):
        body = {"workflow": workflow, "thread_id": thread_id, "input": given, **more}
        http.post("threads?wait=60", json=body).raise_for_status()
        return f"{url}#/threads/{quote(thread_id, safe='')}"

    return start


@pytest.fixture
def answer(http):
    """answer(thread_id, value): answers its first open question, as somebody else."""

    def answer(thread_id, value, **more):
        question = http.get(f"threads/{thread_id}").json()["questions"][0]
        body = {"answers": {question["id"]: value}, **more}
        http.post(f"threads/{thread_id}/answers?wait=60", json=body).raise_for_status()

    return answer
