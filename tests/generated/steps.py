"""The steps of generated scripts, written as users write and with the public API alone.

Each kind of step has its code (`run`), a plain model of what that gives (`expect`), and the ways in which the world
may change under it (`changes`). No step uses another's result, so a wrong one points to its step.
"""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial

from world import CURRENT, receipt

from ratoon import Context, NodeFailed, RetryConfig, UsageError, node


@dataclass
class Expected:
    results: dict = field(default_factory=dict)
    deeds: set = field(default_factory=set)
    state: dict = field(default_factory=dict)

    def without(self, step_ids):
        results = {step: result for step, result in self.results.items() if step not in step_ids}
        return Expected(results, {deed for deed in self.deeds if deed[0] not in step_ids}, self.state)


@dataclass(frozen=True)
class Step:
    id: str

    raises = None
    """The error that it ends the run with. Such a step comes last."""

    @property
    def kind(self):
        return type(self).__name__

    def parts(self):
        return ()

    def state_keys(self):
        return {}

    def changes(self):
        """By name, what the step may have become when a thread resumes."""
        return {}

    def is_harmless(self, change, world):
        """Whether that change must raise no alarm, after all that the world has seen."""
        return not world.knows("entered", self.id)

    def doing(self, *whats):
        deeds = [(self.id, what) for what in whats]
        return Expected({self.id: sorted(map(receipt, deeds))}, set(deeds))

    async def do(self, ctx, what, child=None):
        deed = (self.id, what)
        return CURRENT.get().hear(deed, await ctx.run_node(child or pay, deed))


async def run_steps(ctx, steps):
    world, results = CURRENT.get(), {}
    for step in steps:
        world.note("entered", step.id)
        result = await step.run(ctx)
        results |= result if isinstance(step, Lanes | Parent) else {step.id: result}
        world.note("left", step.id)
    return results


def expect_all(steps):
    whole = Expected()
    for part in (step.expect() for step in steps):
        whole.results |= part.results
        whole.deeds |= part.deeds
        whole.state |= part.state
    return whole


@node
async def pay(ctx: Context, node_input):
    return await CURRENT.get().act(ctx, node_input)


@node
async def pay_by_card(ctx: Context, node_input):
    return await CURRENT.get().act(ctx, node_input)


async def pay_to(step: str, who: str, ctx: Context):
    return await CURRENT.get().act(ctx, (step, who))


@node
async def pay_from_state(ctx: Context, node_input):
    return await pay_to(node_input, ctx.state[node_input], ctx)


class Account:
    def __init__(self, step, who):
        self.step, self.who = step, who

    async def pay(self, ctx: Context):
        return await pay_to(self.step, self.who, ctx)


def account_of(step, who):
    """One that lives long, so that only the choice of it tells calls apart."""
    return ACCOUNTS.setdefault((step, who), Account(step, who))


ACCOUNTS = {}


class Client:
    """It lives long and its attributes change, which tells no calls apart."""

    def __init__(self):
        self.requests = 0

    async def pay(self, ctx: Context, node_input):
        self.requests += 1
        return await CURRENT.get().act(ctx, node_input)


CLIENT = Client()


@cache
def written_out(step, who, line):
    """A function that holds nothing, and differs from its namesakes only in its code, as lambdas do."""
    names = {"pay_to": pay_to, "__name__": __name__}
    source = f"def parent():\n async def inline(ctx): return await pay_to({step!r}, {who!r}, ctx)\n return inline"
    exec("\n" * line + source, names)
    return names["parent"]()


