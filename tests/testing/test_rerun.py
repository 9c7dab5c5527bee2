"""A rerun has no effects, whatever kind of call the code makes."""

import asyncio
import datetime as dt
import operator
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from postgres import sql

from ratoon import (
    CachePolicy,
    Event,
    JoinNode,
    NodeFailed,
    NodeTimeoutError,
    RatoonError,
    RequestInput,
    RetryConfig,
    Runner,
    StoreError,
    UsageError,
    Workflow,
    node,
)
from ratoon.stores.database import named_statements
from ratoon.stores.in_memory import MemoryStore
from ratoon.testing import Clock, Harness, check_export, rerun
from ratoon.testing.past import opened_unchanged, read_past
from ratoon.testing.past_file import exported

effects = []


@pytest.fixture(autouse=True)
def no_effects_yet():
    effects.clear()


async def pay(node_input):
    effects.append(("pay", node_input))
    return f"paid {node_input}"


async def fail(node_input):
    effects.append("fail")
    raise LookupError("No such coupon.")


def parent(body):
    return node(body, name="order", rerun_on_resume=True)


def played(workflow, *inputs, store=None, run=None, **script):
    harness = Harness(workflow, store=store or MemoryStore(), **script)
    for each in inputs or [None]:
        try:
            harness.play_sync(each, thread_id="t", **run or {})
        except RatoonError:
            break
    return harness


def again(workflow, harness, **options):
    effects.clear()
    return asyncio.run(rerun(workflow, "t", store=harness.store, **options))


def export(store, thread_id, path):
    async def work():
        async with opened_unchanged(store) as threads:
            path.write_text(exported(await read_past(threads, thread_id)), "utf-8", "backslashreplace")

    asyncio.run(work())
    return path


@pytest.fixture
def same_again(tmp_path):
    """The unchanged code differs in nothing and does nothing, from the store and from an export."""

    def check(workflow, harness, **options):
        result = again(workflow, harness, **options)
        assert (result.differences, result.unrecorded, result.turns_left) == ([], [], 0)
        assert result.state == asyncio.run(harness.get("t")).state
        assert (
            check_export(workflow, export(harness.store, "t", tmp_path / "t.json"), **options).output == result.output
        )
        assert effects == []
        return result

    return check


def names(result):
    return [each.name for each in result.unrecorded]


def refunding(amount):
    async def body(ctx):
        if await ctx.ask("Refund?", payload=amount, response_schema=bool):
            return await ctx.run_node(pay, amount)

    return parent(body)


def test_recorded_results_and_answers_are_handed_back_and_the_store_is_left_alone(store, same_again):
    harness = played(refunding(40), None, None, store=store, answers={"Refund?": True})
    before = asyncio.run(harness.threads()), asyncio.run(harness.history("t"))
    result = same_again(refunding(40), harness)
    assert (result.status, result.output, len(result.turns)) == ("completed", "paid 40", 2)
    assert (asyncio.run(harness.threads()), asyncio.run(harness.history("t"))) == before


def test_an_approval_of_40_does_not_approve_400_even_if_paying_is_allowed():
    result = again(refunding(400), played(refunding(40), None, None, answers={"Refund?": True}), live=["pay", "$ask"])
    assert (result.status, result.turns_left, effects) == ("stopped", 1, [])
    assert [(each.name, each.input) for each in result.unrecorded] == [("$ask", ["Refund?", 400])]


def test_a_call_without_a_record_runs_only_if_it_is_live_and_no_node_can_catch_that():
    def paying(*amounts):
        async def body(ctx):
            try:
                return await asyncio.gather(*(ctx.run_node(pay, each) for each in amounts))
            except Exception:
                return "caught"

        return parent(body)

    harness = played(paying(1, 2))
    result = again(paying(2, 2, 3), harness)
    assert (result.status, [each.input for each in result.unrecorded], effects) == ("stopped", [2, 3], [])
    result = again(paying(2, 3), harness, live=["pay"])
    assert (result.output, effects) == (["paid 2", "paid 3"], [("pay", 3)])
    assert "order@1/pay@2 has another input\n  -1\n  +3" in str(result.differences[0])
    assert again(paying(2), harness, fresh=["pay"]).differences[0].kind == "removed" and effects == [("pay", 2)]


