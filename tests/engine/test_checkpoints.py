"""A resume from a checkpoint gives what a replay of the whole ledger gives."""

import asyncio
import operator
import random
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, TypedDict

import pytest

from ratoon import (
    END,
    Context,
    Event,
    InvalidAnswer,
    JoinNode,
    LimitExceeded,
    NodeFailed,
    ReplayDivergence,
    RequestInput,
    Runner,
    StateConflict,
    SubgraphNode,
    Workflow,
    node,
)
from ratoon.stores.in_memory import MemoryStore
from ratoon.testing import Clock


class State(TypedDict, total=False):
    count: Annotated[int, operator.add]
    log: Annotated[list, operator.add]
    text: Annotated[str, operator.add]
    weight: Annotated[float, operator.add]
    most: Annotated[int, max]
    recent: Annotated[list, lambda old, new: (old + new)[-3:]]
    last: str


class RandomGraph:
    """A cycle of random parts. What a node does follows from the seed and its path."""

    def __init__(self, seed):
        self.seed, self.dice, self.names, self.seen, self.failed = seed, random.Random(seed), 0, [], set()
        self.workflow = self.cycle(0, 14, True)

    def name(self, kind):
        self.names += 1
        return f"{kind}{self.names}"

    def cycle(self, depth, rounds, is_alone):
        async def again(ctx: Context, node_input):
            return Event(output=node_input, route="again" if int(ctx.run_id) < rounds else "done")

        side = self.dice.random()
        is_alone = is_alone and side >= 0.3
        first, last = self.leaf(is_alone), node(again, name=self.name("again"))
        edges, before, plain = [("START", first)], first, [first]
        for _ in range(self.dice.randint(1, 3)):
            if self.dice.random() < 0.3:
                branches = tuple(self.part(depth, False) for _ in range(2))
                after = JoinNode(self.name("join"))
                edges += [(before, branches, after)]
            else:
                plain.append(after := self.part(depth, is_alone))
                edges.append((before, after))
            before = after
        edges += [(before, last), (last, {"again": first, "done": END})]
        if side < 0.1:
            edges.append((self.dice.choice(["START", first]), self.leaf(False)))
        elif side < 0.2:
            edges += [("START", beside := self.leaf(False), turn := node(again, name=self.name("again")))]
            edges.append((turn, {"again": beside, "done": END}))
        elif side < 0.3 and depth == 0:
            edges.append(("START", self.cycle(1, 9, False)))
        pauses = {self.dice.choice(["interrupt_before", "interrupt_after"]): [self.dice.choice(plain)]}
        options = pauses if self.dice.random() < 0.25 else {}
        return Workflow(self.name("cycle"), edges, state_schema=State, **options)

    def part(self, depth, is_alone):
        if depth == 2 or self.dice.random() > 0.3:
            return self.leaf(is_alone)
        inner = self.cycle(depth + 1, self.dice.choice([1, 2, 5]), is_alone)
        return SubgraphNode(inner, outputs={"count": "count"}, isolated=True) if self.dice.random() < 0.2 else inner

    def leaf(self, is_alone):
        kind = self.dice.choice(["plain", "ask", "ask", "sleep", "request", "child", "fail" if is_alone else "plain"])

        async def child(node_input):
            return node_input

        async def body(ctx: Context, node_input):
            dice = random.Random(f"{self.seed}{ctx.node_path}")
            self.seen.append((ctx.node_path, ctx.idempotency_key, repr(node_input), repr(sorted(ctx.state.items()))))
            writes = {"count": 1, "log": [dice.choice([1, (2,), {"a": 3}])], "text": "x", "weight": 0.1}
            writes |= {"most": dice.randrange(99), "recent": [ctx.node_path]} | (
                {"last": ctx.node_path} if is_alone else {}
            )
            ctx.state.update({key: value for key, value in writes.items() if dice.random() < 0.7})
            ctx.emit("began", ctx.node_path)
            if kind == "fail" and dice.random() < 0.2 and (key := ctx.idempotency_key) not in self.failed:
                self.failed.add(key)
                raise ValueError("once")
            if kind == "request":
                return RequestInput("Go on?")
            if kind == "child":
                await ctx.run_node(child, await ctx.uuid())
            if kind == "sleep":
                await ctx.sleep(60)
            return await ctx.ask("How many?") if kind in ("ask", "child") else dice.randrange(9)

        return node(body, name=self.name(kind), rerun_on_resume=kind != "request")


