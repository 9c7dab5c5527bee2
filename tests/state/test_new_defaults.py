"""A new field whose default varies gives each stored object one value, for good."""

import asyncio
import operator
import sys
from types import ModuleType
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, Event, RequestInput, Runner, UnsupportedValue, Workflow, node
from ratoon.values.classes import made_up

IMPORTS = "from dataclasses import *\nfrom uuid import *\nfrom pydantic import BaseModel, Field, PrivateAttr\n"
MODEL = "class Order(BaseModel): n: int; note: str = ''"
REF = "; ref: UUID = Field(default_factory=uuid4)"
CLASSES = [
    (MODEL, REF),
    (MODEL, "; _ref: UUID = PrivateAttr(default_factory=uuid4); ref = property(lambda self: self._ref)"),
    ("@dataclass\nclass Order: n: int; note: str = ''", "; ref: UUID = field(default_factory=uuid4)"),
]


@pytest.fixture
def deploy(monkeypatch):
    def load(source):
        """As in a new process."""
        made_up.noted.clear()
        monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
        exec(IMPORTS + source, vars(module))
        return module.Order

    return load


def refs(*orders):
    return [getattr(order, "ref", None) for order in orders]


def answered(runner):
    (question,) = asyncio.run(runner.get("t")).questions
    return runner.resume_sync("t", {question.id: "yes"})


@pytest.mark.parametrize("note", ["", "x" * 300, "x" * 20_000], ids=len)
@pytest.mark.parametrize(("source", "more"), CLASSES)
def test_each_stored_object_keeps_its_own_value_across_resumes(store, deploy, source, more, note):
    seen, ran = [], []

    def runner(order):
        def make():
            return [order(n=1, note=note), order(n=1, note=note)]

        def ship(node_input, kept):
            ran.append("ship")

        @node(rerun_on_resume=True)
        async def desk(ctx: Context, node_input, given):
            orders = [*await ctx.run_node(make), *await ctx.run_node(make), node_input, given]
            seen.append(refs(*orders))
            for question in "abc":
                ctx.state["kept"] = orders
                await ctx.run_node(ship, orders)
                await ctx.ask(question)

        return Runner(desk, store=store)

    runner(old := deploy(source)).run_sync(old(n=1), state={"given": old(n=1)}, thread_id="t")
    for _ in range(3):
        done = answered(runner(deploy(source + more)))
    assert seen[1] == seen[2] == seen[3] == refs(*done.state["kept"])
    assert (len(set(seen[1])), len(ran)) == (6, 3)


@pytest.mark.parametrize("turns_before", [1, 3, 7, 8])
def test_an_object_in_state_keeps_its_value_in_later_turns(store, deploy, turns_before):
    class State(TypedDict):
        orders: Annotated[list, operator.add]
        last: object

    def runner(order):
        def add(node_input):
            return Event(state={"orders": [order(n=1)], "last": order(n=1)} if node_input else {})

        def look(orders, last):
            return refs(*orders, last)

        return Runner(Workflow("w", [("START", add, look)], state_schema=State), store=store)

    for _ in range(turns_before):
        runner(deploy(MODEL)).run_sync(True, thread_id="t")
    results = [runner(deploy(MODEL + REF)).run_sync(False, thread_id="t") for _ in range(10)]
    first, state = results[0].output, asyncio.run(runner(deploy(MODEL + REF)).get("t")).state
    assert len(set(first)) == turns_before + 1
    assert [each.output for each in results] == [first] * 10
    assert refs(*state["orders"], state["last"]) == first


def test_a_cycle_that_resumes_from_checkpoints_sees_one_value(store, deploy):
    seen = []

    def runner(order):
        def make():
            return Event(state={"order": order(n=1)})

        def look(order):
            seen.extend(refs(order))

        def ask():
            return RequestInput("Again?")

        def again():
            return Event(route="more")

        return Runner(Workflow("w", [("START", make, look, ask, again), (again, {"more": look})]), store=store)

    runner(deploy(MODEL)).run_sync(thread_id="t")
    for source in [MODEL] * 8 + [MODEL + REF] * 12:
        answered(runner(deploy(source)))
    assert seen == [None] * 9 + [seen[-1]] * 12