@pytest.mark.parametrize(
    "options", [{}, {"cache": CachePolicy(key="all")}, {"queue": "bank"}, {"timeout": 60}], ids=str
)
def test_a_leaf_is_no_parent_for_taking_ctx_or_rerunning_on_resume(options, same_again):
    @node(rerun_on_resume=True, **options)
    async def charge(ctx, node_input):
        effects.append("charge")
        ctx.state["charged"] = node_input
        return await ctx.now()

    def flow(amount):
        return parent(calling(charge, amount))

    harness = played(flow(1))
    assert same_again(flow(1), harness).state == {"charged": 1}
    assert (names(again(flow(2), harness)), effects) == (["charge"], [])
    same_again(charge, played(charge, 5))


def calling(child, value):
    async def body(ctx):
        return await ctx.run_node(child, value)

    return body


def test_a_node_that_only_asks_must_ask_the_same_and_never_gets_to_act_on_the_answer(same_again):
    def flow(amount):
        @node(rerun_on_resume=True)
        async def approve(ctx):
            if await ctx.ask("Sure?") and await ctx.ask("Refund?", payload=amount):
                effects.append("refund")
                return "refunded"

        return Workflow("order", [("START", approve, pay)])

    harness = played(flow(40), answers=[True, True])
    assert same_again(flow(40), harness).output == "paid refunded"
    assert (names(again(flow(400), harness, live=["pay"])), effects) == (["$ask"], [])


def test_the_same_words_from_an_asker_with_another_input_are_another_question():
    @node(rerun_on_resume=True)
    async def settle(ctx, node_input):
        return await ctx.ask("OK?") and await ctx.run_node(pay, node_input)

    harness = played(parent(calling(settle, 40)), answers=[True])
    assert (names(again(parent(calling(settle, 400)), harness, live=["pay"])), effects) == (["$ask"], [])


def test_closures_are_told_apart_by_what_they_hold(same_again):
    def flow(*amounts):
        async def body(ctx):
            return [await ctx.run_node(lambda each=each: effects.append(each) or each) for each in amounts]

        return parent(body)

    harness = played(flow(40, 50))
    same_again(flow(40, 50), harness)
    swapped = again(flow(50, 40), harness)
    assert (swapped.output, swapped.differences[0].kind) == ([50, 40], "moved")
    assert (again(flow(400), harness).status, effects) == ("stopped", [])


class Sums(TypedDict, total=False):
    amount: int
    total: Annotated[int, operator.add]


@pytest.mark.parametrize("key", ["amount", "total"])
@pytest.mark.parametrize("reads", ["parameter", "ctx"])
def test_a_result_is_not_handed_to_a_call_that_would_read_other_state(key, reads, same_again):
    refund = {
        ("amount", "parameter"): lambda amount: effects.append(amount),
        ("total", "parameter"): lambda total: effects.append(total),
        ("amount", "ctx"): lambda ctx: effects.append(ctx.state["amount"]),
        ("total", "ctx"): lambda ctx: effects.append(ctx.state["total"]),
    }[key, reads]

    def flow(amount):
        def decide():
            return Event(state={key: amount})

        steps = decide, node(lambda ctx: None, name="other"), node(refund, name="refund")
        return Workflow("order", [("START", *steps)], state_schema=Sums)

    harness = played(flow(40), None, None)
    same_again(flow(40), harness)
    assert again(flow(40), harness, fresh=["decide"]).differences == []
    assert (names(again(flow(400), harness, fresh=["decide"])), effects) == (["refund"], [])


def test_nor_if_its_caller_writes_other_state_or_leaves_a_write_out(same_again):
    def refund(ctx):
        effects.append(ctx.state.get("amount"))

    def halve(ctx):
        ctx.state["limit"] = 20

    def capped(limit=100):
        effects.append(limit)

    def flow(amount, halves=True):
        async def body(ctx):
            ctx.state["amount"] = amount
            await ctx.run_node(refund)
            inner = Workflow("inner", [("START", halve, capped) if halves else ("START", capped)])
            await ctx.run_node(inner)

        return parent(body)

    harness = played(flow(40))
    same_again(flow(40), harness)
    assert names(again(flow(400), harness)) == ["refund"]
    assert (names(again(flow(40, halves=False), harness)), effects) == (["capped"], [])


def test_caught_failures_are_raised_again_without_waiting_for_retries(same_again):
    async def body(ctx):
        try:
            await ctx.run_node(node(fail, retry_config=RetryConfig(2, initial_delay=3600)), 1)
        except NodeFailed as error:
            return error.caused_by(LookupError)

    assert same_again(parent(body), played(parent(body))).output is True


def test_a_failed_turn_fails_again_and_a_fix_can_be_tried():
    flow = Workflow("order", [("START", pay, fail)], retry_config=RetryConfig(2, initial_delay=3600))
    harness = played(flow, 1)
    result = again(flow, harness)
    assert (result.status, result.differences, effects) == ("failed", [], []) and "No such coupon" in result.error
    fixed = Workflow("order", [("START", pay, node(lambda node_input: node_input, name="fail"))])
    assert (again(fixed, harness, fresh=["fail"]).output, effects) == ("paid 1", [])


