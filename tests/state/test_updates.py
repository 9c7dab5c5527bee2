"""No update is lost, whether a key has a reducer or not."""

import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, Optional, TypedDict, TypeVar

import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from ratoon import (
    CachePolicy,
    Context,
    Event,
    JoinNode,
    RequestInput,
    Runner,
    StateConflict,
    SubgraphNode,
    UsageError,
    Workflow,
    node,
)
from ratoon.ledger.writes import Write
from ratoon.stores.in_memory import MemoryStore

parent = node(rerun_on_resume=True)


def run(*steps, state=None, schema=None):
    return Runner(Workflow("w", [("START", *steps)], state_schema=schema), store="memory").run_sync(state=state)


def copies(func, **options):
    return tuple(node(func, name=name, **options) for name in "abc")


def subtract(ctx: Context):
    ctx.state["n"] -= 10


def bind(n):
    return Event(state={"n": n - 10})


def append(xs):
    xs.append(1)


def count_from_nothing(ctx: Context):
    ctx.state["new"] = ctx.state.get("new", 0) + 1


def change_a_default(ctx: Context):
    ctx.state.setdefault("new", []).append(1)


def put(ctx: Context):
    ctx.state["n"] = 90


def look(n):
    return n


def overwrite_an_update(ctx: Context):
    subtract(ctx)
    ctx.state["n"] = 0


@parent
async def update_through_a_child(ctx: Context, n):
    await ctx.run_node(put)


def default(ctx: Context):
    ctx.state.setdefault("new", 1)


def write_back(ctx: Context, n):
    ctx.state["n"] = n


def read_back(ctx: Context):
    put(ctx)
    return ctx.state["n"]


def in_branches(func):
    return copies(func), JoinNode("join")


def gathered(func):
    @parent
    async def gather(ctx: Context):
        await asyncio.gather(*(ctx.run_node(each) for each in copies(func, timeout=30)))

    return (gather,)


UPDATES = [
    subtract, bind, append, count_from_nothing, change_a_default, overwrite_an_update, update_through_a_child,
    Workflow("read_then_put", [("START", look, put)]),
    Workflow("update_then_put", [("START", subtract, put)]),
    SubgraphNode(Workflow("renamed", [("START", subtract)]), inputs={"m": "n"}, outputs={"n": "m"}),
]  # fmt: skip


@pytest.mark.parametrize("layout", [in_branches, gathered])
@pytest.mark.parametrize("update", UPDATES)
def test_equal_parallel_updates_conflict(layout, update):
    with pytest.raises(StateConflict, match=r"operator\.add"):
        run(*layout(update), state={"n": 100, "m": 100, "xs": []})


@pytest.mark.parametrize("layout", [in_branches, gathered])
@pytest.mark.parametrize(("func", "n"), [(put, 90), (default, 100), (write_back, 100), (read_back, 90)])
def test_equal_parallel_writes_that_are_no_updates_agree(layout, func, n):
    assert run(*layout(func), state={"n": 100}).state["n"] == n


def test_a_read_in_one_step_makes_a_later_write_of_its_branch_an_update():
    join = JoinNode("join")
    edges = [("START", node(look, name=f"look_{x}"), node(put, name=f"put_{x}"), join) for x in "ab"]
    with pytest.raises(StateConflict):
        Runner(Workflow("w", edges), store="memory").run_sync(state={"n": 100})


def look_through_ctx(ctx: Context):
    return ctx.state["n"]


@parent
async def read_through_a_child(ctx: Context):
    ctx.state["n"] = await ctx.run_node(look) - 10


@pytest.mark.parametrize("layout", [in_branches, gathered])
def test_what_a_child_read_counts_as_read_by_its_caller(layout):
    with pytest.raises(StateConflict):
        run(*layout(read_through_a_child), state={"n": 100})


@pytest.mark.parametrize(
    "read",
    [look_through_ctx, Workflow("inner", [("START", look_through_ctx)]), node(look_through_ctx, cache=CachePolicy())],
)
def test_a_read_through_ctx_makes_a_later_write_an_update_even_after_a_pause(read):
    def wait():
        return RequestInput("Go on?")

    flow = Workflow("w", [("START", *in_branches(Workflow("spend", [("START", read, wait, put)])))])
    runner = Runner(flow, store="memory")
    for thread in ("first", "second"):
        questions = runner.run_sync(state={"n": 100}, thread_id=thread).questions
        with pytest.raises(StateConflict):
            runner.resume_sync(thread, {question.id: "yes" for question in questions})


def test_a_read_through_ctx_counts_in_a_plain_branch():
    join = JoinNode("join")
    edges = [("START", node(look_through_ctx, name=f"look_{x}"), node(put, name=f"put_{x}"), join) for x in "ab"]
    with pytest.raises(StateConflict):
        Runner(Workflow("w", edges), store="memory").run_sync(state={"n": 100})