@contextmanager
def failing_once():
    try:
        yield
    except NodeFailed as error:
        if "ValueError: once" not in str(error):
            raise


async def stretch(graph, store, clock, answers):
    """All that can be seen of one resume. Parallel branches may take turns in any order, so seqs are left out."""
    runner, events = Runner(graph.workflow, store=store, clock=clock), []
    graph.seen.clear()
    with failing_once():
        async for event in runner.stream_resume("t", answers):
            events.append(event)
    results = [await runner.get("t"), *(event.data for event in events if event.kind == "result")]
    if results[0].status == "failed":  # Pruned rounds keep no order of finishing.
        results[0].state.get("log", []).sort(key=repr)
        results[0].state.pop("recent", None)
    told = [
        (each.path, each.kind, each.branch, each.data.message if each.kind == "question" else each.data)
        for each in events
        if each.kind != "result"
    ]
    return (
        [(replace(each, questions=[]), sorted(question.path for question in each.questions)) for each in results],
        sorted(told, key=lambda event: event[0]),
        sorted(graph.seen),
    )


@pytest.mark.parametrize("seed", [*range(16), 21, 108])
def test_every_resume_of_a_random_graph_is_as_a_whole_replay(seed):
    async def main():
        graph, store, clock, dice = RandomGraph(seed), MemoryStore(), Clock(), random.Random(seed)
        runner = Runner(graph.workflow, store=store, clock=clock)
        with failing_once():
            await runner.run(0, thread_id="t")
        for _ in range(40):
            if (now := await runner.get("t")).status == "completed":
                await runner.submit(1, thread_id="t")
            answers = {each.id: dice.randrange(9) for each in now.questions if dice.random() < 0.8}
            clock.advance(dice.choice([30, 60]))
            whole, failed = store.crashed(), set(graph.failed)
            whole._by_id["t"].snapshot = None
            expected = await stretch(graph, whole, clock, answers)
            graph.failed = failed
            if seed % 2 and dice.random() < 0.2:
                await runner.prune(0)
            assert await stretch(graph, store, clock, answers) == expected

    asyncio.run(main())


def rounds(limit, *after, schema=State):
    @node(rerun_on_resume=True)
    async def review(ctx: Context):
        answer = await ctx.ask("How many?")
        return Event(state={"count": answer, "log": [answer]}, route="again" if int(ctx.run_id) < limit else "done")

    edges = [("START", review), (review, {"again": review, "done": after[0] if after else END})]
    return Workflow("rounds", edges, state_schema=schema)


async def answer_rounds(runner, count):
    result = await runner.get("t")
    for _ in range(count):
        result = await runner.resume("t", {result.questions[0].id: 1})
    return result


class CountingStore(MemoryStore):
    records_read = 0

    def read(self, key, after):
        self.records_read += len(rows := super().read(key, after))
        return rows


@pytest.mark.parametrize("depth", [0, 2])
def test_late_rounds_read_and_keep_no_more_than_early_ones(depth):
    @node(rerun_on_resume=True)
    async def tick(ctx: Context):
        others = {} if depth else {"weight": 0.1, "most": int(ctx.run_id), "recent": [ctx.run_id]}
        return Event(state={"count": await ctx.ask("How many?"), **others})

    async def main():
        workflow, store = Workflow("w", [("START", tick), (tick, tick)], state_schema=State), CountingStore()
        for level in range(depth):
            workflow = Workflow(f"outer{level}", [("START", workflow)], state_schema=State)
        runner, costs = Runner(workflow, store=store), []
        key = (await runner.info((await runner.run(thread_id="t")).thread_id)).key
        for _ in range(6):
            store.records_read = 0
            result = await answer_rounds(runner, 60)
            costs.append((store.records_read, len(store.snapshot(key).state)))
        assert result.state["count"] == 360
        assert costs[-1][0] < 1.2 * costs[1][0]
        assert costs[-1][1] < 1.5 * costs[1][1]

    asyncio.run(main())


