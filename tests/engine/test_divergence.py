"""What has happened binds: a parent that runs again passes over nothing, and right code raises no alarm."""

import asyncio
import random
import time
from contextlib import suppress

import pytest

from ratoon import Context, NodeFailed, ReplayDivergence, RequestInput, RetryConfig, Workflow, node

parent = node(rerun_on_resume=True)


@pytest.fixture
def log():
    return []


@pytest.fixture
def step(log):
    def make(name):
        async def body(node_input=None):
            log.append(name if node_input is None else (name, node_input))
            return node_input

        return node(body, name=name)

    return make


@pytest.mark.parametrize("then", ["calls", "returns"])
@pytest.mark.parametrize("asks", ["itself", "in a child"])
def test_a_no_is_not_passed_over_when_the_threshold_has_moved(chain, step, log, then, asks):
    limit = [20]

    @parent
    async def approve(ctx: Context):
        return await ctx.ask("Pay 90?", response_schema=bool)

    @parent
    async def refund(ctx: Context):
        if limit[0] >= 90 or await (approve.func(ctx) if asks == "itself" else ctx.run_node(approve)):
            return await ctx.run_node(step("pay")) if then == "calls" else "approved"

    thread = chain(refund)
    thread.run()
    limit[0] = 100
    with pytest.raises(ReplayDivergence, match="passes over"):
        thread.answer(False)
    limit[0] = 20
    assert (thread.resume().output, log) == (None, [])


def test_a_child_with_another_input_owes_the_question_that_was_answered(chain, step, log):
    amount = [90]

    @parent
    async def refund(ctx: Context, node_input):
        if node_input < 50 or await ctx.ask("Pay it?", response_schema=bool):
            await ctx.run_node(step("pay"))

    @parent
    async def desk(ctx: Context):
        await ctx.run_node(refund, amount[0])

    cheaper, dearer = chain(desk), chain(desk)
    cheaper.run(), dearer.run()
    amount[0] = 40
    for attempt in (lambda: cheaper.answer(False), cheaper.resume):
        with pytest.raises(ReplayDivergence, match="Pay it"):
            attempt()
    amount[0] = 95
    assert "its input was 90 and is now 95" in dearer.answer(True).questions[0].changed
    assert (dearer.answer(True).status, log) == ("completed", ["pay"])


def test_a_node_that_no_longer_looks_for_its_answer_does_not_act(chain, step, log):
    limit = [20]

    @parent
    async def refund(ctx: Context):
        if limit[0] < 90:
            if "ok" not in ctx.resume_inputs:
                return RequestInput("Pay 90?", interrupt_id="ok")
            if not ctx.resume_inputs["ok"]:
                return None
        return await ctx.run_node(step("pay"))

    thread = chain(refund)
    thread.run()
    limit[0] = 100
    with pytest.raises(ReplayDivergence):
        thread.answer(False)
    assert log == []


def test_a_renamed_child_is_named_with_its_fix_and_runs_only_on_request(chain, step, log):
    name = ["charge"]

    @parent
    async def order(ctx: Context):
        await ctx.run_node(step(name[0]))
        await ctx.ask("Ship?")

    thread = chain(order)
    thread.run()
    name[0] = "charge_card"
    with pytest.raises(ReplayDivergence, match='name="charge"'):
        thread.answer(True)
    assert log == ["charge"]
    assert (thread.resume(on_divergence="rerun").status, log) == ("completed", ["charge", "charge_card"])


def test_a_patch_is_false_only_where_the_call_had_passed_and_stays_so(chain, step, log):
    deployed = []

    @parent
    async def order(ctx: Context):
        if not (deployed and await ctx.patched("no-fax")):
            await ctx.run_node(step("fax"))
        await ctx.ask("Ship?")
        if deployed and await ctx.patched("mail"):
            await ctx.run_node(step("mail"))
        await ctx.ask("Close?")

    old, new = chain(order), chain(order)
    old.run()
    deployed.append(True)
    new.run()
    for thread in (old, new, old, new):
        result = thread.answer(True)
    assert (result.status, log) == ("completed", ["fax", "mail", "mail"])