def peek(new=None):
    return new


@parent
async def default_through_a_child(ctx: Context, new=None):
    await ctx.run_node(default)


@pytest.mark.parametrize("layout", [in_branches, gathered])
@pytest.mark.parametrize("func", [default_through_a_child, Workflow("peek_first", [("START", peek, default)])])
def test_a_default_is_no_update_whoever_read_the_key_before(layout, func):
    assert run(*layout(func)).state == {"new": 1}


def test_state_that_is_passed_on_as_an_input_counts_as_read():
    @parent
    async def spend(ctx: Context, given):
        await asyncio.gather(*(ctx.run_node(bind, {"n": given}) for _ in range(2)))

    with pytest.raises(StateConflict):
        run(spend, state={"n": 100, "given": 100})
    assert run(spend, state={"n": 100, "given": 50}).state["n"] == 40


def test_an_update_before_the_branches_part_is_no_conflict():
    join = JoinNode("join")
    edges = [("START", bind, copies(put), join), ("START", look, join)]
    assert Runner(Workflow("w", edges), store="memory").run_sync(state={"n": 50}).state == {"n": 90}


@pytest.mark.parametrize("update", [subtract, update_through_a_child])
def test_an_update_is_still_one_after_a_pause(update):
    @parent
    async def late(ctx: Context):
        await ctx.ask("Go on?")
        put(ctx)

    runner = Runner(Workflow("w", [("START", (update, late), JoinNode("join"))]), store="memory")
    (question,) = runner.run_sync(state={"n": 100}, thread_id="t").questions
    with pytest.raises(StateConflict):
        runner.resume_sync("t", {question.id: "yes"})


def test_an_update_is_still_one_from_the_cache():
    cached = node(bind, cache=CachePolicy())
    runner = Runner(Workflow("w", [("START", (cached, put), JoinNode("join"))]), store="memory")
    for _ in range(2):
        with pytest.raises(StateConflict):
            runner.run_sync(state={"n": 100})


T = TypeVar("T")
Log = TypeAliasType("Log", Annotated[list[str], operator.add])
Added = TypeAliasType("Added", Annotated[list[T], operator.add], type_params=(T,))


class Spellings(TypedDict):
    a: Annotated[list[str], operator.add] | None
    b: NotRequired[Optional[Log]]  # noqa: UP045
    c: Added[str]
    d: "Annotated[Annotated[list[str] | None, operator.add], 'a note']"


class ModelSpellings(BaseModel):
    a: Annotated[list[str], operator.add] | None = None
    b: Log | None = None
    c: Added[str] = []
    d: "Annotated[list[str] | None, operator.add]" = None


@dataclass
class DataSpellings:
    a: Annotated[list[str], lambda old, new: old + new] | None = None
    b: Log | None = None
    c: Added[str] = field(default_factory=list)
    d: "Log | None" = None


@pytest.mark.parametrize("schema", [Spellings, ModelSpellings, DataSpellings])
def test_a_reducer_applies_however_it_is_spelt(schema):
    def note():
        return Event(state={key: ["x"] for key in "abcd"})

    assert run(*copies(note), schema=schema).state == {key: ["x"] * 3 for key in "abcd"}


class Totals(TypedDict):
    n: Annotated[int, operator.add]
    cost: Annotated[float, operator.add]
    text: Annotated[str, operator.add]
    xs: Annotated[list, operator.add]
    by_name: Annotated[dict, operator.or_]
    best: Annotated[int, max]
    last: Annotated[list, lambda old, new: new]
    plain: int


START = {"n": 1, "cost": 0.5, "text": "a", "xs": [1], "by_name": {"a": 1}, "best": 3, "last": [1]}


def with_total(key, make):
    def write(ctx: Context):
        ctx.state[key] = make(ctx.state[key])

    return run(write, state=START, schema=Totals).state[key]


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("n", lambda n: n + 1),
        ("n", lambda n: 2 * n - 1),
        ("cost", lambda cost: round(cost + 0.25, 2)),
        ("text", lambda text: text + "b"),
        ("text", lambda text: f"{text} b"),
        ("xs", lambda xs: [*xs, 2]),
        ("xs", lambda xs: [2, *xs]),
        ("by_name", lambda by_name: by_name | {"b": 2}),
    ],
)
def test_a_new_total_is_refused_as_an_increment(key, make):
    with pytest.raises(UsageError, match="only the increment"):
        with_total(key, make)


def test_a_new_total_is_refused_through_a_parameter():
    with pytest.raises(UsageError, match="only the increment"):
        run(bind, state=START, schema=Totals)


