"""The server runs nothing here. A worker in another process does, on an encrypted store behind a pooler."""

import subprocess
import sys

import chat_app
import pytest
from browsing import press, turn
from playwright.sync_api import expect
from postgres import sql


@pytest.fixture
def workflows():
    return [chat_app.support]


@pytest.fixture
def options(behind_pgbouncer, provider, monkeypatch):
    monkeypatch.setenv("RATOON_KEY", "ab" * 32)
    store = behind_pgbouncer()
    command = [sys.executable, "-m", "ratoon", "worker", f"{chat_app.__file__}:support", "--store", store]
    with subprocess.Popen([*command, "--model", provider.will()]) as worker:
        yield {"store": store, "run_threads": False}
        worker.kill()


def test_the_first_reply_of_a_new_thread_streams_from_a_worker(options, page, provider):
    provider.will("Confidential... slowly.")
    press(page, "New thread")
    page.get_by_label("Input").fill('"Hi"')
    press(page, "Start")
    expect(turn(page, 1).locator(".markdown")).to_have_text("Confidential...", timeout=90_000)
    assert not [row for (row,) in sql(options["store"], "SELECT sealed FROM ratoon.tokens") if b"Confidential" in row]
    provider.may_go_on.set()
    expect(turn(page, 1).locator(".markdown")).to_have_text("Confidential... slowly.")