def test_a_retry_may_call_other_children(chain, step, log):
    @node(rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0))
    async def search(ctx: Context):
        await ctx.run_node(step("query"), ctx.attempt_count)
        await ctx.run_node(step(f"engine_{ctx.attempt_count}"))
        assert ctx.attempt_count == 2
        await ctx.ask("Good?")

    thread = chain(search)
    thread.run()
    assert thread.answer(True).status == "completed"
    assert log == [("query", 1), "engine_1", ("query", 2), "engine_2"]


def test_a_payment_that_was_cut_off_binds_though_its_next_run_failed(chain):
    payee, tries, began = ["ann"], [], []

    async def pay(node_input):
        tries.append(node_input)
        if len(tries) > 1:
            raise ConnectionError
        began[0].set()
        await asyncio.Event().wait()

    async def trouble():
        if len(began) == 1:
            await began[0].wait()
            raise ValueError

    @parent
    async def order(ctx: Context):
        began.append(asyncio.Event())
        await asyncio.gather(ctx.run_node(pay, payee[0]), ctx.run_node(trouble))

    thread = chain(order)
    for go in (thread.run, thread.resume):
        with pytest.raises(NodeFailed):
            go()
    payee[0] = "bob"
    with pytest.raises(ReplayDivergence):
        thread.resume()
    assert tries == ["ann", "ann"]


def test_a_retry_does_not_charge_again_at_another_price(chain, step, log):
    prices = [10, 12]

    async def ship():
        prices.pop(0)
        raise ConnectionError

    @node(rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0))
    async def order(ctx: Context):
        await ctx.run_node(step("charge"), prices[0])
        await ctx.run_node(ship)

    with pytest.raises(ReplayDivergence, match="was 10 and is now 12"):
        chain(order).run()
    assert log == [("charge", 10)]


def test_a_step_that_is_put_before_an_answered_node_does_not_run(graph, step, log):
    @parent
    async def approve(ctx: Context):
        return await ctx.ask("Ship?")

    thread = graph(("START", approve))
    thread.run()
    thread.workflow = Workflow(thread.workflow.name, [("START", step("pay"), approve)])
    with pytest.raises(ReplayDivergence, match="Restore the edges"):
        thread.answer(False)
    assert log == []


@pytest.mark.parametrize("is_still_in_the_code", [True, False])
def test_false_to_an_interrupt_cancels_the_turn(graph, step, log, is_still_in_the_code):
    edges = ("START", step("send"))
    thread = graph(edges, interrupt_before=["send"])
    thread.run()
    if not is_still_in_the_code:
        thread.workflow = Workflow(thread.workflow.name, [edges])
    assert (thread.answer(False).status, log) == ("cancelled", [])


@pytest.mark.parametrize("make_gate", [asyncio.Lock, lambda: asyncio.BoundedSemaphore(3)])
@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.steady
def test_lanes_behind_a_gate_may_start_in_another_order(chain, make_gate, drifts):
    done, running, most, version, shuffler = [], set(), [0], [0], random.Random(1)

    async def work(node_input):
        running.add(node_input[0])
        most[0] = max(most[0], len(running))
        try:
            await asyncio.sleep(0.002)
        finally:
            running.remove(node_input[0])
        assert version[0] or len(done) < 9
        done.append(node_input[0])

    @parent
    async def pool(ctx: Context):
        gate, total = make_gate(), [0]

        async def lane(item):
            async with gate:
                before = total[0]
                await ctx.run_node(work, [item, version[0] if drifts else 0])
                total[0] = before + 1

        await asyncio.gather(*map(lane, shuffler.sample(range(25), 25)))
        return total[0]

    thread = chain(pool)
    with pytest.raises(NodeFailed):
        thread.run()
    version[0] = 1
    if drifts:
        with pytest.raises(ReplayDivergence):
            thread.resume()
        assert len(done) == 9
    else:
        assert thread.resume().output == 25 or make_gate is not asyncio.Lock
        assert sorted(done) == list(range(25)) and most[0] <= 3


