"""Random workflows that reserve tickets and release them again, through outages, cancels and a cut at every commit.

Each value is the list of the tickets that it was made from, so a result that outlives its ticket shows.
"""

import asyncio
import operator
from contextvars import ContextVar
from copy import deepcopy
from itertools import count
from random import Random
from typing import Annotated, TypedDict

from virtual_time import run_in_virtual_time

from ratoon import Context, JoinNode, NodeFailed, RequestInput, RetryConfig, Runner, Threads, Workflow, node
from ratoon.ledger.history import History
from ratoon.testing import Clock

THREAD, MOST_CUTS = "t", 25
LEAVES = ["reserve", "reserve", "reserve", "use", "read", "outage", "outage", "request", "ask"]
PARENTS = ["graph", "fan", "code", "gather", "retried", "caught", "timed out", "reserving"]
_world = ContextVar("world")


class State(TypedDict, total=False):
    tickets: Annotated[list[str], operator.add]


class World:
    def __init__(self, random):
        self.random, self.faults, self.outages = random, [], set()
        self.made_from, self.released = {}, {}
        """By ticket, those that its call was given, and the key of its undo."""

    def held(self):
        return self.made_from.keys() - self.released.keys()

    def check(self, tickets, where):
        self.faults += [f"{where} got the released ticket {each}" for each in tickets if each in self.released]

    async def delay(self):
        for _ in range(self.random.choice([0, 0, 1, 3])):
            await asyncio.sleep(0)
        asyncio.get_running_loop().note_progress()

    def may_be_out(self, name, rate):
        if name not in self.outages and self.random.random() < rate:
            self.outages.add(name)
            raise ConnectionError(name)

    def reserve(self, name, key, given):
        self.check([ticket := f"{name}:{key[:8]}"], name)
        self.made_from[ticket] = given
        return ticket

    def release(self, ticket, key):
        self.faults += [f"{ticket} was released under two keys"] * (self.released.setdefault(ticket, key) != key)


def merged(values):
    return sorted({ticket for value in values for ticket in value})


def random_block(random, depth):
    if not depth or random.random() < 0.4:
        return random.choice(LEAVES), ()
    return random.choice(PARENTS), tuple(random_block(random, depth - 1) for _ in range(random.randint(1, 3)))


def build(block, numbers):
    kind, parts = block
    name, children = f"{kind.replace(' ', '_')}{next(numbers)}", [build(each, numbers) for each in parts]
    if kind == "graph":
        return Workflow(name, [("START", *children)], state_schema=State)
    if kind == "fan":
        merge = node(_merge, name="merge")
        return Workflow(
            name,
            [("START", (*children, Workflow("aside", [("START", _unrelated)])), JoinNode("join"), merge)],
            state_schema=State,
        )

    async def in_turn(ctx: Context, node_input):
        for child in children:
            node_input = await ctx.run_node(child, node_input)
            await ctx.run_node(_unrelated)
        return node_input

    async def doomed(ctx: Context, node_input):
        await in_turn(ctx, node_input)
        if kind == "caught":
            raise KeyError(name)
        await ctx.run_node(_hang)

    async def body(ctx: Context, node_input):
        world = _world.get()
        await world.delay()
        if not parts:
            world.check(node_input, name)
        match kind:
            case "reserve" | "reserving":
                value = await in_turn(ctx, node_input)
                ctx.state["tickets"] = [ticket := world.reserve(name, ctx.idempotency_key, value)]
                await world.delay()
                return merged([value, [ticket]])
            case "read":
                world.check(seen := ctx.state.get("tickets", []), name)
                return merged([node_input, seen])
            case "outage":
                world.may_be_out(name, 0.7)
            case "request" if not ctx.resume_inputs:
                return RequestInput(payload=node_input, interrupt_id="it")
            case "request":
                return ctx.resume_inputs["it"]
            case "ask":
                return await ctx.ask(name, payload=node_input)
            case "gather":
                return merged(await asyncio.gather(*(ctx.run_node(each, node_input) for each in children)))
            case "caught" | "timed out":
                try:
                    async with asyncio.timeout(5 if kind == "timed out" else None):
                        await ctx.run_node(inner, node_input)
                except TimeoutError:
                    pass
                except NodeFailed as error:
                    if not error.caused_by(KeyError):
                        raise
            case "code" | "retried":
                return await in_turn(ctx, node_input)
        return node_input

    async def release(ctx: Context, node_input):
        world = _world.get()
        await world.delay()
        world.may_be_out(f"undo of {name}", 0.15)
        [ticket] = [each for each in node_input if each.startswith(f"{name}:")]
        world.check(world.made_from[ticket], f"the undo of {name}")  # Those come later.
        world.release(ticket, ctx.idempotency_key)
        await world.delay()

    inner = node(doomed, name=f"{name}_doomed", rerun_on_resume=True)
    retry = RetryConfig(max_attempts=2, initial_delay=0) if kind == "retried" else None
    undo = release if kind in ("reserve", "reserving") else None
    return node(body, name=name, rerun_on_resume=True, retry_config=retry, undo=undo)