def test_a_message_keeps_its_value_through_a_second_new_field(store, deploy):
    seen = []

    @node(rerun_on_resume=True)
    async def desk(ctx: Context, given):
        seen.append(refs(given, await ctx.receive("orders")))
        for question in "abc":
            await ctx.ask(question)

    runner, old = Runner(desk, store=store), deploy(MODEL)
    runner.run_sync(state={"given": old(n=1)}, thread_id="t")
    asyncio.run(runner.send("t", "orders", old(n=1)))
    deploy(MODEL + REF)
    runner.resume_sync("t")
    for _ in range(2):
        deploy(MODEL + REF + REF.replace("ref", "other"))
        answered(runner)
    assert seen == [seen[0]] * 3
    assert None not in seen[0]


def test_the_code_from_before_the_deploy_still_reads_the_thread(store, deploy):
    @node(rerun_on_resume=True)
    async def desk(ctx: Context, given):
        await ctx.ask("a")
        await ctx.ask("b")
        return given.n

    runner = Runner(desk, store=store)
    runner.run_sync(state={"given": deploy(MODEL)(n=1)}, thread_id="t")
    deploy(MODEL + REF)
    answered(runner)
    deploy(MODEL)
    assert answered(runner).output == 1


@pytest.mark.parametrize("more", ["; size: int = 0", REF])
def test_a_repeated_increment_counts_once_though_its_class_has_gained_a_field(store, deploy, more):
    class State(TypedDict):
        orders: Annotated[list, operator.add]

    @node(rerun_on_resume=True)
    def desk(ctx: Context):
        ctx.state["orders"] = [sys.modules["shop"].Order(n=1)]
        return None if ctx.resume_inputs else RequestInput("Fine?")

    runner = Runner(Workflow("w", [("START", desk)], state_schema=State), store=store)
    deploy(MODEL)
    runner.run_sync(thread_id="t")
    deploy(MODEL + more)
    assert len(answered(runner).state["orders"]) == 1


def test_the_objects_in_a_long_list_keep_their_values(store, deploy):
    seen = []

    def runner(order):
        def make(ctx: Context):
            ctx.state["written"] = [order(n=n % 7) for n in range(2000)]
            return [order(n=1) for _ in range(2000)]

        @node(rerun_on_resume=True)
        async def desk(ctx: Context):
            seen.append(refs(*await ctx.run_node(make), *ctx.state["written"]))
            await ctx.ask("a")
            await ctx.ask("b")

        return Runner(desk, store=store)

    runner(deploy(MODEL)).run_sync(thread_id="t")
    for _ in range(2):
        done = answered(runner(deploy(MODEL + REF)))
    assert (seen[1], len(set(seen[1]))) == (seen[2], 4000)
    assert refs(*done.state["written"]) == seen[1][2000:]


@pytest.mark.parametrize(("source", "more"), CLASSES)
def test_an_object_from_memory_keeps_its_value_for_the_turn_and_can_be_changed(store, deploy, source, more):
    seen = []

    @node(rerun_on_resume=True)
    async def desk(ctx: Context):
        seen.extend(refs(order := ctx.state["user:order"]))
        await ctx.ask("a")
        await ctx.ask("b")
        order.n = 2

    def look(ctx: Context):
        return ctx.state["user:order"]

    Runner(look, store=store).run_sync(user="ann", state={"user:order": deploy(source)(n=1)})
    deploy(source + more)
    Runner(desk, store=store).run_sync(user="ann", thread_id="t")
    for _ in range(2):
        deploy(source + more)
        answered(Runner(desk, store=store))
    kept = Runner(look, store=store).run_sync(user="ann").output
    assert (kept.n, seen) == (2, refs(kept) * 3)


def test_a_class_in_memory_that_no_longer_fits_fails_only_those_who_read_it(store, deploy):
    def idle():
        return "done"

    def look(ctx: Context):
        return ctx.state["app:order"]

    Runner(idle, store=store).run_sync(state={"app:order": deploy(MODEL)(n=1)})
    deploy("class Order(BaseModel): count: int")
    assert Runner(idle, store=store).run_sync().state == {"app:order": {"n": 1, "note": ""}}
    with pytest.raises(UnsupportedValue):
        Runner(look, store=store).run_sync()