def test_results_behind_a_semaphore_come_in_the_order_that_a_later_call_was_given(chain, step, log):
    @parent
    async def pool(ctx: Context):
        gate = asyncio.Semaphore(3)

        async def lane(item):
            async with gate:
                return await ctx.run_node(step("work"), item)

        results = [await each for each in asyncio.as_completed([lane(n) for n in random.sample(range(20), 20)])]
        await ctx.run_node(step("summarise"), results)
        await ctx.ask("Publish?")
        return results

    thread = chain(pool)
    thread.run()
    assert log[-1] == ("summarise", thread.answer(True).output) and len(log) == 21


async def by_wait_for(slow):
    await asyncio.wait_for(slow(), 0.05)


async def by_timeout(slow):
    async with asyncio.timeout(0.05):
        await slow()


async def by_race(slow):
    _, (loser,) = await asyncio.wait(
        [asyncio.create_task(each) for each in (slow(), asyncio.sleep(0.05))], return_when="FIRST_COMPLETED"
    )
    loser.cancel()
    await asyncio.wait([loser])
    raise TimeoutError


@pytest.mark.parametrize("limited", [by_wait_for, by_timeout, by_race])
@pytest.mark.steady
def test_a_child_that_its_parent_cancelled_does_not_start_again(chain, step, log, limited):
    async def air():
        log.append("air")
        await asyncio.sleep(60)

    @parent
    async def ship(ctx: Context):
        with suppress(TimeoutError):
            await limited(lambda: ctx.run_node(air))
        await ctx.run_node(step("road"))
        await ctx.ask("Tell the customer?")

    thread = chain(ship)
    thread.run()
    assert (thread.answer(True).status, log) == ("completed", ["air", "road"])


@pytest.mark.steady
def test_a_cancelled_child_that_is_not_cancelled_again_is_a_divergence(chain, log):
    limit = [0.02]

    async def air():
        log.append("air")
        await asyncio.sleep(60)

    @parent
    async def ship(ctx: Context):
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.run_node(air), limit[0])
        await ctx.ask("Tell the customer?")

    thread = chain(ship)
    thread.run()
    limit[0] = None
    with pytest.raises(ReplayDivergence, match="cancelled"):
        thread.answer(True)
    assert log == ["air"]


@pytest.mark.parametrize("cause", ["a timeout that goes up", "a failure in a task group"])
@pytest.mark.steady
def test_a_child_runs_again_if_its_parent_did_not_go_on_without_it(chain, cause):
    is_mended = []

    async def slow():
        await asyncio.sleep(0 if is_mended else 60)

    async def broken():
        assert is_mended or cause == "a timeout that goes up"

    @parent
    async def both(ctx: Context):
        async with asyncio.timeout(0.3), asyncio.TaskGroup() as group:
            group.create_task(ctx.run_node(slow))
            group.create_task(ctx.run_node(broken))

    thread = chain(both)
    with pytest.raises(NodeFailed):
        thread.run()
    is_mended.append(True)
    assert thread.resume().status == "completed"


@pytest.mark.parametrize("how", ["finally", "gather", "after return_exceptions", "in a lane"])
def test_a_failure_stays_however_it_was_made_up_for(chain, step, log, how):
    def charge():
        assert log
        log.append("charge")

    async def in_except(ctx):
        try:
            await asyncio.wait_for(ctx.run_node(charge), 30) if how == "in a lane" else await ctx.run_node(charge)
        except NodeFailed:
            release = ctx.run_node(step("release"))
            await (asyncio.gather(release) if how == "gather" else release)
            raise

    @parent
    async def book(ctx: Context):
        if how == "finally":
            try:
                await ctx.run_node(charge)
            finally:
                await ctx.run_node(step("release"))
        elif how == "after return_exceptions":
            (error,) = await asyncio.gather(ctx.run_node(charge), return_exceptions=True)
            await ctx.run_node(step("release"))
            raise error
        await (asyncio.gather(in_except(ctx)) if how == "in a lane" else in_except(ctx))

    thread = chain(book)
    for attempt in (thread.run, thread.resume):
        with pytest.raises(NodeFailed):
            attempt()
    assert log == ["release"]