@dataclass(frozen=True)
class Each(Step):
    """Pays each of a list. `holder` is how the child learns whom, and `manner` how the calls overlap."""

    items: tuple
    holder: str
    manner: str
    first_line: int = 0

    HOLDERS = ("input", "input", "mapping", "closure", "partial", "method", "picked", "state", "client", "code")
    MANNERS = ("in turn", "in turn", "gather", "task group", "pool")

    @property
    def kind(self):
        return f"Each by {self.holder}"

    def state_keys(self):
        return {self.id: str}

    def call(self, ctx, who):
        step = self.id

        async def closure(ctx: Context):
            return await pay_to(step, who, ctx)

        match self.holder:
            case "input" | "renamed":
                return ctx.run_node(pay if self.holder == "input" else pay_by_card, (step, who))
            case "mapping":
                return ctx.run_node(pay_to, {"step": step, "who": who})
            case "closure":
                return ctx.run_node(closure)
            case "partial":
                return ctx.run_node(partial(pay_to, step, who))
            case "method":
                return ctx.run_node(Account(step, who).pay)
            case "picked":
                return ctx.run_node(account_of(step, who).pay)
            case "client":
                return ctx.run_node(CLIENT.pay, (step, who))
            case "code":
                return ctx.run_node(written_out(step, who, self.first_line + self.items.index(who)))
            case "state":
                ctx.state[step] = who
                return ctx.run_node(pay_from_state, step)

    async def run(self, ctx):
        world, gate = CURRENT.get(), asyncio.Semaphore(2)

        async def one(who):
            return world.hear((self.id, who), await self.call(ctx, who))

        async def limited(who):
            async with gate:
                return await one(who)

        match self.manner:
            case "in turn":
                results = [await one(who) for who in self.items]
            case "gather" if self.holder == "state":
                results = await asyncio.gather(*map(one, self.items))
            case "gather":
                results = await asyncio.gather(*(self.call(ctx, who) for who in self.items))
                results = [world.hear((self.id, who), each) for who, each in zip(self.items, results, strict=True)]
            case "task group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(who)) for who in self.items]
                results = [task.result() for task in tasks]
            case "pool":
                # as_completed starts its lanes in the order of a set. The shuffle does that, but by the seed.
                order = world.random.sample(self.items, len(self.items))
                lanes = [asyncio.create_task(limited(who)) for who in order]
                results = [await each for each in asyncio.as_completed(lanes)]
        return sorted(results)

    def expect(self):
        return self.doing(*self.items)

    def changes(self):
        if self.holder == "code":
            return {"a new comment line": replace(self, first_line=1)}
        lists = {
            "another order": self.items[::-1],
            "one more item": ("zed", *self.items),
            "another item": ("zed", *self.items[1:]),
            "one item fewer": self.items[1:],
        }
        renamed = {"a renamed child": replace(self, holder="renamed")} if self.holder == "input" else {}
        return {name: replace(self, items=items) for name, items in lists.items()} | renamed

    def is_harmless(self, change, world):
        if change == "another order" and (self.manner != "in turn" or world.knows("left", self.id)):
            return True
        return change == "a new comment line" or super().is_harmless(change, world)


@dataclass(frozen=True)
class Ask(Step):
    async def run(self, ctx):
        return await ctx.ask(self.id, payload=self.id)

    def expect(self):
        return Expected({self.id: self.id})


@dataclass(frozen=True)
class Approval(Step):
    """Pays if the amount is under a threshold, or a person agrees."""

    is_small: bool
    agrees: bool

    async def run(self, ctx):
        if self.is_small or await ctx.ask(self.id, payload=self.agrees):
            return [await self.do(ctx, "refund")]
        CURRENT.get().note("refused", self.id)
        return []

    def expect(self):
        return self.doing("refund") if self.is_small or self.agrees else self.doing()

    def changes(self):
        return {"a moved threshold": replace(self, is_small=not self.is_small)}


@dataclass(frozen=True)
class Branch(Step):
    by_card: bool

    async def run(self, ctx):
        return [await (self.do(ctx, "card", pay_by_card) if self.by_card else self.do(ctx, "cash"))]

    def expect(self):
        return self.doing("card" if self.by_card else "cash")

    def changes(self):
        return {"a flipped condition": replace(self, by_card=not self.by_card)}


@dataclass(frozen=True)
class Patch(Step):
    """The place where a deploy adds a step."""

    is_deployed: bool

    async def run(self, ctx):
        return [await self.do(ctx, "check")] if self.is_deployed and await ctx.patched(self.id) else []

    def expect(self):
        return self.doing("check") if self.is_deployed else self.doing()

    def changes(self):
        return {} if self.is_deployed else {"a patch": replace(self, is_deployed=True)}

    def is_harmless(self, change, world):
        return True


@node
async def book(ctx: Context, node_input):
    world = CURRENT.get()
    return await world.act(ctx, node_input, world.script.by_id[node_input[0]].seconds_for(node_input[1]))


