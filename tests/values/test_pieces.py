"""A value that is written again with a small change is stored as that change."""

import random
import sqlite3
from contextlib import closing

import pytest

from ratoon import END, Context, Event, Runner, Workflow
from ratoon.values.codec import Encoder, decode, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.pieces import sharing
from ratoon.values.splices import spliced


def line(n):
    return f"line {n} of a log that grows"


def stored_bytes(path):
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT sum(length(records)) FROM ledger").fetchone()[0]
        return rows + db.execute("SELECT total(length(packed) + length(parts)) FROM large_values").fetchone()[0]


GROWTH = {
    "in place": (list, lambda ctx, n: ctx.state["log"].append(line(n))),
    "by assignment": (list, lambda ctx, n: ctx.state.update(log=[*ctx.state["log"], line(n)])),
    "at the front": (list, lambda ctx, n: ctx.state["log"].insert(0, line(n))),
    "a text": (str, lambda ctx, n: ctx.state.update(log=ctx.state["log"] + line(n))),
    "a dict": (dict, lambda ctx, n: ctx.state["log"].update({n: line(n)})),
    "inside a dict": (
        lambda: {"count": 0, "lines": [], "last": None},
        lambda ctx, n: (ctx.state["log"]["lines"].append(line(n)), ctx.state["log"].update(count=n, last=n)),
    ),
}


@pytest.mark.parametrize(("empty", "grow"), GROWTH.values(), ids=GROWTH)
def test_a_value_that_grows_is_not_stored_whole_at_each_step(tmp_path, empty, grow):
    steps = 1000

    async def step(ctx: Context, n: int):
        grow(ctx, n)
        return Event(state={"n": n + 1}, route="again" if n + 1 < steps else "done")

    class Plain:
        state = {"log": empty()}  # noqa: RUF012

    for n in range(steps):
        grow(Plain, n)
    workflow = Workflow("w", [("START", step, {"again": step, "done": END})], max_steps=steps)
    options = {"store": tmp_path / "ledger.db", "durability": "process"}
    Runner(workflow, **options).run_sync(state={"n": 0, "log": empty()}, thread_id="t")
    assert Runner(workflow, **options).resume_sync("t").state["log"] == Plain.state["log"]
    assert stored_bytes(tmp_path / "ledger.db") < 2_000_000  # Whole at each step would be 14 MB.


def test_a_list_that_grows_by_a_turn_opens_whole_in_each_new_runner(thread_of):
    def chat(ctx: Context, node_input: str):
        ctx.state.setdefault("log", []).append(node_input)

    thread, lines = thread_of(chat), [line(n) * (1000 if n == 30 else 15) for n in range(50)]
    for n, each in enumerate(lines, 1):
        assert thread.run(each).state == {"log": lines[:n]}


@pytest.mark.parametrize("seed", range(8))
def test_a_value_in_pieces_is_the_same_value(seed):
    chance, encoded = random.Random(seed), Encoder().encode

    def item():
        return chance.choice([line(chance.random()) * chance.choice([1, 1, 9, 700]), {"n": chance.random()}, (1, 2), 0])

    value = [item() for _ in range(chance.choice([0, 10, 300]))]
    blob = encoded(value)
    for _ in range(80):
        at, more = chance.randrange(len(value) + 1), [item() for _ in range(chance.choice([0, 1, 20]))]
        if chance.random() < 0.5:
            value, blob = value + more, spliced(blob, {len(value): encoded(more)})
        else:
            value[at : at + chance.choice([0, 1, 30])] = more
            blob = sharing(blob, encoded(value))
        whole = encode(value)
        assert (bytes(blob), len(blob), blob[0], decode(blob)) == (whole, len(whole), whole[0], value)
        assert blob == encoded(value)
    assert fingerprint(blob) == fingerprint(whole)
