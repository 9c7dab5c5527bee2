"""A worker whose code cannot replay a thread leaves it for one with other code."""

import asyncio
import operator
import os
import sys
from dataclasses import make_dataclass
from types import ModuleType
from typing import Annotated, TypedDict

import pytest
from working import until, working

from ratoon import Context, Event, Runner, ThreadBusy, Threads, Workflow, node
from ratoon.client import following

parent = node(rerun_on_resume=True)


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    return tmp_path / "a.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@parent
async def approve(ctx: Context):
    return await ctx.ask("OK?")


def paying(amount, paid):
    def pay(node_input):
        paid.append(node_input)

    @parent
    async def order(ctx):
        await ctx.run_node(pay, amount)
        return await ctx.ask("OK?")

    return Workflow("w", [("START", order)])


async def answered(workflow, place):
    """A thread that a worker is to take up."""
    async with Runner(workflow, store=place) as runner:
        await runner.answer("t", {(await runner.run(thread_id="t")).questions[0].id: "yes"})


async def set_aside(threads, workers=1):
    async def look():
        thread = await threads.info("t")
        return len(thread.head.tried_by.split()) == workers and thread

    return await until(look)


async def finished_by(workflow, place):
    async with working(workflow, place), Runner(workflow, store=place) as runner:
        runner.store.has_workers = True
        result = await runner.wait("t")
        assert (await runner.info("t")).waits_for is None
        assert "failed" not in [event.kind async for event in runner.events("t")]
        return result.output


async def handed_over(fit, unfit, place):
    """What the thread waited for, and its output once a worker that fits has joined the one that does not."""
    async with Threads(place) as threads, working(unfit, place):
        thread = await set_aside(threads)
        assert thread.status == "paused"
        return thread.waits_for, await finished_by(fit, place)


def test_a_divergence_waits_for_other_code_and_is_tried_once(place):
    paid = []

    async def main():
        await answered(paying(1, paid), place)
        async with Threads(place) as threads, working(paying(2, paid), place):
            thread = await set_aside(threads)
            await asyncio.sleep(1.2)
            assert await threads.info("t") == thread
            assert "other code" in thread.waits_for and "matches no record" in thread.waits_for
            return await finished_by(paying(1, paid), place)

    assert (asyncio.run(main()), paid) == ("yes", [1])


def test_a_graph_that_lacks_a_node_does_not_go_past_it(place):
    def draft():
        pass

    def send(node_input):
        return ["sent", node_input]

    async def main():
        await answered(fit := Workflow("w", [("START", draft, approve, send)]), place)
        return await handed_over(fit, Workflow("w", [("START", draft, send)]), place)

    why, output = asyncio.run(main())
    assert "no node 'approve'" in why and output == ["sent", "yes"]


class Log(TypedDict):
    log: Annotated[list, operator.add]


def write(ctx):
    ctx.state["log"] = [1]


def test_a_missing_reducer_for_what_the_turn_has_added_waits_for_other_code(place):
    async def main():
        await answered(fit := Workflow("w", [("START", write, approve)], state_schema=Log), place)
        return await handed_over(fit, Workflow("w", [("START", write, approve)]), place)

    why, output = asyncio.run(main())
    assert "reducer" in why and output == "yes"


def test_many_tries_count_as_no_crash(tmp_path):
    async def main():
        await answered(paying(1, []), place := tmp_path / "a.db")
        async with Threads(place) as threads:
            await threads.resubmit("t")
            for workers in range(1, 8):
                async with working(paying(2, []), place):
                    assert (await set_aside(threads, workers)).status == "running"
        return await finished_by(paying(1, []), place)

    assert asyncio.run(main()) == "yes"


@pytest.mark.parametrize("choice", ["resubmit", "resume", "cancel"])
def test_a_person_can_settle_a_thread_that_waits_for_other_code(place, choice):
    async def main():
        await answered(paying(1, []), place)
        async with Runner(unfit := paying(2, []), store=place) as runner, working(unfit, place):
            await set_aside(runner)
            await getattr(runner, choice)("t", **({} if choice == "cancel" else {"on_divergence": "reuse"}))
            return (await runner.wait("t")).status, (await runner.info("t")).waits_for

    assert asyncio.run(main()) == ("cancelled" if choice == "cancel" else "completed", None)


