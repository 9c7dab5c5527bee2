"""What a node wrote before its question, and what an isolated child keeps to itself."""

import asyncio
import operator
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest

from ratoon import Context, Event, JoinNode, NodeOutput, RequestInput, Runner, StateConflict, Workflow, node

parent = node(rerun_on_resume=True)


class State(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    n: Annotated[int, operator.add]
    draft: str
    items: list[str]
    balance: int


def note(ctx: Context, text):
    ctx.state["log"] = [text]


def test_a_node_finds_what_it_wrote_before_it_asked(chain):
    @parent
    def review(ctx: Context):
        if (asked := ctx.state.get("draft")) in ctx.resume_inputs:
            return ctx.resume_inputs[asked]
        ctx.state["draft"] = asked = uuid4().hex
        return RequestInput("Fine?", interrupt_id=asked)

    thread = chain(review)
    paused = thread.run()
    done = thread.answer("yes")
    assert (done.output, done.state) == ("yes", paused.state)


@pytest.mark.parametrize("is_nested", [False, True])
def test_repeated_increments_count_once_over_several_rounds(chain, is_nested):
    @parent
    async def interview(ctx: Context):
        for name in ("one", "two", "three"):
            ctx.state["n"] = 1
            await ctx.run_node(note, {"text": name})
            ctx.state["draft"] = name
            if name not in ctx.resume_inputs:
                return RequestInput(name, interrupt_id=name)
        ctx.state["log"] = ["end"]

    thread = chain(Workflow("inner", [("START", interview)]) if is_nested else interview, state_schema=State)
    result, log = thread.run(), []
    for name in ("one", "two", "three"):
        log.append(name)
        assert result.state == thread.get().state == {"n": len(log), "log": log, "draft": name}
        result = thread.answer("yes")
    assert result.state == thread.get().state == {"n": 3, "log": [*log, "end"], "draft": "three"}


def test_writes_that_are_not_repeated_stay(chain):
    @parent
    async def collect(ctx: Context, items: list[str]):
        if "draft" not in ctx.state:
            await ctx.run_node(note, {"text": "began"})
        items.append(name := f"item {len(items)}")
        ctx.state["draft"] = name
        return RequestInput(name, interrupt_id=name) if len(items) < 3 else None

    thread = chain(collect, state_schema=State)
    thread.run(state={"items": []})
    assert thread.answer("yes").state == {"log": ["began"], "items": ["item 0", "item 1"], "draft": "item 1"}
    assert thread.answer("yes").state == {"log": ["began"], "items": [f"item {n}" for n in range(3)], "draft": "item 2"}


def test_an_increment_counts_once_across_both_kinds_of_question(chain):
    @parent
    async def review(ctx: Context):
        ctx.state["n"] = 1
        if "first" not in ctx.resume_inputs:
            return RequestInput("First?", interrupt_id="first")
        ctx.state["log"] = ["between"]
        await ctx.ask("Second?")

    thread = chain(review, state_schema=State)
    assert thread.run().state == {"n": 1}
    assert thread.answer("yes").state == thread.get().state == {"n": 1, "log": ["between"]}
    assert thread.answer("yes").state == {"n": 1, "log": ["between"]}


def test_a_child_that_reads_what_was_written_before_the_question_runs_once(chain):
    ran = []

    def count(ctx: Context):
        ran.append(list(ctx.state["log"]))

    @parent
    async def review(ctx: Context):
        ctx.state["log"] = ["before"]
        await ctx.run_node(count)
        ctx.state["log"] = ["after"]
        return None if ctx.resume_inputs else RequestInput("Fine?")

    thread = chain(review, state_schema=State)
    thread.run()
    assert (thread.answer("yes").state, ran) == ({"log": ["before", "after"]}, [["before"]])


def test_an_update_made_before_a_question_is_still_one(chain):
    @parent
    def hold(ctx: Context):
        if not ctx.resume_inputs:
            ctx.state["balance"] -= 10
            return RequestInput("Fine?")

    def put(ctx: Context):
        ctx.state["balance"] = 90

    thread = chain((hold, put), JoinNode("join"))
    thread.run(state={"balance": 100})
    with pytest.raises(StateConflict):
        thread.answer("yes")


def test_isolated_workers_read_state_and_return_the_same_key(chain):
    def scale(n, factor):
        return NodeOutput().with_update("scaled", n * factor)

    @parent
    async def supervise(ctx: Context):
        return await asyncio.gather(*(ctx.run_node(scale, {"n": n}, isolated=True) for n in (1, 2)))

    result = chain(supervise).run(state={"factor": 3})
    assert (result.output, result.state) == ([{"scaled": 3}, {"scaled": 6}], {"factor": 3})


def test_an_isolated_childs_writes_stay_its_own_across_a_pause(chain):
    def first(ctx: Context):
        ctx.state["log"] = ["inside"]

    @parent
    async def second(ctx: Context):
        ctx.state["draft"] = "inside"
        return ctx.state["log"] if ctx.resume_inputs else RequestInput("Fine?")

    @parent
    async def supervise(ctx: Context):
        ctx.state["log"] = ["outside"]
        seen = await ctx.run_node(Workflow("job", [("START", first, second)]), isolated=True)
        await ctx.ask("Done?")
        return seen

    thread, state = chain(supervise, state_schema=State), {"log": ["outside"]}
    assert thread.run().state == thread.get().state == state
    assert thread.answer("yes").state == state
    done = thread.answer("yes")
    assert (done.output, done.state) == (["outside", "inside"], state)


@pytest.mark.parametrize(
    ("start", "step"),
    [(0, 1), (100, -10), (0.1, 0.2), ("", "ab"), (["x"], ["y"]), ((), (1,)), (Decimal(5), Decimal(2))],
)
def test_the_same_change_to_a_plain_key_counts_once_over_several_rounds(chain, start, step):
    seen = []

    def look(value):
        seen.append(value)

    @parent
    async def interview(ctx: Context):
        for name in ("one", "two", "three"):
            ctx.state["value"] += step
            await ctx.run_node(look)
            if name not in ctx.resume_inputs:
                return RequestInput(name, interrupt_id=name)
        return ctx.state["value"]

    thread, expected = chain(interview), [start + step, start + step + step, start + step + step + step]
    assert thread.run(state={"value": start}).state == {"value": expected[0]}
    assert [thread.answer("yes").state["value"] for _ in range(2)] == expected[1:]
    done = thread.answer("yes")
    assert (done.output, done.state, seen) == (expected[2], {"value": expected[2]}, expected)


def test_items_appended_in_place_and_a_count_from_nothing_count_once(chain):
    @parent
    def interview(ctx: Context, items: list[str], tries: int = 0):
        ctx.state["tries"] = tries + 1
        for name in ("one", "two"):
            items.append(name)
            if name not in ctx.resume_inputs:
                return RequestInput(name, interrupt_id=name)
        items.append("one")

    thread = chain(interview)
    thread.run(state={"items": []})
    assert thread.answer("yes").state == {"items": ["one", "two"], "tries": 1}
    assert thread.answer("yes").state == {"items": ["one", "two", "one"], "tries": 1}


def test_another_amount_and_a_number_that_is_set_are_no_repeats(chain):
    @parent
    def wizard(ctx: Context, stage: int):
        ctx.state["balance"] -= 5 if stage else 10
        ctx.state["stage"] = 2 if stage else 1
        ctx.state["n"] = ctx.state["n"] * 0
        ctx.state["n"] += 1
        return None if stage else RequestInput("Go on?")

    thread = chain(wizard)
    thread.run(state={"balance": 100, "stage": 0, "n": 0})
    assert thread.answer("yes").state == {"balance": 85, "stage": 2, "n": 1}


def count(ctx):
    ctx.state["n"] = 1
    ctx.state["balance"] -= 10


@parent
def assigns(ctx: Context):
    if not ctx.resume_inputs:
        ctx.state["n"] = 1
        ctx.state["balance"] -= 10
        return RequestInput("Go on?")
    ctx.state["n"] = 1
    ctx.state["balance"] -= 10


@parent
async def calls_a_function(ctx: Context):
    if not ctx.resume_inputs:
        count(ctx)
        return RequestInput("Go on?")
    count(ctx)


@parent
def returns(ctx: Context, balance: int):
    if not ctx.resume_inputs:
        return NodeOutput(interrupt=RequestInput("Go on?")).with_update("n", 1).with_updates({"balance": balance - 10})
    return NodeOutput(updates={"n": 1, "balance": balance - 10})


@parent
def yields(ctx: Context, balance: int):
    if not ctx.resume_inputs:
        yield Event(state={"n": 1, "balance": balance - 10})
        yield RequestInput("Go on?")
    else:
        yield Event(state={"n": 1, "balance": balance - 10})


@parent
async def calls_another_child(ctx: Context):
    await ctx.run_node(node(count, name="first"))
    if not ctx.resume_inputs:
        return RequestInput("Go on?")
    await ctx.run_node(node(count, name="second"))


@pytest.mark.parametrize("body", [assigns, calls_a_function, returns, yields, calls_another_child])
def test_equal_increments_at_two_places_both_count(chain, body):
    thread = chain(body, state_schema=State)
    assert thread.run(state={"balance": 100}).state == {"n": 1, "balance": 90}
    assert thread.answer("yes").state == thread.get().state == {"n": 2, "balance": 80}


def test_a_result_that_is_built_at_one_place_counts_once(chain):
    @parent
    def review(ctx: Context, balance: int):
        result = NodeOutput().with_update("n", 1).with_update("balance", balance - 10)
        return result if ctx.resume_inputs else result.with_interrupt(RequestInput("Go on?"))

    thread = chain(review, state_schema=State)
    thread.run(state={"balance": 100})
    assert thread.answer("yes").state == {"n": 1, "balance": 90}


REVIEW = """
def review(ctx):
    ctx.state["n"] = 1
    if not ctx.resume_inputs:
        ctx.state["n"] = 1
        return RequestInput("Go on?")
    ctx.state["n"] = 1
"""


@pytest.mark.parametrize(
    ("old", "new", "n"),
    [
        ("(ctx):\n", "(ctx):\n\n    # A comment.\n", 3),
        ("(ctx):\n", "(ctx):\n    ctx.emit('began', len('a new statement'))\n", 3),
        ("def review", "def renamed", 3),
        ("ctx.state[", "(state := ctx.state)[", 3),
        ('ctx.state["n"] = 1', "ctx.state.update(n=1)", 2),
    ],
)
def test_an_edit_does_not_make_a_repeated_increment_count_again(old, new, n):
    def runner(source, store):
        exec(source, {"__name__": "app", "RequestInput": RequestInput}, made := {})
        body = node(*made.values(), name="review", rerun_on_resume=True)
        return Runner(Workflow("w", [("START", body)], state_schema=State), store=store)

    paused = (before := runner(REVIEW, "memory")).run_sync(thread_id="t")
    after = runner(REVIEW.replace(old, new), before.store)
    assert after.resume_sync("t", {paused.questions[0].id: "yes"}).state == {"n": n}


@pytest.mark.parametrize("is_added", [False, True])
def test_a_decorator_that_a_deploy_adds_or_removes_does_not_move_a_place(chain, is_added):
    def logged(func):
        return lambda *args, **kwargs: func(*args, **kwargs)

    versions = [count, logged(count)] if is_added else [logged(count), count]

    @parent
    def review(ctx: Context):
        versions[0](ctx)
        return None if ctx.resume_inputs else RequestInput("Go on?")

    thread = chain(review, state_schema=State)
    thread.run(state={"balance": 100})
    versions.reverse()
    assert thread.answer("yes").state == {"n": 1, "balance": 90}
