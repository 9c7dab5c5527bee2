"""State keys that belong to a user, to the app, or to one turn."""

import asyncio
import operator
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel, Field

from ratoon import (
    Agent,
    CachePolicy,
    Event,
    GraphError,
    NodeFailed,
    RequestInput,
    Runner,
    StateConflict,
    SubgraphNode,
    ThreadNotFound,
    Threads,
    UsageError,
    Worker,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, check_crash_safety


def flow(*steps, **options):
    return Workflow("w", [("START", *steps)], **options)


def play(workflow, store, steps, **options):
    async def main():
        async with Runner(workflow, store=store, **options) as runner, asyncio.timeout(60):
            return await steps(runner)

    return asyncio.run(main())


@node(rerun_on_resume=True)
async def act(ctx, node_input):
    """Waits if it is told to, and then runs the function of that name on the state."""
    if node_input and node_input[0] == "wait":
        await ctx.ask("Go on?")
    if node_input:
        ctx.deps[node_input[1]](ctx.state, *node_input[2:])
    return dict(ctx.state)


async def go_on(runner, paused, **options):
    return await runner.resume(paused.thread_id, {paused.questions[0].id: True}, **options)


def both(store, change, first, second, start=None, **options):
    """What memory holds after two threads that had both read it have changed it."""

    async def steps(runner):
        await runner.run(user="ann", state=None if start is None else {"user:k": start})
        paused = [await runner.run(["wait", "change", each], user="ann") for each in (first, second)]
        for each in paused:
            await go_on(runner, each)
        return (await runner.run(user="ann")).output["user:k"]

    return play(flow(act, **options), store, steps, deps={"change": change})


def test_a_users_keys_reach_their_other_threads_and_the_apps_reach_all(store):
    async def steps(runner):
        first = await runner.run(["now", "set"], user="ann")
        return first.state, [(await runner.run(user=user)).output for user in ("ann", "joann", None)]

    def put(state):
        state.update({"user:name": "Ann", "app:motto": "Hi", "temp:draft": 1, "own": 2})

    state, seen = play(flow(act), store, steps, deps={"set": put})
    assert state == {"user:name": "Ann", "app:motto": "Hi", "own": 2}
    assert seen == [{"user:name": "Ann", "app:motto": "Hi"}, {"app:motto": "Hi"}, {"app:motto": "Hi"}]


def test_a_temporary_key_outlasts_a_pause_but_not_its_turn(graph):
    def draft(ctx):
        before = ctx.state.get("temp:draft")
        ctx.state["temp:draft"] = "text"
        return before

    @node(rerun_on_resume=True)
    async def send(ctx, node_input):
        return node_input, await ctx.ask("?"), ctx.state["temp:draft"]

    thread = graph(("START", draft, send))
    for _ in range(12):  # Past a snapshot.
        assert thread.run().state == {"temp:draft": "text"}
        assert thread.answer(1).output == (None, 1, "text")
        assert thread.get().state == {}


def test_a_turn_keeps_what_it_read_and_the_next_reads_anew(store):
    async def steps(runner):
        await runner.run(user="ann", state={"user:plan": "free"})
        paused = await runner.run(["wait", "nothing"], user="ann")
        await runner.run(user="ann", state={"user:plan": "gold"})
        return (await go_on(runner, paused)).output, (await runner.run(thread_id=paused.thread_id)).output

    assert play(flow(act), store, steps, deps={"nothing": len}) == ({"user:plan": "free"}, {"user:plan": "gold"})


def count(state, amount):
    state["user:k"] = state.get("user:k", 100) + amount


def count_in_place(state, amount):
    state.setdefault("user:k", 0)
    state["user:k"] -= amount


def count_each(state, amounts):
    for amount in amounts:
        state["user:k"] += amount


def count_from_zero(state, amount):
    if "user:k" not in state:
        state["user:k"] = 0
    state["user:k"] += amount


def count_by_price(state, is_price_first):
    price = state.get("app:price", 3)
    state["user:k"] = price + state["user:k"] if is_price_first else state["user:k"] - price + 1


def append_to_copy(state, item):
    state["user:k"] = [*state.to_dict().get("user:k", []), item]


def append(state, item):
    state.setdefault("user:k", []).append(item)


def enter(state, name):
    state["user:k"] = {**state.get("user:k", {}), name: True}


def assign(state, value):
    state["user:k"] = value


@pytest.mark.parametrize(
    ("change", "start", "first", "second", "expected"),
    [
        (count, None, 1, 1, 102),
        (count, 5, 1, 1, 7),
        (count, Decimal("1.10"), Decimal("0.05"), 2, Decimal("3.15")),
        (count_in_place, None, 2, 3, -5),
        (count_each, 5, [1, 2], [3, 4], 15),
        (count_each, Decimal(5), [1, 2], [3, 4], 15),
        (count_from_zero, None, 2, 3, 5),
        (count_by_price, 10, True, False, 11),
        (count_by_price, 10, False, True, 11),
        (append_to_copy, None, "a", "b", ["a", "b"]),
        (append, None, "a", "a", ["a", "a"]),
        (append, ["x"], "a", "b", ["x", "a", "b"]),
        (enter, {"x": 1}, "a", "b", {"x": 1, "a": True, "b": True}),
        (assign, 30, 31, 31, 31),
        (assign, "en", "de", "fr", "fr"),
        (assign, "en", "de", "en", "en"),
    ],
)
def test_two_threads_that_change_one_key_lose_no_update(store, change, start, first, second, expected):
    assert both(store, change, first, second, start) == expected


@pytest.mark.parametrize(("reducer", "expected"), [(operator.add, 17), (max, 7)])
def test_a_reducer_merges_the_threads_increments(store, reducer, expected):
    schema = TypedDict("State", {"user:k": Annotated[int, reducer]})
    assert both(store, assign, 7, 6, 4, state_schema=schema) == expected


def after_two_threads(step, start):
    """What memory holds after two threads that had both read it have run the step."""

    async def steps(runner):
        async with Runner(flow(act), store=runner.store) as other:
            await other.run(user="ann", state={"user:k": start})
            for paused in [await runner.run(user="ann") for _ in range(2)]:
                await go_on(runner, paused)
            return (await other.run(user="ann")).output["user:k"]

    return play(flow(node(lambda: RequestInput(message="Go on?"), name="wait"), step), "memory", steps)


@pytest.mark.parametrize(("start", "more", "expected"), [(5, 1, 7), (["x"], ["a"], ["x", "a", "a"])])
def test_a_reducer_that_only_a_subgraph_has_loses_no_update(start, more, expected):
    def add():
        return Event(state={"user:k": more})

    schema = TypedDict("Inner", {"user:k": Annotated[type(start), operator.add]})
    assert after_two_threads(Workflow("inner", [("START", add)], state_schema=schema), start) == expected


def test_a_key_that_a_subgraph_renames_loses_no_update():
    def visit(visits: list):
        return Event(state={"visits": [*visits, "visit"]})

    inner = Workflow("inner", [("START", visit)])
    part = SubgraphNode(inner, name="part", inputs={"user:k": "visits"}, outputs={"visits": "user:k"})
    assert after_two_threads(part, []) == ["visit", "visit"]


def test_a_change_that_rests_on_a_cached_read_loses_no_update():
    def look(ctx):
        return ctx.state["user:k"]

    def visit(node_input):
        return Event(state={"user:k": [*node_input, "visit"]})

    inner = Workflow("inner", [("START", node(look, cache=CachePolicy()), visit)])
    assert after_two_threads(inner, []) == ["visit", "visit"]


def test_a_count_that_is_kept_on_another_queue_loses_no_update(postgres_url):
    @node(queue="renders")
    def render(ctx):
        ctx.state["user:k"] = ctx.state.get("user:k", 0) + 1

    workflow = flow(node(lambda: RequestInput(message="Go on?"), name="wait"), render)

    async def steps(runner):
        worker = Worker([workflow], store=postgres_url, queues=["renders"])
        running = asyncio.create_task(worker.run())
        try:
            for paused in [await runner.run(user="ann") for _ in range(2)]:
                await go_on(runner, paused)
        finally:
            worker.stop()
            await running
        return (await runner.run(user="ann")).state

    assert play(workflow, postgres_url, steps) == {"user:k": 2}


def test_a_change_that_comes_from_the_cache_does_not_overwrite_another_threads():
    def visit(ctx):
        ctx.state["user:k"] = [*ctx.state["user:k"], "visit"]

    assert after_two_threads(node(visit, cache=CachePolicy()), []) == ["visit", "visit"]


def test_a_cached_node_that_counts_loses_no_update():
    def visit(ctx):
        ctx.state["user:k"] += 1

    assert after_two_threads(node(visit, cache=CachePolicy()), 5) == 7


@pytest.mark.parametrize(
    "change",
    [operator.mul, max, lambda old, new: f"{old}{new}", lambda old, new: old + old + new],
)
def test_a_change_that_cannot_be_merged_fails_and_leaves_the_others_value(store, change):
    async def steps(runner):
        await runner.run(user="ann", state={"user:k": 2})
        first, second = [await runner.run(["wait", "change", each], user="ann") for each in (3, 5)]
        await go_on(runner, first)
        with pytest.raises(StateConflict, match="user:k"):
            await go_on(runner, second)
        kept = (await runner.run(user="ann")).output
        await runner.resume(second.thread_id, on_divergence="reuse")
        return kept["user:k"], (await runner.run(user="ann")).output["user:k"]

    deps = {"change": lambda state, new: state.update({"user:k": change(state["user:k"], new)})}
    assert play(flow(act), store, steps, deps=deps) == (change(2, 3), change(2, 5))


def visit(ctx):
    return Event(state={"app:visits": ctx.state.get("app:visits", 0) + 1})


def test_many_threads_at_once_count_every_visit(store):
    async def steps(runner):
        async with Runner(runner.workflow, store=store) as other:
            await asyncio.gather(*(each.run() for _ in range(20) for each in (runner, other)))
        return (await runner.run()).state

    assert play(flow(visit), store, steps) == {"app:visits": 41}


def test_a_change_counts_once_across_pauses_failures_and_forks(store):
    failures = [OSError("down")]

    @node(rerun_on_resume=True)
    async def rounds(ctx):
        for _ in range(3):
            await ctx.run_node(visit)
            await ctx.ask("More?")

    def last():
        if failures:
            raise failures.pop()

    async def steps(runner):
        paused = await runner.run(thread_id="t")
        await runner.run()
        paused = await go_on(runner, await go_on(runner, paused))
        with pytest.raises(NodeFailed):
            await go_on(runner, paused)
        await runner.resume("t")
        await runner.resume((await runner.fork("t", at="w@1/last@1")).thread_id)
        return (await runner.run()).state

    assert play(flow(rounds, last), store, steps) == {"app:visits": 5}


def test_no_crash_counts_a_visit_twice():
    assert check_crash_safety(flow(visit, node(visit, name="again"), act)) > 1


class Closed(BaseModel):
    topic: str = ""


def test_memory_fits_any_schema_fills_placeholders_and_leaves_isolation(store):
    def learn(ctx):
        ctx.state["user:name"] = "Ann"

    @node(rerun_on_resume=True)
    async def apart(ctx):
        await ctx.run_node(visit, isolated=True)

    inner = SubgraphNode(Workflow("inner", [("START", learn, apart)], state_schema=Closed), isolated=True)
    play(flow(inner, state_schema=Closed), store, lambda runner: runner.run(user="ann"))
    model = ScriptedModel(["Hello", "Hello"])
    agent = Agent(name="greeter", model=model, instruction="Greet {user:name}, visitor {app:visits}{temp:x?}.")
    for root in (agent, flow(agent)):
        play(root, store, lambda runner: runner.run("Hi", user="ann"))
    assert [request.instruction for request in model.requests] == ["Greet Ann, visitor 1."] * 2


@pytest.mark.parametrize("use", [lambda state: state.get("user:name"), lambda state: state.update({"user:name": 1})])
def test_a_users_key_needs_a_user(store, use):
    with pytest.raises(UsageError, match=r"user:name.*has none"):
        play(flow(act), store, lambda runner: runner.run(["now", "use"]), deps={"use": use})
    with pytest.raises(UsageError, match=r"user:name.*has none"):
        play(flow(act), store, lambda runner: runner.run(state={"user:name": "Ann"}))


def test_an_output_to_a_users_key_in_a_thread_without_one_reaches_nobody(store):
    async def steps(runner):
        with pytest.raises(UsageError, match="the thread has none"):
            await runner.run(["now", "set"])
        return (await runner.run(user="bob")).state

    inner = SubgraphNode(Workflow("inner", [("START", act)]), name="part", outputs={"card": "user:card"})
    assert play(flow(inner), store, steps, deps={"set": lambda state: state.update(card="4111")}) == {}


def test_an_alias_cannot_make_a_field_pass_for_memory():
    class State(BaseModel):
        name: str = Field("", alias="user:name")

    with pytest.raises(GraphError, match="prefix would do nothing"):
        Runner(flow(act, state_schema=State), store="memory")


def test_erasing_a_user_leaves_nothing_of_theirs_and_all_of_the_others(store):
    ran = []

    @node(cache=CachePolicy(key="shared"))
    def look_up(node_input):
        ran.append(node_input)

    @node(rerun_on_resume=True)
    async def work(ctx, node_input):
        await ctx.run_node(look_up, ctx.user)
        if node_input == "busy":
            ctx.deps.set()
            await asyncio.Event().wait()
        return await ctx.ask("?") if node_input == "ask" else dict(ctx.state)

    async def steps(runner):
        for user in ("ann", "joann"):
            await runner.run(thread_id=user, user=user, state={"user:card": user})
        await runner.fork("ann", at="w@1/work@1", new_thread_id="fork")
        await runner.run("ask", thread_id="ann")
        await runner.submit("next", thread_id="ann", if_busy="queue")
        busy = asyncio.create_task(runner.run("busy", user="ann"))
        await began.wait()
        assert await runner.erase(user="ann") == 3
        await asyncio.gather(busy, return_exceptions=True)
        with pytest.raises(ThreadNotFound):
            await runner.get("fork")
        assert [each.thread_id for each in await runner.threads()] == ["joann"]
        return [(await runner.run(user=user)).output for user in ("ann", "joann")]

    began = asyncio.Event()
    assert play(flow(work), store, steps, deps=began) == [{}, {"user:card": "joann"}]
    assert ran == ["ann", "joann", "ann"]


def count_or_zero(state, amount):
    state["user:k"] = (state.get("user:k") or 0) + amount


@pytest.mark.parametrize(("start", "expected"), [(None, 2), (0, 2), (5, 7)])
def test_a_count_that_falls_back_on_zero_loses_no_update(start, expected):
    assert both("memory", count_or_zero, 1, 1, start) == expected


def double(state, amount):
    state["user:k"] = 2 * (state.get("user:k") or 0) + amount


def count_another(state, amount):
    state.get("user:k")
    state["user:k"] = (state.get("user:other") or 0) + amount


def count_unless(state, amount):
    state.get("user:k")
    state["user:k"] = amount if amount else (state.get("user:k") or 0) + amount


@pytest.mark.parametrize("change", [double, count_another, count_unless])
def test_what_only_looks_like_a_count_from_zero_is_a_conflict(change):
    with pytest.raises(StateConflict):
        both("memory", change, 1, 1)


@pytest.mark.parametrize("kind", ["graph", "loop"])
def test_a_long_turn_that_sets_a_key_again_overwrites_but_its_replay_does_not(store, kind):
    def choose(ctx, node_input=None):
        if node_input != "idle":
            ctx.state["user:mode"] = "mine"

    @node(rerun_on_resume=True)
    async def loop(ctx):
        answer = None
        while True:
            choose(ctx, answer)
            answer = await ctx.ask("Next?")

    ask = node(lambda: RequestInput("Next?"), name="ask")
    workflow = (
        flow(loop)
        if kind == "loop"
        else Workflow(
            "w", [("START", choose, ask, lambda node_input: Event(output=node_input, route="on"), {"on": choose})]
        )
    )

    async def steps(runner):
        other, seen = Runner(lambda: None, store=runner.store), []
        paused = await runner.run(user="ann")
        for answer in ["idle", "set", "idle"] * 4:
            await other.run(user="ann", state={"user:mode": "theirs"})
            paused = await runner.resume(paused.thread_id, {paused.questions[0].id: answer})
            seen.append((await other.run(user="ann")).state["user:mode"])
        return seen

    assert play(workflow, store, steps) == ["theirs", "mine", "theirs"] * 4


def test_a_count_that_was_cleared_with_none_loses_no_update():
    async def steps(runner):
        await runner.run(user="ann", state={"user:k": None})
        for paused in [await runner.run(["wait", "count", each], user="ann") for each in (1, 2)]:
            await go_on(runner, paused)
        return (await runner.run(user="ann")).output

    assert play(flow(act), "memory", steps, deps={"count": count_or_zero}) == {"user:k": 3}


def add_one():
    return Event(state={"app:n": 1})


Added = TypedDict("Added", {"app:n": Annotated[int, operator.add]})


@node(rerun_on_resume=True)
async def more(ctx):
    await ctx.ask("More?")


@pytest.mark.parametrize("place", ["root", "subgraph", "beside a branch"])
def test_a_fork_of_a_pruned_cycle_does_not_add_its_rounds_again(place):
    edges = [("START", add_one, more), (more, add_one)]
    if place == "subgraph":
        edges = [("START", Workflow("inner", edges))]
    elif place == "beside a branch":
        edges.append(("START", node(more, name="other")))

    async def steps(runner):
        paused = await runner.run(thread_id="t")
        for at in range(24):
            [question] = [each for each in paused.questions if "more" in each.path]
            paused = await runner.resume("t", {question.id: True})
            if at == 20:
                await runner.prune(0)
        assert (await runner.history("t")).pruned
        [question] = [each for each in paused.questions if "more" in each.path]
        await runner.resume((await runner.fork("t", at=question.path)).thread_id)
        return (await runner.run()).state["app:n"]

    assert play(Workflow("w", edges, state_schema=Added), "memory", steps) == 26


def test_a_fork_does_not_add_again_through_a_reducer_that_only_a_subgraph_has():
    async def steps(runner):
        await runner.run(thread_id="t", state={"app:n": 5})
        await runner.resume((await runner.fork("t", at="w@1/inner@1/act@1")).thread_id)
        return (await runner.run()).state

    inner = Workflow("inner", [("START", add_one, act)], state_schema=Added)
    assert play(flow(inner), "memory", steps) == {"app:n": 7}


def test_a_fork_does_not_take_back_what_a_failed_call_never_saved():
    @node(rerun_on_resume=True)
    async def fails(ctx):
        await ctx.run_node(add_one)
        raise OSError("down")

    @node(rerun_on_resume=True)
    async def catches(ctx):
        with pytest.raises(NodeFailed):
            await ctx.run_node(fails)
        await ctx.run_node(add_one)

    async def steps(runner):
        await runner.run(thread_id="t")
        await runner.resume((await runner.fork("t", at="w@1/act@1")).thread_id)
        return (await runner.run()).state

    assert play(flow(catches, act, state_schema=Added), "memory", steps) == {"app:n": 2}


@pytest.mark.parametrize("how", ["runner", "no code", "interrupt"])
def test_a_cancel_after_a_crash_saves_what_had_finished(store, how):
    async def steps(runner):
        running = asyncio.create_task(runner.run(True, thread_id="t", user="ann", state={"user:name": "Ann"}))
        await is_stuck.wait()
        running.cancel()
        await asyncio.wait([running])
        if how == "runner":
            assert (await runner.cancel("t")).status == "cancelled"
        elif how == "no code":
            assert (await Threads(runner.store).cancel("t")).status == "running"
            assert (await runner.resume("t")).status == "cancelled"
        else:
            await runner.run(thread_id="t", if_busy="interrupt")
        return (await Runner(act, store=runner.store).run(user="ann")).state

    async def stick():
        if not is_stuck.is_set():
            is_stuck.set()
            await asyncio.Event().wait()

    is_stuck, visits = asyncio.Event(), 2 if how == "interrupt" else 1
    assert play(flow(visit, stick), store, steps) == {"app:visits": visits, "user:name": "Ann"}


def test_a_cancel_needs_no_code_for_what_a_pause_has_saved(store):
    async def steps(runner):
        await runner.run(thread_id="t", user="ann", state={"user:name": "Ann"})
        await runner.resubmit("t")
        return (await Threads(runner.store).cancel("t")).status

    assert play(flow(visit, more), store, steps) == "cancelled"


def spend(state):
    state["user:k"] = state.get("user:k", 0) - 10


def note(state):
    state["user:k"] = [*state.get("user:k", []), "note"]


def sign(state):
    state["user:k"] = "signed"


def write_on(state):
    state["user:k"] = state.get("user:k", "") + "text"


def raise_best(state):
    state["user:k"] = max(state.get("user:k", 0), 70)


def sign_once(state):
    if state.get("user:k") is None:
        sign(state)


def set_up(state):
    state.setdefault("user:k", {"language": "en"})


def overwrite(state):
    state["user:k"] = "theirs"


@pytest.mark.parametrize(
    ("change", "start", "other", "expected"),
    [
        (spend, 100, None, 100),
        (spend, 100, spend, 90),
        (spend, None, spend, -10),
        (note, ["old"], note, ["old", "note"]),
        (note, None, None, []),
        (sign, "old", None, "old"),
        (sign, "old", overwrite, "theirs"),
        (sign, None, None, None),
        (sign_once, None, None, None),
        (write_on, None, None, ""),
        (raise_best, None, None, 0),
        (set_up, None, None, {"language": "en"}),
    ],
)
def test_a_write_that_a_pause_saved_is_taken_back_if_the_turn_goes_on_without_it(change, start, other, expected):
    @node(rerun_on_resume=True, on_error=lambda error: None)
    async def fails(ctx):
        change(ctx.state)
        await ctx.ask("Go on?")
        raise OSError("down")

    async def steps(runner):
        others = Runner(act, store=runner.store, deps={"other": other})
        await others.run(user="ann", state=None if start is None else {"user:k": start})
        paused = await runner.run(user="ann")
        await others.run(other and ["now", "other"], user="ann")
        assert (await go_on(runner, await go_on(runner, paused))).status == "completed"
        return (await others.run(user="ann")).state["user:k"]

    assert play(flow(fails, more), "memory", steps) == expected
