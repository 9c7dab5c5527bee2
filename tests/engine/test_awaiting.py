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