@pytest.mark.parametrize("around", ["leaf", "graph"])
def test_a_handler_gets_its_record_and_without_one_does_not_run(around, same_again):
    def apologise(error):
        effects.append("apologise")
        return "sorry"

    def flow(handler):
        if around == "leaf":
            return Workflow("order", [("START", node(fail, on_error=handler))])
        return Workflow("order", [("START", fail)], on_error=handler)

    assert same_again(flow(apologise), played(flow(apologise), 1)).output == "sorry"
    harness = played(flow(None), 1)
    assert (names(again(flow(apologise), harness, live=["fail", "order"])), effects) == (["apologise"], [])
    assert (again(flow(apologise), harness, live=["apologise"]).output, effects) == ("sorry", ["apologise"])


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_an_undo_gets_its_record_and_without_one_does_not_run(ending, same_again):
    def pay_back(node_input):
        effects.append("pay back")

    def wait():
        return RequestInput(message="Go on?")

    def flow(undo):
        return Workflow("order", [("START", node(pay, undo=undo), fail if ending == "failed" else wait)])

    def ended(undo):
        harness = played(flow(undo), 1)
        if ending == "cancelled":
            asyncio.run(harness.cancel("t"))
        return harness

    assert same_again(flow(pay_back), ended(pay_back)).status == ending
    harness = ended(None)
    assert (names(again(flow(pay_back), harness)), effects) == (["pay_back"], [])
    assert (again(flow(pay_back), harness, live=["pay_back"]).status, effects) == (ending, ["pay back"])


def test_a_function_with_an_undo_acts_in_its_own_body_though_it_calls_nodes(same_again):
    @node(rerun_on_resume=True, undo=fail)
    async def reserve(ctx):
        effects.append(await ctx.run_node(pay, 1))

    same_again(reserve, played(reserve))


@pytest.mark.steady
def test_a_parents_own_timeout_ends_a_wait_again(same_again):
    async def stuck():
        await asyncio.Event().wait()

    async def body(ctx):
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.run_node(Workflow("late", [("START", stuck)])), 0.3)
        return await ctx.run_node(pay, 1)

    assert same_again(parent(body), played(parent(body))).output == "paid 1"


def test_objects_that_last_are_told_apart_in_any_order():
    class Account:
        def __init__(self, name):
            self.name = name

        async def pay(self):
            return self.name

    def flow(accounts):
        async def body(ctx):
            return [await ctx.run_node(each.pay) for each in accounts]

        return parent(body)

    ann, bob = Account("ann"), Account("bob")
    assert again(flow([bob, ann]), played(flow([ann, bob]))).output == ["bob", "ann"]


def test_sleeps_messages_time_and_chance_are_as_they_were(same_again):
    async def body(ctx):
        await ctx.sleep(dt.timedelta(days=3))
        given = [await ctx.now(), await ctx.uuid(), await ctx.receive("rating"), await ctx.poll("rating")]
        given += [await ctx.ask("More?", timeout=60, default="no"), ctx.idempotency_key, ctx.thread_id]
        return await ctx.run_node(pay, given)

    same_again(parent(body), played(parent(body), messages={"rating": [5, 4]}))


@pytest.mark.steady
def test_races_have_the_same_winners(same_again):
    async def stuck():
        effects.append("stuck")
        await asyncio.Event().wait()

    async def body(ctx):
        first_is_back = asyncio.Event()

        async def slow():
            await first_is_back.wait()
            return "slow"

        finished = []
        for each in asyncio.as_completed([asyncio.create_task(ctx.run_node(slow)), ctx.run_node(pay, 1)]):
            finished.append(await each)
            first_is_back.set()
        loser = asyncio.create_task(ctx.run_node(stuck))
        await ctx.run_node(pay, 2)
        loser.cancel()
        await asyncio.wait([loser])
        try:
            await ctx.run_node(Workflow("late", [("START", stuck)], timeout=0.3))
        except NodeTimeoutError:
            return finished

    assert same_again(parent(body), played(parent(body))).output == ["paid 1", "slow"]


def test_joins_parallel_workers_and_interrupts_play(same_again):
    def items(node_input):
        return [1, 2, 2]

    join = JoinNode("join")
    edges = [("START", items, node(pay, name="each", parallel_worker=True), join), ("START", pay, join)]
    flow = Workflow("order", edges, interrupt_before=["each"])
    result = same_again(flow, played(flow, 9, answers=lambda question: True))
    assert result.output == {"each": ["paid 1", "paid 2", "paid 2"], "pay": "paid 9"}


