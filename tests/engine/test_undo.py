"""`node(undo=)`: when undo functions run, and what a resume makes of the calls around them."""

import asyncio
import operator
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated, TypedDict

import pytest

from ratoon import (
    Agent,
    CachePolicy,
    Context,
    Event,
    FunctionTool,
    JoinNode,
    NodeFailed,
    ReplayDivergence,
    RequestInput,
    RetryConfig,
    Runner,
    ThreadBusy,
    Threads,
    UsageError,
    Worker,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, ToolCall, check_crash_safety


class Shop:
    """Each reservation gets the next ticket. `down` has the names of what fails for now."""

    def __init__(self):
        self.log, self.keys, self.down = [], [], {"ship"}

        async def release(ctx: Context, node_input):
            self.did("release", node_input)

        async def reserve(ctx: Context, node_input=None):
            self.keys.append(ctx.idempotency_key)
            ctx.state["ticket"] = ticket = f"t{len(self.keys)}"
            return self.did("reserve", ticket)

        async def ship(node_input=None):
            return self.did("ship", node_input)

        self.reserve, self.ship = node(reserve, undo=release), node(ship)

    def did(self, what, value=None):
        if what in self.down:
            raise ConnectionError(f"{what} is down")
        self.log.append(what if value is None else f"{what} {value}")
        return value

    def taken(self):
        log, self.log = self.log, []
        return log

    async def fails_then_resumes(self, runner, **options):
        with pytest.raises(NodeFailed, match="ship is down"):
            await runner.run(thread_id="t", **options)
        first, self.down = self.taken(), set()
        result = await runner.resume("t")
        return first, self.taken(), result


@pytest.fixture
def shop():
    return Shop()


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def parent(function=None, **options):
    return node(function, rerun_on_resume=True, **options)


def flow(*steps, name="flow", **options):
    return Workflow(name, [("START", *steps)], **options)


async def approve(node_input):
    return RequestInput("Go on?", payload=node_input)


def statuses(call):
    return {call.path: call.status} | {
        path: status for each in call.children for path, status in statuses(each).items()
    }


@on_a_loop
async def test_a_failure_undoes_in_reverse_order_and_a_resume_runs_those_calls_afresh(shop, store):
    steps = node(lambda: shop.did("check"), name="check"), shop.reserve, node(shop.reserve, name="again"), shop.ship
    runner = Runner(flow(*steps), store=store)
    first, second, result = await shop.fails_then_resumes(runner)
    assert first == ["check", "reserve t1", "reserve t2", "release t2", "release t1"]
    assert second == ["reserve t3", "reserve t4", "ship t4"]
    assert len(set(shop.keys)) == 4
    assert result.state == {"ticket": "t4"}
    history = statuses(await runner.history("t"))
    assert history["flow@1/reserve@1"] == "undone"
    assert history["flow@1/reserve@1/release@undo"] == history["flow@1/reserve@2"] == "completed"


@on_a_loop
async def test_nothing_is_undone_between_retries_or_when_on_error_recovers(shop):
    async def order(ctx: Context):
        await ctx.run_node(shop.ship, await ctx.run_node(shop.reserve))

    twice = RetryConfig(max_attempts=2, initial_delay=0)
    await Runner(parent(order, retry_config=twice, on_error=lambda error: "later"), store="memory").run()
    assert shop.taken() == ["reserve t1"]
    first, second, _ = await shop.fails_then_resumes(Runner(parent(order, retry_config=twice), store="memory"))
    assert (first, second) == (["reserve t2", "release t2"], ["reserve t3", "ship t3"])


@on_a_loop
async def test_a_failure_that_is_caught_further_up_undoes_only_what_is_under_it(shop):
    @parent
    async def trip(ctx: Context):
        await ctx.run_node(shop.reserve)
        try:
            await ctx.run_node(flow(shop.reserve, shop.ship))
        except NodeFailed:
            await ctx.run_node(lambda: shop.did("apologise"))
        return await ctx.ask("Well?")

    runner = Runner(trip, store="memory")
    paused = await runner.run(thread_id="t")
    assert (await runner.resume("t", {paused.questions[0].id: "fine"})).output == "fine"
    assert shop.log == ["reserve t1", "reserve t2", "release t2", "apologise"]


@pytest.mark.parametrize("run_id", [None, "the-order"])
@on_a_loop
async def test_a_parent_that_is_called_again_after_it_failed_reserves_under_a_new_key(shop, run_id):
    order = flow(shop.reserve, shop.ship)

    @parent
    async def insist(ctx: Context):
        try:
            return await ctx.run_node(order, run_id=run_id)
        except NodeFailed:
            shop.down.clear()
            return await ctx.run_node(order, run_id=run_id)

    assert (await Runner(insist, store="memory").run()).output == "t2"
    assert len(set(shop.keys)) == 2


@on_a_loop
async def test_what_a_cancelled_parent_had_finished_is_undone_when_its_caller_ends(shop):
    reserved = asyncio.Event()

    @parent
    async def slow(ctx: Context):
        await ctx.run_node(shop.reserve)
        reserved.set()
        await asyncio.Event().wait()

    @parent
    async def race(ctx: Context):
        loser = asyncio.ensure_future(ctx.run_node(slow))
        await reserved.wait()
        loser.cancel()
        return await ctx.run_node(shop.reserve)

    assert (await Runner(race, store="memory").run()).output == "t2"
    assert shop.log == ["reserve t1", "reserve t2", "release t1"]


@pytest.mark.parametrize("pauses", [False, True])
@on_a_loop
async def test_a_closure_under_finished_parents_is_undone_and_they_run_again(shop, store, pauses):
    @parent
    async def book(ctx: Context):
        await ctx.run_node(lambda: shop.did("quote"))
        tickets = []
        for who in ("ann", "bob"):
            made = node(shop.reserve, undo=lambda node_input, who=who: shop.did("release", f"{node_input} of {who}"))
            tickets.append(await ctx.run_node(made, who))
        return shop.did("booked", "+".join(tickets))

    runner = Runner(flow(flow(book, name="inner"), *[approve] * pauses, shop.ship), store=store)
    with pytest.raises(NodeFailed):
        paused = await runner.run(thread_id="t")
        await runner.resume("t", {paused.questions[0].id: "yes"})
    assert shop.taken() == [
        "quote",
        "reserve t1",
        "reserve t2",
        "booked t1+t2",
        "release t2 of bob",
        "release t1 of ann",
    ]
    shop.down.clear()
    result = await runner.resume("t")
    assert shop.log[:3] == ["reserve t3", "reserve t4", "booked t3+t4"]
    assert [each.payload for each in result.questions] == ["t3+t4"] if pauses else result.output == "t3+t4"


@pytest.mark.parametrize("kind", ["graph", "python"])
@on_a_loop
async def test_a_later_call_runs_again_only_if_what_it_was_given_has_changed(shop, kind):
    def by_input(node_input):
        shop.did("by input", node_input)

    def by_parameter(ticket):
        shop.did("by parameter", ticket)

    def by_state(ctx: Context):
        shop.did("by state", ctx.state["ticket"])

    def price(ctx: Context):
        ctx.state["total"] = shop.did("price", 5)

    def charge(ctx: Context, total):
        shop.did("charge", total)

    @parent
    async def python(ctx: Context):
        ticket = await ctx.run_node(shop.reserve)
        await ctx.run_node(by_input, ticket)
        await ctx.run_node(lambda: shop.did("by closure", ticket))
        for each in (by_parameter, by_state, price, charge, shop.ship):
            await ctx.run_node(each)

    graph = flow(shop.reserve, by_input, by_parameter, by_state, price, charge, shop.ship)
    _, second, result = await shop.fails_then_resumes(Runner(graph if kind == "graph" else python, store="memory"))
    closure = ["by closure t2"] * (kind == "python")
    assert second == ["reserve t2", "by input t2", *closure, "by parameter t2", "by state t2", "ship"]
    assert result.state == {"ticket": "t2", "total": 5}


@on_a_loop
async def test_a_step_that_was_kept_once_is_kept_through_a_second_undo(shop):
    runner = Runner(flow(shop.reserve, lambda: shop.did("mail"), shop.ship), store="memory")
    for attempt in (runner.run, runner.resume):
        with pytest.raises(NodeFailed, match="ship is down"):
            await attempt(thread_id="t")
    shop.down.clear()
    await runner.resume("t")
    assert shop.log == ["reserve t1", "mail", "release t1", "reserve t2", "release t2", "reserve t3", "ship"]


@dataclass
class Booking:
    seat: int


@pytest.mark.parametrize(
    "wrap", [str, lambda ticket: Booking(int(ticket[1])), lambda ticket: [ticket], lambda ticket: {"code": ticket}]
)
@on_a_loop
async def test_a_closure_that_holds_an_undone_result_runs_again(shop, wrap):
    @parent
    async def order(ctx: Context):
        token = wrap(await ctx.run_node(shop.reserve))
        return await ctx.run_node(shop.ship, await ctx.run_node(lambda: repr(token)))

    _, _, result = await shop.fails_then_resumes(Runner(order, store="memory"))
    assert result.output == repr(wrap("t2"))


@on_a_loop
async def test_a_closure_that_holds_only_what_lives_long_is_kept(shop):
    @parent
    async def order(ctx: Context):
        deps = ctx.deps
        await ctx.run_node(shop.reserve)
        await ctx.run_node(lambda: deps.did("charge"))
        await ctx.run_node(node(partial(shop.did, "mail"), name="mail"))
        await ctx.run_node(shop.ship)

    other = Shop()
    _, second, _ = await shop.fails_then_resumes(Runner(order, store="memory", deps=other))
    assert (second, other.log) == (["reserve t2", "ship"], ["charge"])


@on_a_loop
async def test_an_answer_stands_unless_its_question_shows_what_was_undone(shop):
    @parent
    async def order(ctx: Context):
        ticket = await ctx.run_node(shop.reserve)
        answers = [await ctx.ask("Gift wrap?"), await ctx.ask("This ticket?", payload=ticket)]
        return await ctx.run_node(shop.ship, answers)

    runner = Runner(order, store="memory")
    result = await runner.run(thread_id="t")
    result = await runner.resume("t", {result.questions[0].id: "wrap"})
    with pytest.raises(NodeFailed):
        await runner.resume("t", {result.questions[0].id: "old"})
    shop.down.clear()
    [question] = (await runner.resume("t")).questions
    assert question.payload == "t2"
    assert (await runner.resume("t", {question.id: "new"})).output == ["wrap", "new"]


@on_a_loop
async def test_a_caught_failure_after_an_undone_call_runs_again_on_request(shop):
    @parent
    async def order(ctx: Context):
        await ctx.run_node(shop.reserve)
        try:
            return await ctx.run_node(shop.ship, "box")
        except NodeFailed:
            await ctx.run_node(lambda: shop.did("apologise"))
            raise

    runner = Runner(order, store="memory")
    with pytest.raises(NodeFailed, match='retry="failed"'):
        await runner.run(thread_id="t")
    shop.down.clear()
    assert (await runner.resume("t", retry="failed")).output == "box"
    assert shop.log == ["reserve t1", "apologise", "release t1", "reserve t2", "ship box"]


@on_a_loop
async def test_a_result_that_on_error_gave_is_not_undone(shop):
    shop.down.add("reserve")
    runner = Runner(flow(node(shop.reserve, on_error=lambda error: "none left"), approve, shop.ship), store="memory")
    paused = await runner.run(thread_id="t")
    with pytest.raises(NodeFailed):
        await runner.resume("t", {paused.questions[0].id: "yes"})
    assert shop.log == []


@on_a_loop
async def test_a_cancel_finds_the_children_of_every_attempt_of_a_parent_that_reads_its_key(shop):
    @parent(retry_config=RetryConfig(initial_delay=0))
    async def order(ctx: Context):
        shop.down.add(ctx.idempotency_key)
        await ctx.run_node(shop.reserve, f"mirror {ctx.attempt_count}")
        if ctx.attempt_count == 1:
            raise ConnectionError
        await ctx.ask("Go on?")

    await (runner := Runner(order, store="memory")).run(thread_id="t")
    await Runner(order, store=runner.store).cancel("t")
    assert shop.log == ["reserve t1", "reserve t2", "release t2", "release t1"]


@on_a_loop
async def test_neither_a_cancel_nor_a_parent_that_stops_waiting_cuts_an_undo_off(shop):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def release(node_input):
        began.set()
        await may_end.wait()
        shop.did("release", node_input)

    async def hang():
        gave_up.set()
        await asyncio.Event().wait()

    @parent
    async def order(ctx: Context):
        child = asyncio.ensure_future(ctx.run_node(flow(node(shop.reserve, undo=release), shop.ship)))
        await began.wait()
        child.cancel()
        await ctx.run_node(hang)

    runner, gave_up = Runner(order, store="memory"), asyncio.Event()
    running = asyncio.create_task(runner.run(thread_id="t"))
    await gave_up.wait()
    cancels = asyncio.gather(runner.cancel("t"), runner.cancel("t"))
    while not (await runner.info("t")).posted:
        await asyncio.sleep(0)
    may_end.set()
    assert [each.status for each in (*await cancels, await running)] == ["cancelled"] * 3
    assert shop.log == ["reserve t1", "release t1"]


@on_a_loop
async def test_a_request_input_after_an_undone_call_is_asked_anew(shop):
    @parent
    async def order(ctx: Context):
        if not ctx.resume_inputs:
            return RequestInput(payload=await ctx.run_node(shop.reserve), interrupt_id="ok")
        return await ctx.run_node(shop.ship, ctx.resume_inputs["ok"])

    runner = Runner(order, store="memory")
    paused = await runner.run(thread_id="t")
    with pytest.raises(NodeFailed):
        await runner.resume("t", {paused.questions[0].id: "yes"})
    assert [each.payload for each in (await runner.resume("t")).questions] == ["t2"]
    assert (await runner.cancel("t")).status == "cancelled"
    assert shop.log == ["reserve t1", "release t1", "reserve t2", "release t2"]


@on_a_loop
async def test_a_running_turn_that_is_cancelled_is_undone(shop, store):
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    runner = Runner(flow(shop.reserve, hang), store=store)
    running = asyncio.create_task(runner.run(thread_id="t"))
    await began.wait()
    assert (await runner.cancel("t")).state == {}
    assert (await running).status == "cancelled"
    assert shop.log == ["reserve t1", "release t1"]


@pytest.mark.parametrize("then", ["resume", "cancel", "worker"])
@on_a_loop
async def test_a_cancel_without_the_code_leaves_the_undo_to_whoever_has_it(shop, store, then):
    runner = Runner(workflow := flow(shop.reserve, approve), store=store)
    await runner.run(thread_id="t")
    for _ in range(2):
        assert (await Threads(runner.store).cancel("t")).status == "running"
    assert await runner.questions("t") == []
    with pytest.raises(ThreadBusy):
        await runner.run(thread_id="t")
    if then == "worker":
        working = asyncio.create_task((worker := Worker([workflow], store=runner.store)).run())
        result = await runner.wait("t")
        worker.stop()
        await working
    else:
        result = await getattr(runner, then)("t")
    assert result.status == "cancelled"
    assert shop.log == ["reserve t1", "release t1"]


@on_a_loop
async def test_an_interrupt_undoes_the_paused_turn_before_the_next_begins(shop, store):
    runner = Runner(flow(shop.reserve, approve), store=store)
    await runner.run(thread_id="t")
    assert (await runner.run(thread_id="t", if_busy="interrupt")).questions[0].payload == "t2"
    assert shop.log == ["reserve t1", "release t1", "reserve t2"]


@on_a_loop
async def test_a_no_at_an_interrupt_undoes_the_turn(shop):
    runner = Runner(flow(shop.reserve, shop.ship, interrupt_before=["ship"]), store="memory")
    paused = await runner.run(thread_id="t")
    assert (await runner.resume("t", {paused.questions[0].id: False})).status == "cancelled"
    assert shop.log == ["reserve t1", "release t1"]


@pytest.mark.parametrize("then", ["resume", "cancel"])
@on_a_loop
async def test_an_undo_that_fails_is_reported_past_any_except_and_tried_again_under_its_key(shop, store, then):
    keys = []

    async def refund(ctx: Context, node_input):
        keys.append(ctx.idempotency_key)
        shop.did("refund", node_input)

    @parent
    async def order(ctx: Context):
        try:
            return await ctx.run_node(flow(shop.reserve, node(lambda: 40, name="pay", undo=refund), shop.ship))
        except NodeFailed:
            shop.did("went on")

    runner, shop.down = Runner(order, store=store), {"ship", "refund"}
    with pytest.raises(NodeFailed, match=r"(?s)pay@1/refund@undo raised ConnectionError.*ship is down"):
        await runner.run(thread_id="t")
    assert "refund is down" in (await runner.get("t")).error
    with pytest.raises(NodeFailed, match="refund is down"):
        await getattr(runner, then)("t")
    shop.down.clear()
    await getattr(runner, then)("t")
    assert shop.log == ["reserve t1", "refund 40", "release t1", *["reserve t2", "ship 40"] * (then == "resume")]
    assert len(keys) == 3
    assert len(set(keys)) == 1


@on_a_loop
async def test_an_undo_may_be_a_node_with_retries_and_children_and_reads_the_state_that_its_call_left(shop):
    @parent(retry_config=RetryConfig(initial_delay=0))
    async def release(ctx: Context, ticket):
        await ctx.run_node(lambda: shop.did("told", ticket))
        if ctx.attempt_count < 3:
            raise ConnectionError

    steps = node(shop.reserve, undo=release), lambda: Event(state={"ticket": "other"}), shop.ship
    first, _, _ = await shop.fails_then_resumes(Runner(flow(*steps), store="memory"))
    assert first == ["reserve t1", "told t1"]


@on_a_loop
async def test_an_undo_that_asks_is_refused(shop):
    async def release(ctx: Context):
        await ctx.ask("Really?")

    runner = Runner(flow(node(shop.reserve, undo=release), shop.ship), store="memory")
    with pytest.raises(UsageError, match="an undo cannot pause"):
        await runner.run(thread_id="t")
    assert await runner.questions("t") == []


@on_a_loop
async def test_each_item_of_a_parallel_worker_is_undone(shop):
    async def book(node_input):
        return f"t{node_input}"

    each = node(book, undo=lambda node_input: shop.did("release", node_input), parallel_worker=True)
    runner = Runner(flow(lambda: [1, 2, 3], each, approve), store="memory")
    await runner.run(thread_id="t")
    await runner.cancel("t")
    assert sorted(shop.log) == ["release t1", "release t2", "release t3"]


@pytest.mark.parametrize("nested", [False, True])
@on_a_loop
async def test_a_tool_is_undone_and_the_model_is_told_its_new_result(shop, nested):
    async def book(ctx: Context, seat: str):
        return await (ctx.run_node(shop.reserve) if nested else shop.reserve.func(ctx))

    tool = parent(book) if nested else node(book, undo=lambda node_input: shop.did("release", node_input))
    model = ScriptedModel([ToolCall("book", {"seat": "4A"}), *[lambda request: f"got {request.prompt}"] * 2])
    runner = Runner(flow(Agent("clerk", "Book.", tools=[tool], model=model), approve, shop.ship), store="memory")
    paused = await runner.run("a seat", thread_id="t")
    with pytest.raises(NodeFailed):
        await runner.resume("t", {paused.questions[0].id: "yes"})
    assert (await runner.resume("t")).questions[0].payload == "got t2"
    assert shop.log == ["reserve t1", "release t1", "reserve t2"]


@on_a_loop
async def test_a_tool_call_that_was_declined_is_not_undone(shop):
    tool = FunctionTool(lambda: shop.did("book"), True, name="book", undo=lambda: shop.did("release"))
    clerk = Agent("clerk", "Book.", tools=[tool], model=ScriptedModel([ToolCall("book", {}), "Not booked."]))
    runner = Runner(flow(clerk, shop.ship), store="memory")
    paused = await runner.run("a seat", thread_id="t")
    with pytest.raises(NodeFailed, match="ship is down"):
        await runner.resume("t", {paused.questions[0].id: False})
    assert shop.log == []


def test_a_crash_check_accepts_that_undone_calls_run_again():
    failing = flow(node(lambda: 1, name="reserve", undo=lambda: None), lambda: 1 / 0)

    @parent
    async def order(ctx: Context):
        with suppress(NodeFailed):
            await ctx.run_node(failing)
        return "gave up"

    assert check_crash_safety(order) > 3


@on_a_loop
async def test_a_queued_call_is_undone_by_its_caller_and_sent_off_afresh(shop, postgres_url):
    workflow = flow(node(shop.reserve, name="reserve_far_away", queue="undo"), shop.ship)
    working = asyncio.create_task((worker := Worker([workflow], store=postgres_url, queues=["default", "undo"])).run())
    async with Runner(workflow, store=postgres_url) as runner:
        try:
            assert (await runner.wait(await runner.submit(thread_id="t"))).status == "failed"
            shop.down.clear()
            await runner.resubmit("t")
            assert (await runner.wait("t")).output == "t2"
        finally:
            worker.stop()
            await working
    assert shop.log == ["reserve t1", "release t1", "reserve t2", "ship t2"]


@on_a_loop
async def test_what_could_not_be_undone_is_refused_before_it_runs(shop):
    with pytest.raises(UsageError, match="both an undo and a cache"):
        node(shop.reserve, cache=CachePolicy())
    with pytest.raises(UsageError, match="is a function such as"):
        node(shop.ship, undo="release")
    with pytest.raises(UsageError, match="runs on a queue"):
        await Runner(flow(flow(shop.reserve, name="inner", queue="refused")), store="memory").run()
    assert shop.log == []


@on_a_loop
async def test_a_cached_parent_keeps_no_result_that_can_be_undone(shop):
    runner = Runner(flow(flow(shop.reserve, name="inner", cache=CachePolicy(key="shared"))), store="memory")
    assert [(await runner.run()).output for _ in range(2)] == ["t1", "t2"]


@on_a_loop
async def test_a_divergence_undoes_nothing(shop):
    wanted = ["a"]

    @parent
    async def order(ctx: Context):
        await ctx.run_node(shop.reserve, wanted[0])
        await ctx.ask("Go on?")

    runner = Runner(order, store="memory")
    await runner.run(thread_id="t")
    wanted[0] = "b"
    with pytest.raises(ReplayDivergence):
        await runner.resume("t")
    assert shop.log == ["reserve t1"]


@on_a_loop
async def test_a_deploy_cannot_drop_an_undo_that_is_owed(shop):
    runner = Runner(flow(shop.reserve, approve), store="memory")
    await runner.run(thread_id="t")
    with pytest.raises(ReplayDivergence, match="reserve@1 has to be undone"):
        await Runner(flow(shop.reserve.func, approve), store=runner.store).cancel("t")
    with_new_step = flow(node(lambda: shop.did("new"), name="new"), shop.reserve, approve)
    assert (await Runner(with_new_step, store=runner.store).resume("t")).status == "cancelled"
    assert shop.log == ["reserve t1", "release t1"]


def give_back(ctx: Context, node_input):
    ctx.deps.did("gave back", node_input)


@on_a_loop
async def test_an_undo_of_a_module_is_found_though_a_deploy_has_dropped_its_step(shop):
    reserve = node(shop.reserve, undo=give_back)
    runner = Runner(flow(reserve, approve), store="memory")
    await runner.run(thread_id="t")
    await Runner(flow(approve), store=runner.store, deps=shop).cancel("t")
    assert shop.log == ["reserve t1", "gave back t1"]


@on_a_loop
async def test_an_undo_that_a_deploy_adds_covers_the_calls_that_a_resume_passes(shop):
    runner = Runner(flow(shop.reserve.func, approve, shop.ship), store="memory")
    paused = await runner.run(thread_id="t")
    with pytest.raises(NodeFailed):
        await Runner(flow(shop.reserve, approve, shop.ship), store=runner.store).resume(
            "t", {paused.questions[0].id: 1}
        )
    assert shop.log == ["reserve t1", "release t1"]


@on_a_loop
async def test_every_round_of_a_long_cycle_is_undone_in_spite_of_pruning(shop, store):
    def choose(node_input):
        return Event(route=node_input)

    edges = [("START", approve, choose, {"wait": approve, "buy": shop.reserve}), (shop.reserve, approve)]
    runner = Runner(Workflow("rounds", edges), store=store)
    result = await runner.run(thread_id="t")
    for answer in ["wait"] * 8 + ["buy"] * 6 + ["wait"] * 6:
        result = await runner.resume("t", {result.questions[0].id: answer})
    await runner.prune(0)
    await runner.cancel("t")
    assert shop.log[6:] == [f"release t{number}" for number in range(6, 0, -1)]


@on_a_loop
async def test_a_fork_undoes_only_its_own_work_and_runs_afresh_what_the_original_has_undone(shop):
    runner = Runner(flow(shop.reserve, node(shop.reserve, name="again"), approve), store="memory")
    await runner.run(thread_id="t")
    await runner.fork("t", at="flow@1/again@1", new_thread_id="early")
    await runner.resume("early")
    await runner.cancel("early")
    assert shop.taken() == ["reserve t1", "reserve t2", "reserve t3", "release t3"]
    await runner.cancel("t")
    with pytest.raises(UsageError, match="has been undone"):
        await runner.fork("t", at="flow@1/approve@1", state={"x": 1})
    await runner.fork("t", at="flow@1/approve@1", new_thread_id="late")
    assert (await runner.resume("late")).questions[0].payload == "t5"


@on_a_loop
async def test_memory_never_gets_what_an_undone_call_wrote(shop, store):
    class State(TypedDict, total=False):
        points: Annotated[int, operator.add]

    greet = node(lambda: Event(state={"user:seen": True}), name="greet")
    reserve = node(lambda: Event(state={"user:seat": "4A", "points": 1}), name="reserve", undo=lambda: None)
    runner = Runner(flow(greet, reserve, approve, state_schema=State), store=store)
    await runner.run(thread_id="t", user="ann")
    assert (await runner.cancel("t")).state == {"user:seen": True}
    assert (await Runner(lambda: None, store=runner.store).run(user="ann")).state == {"user:seen": True}


@on_a_loop
async def test_erasing_and_deleting_run_no_undo(shop):
    began = asyncio.Event()

    async def hang(node_input):
        began.set()
        await asyncio.Event().wait()

    runner = Runner(flow(shop.reserve, approve, hang), store="memory")
    await runner.run(thread_id="paused")
    await runner.delete("paused")
    paused = await runner.run(thread_id="t", user="ann")
    running = asyncio.create_task(runner.resume("t", {paused.questions[0].id: 1}))
    await began.wait()
    assert await runner.erase(user="ann") == 1
    await asyncio.gather(running, return_exceptions=True)
    assert shop.log == ["reserve t1", "reserve t2"]


@on_a_loop
async def test_a_branch_that_a_join_leaves_behind_is_undone(shop):
    reserved = asyncio.Event()

    async def hang():
        reserved.set()
        await asyncio.Event().wait()

    async def quick():
        await reserved.wait()

    slow = flow(shop.reserve, hang, name="slow")
    await Runner(flow((slow, quick), JoinNode("first", quorum=1)), store="memory").run()
    assert shop.log == ["reserve t1", "release t1"]


class SlowDesk:
    """Its first reservation is made on a thread, which returns only once `notice` has been cancelled."""

    def __init__(self, shop):
        self.began, go_on = threading.Event(), threading.Event()

        def reserve(ctx: Context):
            shop.keys.append(ctx.idempotency_key)
            ctx.state["desk"] = "open"
            self.began.set()
            go_on.wait(30)
            return shop.did("reserve", f"t{len(shop.keys)}")

        async def notice():
            try:
                while not go_on.is_set():
                    await asyncio.sleep(0.01)
            finally:
                asyncio.get_running_loop().call_later(0.05, go_on.set)

        reserving = node(reserve, undo=lambda node_input, desk: shop.did("release", node_input))
        self.flow = flow((reserving, notice), JoinNode("both"), name="desk")

    async def has_begun(self):
        await asyncio.to_thread(self.began.wait, 30)


@on_a_loop
async def test_a_cancel_undoes_a_sync_call_that_finishes_on_its_thread(shop, store):
    runner = Runner((desk := SlowDesk(shop)).flow, store=store)
    running = asyncio.create_task(runner.run(thread_id="t"))
    await desk.has_begun()
    assert (await runner.cancel("t")).state == {}
    assert (await running).status == "cancelled"
    assert shop.log == ["reserve t1", "release t1"]


@pytest.mark.parametrize("kind", ["graph", "task group"])
@on_a_loop
async def test_a_failure_elsewhere_undoes_a_sync_call_that_finishes_on_its_thread(shop, kind):
    desk = SlowDesk(shop)

    async def ship():
        await desk.has_begun()
        shop.did("ship")

    @parent
    async def together(ctx):
        async def run(each):
            await ctx.run_node(each)

        async with asyncio.TaskGroup() as group:
            group.create_task(run(desk.flow))
            group.create_task(run(ship))

    workflow = flow((desk.flow, ship), JoinNode("all")) if kind == "graph" else together
    first, then, _ = await shop.fails_then_resumes(Runner(workflow, store="memory"))
    assert (first, sorted(then)) == (["reserve t1", "release t1"], ["reserve t2", "ship"])
    assert len(set(shop.keys)) == 2


@pytest.mark.parametrize("pauses", [False, True])
@on_a_loop
async def test_a_sync_call_that_its_parent_gave_up_on_is_undone(shop, pauses):
    desk = SlowDesk(shop)

    @parent
    async def impatient(ctx):
        async def reserve():
            await ctx.run_node(desk.flow)

        task = asyncio.create_task(reserve())
        await ctx.run_node(node(desk.has_begun, name="wait"))
        task.cancel()
        await asyncio.wait([task])
        return await ctx.ask("Sure?") if pauses else True

    runner = Runner(impatient, store="memory")
    result = await runner.run(thread_id="t")
    if pauses:
        result = await runner.resume("t", {result.questions[0].id: True})
    assert (result.output, shop.log) == (True, ["reserve t1", "release t1"])


@on_a_loop
async def test_a_sync_step_that_a_join_leaves_behind_is_undone_after_a_pause(shop):
    began, joined = threading.Event(), threading.Event()

    def reserve():
        began.set()
        joined.wait(30)
        return shop.did("reserve", "t1")

    slow = node(reserve, undo=lambda node_input: shop.did("release", node_input))
    quick, go_on = node(lambda: began.wait(30), name="quick"), node(lambda: joined.set(), name="go_on")
    runner = Runner(flow((slow, quick), JoinNode("first", quorum=1), go_on, approve), store="memory")
    paused = await runner.run(thread_id="t")
    assert (await runner.resume("t", {paused.questions[0].id: True})).status == "completed"
    assert shop.log == ["reserve t1", "release t1"]