@pytest.mark.parametrize("beside", ["waits", "has ended", "goes round too"])
@pytest.mark.parametrize("prunes", [False, True])
def test_a_cycle_beside_another_branch_costs_the_same_in_every_round(beside, prunes):
    @node(rerun_on_resume=True)
    async def tick(ctx: Context, node_input, last: str = ""):
        more = await ctx.ask("tick")
        return Event(output=node_input + more, state={"count": more, "last": f"{last[-3:]}{more}"}, route=bool(more))

    @node(rerun_on_resume=True)
    async def other(ctx: Context):
        more = 0 if beside == "has ended" else await ctx.ask("other")
        return Event(output="other", state={"text": "x" * (not more)}, route=bool(more))

    join = JoinNode("join")
    edges = [("START", tick, {True: tick, False: join}), ("START", other, {True: other, False: join})]
    runner = Runner(Workflow("w", edges, state_schema=State, max_steps=3), store=(store := CountingStore()))

    async def main():
        result, costs = await runner.run(0, thread_id="t"), []
        for _ in range(5):
            store.records_read = 0
            for _ in range(40):
                asked = [each for each in result.questions if each.message == "tick" or beside != "waits"]
                result = await runner.resume("t", {each.id: 1 for each in asked})
            costs.append((store.records_read, len(store.snapshot((await runner.info("t")).key).state)))
            if prunes:
                await runner.prune(0)
                calls = (await runner.history("t")).children
                assert len(calls) < 12
                assert [call.input for call in calls if "tick" in call.path][-1] == result.state["count"]
        assert costs[-1][0] < 1.2 * costs[1][0]
        assert costs[-1][1] < 1.5 * costs[1][1]
        done = await runner.resume("t", {each.id: 0 for each in result.questions})
        assert (done.output, done.state) == (
            {"tick": 200, "other": "other"},
            {"count": 200, "last": "1110", "text": "x"},
        )

    asyncio.run(main())


