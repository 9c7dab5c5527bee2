"""The server as a process: how it starts, stops, dies, and lives inside another app."""

import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

SERVE = "serve", "shop.py"
MOUNTED = """
import socket, sys, uvicorn, shop
from fastapi import FastAPI
from ratoon.server import create_app

inner = create_app(shop.shop, store="store.db", token="t", max_body_bytes=500, allow_origins=["https://ours.example"])
app = FastAPI(lifespan=(lambda _: inner.router.lifespan_context(inner)) if sys.argv[1] == "with" else None)
app.get("/own")(lambda: "open")
app.mount("/tools/é", inner)
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/tools/%C3%A9/", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
"""


def test_the_link_is_on_loopback_and_holds_the_token_only_if_it_was_made_up(site):
    made, given = site.serve("a.db"), site.serve("b.db", RATOON_TOKEN="of-my-own")
    assert made.link.startswith("http://127.0.0.1:") and len(made.token) >= 32
    assert given.link == given.url
    assert given.start("echo", 1)["output"] == 1
    assert given.token not in given.log()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "Choose another --port"),
        (["--port", "0", "--store", "shop.py"], "not a ratoon store"),
        (["--port", "0", "--direct", "postgresql:///a"], "need a postgresql:// store"),
        (["--no-worker", "--concurrency", "2"], "would do nothing"),
    ],
)
def test_a_server_that_cannot_start_says_why(site, options, complaint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process, log = site.python("-m", "ratoon", *SERVE, "--port", str(taken.getsockname()[1]), *options)
        assert (process.wait(30), process.stdout.read()) == (2, "")
    assert complaint in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.parametrize("package", ["fastapi", "uvicorn"])
def test_a_missing_extra_is_named(site, package):
    process, log = site.python(
        "-c", f"import sys, ratoon.cli; sys.modules[{package!r}] = None; ratoon.cli.main()", *SERVE
    )
    assert process.wait(30) == 2
    assert "ratoon[server]" in log.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_calls_finish_and_waits_for_no_client(site, lasting_store, number):
    server = site.serve(lasting_store)
    server.start("shop", {"item": "pen"}, thread_id="asks")
    server.holding("t")
    with server.events("asks", follow=True) as events, ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.call, "GET", "/threads/t", wait=300)
        next(events)
        server.process.send_signal(number)
        assert waiting.result(20)["status"] == "running"
        (site.folder / "t").touch()
        assert server.process.wait(20) == 0
        with pytest.raises(httpx2.TransportError):
            list(events)
    assert "Traceback" not in server.log() and "ERROR" not in server.log()
    assert site.serve(lasting_store).rested("t")["output"] == server.process.pid


def test_a_killed_servers_threads_go_on_at_the_next_start(site, lasting_store):
    first = site.serve(lasting_store, RATOON_LEASE="1")
    first.holding("t")
    first.start("nap", 2, thread_id="dozes", wait=0)
    first.process.kill()
    first.process.wait()
    (site.folder / "t").touch()
    second = site.serve(lasting_store)
    assert (second.rested("t")["output"], second.rested("dozes")["output"]) == (second.process.pid, "awake")
    assert (site.folder / "t.notes").read_text() == "x"


def test_a_thread_whose_other_owner_dies_later_is_picked_up(site, lasting_store):
    command = "-m", "ratoon", "run", "shop.py:held", "t", "--thread", "t", "--store", lasting_store
    other, _ = site.python(*command, RATOON_LEASE="3")
    server = site.serve(lasting_store)
    server.until((site.folder / "t.began").exists)
    assert server.call("GET", "/threads/t", wait=3.2)["status"] == "running"
    other.kill()
    other.wait()
    (site.folder / "t").touch()
    assert server.rested("t")["output"] == server.process.pid
    assert (site.folder / "t.notes").read_text() == "x"


def test_a_paused_thread_whose_owner_died_just_after_claiming_it_is_woken(site):
    server = site.serve("store.db")
    paused = server.start("shop", {"item": "pen"})
    with closing(sqlite3.connect(site.folder / "store.db")) as db, db:
        db.execute("UPDATE threads SET owner = 'dead', epoch = epoch + 1")
    assert server.approve(paused, wait=20)["output"] == [3, True]


def test_threads_beyond_the_concurrency_wait_their_turn(site):
    server = site.serve("store.db", "--concurrency", "1")
    server.holding("first")
    assert server.start("echo", 1, thread_id="second", wait=0.3)["status"] == "running"
    (site.folder / "first").touch()
    assert server.rested("second")["output"] == 1


def test_a_store_that_fails_is_a_503(site):
    server = site.serve("store.db")
    server.start("echo", 1, thread_id="t")
    with closing(sqlite3.connect(site.folder / "store.db")) as db, db:
        db.execute("UPDATE ledger SET records = x'00'")
    assert server.call("GET", "/threads/t", expect=503)["error"] == "StoreError"


@pytest.mark.parametrize("lifespan", ["with", "without"])
def test_it_can_be_mounted_in_another_app(site, lifespan):
    server = site.client(site.python("-c", MOUNTED, lifespan), token="t")
    assert server.approve(server.start(None, {"item": "pen"}, thread_id="a/é"), wait=20)["output"] == [3, True]
    with server.events("a/é") as events:
        assert list(events)[-1]["event"] == "result"
    nobody = {"authorization": ""}
    assert server.get("/threads", headers=nobody).status_code == 401
    assert server.get(server.url, headers=nobody).status_code == 200
    assert server.get(server.base_url.join("/own"), headers=nobody).json() == "open"
    assert server.get("/threads", headers={"origin": "https://ours.example"}).status_code == 200
    server.call("POST", "/threads", {"input": "x" * 500}, expect=413)
    server.process.terminate()
    server.process.wait(20)
    assert server.log() == ""


def test_the_http_benchmark_runs_and_checks_its_results():
    command = [sys.executable, "-m", "benchmarks", "http", "--calls", "10", "--repeats", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "event latency with 2 streams" in done.stdout and "ms on 1,000 threads" in done.stdout
