"""A repeated request starts no second turn."""

import asyncio
import operator
import uuid
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from ratoon import Context, NodeFailed, Runner, ThreadBusy, UsageError, Workflow, node


@pytest.fixture
def ran():
    return []


@pytest.fixture
def thread(chain, ran):
    @node(rerun_on_resume=True)
    async def work(ctx: Context, node_input):
        ran.append(node_input)
        ctx.state["last"] = node_input
        await asyncio.sleep(0.02)
        if node_input == "fail" and len(ran) == 1:
            raise OSError("down")
        return await ctx.ask("ok?") if node_input == "ask" else node_input

    return chain(work)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("given", ["a", "fail"])
def test_requests_at_once_share_one_turn(thread, store, ran, named, given):
    async def request():
        async with Runner(thread.workflow, store=store) as runner:
            return await runner.run(given, thread_id=thread.id if named else None, request_id="r")

    async def main(_):
        return await asyncio.gather(*(request() for _ in range(5)), return_exceptions=True)

    outcomes = thread.with_runner(main)
    assert ran == [given]
    assert len({(type(each), each.thread_id, str(each)) for each in outcomes}) == 1
    assert isinstance(outcomes[0], NodeFailed) == (given == "fail")


def test_a_request_gets_its_own_result_after_later_turns(thread, ran):
    results = [thread.run(n, request_id=f"r{n}") for n in range(8)]
    thread.run("ask")
    assert [thread.run(n, request_id=f"r{n}") for n in range(8)] == results
    assert ran == [*range(8), "ask"]


def test_a_request_that_paused_shows_where_its_turn_stands(thread):
    assert thread.run("ask", request_id="r") == thread.run("ask", request_id="r")
    with pytest.raises(ThreadBusy, match="unfinished"):
        thread.run("a", request_id="another")
    assert thread.answer("yes") == thread.run("ask", request_id="r")


def test_a_request_that_failed_fails_alike_until_it_is_resumed(thread, ran):
    for _ in range(2):
        with pytest.raises(NodeFailed, match="down"):
            thread.run("fail", request_id="r")
    assert ran == ["fail"]
    assert thread.resume() == thread.run("fail", request_id="r")


def test_a_request_that_was_cancelled_stays_so(thread):
    thread.run("ask", request_id="r")
    thread.with_runner(lambda runner: runner.cancel(thread.id))
    thread.run("a")
    assert thread.run("ask", request_id="r").status == "cancelled"


class Order(BaseModel):
    amount: int
    ref: uuid.UUID = Field(default_factory=uuid.uuid4)


class Till(BaseModel):
    customer: str = "nobody"
    limit: float = 0
    notes: Annotated[list[str], operator.add] = []
    visit: uuid.UUID = Field(default_factory=uuid.uuid4)


def till(store):
    def pay(node_input: Order):
        return node_input.amount

    return Runner(Workflow("till", [("START", pay)], state_schema=Till), store=store)


@pytest.mark.parametrize(
    ("order", "state"),
    [
        (Order(amount=99), {"customer": "ann"}),
        (Order(amount=10, ref=uuid.UUID(int=1)), {"customer": "ann"}),
        (Order(amount=10), {"customer": "bob"}),
        (Order(amount=10), {}),
        (Order(amount=10), {"customer": "ann", "limit": 5}),
    ],
)
def test_a_request_id_with_another_input_or_state_is_refused(store, order, state):
    runner = till(store)
    runner.run_sync(Order(amount=10), state={"customer": "ann"}, request_id="r")
    with pytest.raises(UsageError, match="'r' was first used with another"):
        runner.run_sync(order, state=state, request_id="r")


def test_defaults_conversions_and_reducers_do_not_make_a_repeat_another_request(store):
    runner, state = till(store), {"limit": 5, "notes": ["a"]}
    first = runner.run_sync(Order(amount=10), state=state, request_id="r")
    assert runner.run_sync(Order(amount=10), state=state, request_id="r") == first