@pytest.mark.parametrize("values", [[1, 2, 1], [1, 2, 0], [0]])
@pytest.mark.parametrize("reader", [None, "first", "entry", "tick"])
@pytest.mark.parametrize("order", [1, -1])
def test_skipped_rounds_conflict_with_another_branch_as_replayed_ones_do(order, reader, values):
    def reading(name):
        return node((lambda level: None) if reader == name else (lambda: None), name=name)

    @node(rerun_on_resume=True)
    async def tick(ctx: Context):
        if reader == "tick" and int(ctx.run_id) == 6:
            ctx.state.get("level")
        level = values[min(int(ctx.run_id) // 4, len(values) - 1)]
        return Event(state={"level": level} if int(ctx.run_id) > 1 else {}, route=await ctx.ask("tick"))

    first, entry, other = reading("first"), reading("entry"), node(lambda: Event(state={"level": values[-1]}), name="o")
    edges = [("START", first, (entry, other)[::order]), (entry, tick, {True: tick, False: END})]

    def ending(store):
        runner = Runner(Workflow("w", edges), store=store)
        (question,) = asyncio.run(runner.questions("t"))
        try:
            return runner.resume_sync("t", {question.id: False}).state
        except StateConflict:
            return "conflict"

    runner = Runner(Workflow("w", edges), store=(store := MemoryStore()))
    result = runner.run_sync(thread_id="t", state={"level": 0})
    for _ in range(16):
        result = runner.resume_sync("t", {result.questions[0].id: True})
    (whole := store.crashed())._by_id["t"].snapshot = None
    assert ending(store) == ending(whole)


def test_a_long_cycle_keeps_its_whole_history_and_its_answers_stay_final(thread_of):
    thread = thread_of(rounds(40))

    async def main(runner):
        first = (await runner.run(thread_id="t")).questions[0]
        await answer_rounds(runner, 30)
        with pytest.raises(InvalidAnswer, match="an answer is final"):
            await runner.resume("t", {first.id: 2})
        await runner.fork("t", at="rounds@1/review@21", new_thread_id="fork")
        assert (await runner.resume("fork")).state["count"] == 20
        assert (await answer_rounds(runner, 10)).state == {"count": 40, "log": [1] * 40}
        root = await runner.history("t")
        assert ([call.run_id for call in root.children], root.writes) == (list(range(1, 41)), [])
        assert (await runner.run(thread_id="t")).state["count"] == 40

    thread.with_runner(main)


def test_changed_edges_are_checked_against_all_rounds(thread_of):
    async def start(runner):
        await runner.run(thread_id="t")
        await answer_rounds(runner, 20)

    thread = thread_of(old := rounds(40))
    thread.with_runner(start)
    review = old._workflow_plan.nodes["review"]
    edges = [("START", node(lambda: None, name="new"), review), (review, {"again": review, "done": END})]
    thread.workflow = Workflow("rounds", edges, state_schema=State)
    with pytest.raises(ReplayDivergence, match="review@1"):
        thread.with_runner(lambda runner: answer_rounds(runner, 1))
    thread.workflow = rounds(40, node(lambda: "shipped", name="ship"))
    assert thread.with_runner(lambda runner: runner.resume("t")).state["count"] == 21
    assert thread.with_runner(lambda runner: answer_rounds(runner, 19)).output == "shipped"


def test_a_changed_reducer_is_refused_and_on_request_applied_to_all_rounds():
    def counting(reducer):
        schema = TypedDict("Counts", {"count": Annotated[int, reducer], "log": list})  # noqa: UP013
        return Runner(rounds(99, schema=schema), store=store)

    async def main():
        await (old := counting(lambda total, more: total + more)).run(thread_id="t", state={"count": 0})
        assert (await answer_rounds(old, 40)).state["count"] == 40
        with pytest.raises(ReplayDivergence, match="reducer"):
            await (new := counting(lambda total, more: total + 2 * more)).resume("t")
        await new.resume("t", on_divergence="reuse")
        assert (await answer_rounds(new, 1)).state["count"] == 82

    store = MemoryStore()
    asyncio.run(main())


@pytest.mark.parametrize("wait", ["ask", "sleep", "interrupt"])
def test_max_steps_counts_from_the_last_wait(wait):
    @node(rerun_on_resume=True)
    async def step(ctx: Context):
        if int(ctx.run_id) <= 20 and wait != "interrupt":
            await (ctx.ask("Go on?") if wait == "ask" else ctx.sleep(0))
        return Event(route="wait" if int(ctx.run_id) < 20 else "spin")

    async def main():
        gate = node(lambda: None, name="gate")
        edges = [("START", step), (step, {"wait": gate, "spin": step}), (gate, step)]
        runner = Runner(
            Workflow("w", edges, max_steps=4, interrupt_before=[gate] if wait == "interrupt" else []), store="memory"
        )
        with pytest.raises(LimitExceeded, match="max_steps=4"):
            await runner.run(thread_id="t")
            await answer_rounds(runner, 99)
        with pytest.raises(LimitExceeded, match="max_steps=4"):
            await runner.resume("t")
        assert (await runner.history("t")).children[-1].run_id == (23 if wait == "interrupt" else 24)

    asyncio.run(main())


def total_of(kind):
    class Total(TypedDict, total=False):
        total: kind

    return Total


@pytest.mark.parametrize(("rounds", "prunes"), [(2, False), (30, False), (30, True)])
@pytest.mark.parametrize("place", ["root", "subgraph", "branch"])
def test_a_key_that_gains_a_reducer_during_a_pause_adds_to_its_last_value(place, rounds, prunes):
    @node(rerun_on_resume=True)
    async def count(ctx: Context):
        more = await ctx.ask("How many?")
        return Event(state={"total": more}, route="again" if more else "done")

    def runner(kind):
        schema = total_of(kind)
        first = (node(lambda: None, name="beside"), count) if place == "branch" else count
        workflow = Workflow("w", [("START", first), (count, {"again": count, "done": END})], state_schema=schema)
        if place == "subgraph":
            workflow = Workflow("outer", [("START", workflow)], state_schema=schema)
        return Runner(workflow, store=store)

    store = MemoryStore()
    old, new = runner(int), runner(Annotated[int, operator.add])
    result = old.run_sync(thread_id="t")
    for code, more in [*[(old, 100)] * rounds, *[(new, 1)] * 30, (new, 0)]:
        result = code.resume_sync("t", {result.questions[0].id: more})
        if prunes:
            asyncio.run(code.prune(0))
    assert (result.status, result.state) == ("completed", {"total": 130})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("nested", [False, True])
def test_a_branch_adds_to_what_another_set_before_the_key_gained_a_reducer(order, nested):
    def early():
        return Event(state={"total": 100})

    @node(rerun_on_resume=True)
    async def late(ctx: Context):
        ctx.state["total"] = await ctx.ask("How many?")

    def runner(kind):
        edges = [("START", (early, late)[::order], JoinNode("both"), node(lambda total: total, name="report"))]
        workflow = Workflow("w", edges, state_schema=total_of(kind))
        if nested:
            workflow = Workflow("outer", [("START", workflow)], state_schema=total_of(kind))
        return Runner(workflow, store=store)

    store = MemoryStore()
    (question,) = runner(int).run_sync(thread_id="t").questions
    result = runner(Annotated[int, operator.add]).resume_sync("t", {question.id: 1})
    assert (result.output, result.state) == (101, {"total": 101})
