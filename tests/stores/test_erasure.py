"""After an erase, a SQLite store's files have none of the user's bytes."""

import asyncio
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ratoon import CachePolicy, Runner, Threads, UnsupportedValue, Workflow, node

MARKER = "ann-4111-1111"
NEIGHBOUR = """
import asyncio, sys, threading, ratoon
async def main():
    threading.Thread(target=lambda: (sys.stdin.read(), stop.set())).start()
    runner, count = ratoon.Runner(ratoon.node(lambda: "x" * 500, name="n"), store=sys.argv[1], durability="process"), 0
    while not stop.is_set():
        await runner.run(user="bob")
        count += 1
        print("ready", flush=True) if count == 1 else await asyncio.sleep(0.005)
    assert len(await runner.threads(workflow="n", status="completed", limit=10**6)) == count
stop = threading.Event()
asyncio.run(main())
"""


@node(cache=CachePolicy(key="shared"))
def echo(node_input):
    return node_input


@node(rerun_on_resume=True)
async def work(ctx, node_input):
    ctx.state["user:note"] = ctx.state["note"] = await ctx.run_node(echo, node_input)


FLOW = Workflow("w", [("START", work)])


def files_with(folder, text):
    """In a process of its own, since opening a store's files drops this one's locks on some systems."""
    program = (
        "import sys, pathlib\n"
        "files = filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).iterdir())\n"
        "print(*(each.name for each in files if sys.argv[2].encode() in each.read_bytes()))"
    )
    return subprocess.run([sys.executable, "-c", program, folder, text], capture_output=True, check=True).stdout.split()


@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "beside another process"])
def test_the_bytes_are_gone_from_every_file(tmp_path, is_shared):
    path, sizes = tmp_path / "store.db", random.Random(1)

    async def main():
        async with Runner(FLOW, store=path, durability="process") as runner:
            await runner.run("first", user="bob")
            runner.store._db.execute("PRAGMA secure_delete = OFF")  # As most builds of SQLite have it.
            for number in range(120):
                user, text = (MARKER, MARKER) if number % 2 else ("bob", "bob's own")
                thread_id, note = f"{user}:{number % 14}", f"{text} {number}" * sizes.choice([1, 8, 40, 3000])
                await runner.run(note, thread_id=thread_id, user=user, labels={"about": text}, request_id=note[:20])
                await runner.send(thread_id, "topic", note)
            await runner.delete(f"{MARKER}:1")
            with pytest.raises(UnsupportedValue):
                await runner.run(thread_id=f"{MARKER}:failed", user=MARKER, state={"bad": object()})
            assert files_with(tmp_path, MARKER)
            if is_shared:
                neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR, path], stdin=-1, stdout=-1)
                neighbour.stdout.readline()
            try:
                assert await runner.erase(user=MARKER) == 6
                assert files_with(tmp_path, MARKER) == []
            finally:
                if is_shared:
                    neighbour.communicate(timeout=60)
            assert not is_shared or neighbour.returncode == 0
            assert len(await runner.threads(user="bob", workflow="w")) == 8
            assert (await runner.get("bob:6")).state["note"].startswith("bob's own 118")

    asyncio.run(main())
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_erasing_makes_no_store(tmp_path):
    assert asyncio.run(Threads(tmp_path / "folder" / "store.db").erase(user="ann")) == 0
    assert list(tmp_path.iterdir()) == []
