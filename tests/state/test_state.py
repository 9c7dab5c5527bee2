import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field, field_validator

from ratoon import Event, JoinNode, RequestInput, RetryConfig, StateConflict, UsageError, node, register_type


class AsDict(TypedDict):
    log: NotRequired[Annotated[list[str], operator.add]]
    count: int


@dataclass
class AsDataclass:
    log: Annotated[list[str], operator.add] = field(default_factory=list)
    count: int = 3


class AsModel(BaseModel):
    log: Annotated[list[str], operator.add] = []
    count: int = Field(3, ge=0)

    @field_validator("count")
    @classmethod
    def is_lucky(cls, count):
        if count == 13:
            raise ValueError("unlucky")
        return count


schemas = pytest.mark.parametrize("schema", [AsDict, AsDataclass, AsModel])


def writes(name, delay=0.0, **state):
    async def body():
        await asyncio.sleep(delay)
        return Event(state=state)

    return node(body, name=name)


def reducing(hint, reducer):
    return TypedDict("State", {"key": Annotated[hint, reducer]})


def test_a_branch_never_sees_its_sibling(graph):
    thread = graph(("START", writes("fast", x=1)), ("START", writes("slow", 0.02, y=2), lambda ctx: dict(ctx.state)))
    result = thread.run()
    assert (result.output, result.state) == ({"y": 2}, {"x": 1, "y": 2})


@schemas
def test_branches_merge_in_declared_order(chain, schema):
    branches = writes("a", 0.02, log=["a"]), writes("b", log=["b"], count="4")
    assert chain(branches, JoinNode("join"), state_schema=schema).run().state == {"log": ["a", "b"], "count": 4}


def test_children_that_overlap_merge_in_call_order(chain):
    @node(rerun_on_resume=True)
    async def parent(ctx):
        await asyncio.gather(ctx.run_node(writes("a", 0.02, log=["a"])), ctx.run_node(writes("b", log=["b"])))

    assert chain(parent, state_schema=AsDict).run().state == {"log": ["a", "b"]}


@pytest.mark.parametrize("schema", [AsDataclass, AsModel])
def test_a_schemas_defaults_are_the_first_state(chain, schema):
    assert chain(lambda count, log: (count, log), state_schema=schema).run().output == (3, [])


@schemas
@pytest.mark.parametrize(("key", "value"), [("cuont", 1), ("count", "many"), ("log", "text"), ("log", [1])])
def test_an_undeclared_key_or_unfit_value_names_node_and_key(chain, schema, key, value):
    with pytest.raises(UsageError, match=f"bad@1.*'{key}'"):
        chain(writes("bad", **{key: value}), state_schema=schema).run()


@pytest.mark.parametrize(("count", "reason"), [(-1, "greater than"), (13, "unlucky")])
def test_a_models_constraints_and_field_validators_hold(chain, count, reason):
    with pytest.raises(UsageError, match=reason):
        chain(writes("bad", count=count), state_schema=AsModel).run()


def push(items, item):
    items.append(item)
    return items


@pytest.mark.parametrize(
    ("hint", "reducer", "increments", "total"),
    [
        (int, operator.add, (1, 2, 3), 6),
        (int, max, (1, 3, 2), 3),
        (set[int], operator.ior, ({1}, {2}, {1}), {1, 2}),
        (dict[str, int], operator.or_, ({"a": 1}, {"a": 2}, {"b": 3}), {"a": 2, "b": 3}),
        (list[str], push, "abc", ["a", "b", "c"]),
    ],
)
def test_a_reducer_counts_each_increment_once_across_a_pause(chain, hint, reducer, increments, total):
    a, b, c = (writes(name, key=each) for name, each in zip("abc", increments, strict=True))
    thread = chain(a, (b, c), JoinNode("join"), lambda key: RequestInput("?"), state_schema=reducing(hint, reducer))
    thread.run()
    assert thread.answer(1).state == thread.get().state == {"key": total}


def test_a_reducer_that_returns_nothing_is_told_so(chain):
    with pytest.raises(UsageError, match="reducer must return"):
        chain(writes("a", key=[1]), state_schema=reducing(list[int], list.extend)).run()


def test_parallel_writes_conflict_only_if_they_differ(chain):
    assert chain((writes("a", x={1, 2}), writes("b", x={2, 1}))).run().state == {"x": {1, 2}}
    with pytest.raises(StateConflict, match=r"a@1.*b@1.*'x'"):
        chain((writes("a", x=1), writes("b", x=True))).run()
    with pytest.raises(StateConflict, match="bits"):
        chain((writes("a", x=1), writes("b", x=10**5000))).run()


def test_a_failed_attempts_writes_are_dropped(chain):
    @node(retry_config=RetryConfig(initial_delay=0))
    def flaky(ctx, items):
        items.append(ctx.attempt_count)
        ctx.state[f"attempt{ctx.attempt_count}"] = True
        if ctx.attempt_count == 1:
            raise OSError

    assert chain(flaky).run(state={"items": []}).state == {"items": [2], "attempt2": True}


def test_a_change_in_place_is_a_write_that_no_sibling_sees(graph):
    def change(ctx):
        ctx.state["deep"]["items"][0].count += 1

    thread = graph(("START", change), ("START", writes("wait", 0.02), lambda deep: deep["items"][0].count))
    result = thread.run(state={"deep": {"items": [AsDataclass()]}})
    assert (result.output, result.state["deep"]["items"][0].count) == (3, 4)


def test_changing_a_reduced_key_in_place_shows_the_write_to_use(chain):
    def change(ctx):
        ctx.state["log"] += ["b"]

    for mistaken in (change, lambda log: log.append("b")):
        with pytest.raises(UsageError, match=r"ctx.state\['log'\] = \[item\]"):
            chain(mistaken, state_schema=AsDataclass).run()


def test_a_change_to_a_copy_that_a_child_outdated_is_not_lost_silently(chain):
    @node(rerun_on_resume=True)
    async def parent(ctx, items, assign):
        await ctx.run_node(lambda items: items.append("child"))
        items.append("parent")
        if assign:
            ctx.state["items"] = items

    with pytest.raises(UsageError, match="would be lost"):
        chain(parent).run(state={"items": [], "assign": False})
    assert chain(parent).run(state={"items": [], "assign": True}).state["items"] == ["parent"]


def test_a_child_may_change_its_own_arguments(chain):
    @node(rerun_on_resume=True)
    async def parent(ctx):
        await ctx.run_node(lambda items: items.sort(), {"items": [2, 1]})

    assert chain(parent).run().state == {}


def test_a_value_that_cannot_be_compared_is_still_watched_for_changes(chain):
    class Vector:
        def __init__(self, items):
            self.items = items

        def __eq__(self, other):
            raise ValueError("ambiguous")

    register_type(Vector, lambda vector: vector.items, Vector)

    @node(rerun_on_resume=True)
    async def parent(ctx, vector):
        await ctx.run_node(lambda vector: len(vector.items))
        vector.items.append(2)

    assert chain(parent).run(state={"vector": Vector([1])}).state["vector"].items == [1, 2]
