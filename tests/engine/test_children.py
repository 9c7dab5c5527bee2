import asyncio
import operator
import threading
import time
from typing import Annotated, TypedDict

import pytest

from ratoon import (
    END,
    Context,
    Event,
    NodeFailed,
    NodeNotFound,
    NodeOutput,
    NodeTimeoutError,
    RetryConfig,
    StateConflict,
    UsageError,
    Workflow,
    node,
)

parent = node(rerun_on_resume=True)


class Found(TypedDict, total=False):
    found: Annotated[list[int], operator.add]
    best: int


async def where(ctx: Context):
    return ctx.node_path, ctx.branch


async def boom():
    raise KeyError("sku")


def test_a_named_child_sees_its_input_over_the_state_and_nobody_else_does(chain):
    def review(topic: str, aspect: str):
        return NodeOutput().with_update("note", f"{topic}/{aspect}")

    @parent
    async def p(ctx: Context):
        ctx.state.update(topic="tax", aspect="none")
        return await ctx.run_node("review", {"aspect": "risk"})

    result = chain(p, nodes=[review]).run()
    assert result.output == {"note": "tax/risk"}
    assert result.state == {"topic": "tax", "aspect": "none", "note": "tax/risk"}


@pytest.mark.parametrize(
    ("arguments", "options", "error", "says"),
    [
        (["reveiw"], {}, NodeNotFound, "Did you mean 'review'"),
        ([where, "cats"], {}, UsageError, "no node_input parameter"),
        ([where], {"run_id": "47"}, UsageError, "'item-47'"),
        ([where], {"run_id": 47}, UsageError, "47"),
        ([42], {}, UsageError, "not 42"),
        ([lambda: NodeOutput().with_goto("review")], {}, UsageError, "use_as_output=True"),
    ],
)
def test_a_mistaken_call_says_what_to_write(chain, arguments, options, error, says):
    @parent
    async def p(ctx: Context):
        await ctx.run_node(*arguments, **options)

    with pytest.raises(error, match=says):
        chain(p, nodes=[node(where, name="review")]).run()


def test_a_caller_must_be_rerun_on_resume(chain):
    async def p(ctx: Context):
        await ctx.run_node(where)

    with pytest.raises(UsageError, match=r"@node\(rerun_on_resume=True\)\n    async def p"):
        chain(p).run()


def test_paths_and_branches(chain):
    @parent
    async def p(ctx: Context):
        return [
            await ctx.run_node(where),
            await ctx.run_node(where, run_id="https://a.example/x?y=1", use_sub_branch=True),
            await ctx.run_node(where, override_branch="audit", use_sub_branch=True),
        ]

    thread = chain(p)
    assert thread.run().output == [
        ("w@1/p@1/where@1", None),
        ("w@1/p@1/where@https://a.example/x?y=1", "where@https://a.example/x?y=1"),
        ("w@1/p@1/where@2", "audit.where@2"),
    ]
    assert thread.run().output[0] == ("w@2/p@1/where@1", None)


def test_one_run_id_is_one_call_even_from_two_lanes_and_writes_once(chain):
    async def fetch(node_input):
        await asyncio.sleep(0.01)
        return Event(output=node_input, state={"found": [1]})

    @parent
    async def p(ctx: Context):
        both = await asyncio.gather(*(ctx.run_node(fetch, "x", run_id="once") for _ in range(2)))
        await ctx.ask("OK?")
        return both

    thread = chain(p, state_schema=Found)
    assert thread.run().state == {"found": [1]}
    done = thread.answer("yes")
    assert (done.output, done.state) == (["x", "x"], {"found": [1]})


def test_a_delegate_routes_and_a_failed_one_can_be_replaced(graph):
    def choose():
        return Event(output="child", route="left")

    @parent
    async def p(ctx: Context):
        try:
            await ctx.run_node(boom, use_as_output=True)
        except NodeFailed:
            await ctx.run_node(choose, use_as_output=True)
        return "parent"

    def left(node_input):
        return f"left of {node_input}"

    assert graph(("START", p, {"left": left, "right": END})).run().output == "left of child"


def test_a_second_delegate_is_refused(chain):
    @parent
    async def p(ctx: Context):
        await asyncio.gather(*(ctx.run_node(where, use_as_output=True) for _ in range(2)))

    with pytest.raises(UsageError, match="Node w@1/p@1 already has a use_as_output delegate"):
        chain(p).run()


def test_a_task_made_just_before_returning_is_waited_for(chain):
    async def late():
        await asyncio.sleep(0.02)
        return Event(state={"done": True})

    @parent
    async def p(ctx: Context):
        p.task = asyncio.create_task(ctx.run_node(late))

    assert chain(p).run().state == {"done": True}


@pytest.mark.parametrize("wait", [0, 0.02])
def test_a_failure_that_nobody_awaited_fails_the_parent(chain, wait):
    @parent
    async def p(ctx: Context):
        p.task = asyncio.create_task(ctx.run_node(boom))
        await asyncio.sleep(wait)

    with pytest.raises(NodeFailed, match="sku"):
        chain(p).run()


def test_failures_that_gather_returned_are_the_parents_business(chain):
    @parent
    async def p(ctx: Context):
        results = await asyncio.gather(ctx.run_node(boom), ctx.run_node(where), return_exceptions=True)
        return [type(result).__name__ for result in results]

    assert chain(p).run().output == ["NodeFailed", "tuple"]


