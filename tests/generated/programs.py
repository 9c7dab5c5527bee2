"""Random workflows whose result, by ratoon's rules, depends on neither timing nor crashes.

A program is nested tuples, so that hypothesis can shrink one and print it. Each leaf's output is a digest of its
name, its input and the state that it saw, so a wrong result anywhere changes the final output.
"""

import asyncio
import operator
from hashlib import sha256
from itertools import count, pairwise
from typing import Annotated, TypedDict

from hypothesis import strategies as st

from ratoon import (
    END,
    Context,
    Event,
    JoinNode,
    NodeFailed,
    NodeOutput,
    RequestInput,
    RetryConfig,
    SubgraphNode,
    Workflow,
    node,
)

LEAVES = ["plain", "plain", "writes", "writes", "sync", "request", "rerun request", "retried", "outage", "recovered"]


class State(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    total: Annotated[int, operator.add]


def several(strategy, least=2):
    return st.lists(strategy, min_size=least, max_size=3).map(tuple)


def blocks(depth):
    leaf = st.tuples(st.just("leaf"), st.sampled_from(LEAVES))
    if not depth:
        return leaf
    inner = st.deferred(lambda: blocks(depth - 1))
    return st.one_of(
        st.tuples(st.just("chain"), several(inner)),
        st.tuples(st.just("fan"), several(inner)),
        st.tuples(st.just("code"), several(steps(depth - 1), 1)),
        st.tuples(st.just("route"), several(inner)),
        st.tuples(st.sampled_from(["cycle", "goto", "subgraph", "escalate", "renamed", "twice"]), inner),
        leaf,
    )


def steps(depth):
    """What a parent's code does."""
    child = blocks(depth)
    simple = st.one_of(
        st.tuples(st.sampled_from(["call", "named call", "fall back"]), child),
        st.tuples(st.sampled_from(["ask", "ask in vain", "sleep", "write", "identical"])),
    )
    return st.one_of(
        st.tuples(st.just("lanes"), several(several(simple, 1))),
        st.tuples(st.sampled_from(["gather", "pool"]), several(child)),
        simple,
    )


programs = st.tuples(st.just("chain"), several(blocks(3), 1))


def digest(*parts):
    return "#" + sha256(repr(parts).encode()).hexdigest()[:10]


def build(program, world):
    """`world` is told of each leaf that runs, and decides on delays and outages."""
    return Builder(world, count(), ordered=True).workflow(program, state_schema=State)


class Builder:
    """Builds one graph. In lanes of several calls the order of calls depends on timing, so `ordered` is off there:
    the leaves then keep to the state key whose reducer commutes, and read none."""

    def __init__(self, world, numbers, ordered):
        self.world, self.numbers, self.ordered = world, numbers, ordered
        self.edges, self.listed = [], []

    def inner(self, ordered=True):
        return Builder(self.world, self.numbers, self.ordered and ordered)

    def name(self, kind):
        return f"{kind.replace(' ', '_')}{next(self.numbers)}"

    def workflow(self, block, **options):
        first, _ = self.add(block)
        return Workflow(self.name("w"), [("START", first), *self.edges], nodes=self.listed, **options)

    def child(self, block):
        return self.add(block)[0] if block[0] in ("leaf", "code") else self.inner().workflow(block)

    def add(self, block):
        """Adds the block's edges, and returns its first and last nodes."""
        return getattr(self, block[0])(block[1])

    def steering(self, kind, choose):
        async def body(node_input):
            return choose(node_input)

        return node(body, name=self.name(kind))

    def passing(self):
        return self.steering("pass", lambda value: value)

    def chain(self, parts):
        ends = [self.add(part) for part in parts]
        self.edges += [(before[1], after[0]) for before, after in pairwise(ends)]
        return ends[0][0], ends[-1][1]

    def fan(self, parts):
        fork, join = self.passing(), JoinNode(self.name("join"))
        for first, last in map(self.add, parts):
            self.edges += [(fork, first), (last, join)]
        return fork, join

    def twice(self, part):
        """Two arrivals at one plain node, with the same input and other state."""
        fork, join, shared = self.passing(), JoinNode(self.name("join")), self.inner().workflow(part)
        for first, _ in (self.leaf("writes"), self.leaf("writes")):
            self.edges.append((fork, first, self.steering("same", lambda _: "same"), shared))
        self.edges.append((shared, join))
        return fork, join

    def route(self, parts):
        pick = self.steering("pick", lambda value: Event(output=value, route=int(digest(value)[1:], 16) % len(parts)))
        join = JoinNode(self.name("join"))
        for route, (first, last) in enumerate(map(self.add, parts)):
            self.edges += [(pick, {route: first}), (last, join)]
        return pick, join

    def cycle(self, part):
        """The number of rounds travels beside the body, through a join."""
        begin, done = self.steering("begin", lambda value: (1, value)), self.passing()
        top, join = self.passing(), JoinNode(self.name("join"))
        rounds, unwrap = self.steering("rounds", lambda pair: pair[0]), self.steering("unwrap", lambda pair: pair[1])
        first, last = self.add(part)

        def again(arrived):
            number, value = arrived[rounds.name], arrived[last.name]
            return Event(output=(number + 1, value), route="again") if number < 2 else Event(output=value, route="done")

        decide = self.steering("decide", again)
        self.edges += [
            (begin, top, rounds, join),
            (top, unwrap, first),
            (last, join, decide, {"again": top, "done": done}),
        ]
        return begin, done

    def goto(self, part):
        aside, skipped, after = self.inner().workflow(part), self.leaf("writes")[0], self.passing()
        jump = self.steering("jump", lambda value: NodeOutput(value, goto=aside))
        self.edges += [(jump, skipped, after), (aside, after)]
        self.listed.append(aside)
        return jump, after

    def subgraph(self, part):
        return (self.inner().workflow(part),) * 2

    def renamed(self, part):
        keys = {"log": "log", "total": "total"}
        return (
            SubgraphNode(self.inner().workflow(part, state_schema=State), inputs=keys, outputs=keys, isolated=True),
        ) * 2

    def escalate(self, part):
        inner, handler, after = self.inner(), self.leaf("writes")[0], self.passing()
        first, last = inner.add(part)
        give_up = self.steering("give_up", lambda value: NodeOutput(value, goto_parent=handler))
        sub = Workflow(self.name("w"), [("START", first), *inner.edges, (last, give_up, END)], nodes=inner.listed)
        self.edges += [(sub, self.leaf("writes")[0], after), (handler, after)]
        self.listed.append(handler)
        return sub, after

    def leaf(self, kind):
        name, world, ordered = self.name(kind), self.world, self.ordered

        def result(ctx, node_input):
            seen = (ctx.state.get("log"), ctx.state.get("total")) if ordered else None
            writes = {"total": 1} | ({"log": [name]} if ordered else {}) if kind != "plain" else None
            return Event(output=digest(name, node_input, seen), state=writes)

        def sync(ctx: Context, node_input):
            world.runs(ctx, node_input)
            return result(ctx, node_input)

        async def body(ctx: Context, node_input):
            world.runs(ctx, node_input)
            await world.delay()
            if kind == "request" or (kind == "rerun request" and not ctx.resume_inputs):
                return RequestInput(name, payload=node_input, interrupt_id="it")
            if kind in ("recovered", "broken") or (kind == "retried" and ctx.attempt_count < 3):
                raise KeyError(name)
            if kind == "outage" and world.is_out(ctx.idempotency_key):
                raise ConnectionError(name)
            return result(ctx, (node_input, ctx.resume_inputs))

        async def recover(ctx: Context, error, node_input):
            return result(ctx, (node_input, error.message))

        made = node(
            sync if kind == "sync" else body,
            name=name,
            rerun_on_resume=kind == "rerun request",
            retry_config=RetryConfig(max_attempts=3) if kind in ("retried", "recovered") else None,
            on_error=recover if kind == "recovered" else None,
        )
        return made, made

    def code(self, given):
        actions = [self.step(step) for step in given]

        async def body(ctx: Context, node_input):
            return await in_turn(actions, ctx, node_input)

        return (node(body, name=self.name("code"), rerun_on_resume=True),) * 2

    def step(self, step):
        """An async function from a context and a value to the next value."""
        kind, name, world = step[0], self.name(step[0]), self.world
        if kind in ("call", "named call", "fall back"):
            child = self.child(step[1])
        if kind in ("gather", "pool"):
            children = [self.inner(kind == "gather").child(block) for block in step[1]]
        if kind == "lanes":
            lanes = [[self.inner(False).step(each) for each in lane] for lane in step[1]]
        broken, plain = self.leaf("broken")[0], self.inner(False).leaf("writes")[0]

        async def act(ctx, value):
            match kind:
                case "call" | "named call":
                    return await ctx.run_node(child, [value], run_id=name if kind == "named call" else None)
                case "fall back":
                    try:
                        return await ctx.run_node(broken, [value])
                    except NodeFailed as error:
                        return await ctx.run_node(child, [value, error.message])
                case "identical":
                    return [await ctx.run_node(plain, [value]) for _ in range(2)]
                case "ask":
                    return await ctx.ask(name, payload=value)
                case "ask in vain":
                    return [value, await ctx.ask("ignored", payload=[name, value], timeout=3600, default="nobody")]
                case "sleep":
                    await ctx.sleep(86400)
                case "write":
                    ctx.state["total"] = 100
                case "gather":
                    return await asyncio.gather(*(ctx.run_node(each, [value]) for each in children))
                case "pool":
                    slots = asyncio.Semaphore(2)

                    async def limited(each):
                        async with slots:
                            return await ctx.run_node(each, [value])

                    return await asyncio.gather(*map(limited, children))
                case "lanes":
                    return await asyncio.gather(*(in_turn(lane, ctx, value, world.delay) for lane in lanes))
            return value

        return act


async def in_turn(actions, ctx, value, between=None):
    for action in actions:
        if between:
            await between()
        value = await action(ctx, value)
    return value