def test_a_cancelled_turn_is_cancelled_again_and_an_unfinished_one_pauses(same_again):
    async def body(ctx, node_input):
        ctx.state["last"] = await ctx.run_node(pay, node_input)
        return node_input == 2 or await ctx.ask("More?")

    harness = played(parent(body), 1)
    asyncio.run(harness.cancel("t"))
    asyncio.run(harness.submit(9, thread_id="t"))
    asyncio.run(harness.cancel("t"))
    harness.play_sync(2, thread_id="t")
    harness.play_sync(3, thread_id="t")
    result = same_again(parent(body), harness)
    assert [turn.new.status for turn in result.turns] == ["cancelled", "cancelled", "completed", "paused"]


def test_the_user_labels_deps_and_the_memory_of_that_time_are_there_and_memory_is_not_written(same_again):
    async def body(ctx):
        ctx.state["user:visits"] = ctx.state.get("user:visits", 0) + 1
        return await ctx.run_node(pay, [ctx.user, dict(ctx.labels), ctx.deps, ctx.state["user:visits"]])

    flow, tags = parent(body), {"user": "ann", "labels": {"plan": "pro"}}
    harness = Harness(flow, store=MemoryStore(), deps="pool")
    for thread_id in ["before", "t", "between", "t", "after"]:
        harness.play_sync(thread_id=thread_id, **tags)
    memory = harness.store.memory("ann")
    assert same_again(flow, harness, deps="pool").output == "paid ['ann', {'plan': 'pro'}, 'pool', 4]"
    assert harness.store.memory("ann") == memory


def test_a_pruned_thread_another_workflow_and_a_bare_name_are_refused():
    def ask():
        return RequestInput(message="Again?")

    flow = Workflow(
        "order", [("START", ask, back := node(lambda: Event(route="on"), name="back")), (back, {"on": ask})]
    )
    harness = played(flow, answers=[True] * 90, clock=Clock(dt.datetime.now(dt.UTC) + dt.timedelta(days=2)))
    assert again(flow, harness).differences == []
    with pytest.raises(UsageError, match="belongs to the workflow 'order'"):
        again(pay, harness)
    with pytest.raises(UsageError, match="live is a list"):
        again(flow, harness, live="pay")
    asyncio.run(harness.prune(0))
    with pytest.raises(UsageError, match="were pruned"):
        again(flow, harness)


def test_an_encrypted_store_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("RATOON_KEY", "ab" * 32)
    Runner(Workflow("order", [("START", pay)]), store=tmp_path / "s.db").run_sync(1, thread_id="t")
    assert asyncio.run(rerun(Workflow("order", [("START", pay)]), "t", store=tmp_path / "s.db")).output == "paid 1"


@pytest.mark.parametrize("thread_id", ["paused", "completed", "failed", "sleeping", "cancelled", "chat é", "values"])
def test_threads_of_format_1_play_and_their_store_stays_in_that_format(thread_id, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[1] / "formats/v1")
    app, path = __import__("format1_app"), shutil.copy(folder / "store.db", tmp_path)
    app.ran.clear()
    with closing(sqlite3.connect(path)) as db:
        (name,) = db.execute("SELECT workflow FROM threads WHERE name = ?", [thread_id.encode()]).fetchone()
    workflow = next(each for each in vars(app).values() if getattr(each, "name", None) == name)
    result = asyncio.run(rerun(workflow, thread_id, store=path))
    assert (result.differences, result.unrecorded, app.ran) == ([], [], [])
    check_export(workflow, export(path, thread_id, tmp_path / "t.json"))
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_postgres_store_of_format_1_is_refused_and_stays_in_that_format(postgres):
    url = postgres.url(postgres.new_database())
    sql(url, f"CREATE SCHEMA ratoon; SET search_path = ratoon; {named_statements('postgres.sql')['1']}")
    sql(url, "CREATE TABLE ratoon.format AS SELECT 1 AS version")
    with pytest.raises(StoreError, match="left as it is"):
        asyncio.run(rerun(node(lambda: 1, name="one"), "t", store=url))
    assert sql(url, "SELECT version FROM ratoon.format") == [(1,)]


def test_a_thread_on_postgres_plays_from_the_stores_address(postgres_url):
    async def record():
        async with Runner(one, store=postgres_url) as runner:
            await runner.run(thread_id="t")

    one = node(lambda: 1, name="one")
    asyncio.run(record())
    assert asyncio.run(rerun(one, "t", store=postgres_url)).output == 1