@pytest.mark.parametrize("style", ["gather", "group"])
def test_a_failure_cancels_the_siblings_and_is_wrapped_once(chain, style):
    ends = []

    async def slow():
        try:
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.01)
            ends.append("cleaned up")

    @parent
    async def p(ctx: Context):
        if style == "gather":
            await asyncio.gather(ctx.run_node(slow), ctx.run_node(boom))
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.run_node(slow))
            group.create_task(ctx.run_node(boom))

    with pytest.raises(NodeFailed) as caught:
        chain(p).run()
    assert (caught.value.path, type(caught.value.__cause__)) == ("w@1/p@1/boom@1", KeyError)
    assert ends == ["cleaned up"]


def test_a_sync_sibling_cannot_be_cancelled_so_its_result_is_kept(chain):
    calls, began, failing = [], threading.Event(), threading.Event()

    def slow():
        began.set()
        failing.wait()
        time.sleep(0.1)
        calls.append("slow")

    def flaky():
        began.wait()
        calls.append("flaky")
        failing.set()
        assert calls.count("flaky") > 1

    @parent
    async def p(ctx: Context):
        await asyncio.gather(ctx.run_node(slow), ctx.run_node(flaky))

    thread = chain(p)
    with pytest.raises(NodeFailed):
        thread.run()
    assert thread.resume().status == "completed"
    assert calls == ["flaky", "slow", "flaky"]


@pytest.mark.steady
def test_a_sibling_in_its_backoff_is_cancelled_too(chain):
    async def later():
        await asyncio.sleep(0.02)
        raise OSError

    patient = node(boom, retry_config=RetryConfig(initial_delay=600, max_delay=600, jitter=0))
    with pytest.raises(NodeFailed, match="OSError"):
        chain((patient, later)).run()


@pytest.mark.steady
def test_a_parent_can_give_up_on_a_child(chain):
    async def stuck():
        await asyncio.sleep(30)

    @parent
    async def p(ctx: Context):
        try:
            await asyncio.wait_for(ctx.run_node(stuck), 0.01)
        except TimeoutError:
            return await ctx.run_node(where)

    assert chain(p).run().output[0] == "w@1/p@1/where@1"


@pytest.mark.steady
def test_a_childs_timeout_can_be_caught_and_replays(chain):
    calls = []

    @node(timeout=0.01)
    async def stuck():
        calls.append(1)
        await asyncio.sleep(30)

    @parent
    async def p(ctx: Context):
        try:
            await ctx.run_node(stuck)
        except NodeTimeoutError:
            return await ctx.ask("What now?")

    thread = chain(p)
    thread.run()
    assert (thread.answer("skip").output, calls) == ("skip", [1])


def test_a_node_that_lets_a_cancellation_of_its_own_escape_has_failed(chain):
    async def careless():
        task = asyncio.create_task(asyncio.sleep(1))
        task.cancel()
        await task

    with pytest.raises(NodeFailed, match="CancelledError"):
        chain(careless).run()


def test_a_pool_merges_in_call_order(chain):
    async def work(node_input: int):
        await asyncio.sleep(0.002 * (node_input * 7 % 5))
        return Event(state={"found": [node_input]})

    @parent
    async def p(ctx: Context):
        slots = asyncio.Semaphore(3)

        async def lane(n):
            async with slots:
                await ctx.run_node(work, n)

        await asyncio.gather(*map(lane, range(12)))
        await ctx.ask("OK?")

    thread = chain(p, state_schema=Found)
    assert thread.run().state == thread.answer("yes").state == {"found": list(range(12))}


def test_overlapping_children_do_not_see_each_other_and_may_not_disagree(chain):
    async def bid(ctx: Context, node_input: int):
        assert "best" not in list(ctx.state)
        ctx.state["best"] = node_input

    @parent
    async def p(ctx: Context, node_input):
        await asyncio.gather(*(ctx.run_node(bid, n) for n in node_input))

    assert chain(p).run([3, 3]).state == {"best": 3}
    with pytest.raises(StateConflict, match=r"bid@1 wrote 3 and .*bid@2 wrote 4"):
        chain(p).run([3, 4])


def test_a_retried_parent_replays_its_finished_children(chain):
    calls = []

    async def work(node_input):
        calls.append(node_input)
        assert node_input == "a" or len(calls) > 2

    @node(rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0))
    async def p(ctx: Context):
        for item in "ab":
            await ctx.run_node(work, item)
        return ctx.attempt_count

    assert (chain(p).run().output, calls) == (2, ["a", "b", "b"])


def test_a_workflow_is_a_child_like_any_other(chain):
    def shout(word: str):
        return Event(output=word.upper(), state={"found": [len(word)]})

    inner = Workflow("inner", [("START", shout)])

    @parent
    async def p(ctx: Context):
        return await asyncio.gather(*(ctx.run_node(inner, {"word": word}) for word in ("a", "bc")))

    result = chain(p, state_schema=Found).run()
    assert (result.output, result.state) == (["A", "BC"], {"found": [1, 2]})


@pytest.mark.steady
def test_a_lane_that_outlives_its_parent_cannot_call(chain):
    refusals = []

    @parent
    async def p(ctx: Context):
        async def lane():
            await asyncio.sleep(0.01)
            try:
                await ctx.run_node(where)
            except UsageError as error:
                refusals.append(str(error))

        p.task = asyncio.create_task(lane())

    async def linger():
        await p.task

    chain(p, linger).run()
    assert "w@1/p@1 has finished" in refusals[0]