@pytest.mark.parametrize(
    ("key", "make", "total"),
    [
        ("n", lambda n: 1 if n < 5 else 0, 2),
        ("n", lambda n: 10 - n, 10),
        ("n", int, 2),
        ("xs", lambda xs: [len(xs)], [1, 1]),
        ("by_name", lambda by_name: {"a": by_name["a"] + 1}, {"a": 2}),
        ("best", lambda best: max(best, 2) + 1, 4),
        ("last", lambda last: [*last, 2], [1, 2]),
    ],
)
def test_a_total_may_be_read_to_decide_on_an_increment(key, make, total):
    assert with_total(key, make) == total


def test_a_total_may_be_written_to_another_key():
    def copy(n, text):
        return Event(output=[n, text], state={"plain": n + 1, "cost": n})

    result = run(copy, state=START, schema=Totals)
    assert (result.output, result.state["cost"], repr(result.state["plain"])) == ([1, "a"], 1.5, "2")


def test_a_join_that_format_1_records_had_passed_is_passed_again(monkeypatch):
    @parent
    async def confirm(ctx: Context):
        await ctx.ask("Go on?")

    def flow(read):
        join = JoinNode("join")
        edges = [("START", node(read, name=f"look_{x}"), node(put, name=f"put_{x}"), join) for x in "ab"]
        return Workflow("w", [*edges, (join, confirm)])

    store = MemoryStore()
    with monkeypatch.context() as patch:
        patch.setattr(Write, "entry", lambda write: (write.key, write.blob, write.adds))
        (question,) = Runner(flow(lambda: 100), store=store).run_sync(state={"n": 100}, thread_id="t").questions
    assert Runner(flow(look), store=store).resume_sync("t", {question.id: "yes"}).state == {"n": 90}


def test_a_large_value_is_updated_as_a_small_one_is(chain):
    def lengthen(ctx: Context, text: str):
        ctx.state["text"] = text + "!"

    assert chain(lengthen).run(state={"text": "x" * 20_000}).state == {"text": "x" * 20_000 + "!"}


def idle():
    return None


def read_and_ask(ctx: Context):
    return RequestInput(f"Take 10 of {ctx.state['n']}?")


@parent
def read_only_before_asking(ctx: Context):
    return None if ctx.resume_inputs else read_and_ask(ctx)


@parent
def read_then_ask_then_put(ctx: Context):
    return put(ctx) if ctx.resume_inputs else read_and_ask(ctx)


@parent
async def put_after_a_workflow_read(ctx: Context):
    await ctx.run_node(Workflow("lookup", [("START", idle, look)]))
    put(ctx)


def branch_of(steps, name):
    """Its own copy of each step. A tuple is a fan-out, and None a join."""

    def copy(step, at):
        if isinstance(step, tuple):
            return tuple(copy(each, f"{at}_{n}") for n, each in enumerate(step))
        return JoinNode(f"{name}{at}") if step is None else node(step, name=f"{name}{at}")

    return [copy(step, at) for at, step in enumerate(steps)]


def to_the_end(edges):
    runner = Runner(Workflow("w", edges), store="memory")
    result = runner.run_sync(state={"n": 100})
    while result.questions:
        result = runner.resume_sync(result.thread_id, {result.questions[0].id: "yes"})
    return result.state


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("rival", ["before", "after", "alike"])
@pytest.mark.parametrize(
    "steps",
    [
        (read_and_ask, put),
        (read_only_before_asking, put),
        (read_then_ask_then_put,),
        (put_after_a_workflow_read,),
        (look, (idle, idle), None, put),
        (look_through_ctx, (put, put), None),
        (idle, (idle, look), None, put),
        (idle, (look, look), None, (idle, put), None),
    ],
)
def test_a_read_counts_past_a_question_a_fan_out_and_a_join(steps, rival, is_nested):
    def branch(steps, name):
        own = branch_of(steps, name)
        return ("START", *([Workflow(name, [("START", *own)])] if is_nested else own), join)

    join, late = JoinNode("join"), (lambda: RequestInput("Go on?"), put)
    assert to_the_end([branch(steps, "a")]) == {"n": 90}
    edges = [branch(steps, "a"), branch(steps if rival == "alike" else late, "b")]
    with pytest.raises(StateConflict):
        to_the_end(edges[::-1] if rival == "before" else edges)


def test_a_read_that_both_branches_follow_from_makes_no_update():
    first, join = node(look, name="first"), JoinNode("join")
    edges = [("START", first, *branch_of((idle, (idle, put), None, put), name), join) for name in "ab"]
    edges = [edges[0], edges[1][1:], ("START", idle, join)]
    assert to_the_end(edges) == {"n": 90}
    assert to_the_end([("START", *branch_of(((look, look), None, (put, put, put), None), "a"))]) == {"n": 90}
