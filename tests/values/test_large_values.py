"""A large value is stored and held once, and is in every other way a value like any other."""

import asyncio
import operator
import os
import sqlite3
import tracemalloc
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, TypedDict

import psycopg
import pytest
from pydantic import BaseModel, Field, SecretStr

from ratoon import END, CachePolicy, Event, LimitExceeded, Runner, StoreError, Threads, Workflow, node
from ratoon.client.copying import copy_thread
from ratoon.stores.in_memory import MemoryStore
from ratoon.stores.protocol import Batch
from ratoon.values.codec import Encoder, decode, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.packing import pack, unpack

MB = 10**6
TEXT = os.urandom(MB // 2).hex()
ROWS = [{"id": number, "name": os.urandom(20).hex()} for number in range(2000)]
on_disk = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


class Document(BaseModel):
    number: int = 0
    body: str
    notes: str = Field("", exclude=True)
    key: SecretStr | None = None


@dataclass
class Upload:
    data: bytes
    rows: list


class Name(str):
    pass


class Colour(StrEnum):
    RED = "red"


SHAPES = {
    "text": lambda number: TEXT,
    "dict": lambda number: {"number": number, "text": TEXT},
    "wide dict": lambda number: {**dict.fromkeys("abcdefghijklmnopqrst", number), "rows": ROWS, "text": TEXT},
    "long list": lambda number: [*range(2000), {"deep": [TEXT]}, number],
    "model": lambda number: Document(number=number, body=TEXT),
    "equal copies": lambda number: (number, TEXT.encode().decode()),
}
VALUES = [
    *(make(1) for make in SHAPES.values()),
    "é\ud800" * 20000,
    "x" * (2**16 - 1),
    b"x" * 2**16,
    [0.5] * 3000,
    [ROWS, 2**80, ROWS, {TEXT, 1}],
    {TEXT: 1, (1, 2): TEXT},
    {Name(TEXT): Name(TEXT), Name("a"): 2},
    Upload(TEXT.encode(), [Colour.RED, ROWS]),
]


def sql(store, statement):
    if store.startswith("postgres"):
        with psycopg.connect(store, autocommit=True) as db:
            cursor = db.execute(statement.format("ratoon."))
            return cursor.fetchall() if cursor.description else None
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(statement.format("")).fetchall()


def stored_bytes(store):
    columns = {"ledger": "records", "mail": "item", "large_values": "packed", "snapshots": "state"}
    return sum(sql(store, f"SELECT sum(length({c})) FROM {{}}{table}")[0][0] or 0 for table, c in columns.items())


def handing_out(make, children, ran):
    async def child(ctx, node_input):
        ran.append(ctx.idempotency_key)
        await asyncio.sleep(0)
        return node_input

    @node(rerun_on_resume=True)
    async def parent(ctx):
        given = await asyncio.gather(*(ctx.run_node(child, make(number)) for number in range(children)))
        await ctx.ask("Go on?")
        return all(each == make(number) for number, each in enumerate(given))

    return parent


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_shared_value_measures_compares_and_decodes_as_its_bytes_do(value):
    blob, inline = Encoder().encode(value), encode(value)
    assert type(blob) is not bytes
    assert (bytes(blob), len(blob), hash(blob), pack([blob])) == (inline, len(inline), hash(inline), pack([inline]))
    assert blob == inline == blob != Encoder().encode([value])
    assert (blob[0], blob[1:9], fingerprint(blob)) == (inline[0], inline[1:9], fingerprint(inline))
    assert decode(blob) == value
    assert decode(blob, plain=True) == decode(inline, plain=True)
    assert Encoder(len(inline)).encode(value) == blob
    with pytest.raises(LimitExceeded):
        Encoder(len(inline) - 1).encode(value)


def test_values_of_every_shape_come_back_from_a_store(thread_of):
    thread = thread_of(handing_out(VALUES.__getitem__, len(VALUES), ran := []))
    thread.run()
    assert thread.answer(True).output is True
    assert len(ran) == len(VALUES)


def test_texts_that_differ_in_one_place_stay_apart():
    texts = [f"{TEXT[:1001]}{mark}{TEXT[1001:]}" for mark in "aba"]
    blobs = [Encoder().encode({"text": text}) for text in texts]
    assert [decode(blob)["text"] for blob in blobs] == texts
    assert blobs[0] == blobs[2] != blobs[1]


def test_each_reader_gets_its_own_copy_of_a_large_list():
    blob = Encoder().encode([ROWS, ROWS])
    first, second = decode(blob)
    first[0]["id"] = "changed"
    assert [second, second] == decode(blob) == [ROWS, ROWS]


def test_a_value_that_is_large_at_every_level_is_kept(thread_of):
    value = []
    for level in range(190):
        value = [value, *(f"{level:9000}" for _ in range(2))]
    thread = thread_of(node(lambda node_input: node_input, name="same"))
    thread.run(value)
    assert thread.get().output == value


def test_hidden_fields_stay_hidden_in_a_large_value():
    blob = Encoder().encode([Document(body=TEXT, notes="n" * 20000, key=SecretStr("k" * 20000))])
    (shown,) = decode(blob, plain=True)
    assert shown["body"] == TEXT
    assert "notes" not in shown
    assert "kkk" not in repr(shown)


@on_disk
@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_given_to_many_children_is_stored_once(thread_of, store, shape):
    thread = thread_of(handing_out(SHAPES[shape], 20, ran := []))
    thread.run()
    assert thread.answer(True).output is True
    assert len(ran) == 20
    assert MB < stored_bytes(store) < 1.5 * MB


def test_a_value_given_to_many_children_is_held_once(thread_of):
    thread_of(handing_out(str, 1, [])).run()  # So that imports do not count.
    thread = thread_of(handing_out(SHAPES["dict"], 60, ran := []))
    tracemalloc.start()
    try:
        thread.run()
        assert thread.answer(True).output is True
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()
    assert len(ran) == 60


@on_disk
def test_inputs_state_answers_and_messages_share_one_copy_over_many_turns(chain, store):
    @node(rerun_on_resume=True)
    async def talk(ctx, node_input):
        for _ in range(12):
            await ctx.now()
        ctx.state["texts"] = [node_input, await ctx.ask("Which?", payload=node_input), await ctx.receive("text")]

    thread = chain(talk)
    for _ in range(3):
        thread.run(TEXT)
        thread.with_runner(lambda runner: runner.send(thread.id, "text", TEXT))
        assert thread.answer(TEXT).state == {"texts": [TEXT] * 3}
    assert thread.get().state == {"texts": [TEXT] * 3}
    assert sql(store, "SELECT count(*) FROM {}snapshots") == [(1,)]
    assert stored_bytes(store) < 1.1 * MB


@on_disk
def test_a_cycle_that_pauses_keeps_one_copy_and_prune_drops_those_of_past_rounds(graph, store):
    @node(rerun_on_resume=True)
    async def review(ctx, node_input):
        ctx.state["text"] = node_input["text"]
        answer = await ctx.ask("Again?")
        return Event(output={**node_input, "draft": os.urandom(20000)}, route=answer)

    thread = graph(("START", review, {"again": review, "done": END}))
    thread.run({"text": TEXT})
    for _ in range(25):
        thread.answer("again")
    assert sql(store, "SELECT count(large) FROM {}snapshots") == [(1,)]
    assert 1.5 * MB < stored_bytes(store) < 1.6 * MB
    thread.with_runner(lambda runner: runner.prune(0))
    assert stored_bytes(store) < 1.3 * MB
    result = thread.answer("done")
    assert result.output["text"] == result.state["text"] == TEXT


@on_disk
def test_state_that_is_changed_around_a_large_value_keeps_one_copy(chain, store):
    async def count(ctx):
        ctx.state["job"]["steps"] += 1

    thread = chain(*(node(count, name=name) for name in "abcd"))
    assert thread.run(state={"job": {"text": TEXT, "steps": 0}}).state == {"job": {"text": TEXT, "steps": 4}}
    assert stored_bytes(store) < 1.1 * MB


@on_disk
def test_attachments_that_a_reducer_collects_over_many_turns_are_stored_once(chain, store):
    class Chat(TypedDict):
        files: Annotated[list, operator.add]

    async def attach(ctx, node_input):
        ctx.state["files"] = [{"name": "a.txt", "data": node_input}]

    thread, files = chain(attach, state_schema=Chat), [os.urandom(MB // 20) for _ in range(20)]
    for data in files:
        thread.run(data)
    assert [each["data"] for each in thread.get().state["files"]] == files
    assert sql(store, "SELECT count(large) FROM {}snapshots") == [(1,)]
    assert stored_bytes(store) < 1.1 * MB


@on_disk
def test_a_cached_result_outlives_its_thread_and_is_shared_in_the_next(thread_of, store):
    ran = []

    @node(cache=CachePolicy(key="shared"))
    def fetch():
        ran.append(1)
        return TEXT

    @node(rerun_on_resume=True)
    async def often(ctx):
        return [await ctx.run_node(fetch) for _ in range(5)]

    first = thread_of(often)
    first.run()
    first.with_runner(lambda runner: runner.delete(first.id))
    before = len(ran)
    assert thread_of(often).run().output == [TEXT] * 5
    assert len(ran) == before
    assert stored_bytes(store) < 1.1 * MB


@on_disk
def test_a_fork_and_a_copy_have_their_own_values_and_the_last_goes_with_its_thread(thread_of, store, tmp_path):
    thread = thread_of(handing_out(SHAPES["dict"], 3, ran := []))
    thread.run()

    async def fork_and_move(runner):
        await runner.fork(thread.id, at="parent@1/$ask@1", new_thread_id="fork")
        async with Threads(tmp_path / "other.db") as other:
            await copy_thread(runner, other, thread.id, move=True)

    thread.with_runner(fork_and_move)
    assert stored_bytes(store) < 1.1 * MB > stored_bytes(str(tmp_path / "other.db"))
    thread.store = str(tmp_path / "other.db")
    assert thread.answer(True).output is True
    thread.store, thread.id = store, "fork"
    thread.resume()
    assert thread.answer(True).output is True
    assert len(ran) == 3
    assert thread.with_runner(lambda runner: runner.prune(0)) == 1
    assert stored_bytes(store) == 0


@on_disk
@pytest.mark.parametrize("harm", ["DELETE FROM {}large_values", "UPDATE {}large_values SET packed = digest"])
def test_a_missing_or_damaged_value_is_a_store_error(thread_of, store, harm):
    thread = thread_of(handing_out(SHAPES["dict"], 2, ran := []))
    thread.run()
    sql(store, harm)
    with pytest.raises(StoreError, match="is damaged: a large value of a thread"):
        thread.answer(True)
    assert len(ran) == 2


@on_disk
def test_a_commit_that_is_fenced_off_stores_no_value(store):
    with closing(Threads(store).store) as opened:
        lease = opened.commit([], [lambda: opened.claim("t", "w")])[1][0]
        opened.commit([Batch(lease, 0, [], release=True)])
        assert lease in opened.commit([Batch(lease, 1, [(4, 1.5, 1, Encoder().encode(TEXT), None)])])[0]
    assert stored_bytes(store) == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_that_was_recorded_inline_matches_and_keeps_its_key(shape):
    keys, store = [], MemoryStore()

    @node(rerun_on_resume=True)
    async def child(ctx, node_input):
        keys.append(ctx.idempotency_key)
        return await ctx.ask("Go on?")

    @node(rerun_on_resume=True)
    async def parent(ctx):
        return await ctx.run_node(child, SHAPES[shape](1))

    async def main():
        paused = await Runner(parent, store=store).run(thread_id="t")
        rows = store._by_id["t"].records
        rows[:] = unpack(pack(rows), use_list=False)
        assert any(type(field) is bytes and len(field) > MB for row in rows for field in row)
        return await Runner(parent, store=store).resume("t", {paused.questions[0].id: 7})

    assert asyncio.run(main()).output == 7
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_file_of_50_megabytes_passes_through_a_graph_and_is_stored_once(thread_of, store):
    data = os.urandom(MB) * 50
    steps = [node(lambda node_input: Upload(node_input.data, [*node_input.rows, 1]), name=name) for name in "abcd"]
    thread = thread_of(Workflow("w", [("START", *steps)]))
    thread.run(Upload(data, []))
    assert thread.get().output == Upload(data, [1] * 4)
    assert stored_bytes(store) < 51 * MB