def test_another_question_does_not_take_the_place_of_a_no(chain, step, log):
    limit = [20]

    @parent
    async def refund(ctx: Context):
        if limit[0] >= 90 or await ctx.ask("Pay 90?", response_schema=bool):
            await ctx.ask("Tell the customer?", response_schema=bool)
            await ctx.run_node(step("pay"))

    thread = chain(refund)
    thread.run()
    limit[0] = 100
    with pytest.raises(ReplayDivergence, match="Pay 90"):
        thread.answer(False)


def test_a_drifting_input_is_not_paid_twice_by_a_node_that_logs_its_attempt(chain, step, log):
    @node(rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0))
    async def order(ctx: Context):
        is_first = ctx.attempt_count == 1
        await ctx.run_node(step("pay"), {"at": time.time()})
        assert not is_first

    with pytest.raises(ReplayDivergence):
        chain(order).run()
    assert len(log) == 1


@pytest.mark.steady
def test_a_soft_deadline_replays_as_it_went(chain, step, log):
    async def slow():
        await asyncio.sleep(0.4)
        return "slow"

    @parent
    async def search(ctx: Context):
        tasks = [asyncio.create_task(each) for each in (ctx.run_node(step("fast"), "fast"), ctx.run_node(slow))]
        done, late = await asyncio.wait(tasks, timeout=0.2)
        await ctx.run_node(step("warn"), len(late))
        await asyncio.gather(*late)
        await ctx.ask("Go on?")
        return [each.result() for each in done]

    thread = chain(search)
    thread.run()
    assert (thread.answer(True).output, len(log)) == (["fast"], 2)


def test_a_seat_that_was_released_for_a_siblings_failure_is_not_charged_for(chain, step, log):
    async def hotel():
        assert log

    async def charge():
        await asyncio.sleep(0 if log else 60)
        log.append("charge")

    @parent
    async def trip(ctx: Context):
        async def flight():
            try:
                await ctx.run_node(charge)
            except asyncio.CancelledError:
                await ctx.run_node(step("release"))
                raise

        async with asyncio.TaskGroup() as group:
            group.create_task(flight())
            group.create_task(ctx.run_node(hotel))

    thread = chain(trip)
    for attempt in (thread.run, thread.resume):
        with pytest.raises(NodeFailed):
            attempt()
    assert log == ["release"]
    assert (thread.resume(retry="failed").status, log) == ("completed", ["release", "charge"])


@pytest.mark.steady
def test_a_timeout_does_not_run_out_while_its_call_is_held(chain, step):
    async def slow():
        await asyncio.sleep(60)

    @parent
    async def ship(ctx: Context):
        async def book(carrier, seconds):
            try:
                return await asyncio.wait_for(ctx.run_node(carrier, "air" if seconds < 0.3 else None), seconds)
            except TimeoutError:
                return await ctx.run_node(step("road"), "road")

        async def after_approval():
            await ctx.ask("Ship?")
            return await book(step("air"), 0.2)

        return await asyncio.gather(book(slow, 0.4), after_approval())

    thread = chain(ship)
    thread.run()
    assert thread.answer(True).output == ["road", "air"]


def test_the_loser_of_a_race_stays_cancelled_after_the_parents_own_error(chain, step, log):
    is_mended = []

    async def air():
        await asyncio.sleep(0 if is_mended else 60)
        log.append("air")

    @parent
    async def ship(ctx: Context):
        loser = asyncio.create_task(ctx.run_node(air))
        await asyncio.gather(ctx.run_node(step("road")))
        loser.cancel()
        await asyncio.wait([loser])
        assert is_mended

    thread = chain(ship)
    with pytest.raises(NodeFailed):
        thread.run()
    is_mended.append(True)
    assert (thread.resume().status, log) == ("completed", ["road"])
