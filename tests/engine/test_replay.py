import asyncio
import contextlib
import itertools
import operator
from functools import partial
from typing import Annotated, TypedDict

import pytest

from ratoon import (
    END,
    Context,
    Event,
    NodeFailed,
    ReplayDivergence,
    RetryConfig,
    UnknownRouteTarget,
    Workflow,
    node,
)

parent = node(rerun_on_resume=True)


class Log(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    last: str


@pytest.fixture
def calls():
    return []


@pytest.fixture
def price(calls):
    async def price(node_input):
        calls.append(node_input)
        return f"price of {node_input}"

    return price


def test_a_reordered_loop_gets_the_right_results_and_paths(chain, calls):
    items = ["a", "b", "c"]

    async def price(ctx: Context, node_input):
        calls.append(node_input)
        return node_input, ctx.run_id

    @parent
    async def p(ctx: Context):
        prices = {item: await ctx.run_node(price, item) for item in items}
        await ctx.ask("Buy?")
        return prices, await ctx.run_node(price, "d")

    thread = chain(p)
    thread.run()
    items.reverse()
    assert thread.answer("yes").output == ({"a": ("a", "1"), "b": ("b", "2"), "c": ("c", "3")}, ("d", "4"))
    assert calls == ["a", "b", "c", "d"]


@pytest.mark.parametrize("how", ["parameter", "context", "workflow", "written by a child"])
def test_calls_that_differ_only_in_state_are_told_apart(chain, calls, how):
    topics = ["tax", "law" * 200]

    def bound(topic: str):
        calls.append(topic)
        return topic

    def unbound(ctx: Context):
        return bound(ctx.state["topic"])

    def choose(node_input):
        return Event(state={"topic": node_input})

    child = {"context": unbound, "workflow": Workflow("inner", [("START", bound)])}.get(how, bound)

    @parent
    async def p(ctx: Context):
        drafts = {}
        for topic in topics:
            if how == "written by a child":
                await ctx.run_node(choose, topic)
            else:
                ctx.state["topic"] = topic
            drafts[topic] = await ctx.run_node(child)
        await ctx.ask("OK?")
        return drafts

    thread = chain(p)
    thread.run()
    topics.reverse()
    assert thread.answer("yes").output == {topic: topic for topic in topics}
    assert len(calls) == 2


def test_identical_questions_stay_with_the_work_that_they_followed(chain, price):
    items = ["a", "b"]

    @parent
    async def p(ctx: Context):
        answers = {}
        for item in items:
            await ctx.run_node(price, item)
            answers[item] = await ctx.ask("Buy it?")
        await ctx.ask("Done?")
        return answers

    thread = chain(p)
    thread.run()
    thread.answer("for a")
    thread.answer("for b")
    items.reverse()
    assert thread.answer("yes").output == {"a": "for a", "b": "for b"}


def test_the_order_of_a_dict_or_set_is_no_part_of_an_input(chain, price, calls):
    inputs = [{"a": 1, "b": {8, 0}}, {"b": {0, 8}, "a": 1}]

    @parent
    async def p(ctx: Context):
        await ctx.run_node(price, inputs.pop())
        await ctx.ask("OK?")

    thread = chain(p)
    thread.run()
    assert (thread.answer("yes").status, len(calls)) == ("completed", 1)


@pytest.mark.steady
def test_lanes_at_other_speeds_leave_the_same_state(chain):
    delays = {"a": 0.0, "b": 0.03}

    async def note(node_input):
        return Event(state={"log": [node_input], "last": node_input})

    @parent
    async def p(ctx: Context):
        async def lane(item):
            await asyncio.sleep(delays[item])
            await ctx.run_node(note, item)

        await asyncio.gather(lane("a"), lane("b"))
        await ctx.ask("OK?")

    thread = chain(p, state_schema=Log)
    first = thread.run().state
    delays.update(a=0.03, b=0.0)
    assert thread.answer("yes").state == first == {"log": ["a", "b"], "last": "b"}


@pytest.mark.steady
def test_lanes_of_several_calls_finish_in_their_first_order(chain):
    async def wait(node_input):
        await asyncio.sleep(node_input[0])

    @parent
    async def p(ctx: Context):
        order = []

        async def lane(name, delays):
            for step, delay in enumerate(delays):
                await ctx.run_node(wait, (delay, name, step))
            order.append(name)

        await asyncio.gather(lane("slow", [0.08]), lane("quick", [0, 0, 0]), lane("middle", [0.02, 0.02]))
        await ctx.ask("OK?", payload=order)
        return order

    thread = chain(p)
    first = thread.run().questions[0].payload
    assert thread.answer("yes").output == first


@pytest.mark.steady
def test_a_new_call_waits_for_a_slower_lane_to_claim_its_record(chain, price, calls):
    items = {"a": 0.05}

    @parent
    async def p(ctx: Context):
        async def lane(item, delay):
            await asyncio.sleep(delay)
            return await ctx.run_node(price, item)

        await asyncio.gather(*(lane(*each) for each in items.items()))
        await ctx.ask("OK?")

    thread = chain(p)
    thread.run()
    items["b"] = 0
    assert (thread.resume().status, calls) == ("paused", ["a", "b"])


@pytest.mark.parametrize("run_id", [None, "order"])
@pytest.mark.parametrize(("choice", "output"), [("reuse", "price of {'at': 0}"), ("rerun", "price of {'at': 1}")])
def test_a_divergence_cannot_be_caught_and_the_choice_is_remembered(chain, price, calls, run_id, choice, output):
    at = [0]

    @parent
    async def p(ctx: Context):
        quote = None
        with contextlib.suppress(BaseException):
            quote = await ctx.run_node(price, {"at": at[0]}, run_id=run_id)
        await ctx.ask("Buy?")
        await ctx.ask("Sure?")
        await ctx.run_node(price, "later")
        return quote

    thread = chain(p)
    thread.run()
    at[0] = 1
    with pytest.raises(ReplayDivergence, match=r"w@1/p@1/price@.* its input\['at'\] was 0 and is now 1.*ctx.now"):
        thread.answer("yes")
    assert (thread.get().status, len(calls)) == ("failed", 1)
    assert thread.resume(on_divergence=choice).questions[0].message == "Sure?"
    assert thread.answer("yes").output == output
    assert len(calls) == (2 if choice == "reuse" else 3)


def test_drifting_state_that_a_child_binds_is_a_divergence(chain):
    clock = itertools.count()

    def write(stamp: int):
        return stamp

    @parent
    async def p(ctx: Context):
        ctx.state["stamp"] = next(clock)
        await ctx.run_node(write)
        await ctx.ask("OK?")

    thread = chain(p)
    thread.run()
    with pytest.raises(ReplayDivergence, match=r"state\['stamp'\] was 0 and is now 1"):
        thread.answer("yes")


def test_an_unfinished_child_with_finished_work_is_not_started_afresh(chain, price, calls):
    clock = itertools.count()

    @parent
    async def order(ctx: Context, node_input):
        await ctx.run_node(price, "charge")
        await ctx.ask("Ship?")

    @parent
    async def p(ctx: Context):
        await ctx.run_node(order, next(clock))

    thread = chain(p)
    thread.run()
    with pytest.raises(ReplayDivergence):
        thread.answer("yes")
    assert (thread.resume(on_divergence="reuse").status, calls) == ("completed", ["charge"])


def test_records_after_a_question_that_is_asked_anew_are_no_divergence(chain, price, calls):
    amount = [10]

    @parent
    async def p(ctx: Context):
        await ctx.ask("Pay?", payload=amount[0])
        await ctx.run_node(price, amount[0])
        await ctx.ask("Close?")

    thread = chain(p)
    thread.run()
    thread.answer("yes")
    amount[0] = 99
    assert thread.resume().questions[0].changed == "The payload was 10 and is now 99."
    thread.answer("yes")
    assert (thread.answer("yes").status, calls) == ("completed", [10, 99])


@pytest.mark.parametrize("ending", ["raise", "raise another"])
def test_a_failure_that_was_made_up_for_runs_again_only_on_request(chain, price, calls, ending):
    def charge():
        if not calls:
            raise ConnectionError

    @parent
    async def p(ctx: Context):
        try:
            await ctx.run_node(charge)
        except NodeFailed:
            await ctx.run_node(price, "failed")
            if ending == "raise":
                raise
            raise RuntimeError("gave up")  # noqa: B904
        await ctx.run_node(price, "paid")

    thread = chain(p)
    for step in (thread.run, thread.resume):
        with pytest.raises(NodeFailed, match='retry="failed"'):
            step()
    assert (thread.resume(retry="failed").status, calls) == ("completed", ["failed", "paid"])


def test_a_handled_failure_stays_when_its_fallback_fails(chain, calls):
    def primary():
        calls.append("primary")
        raise ConnectionError("reset")

    def fallback():
        calls.append("fallback")
        assert len(calls) > 2

    @parent
    async def p(ctx: Context):
        try:
            await ctx.run_node(primary)
        except NodeFailed as error:
            await ctx.run_node(fallback)
            return error.path, error.message, error.caused_by(OSError), error.caused_by(KeyError)

    thread = chain(p)
    with pytest.raises(NodeFailed, match="fallback"):
        thread.run()
    assert thread.resume().output == ("w@1/p@1/primary@1", "reset", True, False)
    assert calls == ["primary", "fallback", "fallback"]


def test_every_failure_of_a_pool_runs_again(chain, calls):
    broken = [True]

    async def work(node_input):
        assert not broken[0] or node_input not in (2, 3)
        calls.append(node_input)

    @parent
    async def p(ctx: Context):
        slots = asyncio.Semaphore(2)

        async def lane(n):
            async with slots:
                await ctx.run_node(work, n)

        await asyncio.gather(*map(lane, range(8)))

    thread = chain(p)
    with pytest.raises(NodeFailed):
        thread.run()
    broken[0] = False
    assert thread.resume().status == "completed"
    assert sorted(calls) == list(range(8))


def test_recorded_times_and_ids_stay(chain):
    seen = []

    @parent
    async def p(ctx: Context):
        seen.append((await ctx.now(), await ctx.uuid(), await ctx.uuid()))
        await ctx.ask("OK?")

    thread = chain(p)
    thread.run()
    thread.answer("yes")
    assert seen[0] == seen[1] and seen[0][1] != seen[0][2] and seen[0][0].tzinfo


def test_replay_repeats_no_event_even_one_that_drifts(chain):
    clock = itertools.count()

    @parent
    async def p(ctx: Context):
        ctx.emit("tick", next(clock))
        yield Event(message="before")
        await ctx.ask("OK?")
        ctx.emit("tick", "after")
        yield Event(message="before")

    thread = chain(p)
    first = thread.events()
    second = thread.events(answers={first[-1].data.questions[0].id: "yes"})
    assert [e.data for e in first + second if e.kind in ("custom", "message")] == [0, "before", "after", "before"]


def test_each_attempt_of_a_retried_node_has_its_own_events(chain):
    @node(retry_config=RetryConfig(initial_delay=0))
    async def flaky(ctx: Context):
        ctx.emit("trying")
        assert ctx.attempt_count == 2

    kinds = [event.kind for event in chain(flaky).events() if event.name in ("flaky", "trying")]
    assert kinds == ["started", "custom", "failed", "custom", "output"]


def test_idempotency_keys_differ_between_calls_turns_and_threads(chain):
    async def key(ctx: Context, node_input):
        return ctx.idempotency_key

    @parent
    async def p(ctx: Context):
        return [ctx.idempotency_key, *[await ctx.run_node(key, item) for item in ("a", "a", "b")]]

    thread = chain(p)
    assert len({*thread.run().output, *thread.run().output, *chain(p).run().output}) == 12


@pytest.mark.parametrize("mend", ["the node", "the edges"])
def test_a_route_that_leads_nowhere_can_be_mended_either_way(graph, calls, mend):
    routes = ["refnud"]

    def pick():
        calls.append(1)
        return Event(route=routes[0])

    thread = graph(("START", pick, {"refund": END}))
    with pytest.raises(UnknownRouteTarget):
        thread.run()
    if mend == "the node":
        routes[0] = "refund"
    else:
        thread.workflow = Workflow("w", [("START", pick, {"refnud": END})])
    assert (thread.resume().status, len(calls)) == ("completed", 2 if mend == "the node" else 1)


@pytest.mark.parametrize("hidden_in", ["closure", "partial"])
def test_reordered_calls_that_hide_their_input_keep_their_results(chain, hidden_in):
    urls = ["a", "b"]

    def fetch(url):
        return url

    @parent
    async def p(ctx: Context):
        pages = {}
        for url in urls:
            pages[url] = await ctx.run_node(partial(fetch, url) if hidden_in == "partial" else lambda: url)  # noqa: B023
        await ctx.ask("OK?")
        return pages

    thread = chain(p)
    thread.run()
    urls.reverse()
    assert thread.answer("yes").output == {"a": "a", "b": "b"}


@pytest.mark.steady
def test_a_failure_that_one_lane_handled_stays_when_another_lane_brings_the_parent_down(chain, calls):
    async def fails_once(node_input):
        calls.append(node_input)
        assert calls.count(node_input) > 1

    @parent
    async def p(ctx: Context):
        async def pay():
            await asyncio.sleep(0.01)
            try:
                await ctx.run_node(fails_once, "card")
            except NodeFailed:
                await ctx.run_node(lambda: calls.append("invoice"))

        failure, _ = await asyncio.gather(ctx.run_node(fails_once, "stock"), pay(), return_exceptions=True)
        if failure:
            raise failure

    thread = chain(p)
    with pytest.raises(NodeFailed):
        thread.run()
    assert (thread.resume().status, calls) == ("completed", ["stock", "card", "invoice", "stock"])


def test_a_replayed_sibling_does_not_show_its_writes_to_one_that_runs_again(chain):
    seen = []

    async def write():
        return Event(state={"x": 1})

    async def read(ctx: Context):
        seen.append(ctx.state.get("x"))
        assert len(seen) > 1

    @parent
    async def p(ctx: Context):
        await asyncio.gather(ctx.run_node(write), ctx.run_node(read))

    thread = chain(p)
    with pytest.raises(NodeFailed):
        thread.run()
    assert (thread.resume().state, seen) == ({"x": 1}, [None, None])
