"""A forgotten `await` on a method of `ctx` is an error before anything is done on the strength of it."""

import asyncio
from contextlib import suppress

import pytest

from ratoon import Context, NodeFailed, UsageError, node

parent = node(rerun_on_resume=True)


async def allowed():
    return False


METHODS = {
    "run_node": lambda ctx: ctx.run_node(allowed),
    "ask": lambda ctx: ctx.ask("Pay?"),
    "sleep": lambda ctx: ctx.sleep(60),
    "receive": lambda ctx: ctx.receive("go"),
    "poll": lambda ctx: ctx.poll("go"),
    "now": lambda ctx: ctx.now(),
    "uuid": lambda ctx: ctx.uuid(),
    "patched": lambda ctx: ctx.patched("new"),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("use", [bool, lambda it: it == "yes", lambda it: f"{it}", lambda it: None])
def test_a_forgotten_await_pays_nothing(chain, method, use):
    paid = []

    @parent
    async def order(ctx: Context):
        with suppress(Exception):
            use(METHODS[method](ctx))
        await ctx.run_node(lambda: paid.append(True))

    with pytest.raises(UsageError, match=f"await ctx.{method}"):
        chain(order).run()
    assert paid == []


@pytest.mark.parametrize("returned", [lambda it: None, lambda it: it, lambda it: {"answer": it}])
def test_a_node_does_not_finish_with_one(chain, returned):
    @parent
    async def order(ctx: Context):
        answer = ctx.ask("Pay?")
        return returned(answer)

    with pytest.raises(UsageError, match=r"await ctx\.ask"):
        chain(order).run()


def test_calls_may_be_made_ready_first_and_dropped_after_a_failure(chain):
    async def check(node_input):
        assert node_input < 2

    @parent
    async def checks(ctx: Context):
        asyncio.create_task(ctx.receive("stop")).cancel()
        with suppress(NodeFailed):
            for call in [ctx.run_node(check, n) for n in range(5)]:
                await call
        return "checked"

    assert chain(checks).run().output == "checked"


async def kept(ctx, pay):
    answer = ctx.ask("Pay?")
    if answer is not False:
        await ctx.run_node(pay)


async def unused(ctx, pay):
    receipt = ctx.run_node(allowed)  # noqa: F841
    await ctx.run_node(pay)


async def as_text(ctx, pay):
    key = ctx.uuid()
    await ctx.run_node(pay, str(key))


async def attribute(ctx, pay):
    await ctx.run_node(pay, ctx.now().year)


@pytest.mark.parametrize("slip", [kept, unused, as_text, attribute])
def test_one_that_is_kept_in_a_variable_pays_nothing(chain, slip):
    paid = []

    @parent
    async def order(ctx: Context):
        await slip(ctx, lambda node_input: paid.append(True))

    with pytest.raises(UsageError, match="await"):
        chain(order).run()
    assert paid == []


def test_one_may_be_awaited_later_or_left_to_a_task(chain):
    @parent
    async def order(ctx: Context):
        later = ctx.run_node(allowed)
        task = asyncio.create_task(ctx.run_node(allowed))  # noqa: F841, RUF006
        return await ctx.run_node(allowed), await later

    assert chain(order).run().output == (False, False)
