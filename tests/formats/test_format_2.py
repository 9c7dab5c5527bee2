"""A store that ratoon 0.2.0 wrote goes on under today's code, in SQLite and after a copy to PostgreSQL."""

import asyncio
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from preloading import POSTGRES

from ratoon import Runner
from ratoon.testing import ScriptedModel

pytestmark = pytest.mark.preloaded(*POSTGRES)
FOLDER = Path(__file__).parent / "v2"


@pytest.fixture
def app(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("format2_app")
    module.ran.clear()
    monkeypatch.setitem(module.carrier, "up", True)
    return module


@pytest.fixture(params=["sqlite", "encrypted", "postgres"])
def store(request, tmp_path, monkeypatch, app):
    if request.param == "encrypted":
        monkeypatch.setenv("RATOON_KEY", app.KEY)
        return shutil.copy(FOLDER / "encrypted.db", tmp_path)
    file = shutil.copy(FOLDER / "store.db", tmp_path)
    if request.param == "sqlite":
        return file
    url = request.getfixturevalue("postgres_url")
    subprocess.run([sys.executable, "-m", "ratoon", "copy", file, url], check=True, capture_output=True)
    return url


def test_every_thread_of_format_2_goes_on_and_repeats_no_finished_work(app, store):
    def work_done():
        done, app.ran[:] = app.ran[:], []
        return done

    async def answer(runner, thread_id, value):
        (question,) = await runner.questions(thread_id)
        return await runner.resume(thread_id, {question.id: value})

    async def main():
        async with Runner(app.shop, store=store) as shop:
            found = await shop.threads(user="ann", labels={"plan": "gold"}, to="managers")
            assert [(each.thread_id, each.queued) for each in found] == [("paused", 1)]
            await answer(shop, "paused", True)
            assert (await answer(shop, "paused", True)).output == ("shipped seat for 200", app.SCAN)
            assert (await shop.get("paused")).output == ("shipped seat for 5", b"")
            assert work_done() == ["reserve"]

            assert (await shop.history("to cancel")).children[0].children[1].answered_by == "maria"
            assert (await shop.cancel("to cancel")).status == "cancelled"
            assert (await shop.resume("undone")).output == ("shipped seat for 5", b"")
            assert work_done() == ["release seat for 200", "reserve"]

        async with Runner(app.watch, store=store) as watch:
            assert (await answer(watch, "cycle", app.ROUNDS)).state["seen"] == [*range(app.ROUNDS + 1)]

        async with Runner(app.clerk, store=store, model=(model := ScriptedModel(["Done.", "Hi."]))) as clerk:
            assert (await answer(clerk, "chat", True)).output == "Done."
            assert (work_done(), "Hello." in repr(model.requests[0].messages)) == (["refund 40"], True)
            state = (await clerk.run("Hi.", user="ann")).state
            assert state == {"user:name": "Ann", "user:orders": 2, "app:last": app.ROUNDS}

    asyncio.run(main())
