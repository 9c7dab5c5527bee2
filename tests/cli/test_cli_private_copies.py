"""`ratoon copy` encrypts, and carries memory, users, labels and queued inputs."""

import asyncio

import pytest

from ratoon import Runner, StoreError, Workflow, node
from ratoon.client.copying import copy_thread
from ratoon.stores.journal import Journal

OLD, NEW = "a1" * 32, "b2" * 32
SECRET = "card-4111-1111"


@node(rerun_on_resume=True)
async def work(ctx, node_input):
    return await ctx.ask("?", to="managers") if node_input == "ask" else [node_input, dict(ctx.state)]


FLOW = Workflow("w", [("START", work)])


@pytest.fixture
def play(tmp_path, monkeypatch):
    def play(store, step, keys=None):
        async def main():
            async with Runner(FLOW, store=store if "://" in store else tmp_path / store) as runner:
                return await step(runner)

        monkeypatch.setenv("RATOON_KEY", keys) if keys else monkeypatch.delenv("RATOON_KEY", raising=False)
        return asyncio.run(main())

    return play


async def fill(runner):
    await runner.run(thread_id="gone", user="bob", state={"user:card": "bob's"})
    await runner.delete("gone")
    await runner.run("ask", thread_id="t", user="ann", labels={"plan": "pro"}, state={"user:card": SECRET, "app:n": 1})
    await runner.submit(SECRET, thread_id="t", if_busy="queue")


async def check(runner):
    (thread,) = await runner.threads(user="ann", labels={"plan": "pro"}, to="managers")
    assert thread.queued == 1
    (question,) = await runner.questions("t")
    await runner.resume("t", {question.id: "yes"})
    assert (await runner.get("t")).output == [SECRET, {"user:card": SECRET, "app:n": 1}]
    assert (await runner.info("t")).queued == 0
    assert (await runner.run(user="bob")).state == {"user:card": "bob's", "app:n": 1}


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_a_copy_encrypts_changes_keys_and_decrypts(ratoon, play, store, tmp_path):
    play("plain.db", fill)
    ratoon.env["RATOON_KEY"] = OLD
    ratoon("copy", "plain.db", store)
    ratoon.env["RATOON_KEY"] = f"{NEW},{OLD}"
    ratoon("copy", store, "new.db")
    ratoon.env["RATOON_KEY"] = NEW
    ratoon("copy", "--decrypt", "new.db", "back.db")
    del ratoon.env["RATOON_KEY"]
    ratoon("backup", "saved.db", "--store", "new.db")
    assert "RATOON_KEY" in ratoon("copy", "new.db", "none.db", code=2).stderr
    assert not (tmp_path / "none.db").exists()
    assert [SECRET.encode() in (tmp_path / name).read_bytes() for name in ("new.db", "back.db")] == [False, True]
    with pytest.raises(StoreError, match="not the key"):
        play("new.db", check, OLD)
    for name, keys in [(store, OLD), ("saved.db", NEW), ("back.db", None)]:
        play(name, check, keys)


def test_a_copy_keeps_the_targets_own_memory_and_says_so(ratoon, play):
    play("a.db", fill)
    play("b.db", lambda runner: runner.run(user="ann", state={"user:card": "other", "app:n": 1}))
    said = ratoon("copy", "a.db", "b.db", "t", code=1).stderr
    assert "'user:card' of the user 'ann'" in said and "app:n" not in said
    assert play("b.db", lambda runner: runner.run(user="ann")).state == {"user:card": "other", "app:n": 1}
    assert play("b.db", lambda runner: runner.run(user="bob")).state == {"app:n": 1}


def test_a_copy_that_was_cut_short_counts_no_queued_input_twice(play, store, monkeypatch):
    async def steps(source):
        await fill(source)
        async with Runner(FLOW, store=store) as target:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(Journal, "append", lambda *_: 1 / 0)
                await copy_thread(source, target, "t")
            await copy_thread(source, target, "t")
            return (await target.info("t")).queued

    assert play("a.db", steps) == 1