@dataclass(frozen=True)
class Shipping(Step):
    """Books air or, if that is slow, road."""

    manner: str
    air_is_slow: bool

    MANNERS = ("wait_for", "timeout", "race")

    @property
    def kind(self):
        return f"Shipping by {self.manner}"

    def seconds_for(self, way):
        if (way == "air") == self.air_is_slow:
            return 60
        # A crash can fall between a race's end and the loser's cancellation, and a loser that took no time would act.
        return 0.2 if self.manner == "race" else 0

    async def run(self, ctx):
        world, air = CURRENT.get(), (self.id, "air")
        world.begun -= {air, (self.id, "road")}
        if self.manner == "race":
            return await self.race(ctx)
        try:
            if self.manner == "wait_for":
                return [world.hear(air, await asyncio.wait_for(ctx.run_node(book, air), 0.5))]
            async with asyncio.timeout(0.5):
                return [await self.do(ctx, "air", book)]
        except TimeoutError:
            world.note_cancelled(air)
            return [await self.do(ctx, "road")]

    async def race(self, ctx):
        ways = {asyncio.create_task(self.do(ctx, way, book)): way for way in ("air", "road")}
        try:
            winners, losers = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in ways:
                task.cancel()
        for loser in losers:
            await asyncio.wait([loser])
            CURRENT.get().note_cancelled((self.id, ways[loser]))
        return sorted(task.result() for task in winners)

    def expect(self):
        return self.doing("road" if self.air_is_slow else "air")

    def changes(self):
        return {"other delays": replace(self, air_is_slow=not self.air_is_slow)}

    def is_harmless(self, change, world):
        return True


@node
async def charge(ctx: Context, node_input):
    """It would go through, but only once it is too late."""
    world = CURRENT.get()
    if not world.knows("done", (node_input[0], "release")):
        raise PermissionError("declined")
    return await world.act(ctx, node_input)


@dataclass(frozen=True)
class Compensation(Step):
    raises_again: bool

    @property
    def raises(self):
        return NodeFailed if self.raises_again else None

    async def run(self, ctx):
        reserved = await self.do(ctx, "reserve")
        try:
            return [await self.do(ctx, "charge", charge), reserved]
        except NodeFailed:
            released = await self.do(ctx, "release")
            if self.raises_again:
                raise
            return [released, reserved]

    def expect(self):
        return self.doing("reserve", "release")


@node
async def think(node_input):
    await asyncio.sleep(6)


@dataclass(frozen=True)
class SlowWork(Step):
    """Takes long in a child, or outside any call, where it may be raced with a message that never comes."""

    manner: str

    MANNERS = ("child", "sleep", "sleep", "stoppable")

    async def run(self, ctx):
        if self.manner == "child":
            await ctx.run_node(think, self.id)
        elif self.manner == "stoppable":
            work, stop = asyncio.create_task(asyncio.sleep(5)), asyncio.create_task(ctx.receive("stop"))
            try:
                await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                stop.cancel()
        else:
            await asyncio.sleep(5)
        return [await self.do(ctx, "report")]

    def expect(self):
        return self.doing("report")


@node
async def is_allowed():
    return False


@dataclass(frozen=True)
class ForgottenAwait(Step):
    method: str

    raises = UsageError

    async def run(self, ctx):
        allowed = ctx.ask(self.id) if self.method == "ask" else ctx.run_node(is_allowed)
        with closing(allowed):  # Or Python warns of it, at some later collection.
            return [await self.do(ctx, "refund")] if allowed else []

    def expect(self):
        return self.doing()


@dataclass(frozen=True)
class Sequence(Step):
    steps: tuple

    def parts(self):
        return self.steps

    def expect(self):
        return expect_all(self.steps)


class Lanes(Sequence):
    """Each of its steps is a `Sequence`, and runs in a task of its own."""

    async def run(self, ctx):
        lanes = await asyncio.gather(*(run_steps(ctx, lane.steps) for lane in self.steps))
        return {step: result for lane in lanes for step, result in lane.items()}


@node(rerun_on_resume=True)
async def parent(ctx: Context, node_input):
    return await run_steps(ctx, CURRENT.get().script.by_id[node_input].steps)


@node(rerun_on_resume=True, retry_config=RetryConfig(max_attempts=2, initial_delay=0))
async def retried(ctx: Context, node_input):
    world = CURRENT.get()
    results = await run_steps(ctx, world.script.by_id[node_input].steps)
    if not world.knows("met an outage", node_input):
        world.note("met an outage", node_input)
        raise ConnectionError("outage")
    return results


@dataclass(frozen=True)
class Parent(Sequence):
    """Its steps are those of a child."""

    is_retried: bool

    async def run(self, ctx):
        return await ctx.run_node(retried if self.is_retried else parent, self.id)