async def _merge(node_input):
    return merged(node_input.values())


async def _unrelated():
    """It takes nothing, so its record outlives an undo of the calls before it."""
    await _world.get().delay()
    return []


async def _hang():
    await asyncio.Event().wait()


async def play(workflow, store, world, cancels):
    """To the end. It answers each question with its payload."""
    _world.set(world)
    runner, answers = Runner(workflow, store=store, clock=Clock()), None
    for _ in range(100):
        try:
            if cancels and world.random.random() < 0.5:
                answers = None
                await world.random.choice([runner, Threads(store)]).cancel(THREAD)
            given, answers = answers, None
            async with asyncio.timeout(600):
                result = await runner.resume(THREAD, given)
        except NodeFailed as error:
            assert error.caused_by(ConnectionError), error.traceback
            continue
        if result.status != "paused":
            return judge(result, store, world)
        world.check(merged(each.payload for each in result.questions), "a question")
        answers = {each.id: each.payload for each in result.questions}
    raise AssertionError("it never ends")


def judge(result, store, world):
    world.check([*(result.output or ()), *result.state.get("tickets", ())], "the result")
    calls = History(0, store.read(store.find(THREAD).key, 0)).calls.values()
    # A call that was cut off may have reserved, and has no output to undo it by.
    finished = {call.name for call in calls if call.undoable and not call.is_undone}
    kept = {ticket.partition(":")[0] for ticket in result.output or ()}
    assert not world.faults, world.faults
    assert finished == kept, f"{finished} are not undone, and the {result.status} turn has {kept}"
    assert set(result.output or ()) <= world.held()


async def _try(block, random):
    workflow, world, cuts = build(block, count()), World(random), []
    runner = Runner(workflow, store="memory")
    await runner.submit([], thread_id=THREAD)
    store, commit = runner.store, runner.store.commit

    def cutting(*arguments):
        cuts.append((store.crashed(), deepcopy((world.made_from, world.released, world.outages))))
        return commit(*arguments)

    store.commit = cutting
    await play(workflow, store, world, random.random() < 0.3)
    for left, facts in (chosen := random.sample(cuts, min(len(cuts), MOST_CUTS))):
        world = World(random)
        world.made_from, world.released, world.outages = facts
        await play(workflow, left, world, random.random() < 0.3)
    return len(chosen)


def undo_trials(first_seed, wanted):
    """Yields each workflow's number of cuts, until there have been so many."""
    for seed in count(first_seed):
        random, cuts = Random(seed), []
        block = "graph", tuple(random_block(random, 2) for _ in range(random.randint(2, 3)))

        async def trial(block=block, random=random, cuts=cuts):
            cuts.append(await _try(block, random))

        try:
            run_in_virtual_time(trial())
        except Exception as error:
            error.add_note(f"seed {seed}: {block}")
            raise
        yield cuts[0]
        if (wanted := wanted - cuts[0]) <= 0:
            return