def test_wait_says_why_and_gives_up_in_the_end(place, caplog, monkeypatch):
    monkeypatch.setattr(following, "_SHORT_SLEEP", 0.3)

    async def main():
        await answered(paying(1, []), place)
        async with Runner(unfit := paying(2, []), store=place) as runner, working(unfit, place):
            runner.store.has_workers = True
            with pytest.raises(ThreadBusy, match="matches no record"):
                await runner.wait("t")

    asyncio.run(main())
    assert caplog.text.count("The thread 't' waits for a worker with other code") == 1


def test_a_value_that_cannot_be_stored_is_still_a_failure(place):
    def wrong():
        return object()

    async def main():
        async with Runner(wrong, store=place) as runner, working(wrong, place):
            return (await runner.wait(await runner.submit())).status

    assert asyncio.run(main()) == "failed"


def test_a_missing_reducer_for_a_write_of_this_turn_waits_for_other_code(place):
    async def main():
        await answered(fit := Workflow("w", [("START", write, approve)], state_schema=Log), place)
        return await handed_over(fit, Workflow("w", [("START", write, approve)]), place)

    why, output = asyncio.run(main())
    assert "reducer" in why and output == "yes"


def test_a_route_on_record_that_has_no_edge_does_not_run_its_node_again(place):
    judged = []

    def judge():
        judged.append(1)
        return Event(route="ask")

    async def main():
        await answered(fit := Workflow("w", [("START", judge, {"ask": approve})]), place)
        unfit = Workflow("w", [("START", judge, {"check": approve})])
        async with Threads(place) as threads, working(unfit, place), working(unfit, place):
            await set_aside(threads, 2)
        return await finished_by(fit, place)

    assert (asyncio.run(main()), judged) == ("yes", [1])


def test_a_missing_node_that_is_called_by_name_waits_for_other_code(place):
    @parent
    async def order(ctx):
        return await ctx.run_node("approve")

    async def main():
        await answered(fit := Workflow("w", [("START", order)], nodes=[approve]), place)
        return await handed_over(fit, Workflow("w", [("START", order)]), place)

    why, output = asyncio.run(main())
    assert "no node 'approve'" in why and output == "yes"


@pytest.mark.parametrize("change", ["missing", "changed"])
@pytest.mark.parametrize("reader", ["a parent that catches", "a sync node"])
def test_a_value_whose_class_does_not_fit_waits_for_other_code(place, monkeypatch, change, reader):
    shop = ModuleType(f"shop_{os.urandom(4).hex()}")
    monkeypatch.setitem(sys.modules, shop.__name__, shop)
    went_astray = []

    def declare(name, *fields):
        cls = make_dataclass(name, fields)
        cls.__module__ = shop.__name__
        vars(shop)["Order"] = cls
        return cls

    def make():
        return shop.Order(3)

    @parent
    async def catching(ctx):
        try:
            order = await ctx.run_node(make)
        except Exception:
            return await ctx.run_node(lambda: went_astray.append(1))
        await ctx.ask("OK?")
        return order.total

    def keep(ctx):
        ctx.state["order"] = make()

    def read(ctx):
        return ctx.state["order"].total

    async def main():
        fit = declare("Order", "total")
        await answered(workflow := Workflow("w", [("START", *steps)]), place)
        if change == "changed":
            declare("Order", "total", "currency")
        else:
            del shop.Order
            fit.__qualname__ = "Hidden"
        async with Threads(place) as threads, working(workflow, place):
            assert "Order" in (await set_aside(threads)).waits_for
        shop.Order, fit.__qualname__ = fit, "Order"
        return await finished_by(workflow, place)

    steps = [keep, approve, read] if reader == "a sync node" else [catching]
    assert (asyncio.run(main()), went_astray) == (3, [])
