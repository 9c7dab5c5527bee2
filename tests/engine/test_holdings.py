"""What a callable holds is input, where it tells calls apart."""

import asyncio
from functools import partial

import pytest

from ratoon import Agent, BaseNode, Context, ReplayDivergence, Workflow, node
from ratoon.testing import ScriptedModel

parent = node(rerun_on_resume=True)


def pay(who):
    return f"paid {who}"


class Payee:
    def __init__(self, who):
        self.who = who

    def pay(self):
        return pay(self.who)


class PayNode(BaseNode):
    def __init__(self, who):
        super().__init__("pay")
        self.who = who

    async def run(self, ctx, node_input):
        return pay(self.who)


def pay_from_state(ctx: Context):
    return pay(ctx.state["who"])


async def through_state(ctx, who):
    ctx.state["who"] = who
    return await ctx.run_node(pay_from_state)


async def through_a_variable(ctx, who):
    payee = Payee(who)
    return await ctx.run_node(payee.pay)


def payer(who):
    return lambda: pay(who)


ONE_IS_ENOUGH = {
    "partial": lambda ctx, who: ctx.run_node(partial(pay, who)),
    "closure": lambda ctx, who: ctx.run_node(lambda: pay(who)),
    "default": lambda ctx, who: ctx.run_node(node(lambda _who=who: pay(_who), name="pay")),
    "factory": lambda ctx, who: ctx.run_node(payer(who)),
    "method": lambda ctx, who: ctx.run_node(Payee(who).pay),
    "node": lambda ctx, who: ctx.run_node(PayNode(who)),
    "state": through_state,
    "row": lambda ctx, who: ctx.run_node(partial(lambda row: pay(row["who"]), {"who": who})),
    "agent": lambda ctx, who: ctx.run_node(Agent("clerk", f"Pay {who}.", model=ScriptedModel([pay(who)]))),
    "workflow": lambda ctx, who: ctx.run_node(Workflow("pay", [("START", payer(who))])),
}
CALLS = ONE_IS_ENOUGH | {"variable": through_a_variable}


def payroll_of(chain, call, rows):
    @parent
    async def payroll(ctx: Context):
        receipts = {who: await call(ctx, who) for who in rows}
        await ctx.ask("Close the books?")
        return receipts

    thread = chain(payroll)
    thread.run()
    return thread


@pytest.mark.parametrize("kind", CALLS)
def test_reordered_calls_get_their_own_results(chain, kind):
    thread = payroll_of(chain, CALLS[kind], rows := ["ann", "bob", "cy"])
    rows.reverse()
    assert thread.answer(True).output == {who: pay(who) for who in rows}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("before", [["ann"], ["ann", "bob"]])
def test_a_new_item_does_not_take_the_result_of_another(chain, kind, before):
    thread = payroll_of(chain, CALLS[kind], rows := [*before])
    rows.insert(0, "cy")
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


@pytest.mark.parametrize("kind", ONE_IS_ENOUGH)
def test_a_single_call_that_holds_something_else_is_a_divergence(chain, kind):
    thread = payroll_of(chain, CALLS[kind], rows := ["ann"])
    rows[0] = "cy"
    with pytest.raises(ReplayDivergence):
        thread.answer(True)
    assert thread.resume(on_divergence="reuse").output == {"cy": "paid ann"}


def test_long_lived_objects_and_an_edited_instruction_raise_no_alarm(chain):
    class Client:
        def __init__(self, region):
            self.region, self.token, self.count, self.last = region, region, 0, ""

        async def ping(self):
            self.count, self.token, self.last = self.count + 1, self.token + "x", f"call {self.count}"
            return self.region, self.count

    east, west, instruction = Client("east"), Client("west"), ["Be brief."]

    @parent
    async def watch(ctx: Context):
        seen = []
        for _ in range(2):
            seen += [await ctx.run_node(client.ping) for client in (east, west, east)]
            await ctx.run_node(Agent("clerk", instruction[0], model=ScriptedModel(["Fine."])))
            await ctx.ask("Again?")
        return seen

    thread = chain(watch)
    thread.run()
    instruction[0] = "Be kind."
    thread.answer(True)
    assert thread.answer(True).output == [("east", 1), ("west", 1), ("east", 2), ("east", 3), ("west", 2), ("east", 4)]


def test_lambdas_keep_their_results_when_their_lines_move(chain):
    def deployed(first, second):
        source = f"async def both(ctx):\n    {first}\n    {second}\n    await ctx.ask('Go?')\n    return a, b"
        exec(source, names := {})
        return chain(parent(names["both"]))

    a, b = "a = await ctx.run_node(lambda: 'tea')", "b = await ctx.run_node(lambda: 'jam')"
    thread = deployed(a, b)
    thread.run()
    thread.workflow = deployed(f"# A comment.\n    {b}", a).workflow
    assert thread.answer(True).output == ("tea", "jam")


def test_what_a_long_lived_closure_collects_raises_no_alarm(chain):
    def recorder():
        seen = ["start"]
        return lambda: seen.append("called")

    record = recorder()

    @parent
    async def watch(ctx: Context):
        await ctx.run_node(record)
        await ctx.ask("Again?")

    thread = chain(watch)
    assert (thread.run().status, thread.answer(True).status) == ("paused", "completed")


@pytest.mark.parametrize("manner", ["in turn", "gathered", "behind a semaphore"])
def test_an_edited_closure_keeps_its_results(chain, manner):
    def before(node_input):
        return f"old {node_input}"

    def after(node_input):
        return f"new {node_input}"

    child = [node(before, name="work")]

    @parent
    async def each(ctx: Context):
        gate = asyncio.Semaphore(2 if manner == "behind a semaphore" else 9)

        async def one(item):
            async with gate:
                return await ctx.run_node(child[0], item)

        results = [await one(n) for n in range(5)] if manner == "in turn" else await asyncio.gather(*map(one, range(5)))
        await ctx.ask("Go on?")
        return results

    thread = chain(each)
    thread.run()
    child[0] = node(after, name="work")
    assert thread.answer(True).output == [f"old {n}" for n in range(5)]
