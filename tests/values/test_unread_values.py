"""A large value is read from a store when its content is needed, and not before."""

import asyncio
import operator
import os
import threading
from typing import Annotated, TypedDict

import pytest
from test_large_values import sql

from ratoon import END, Context, Event, JoinNode, RequestInput, Runner, StoreError, Worker, Workflow, node
from ratoon.stores.sql import SqlStore

FILE = os.urandom(10**6)
ROWS = [{"id": number, "name": os.urandom(20).hex()} for number in range(2000)]
VALUES = {"bytes": FILE, "text": "é" * 10**5, "rows": ROWS, "both": {"file": FILE, "rows": [*ROWS, FILE[1:]]}}
pytestmark = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
each_value = pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)


@pytest.fixture
def reads(monkeypatch, store):
    """The sizes of the large values that the store has sent. From a server, none may come on the loop's thread."""
    sizes, on_loop, large_rows = [], [], SqlStore._large_rows

    def counted(self, *arguments):
        rows = list(large_rows(self, *arguments))
        sizes.extend(len(row[-1]) for row in rows if row[-1] is not None)
        on_loop.append(self.remote and threading.current_thread() is threading.main_thread())
        return rows

    monkeypatch.setattr(SqlStore, "_large_rows", counted)
    yield sizes
    assert not any(on_loop)


async def same(node_input):
    return node_input


async def measure(node_input):
    return len(node_input)


@node(rerun_on_resume=True)
async def confirm(ctx: Context):
    return await ctx.ask("Go on?")


@each_value
def test_what_finished_steps_passed_on_is_not_read(chain, reads, value):
    thread = chain(same, measure, confirm)
    thread.run(value)
    assert len(thread.get().questions) == len(thread.with_runner(lambda runner: runner.questions(thread.id))) == 1
    assert thread.answer("yes").output == "yes"
    assert thread.run([1]).status == "paused"
    assert reads == []


@each_value
def test_state_that_was_overwritten_is_not_read_and_the_rest_is(chain, reads, value):
    kept = os.urandom(20000)
    thread = chain(
        node(lambda: Event(state={"file": value}), name="a"),
        node(lambda: Event(state={"file": kept}), name="b"),
        confirm,
    )
    thread.run()
    assert thread.answer("yes").state == {"file": kept}
    assert set(reads) == {len(kept) + 3}


@each_value
def test_a_worker_and_a_listing_do_not_read_state_that_no_node_uses(store, reads, value):
    async def request():
        return RequestInput("Again?")

    async def decide(node_input):
        return Event(route=node_input)

    workflow = Workflow("w", [("START", request, decide, {"again": request, "done": END})])

    async def main():
        async with Runner(workflow, store=store) as runner:
            working = asyncio.create_task((worker := Worker([workflow], store=runner.store)).run())
            await worker.ready.wait()
            await runner.submit(thread_id="t", state={"file": value})
            for answer in [*["again"] * 6, "done"]:
                await runner._until_at_rest("t")
                (question,) = await runner.questions("t")
                await runner.answer("t", {question.id: answer})
            await runner._until_at_rest("t")
            worker.stop()
            await working
            assert reads == []
            result = await runner.get("t")
            assert (result.status, result.state) == ("completed", {"file": value})

    asyncio.run(main())


@each_value
def test_a_value_is_there_wherever_it_is_used_after_a_pause(thread_of, reads, value):
    class State(TypedDict, total=False):
        bound: object
        looked_up: object
        added: Annotated[list, operator.add]

    def variant(name):
        return [name, value, name.encode() * 9000]

    async def write():
        state = {"bound": variant("bound"), "looked_up": variant("looked"), "added": [variant("added")]}
        return Event(output=variant("input"), state=state)

    async def beside():
        return variant("joined")

    @node(rerun_on_resume=True)
    async def use(ctx: Context, node_input, bound):
        child = await ctx.run_node(same, variant("child"))
        await ctx.ask("Go on?", payload=variant("shown"))
        return [node_input, bound, child, ctx.state["looked_up"], *ctx.state["added"]]

    join = JoinNode("join")
    thread = thread_of(Workflow("w", [("START", write, use, join), ("START", beside, join)], state_schema=State))
    thread.run()
    assert thread.get().questions[0].payload == variant("shown")
    used = [variant(name) for name in ("input", "bound", "child", "looked", "added")]
    assert thread.answer(True).output == {"use": used, "beside": variant("joined")}


def overwrite(store, column, value):
    if isinstance(value, bytes):
        value = f"decode('{value.hex()}', 'hex')" if store.startswith("postgres") else f"x'{value.hex()}'"
    sql(store, f"UPDATE {{}}large_values SET {column} = {value}")


@pytest.mark.parametrize(
    ("column", "harm"),
    [("first_byte", lambda _: 220), ("packed", lambda good: good[::-1]), ("packed", lambda good: good[:-9])],
)
def test_no_node_can_catch_or_be_blamed_for_a_damaged_value(chain, store, column, harm):
    fallbacks = []

    @node(rerun_on_resume=True, on_error=lambda error: fallbacks.append(error))
    async def hold(ctx: Context, node_input):
        await ctx.ask("Go on?")
        return len(node_input)

    thread = chain(same, hold)
    (question,) = thread.run(FILE).questions
    ((good,),) = sql(store, f"SELECT {column} FROM {{}}large_values")
    overwrite(store, column, harm(good))
    with pytest.raises(StoreError, match="is damaged: a large value of a thread"):
        thread.with_runner(lambda runner: runner.resume(thread.id, {question.id: True}))
    overwrite(store, column, good)
    assert thread.get().status != "failed"
    assert thread.with_runner(lambda runner: runner.resume(thread.id, {question.id: True})).output == len(FILE)
    assert fallbacks == []
