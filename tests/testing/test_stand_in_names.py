"""A misspelt stand-in does not let the real node run."""

from contextlib import suppress

import pytest

from ratoon import Context, UsageError, Workflow, node
from ratoon.testing import Harness


@pytest.mark.parametrize("where", ["first", "later", "child", "caught"])
def test_a_near_miss_is_refused_before_the_node_runs(where):
    ran = []

    def charge():
        ran.append("charge")

    def quote():
        return 1

    @node(rerun_on_resume=True)
    async def parent(ctx: Context):
        with suppress(*([Exception] if where == "caught" else [])):
            await ctx.run_node(charge)

    steps = {"first": [charge], "later": [quote, charge]}.get(where, [parent])
    with pytest.raises(UsageError, match="Did you mean 'charge'"):
        Harness(Workflow("shop", [("START", *steps)]), stand_ins={"chrage": 1}).play_sync()
    assert ran == []


def test_a_child_may_be_named_much_like_a_later_one_that_has_a_stand_in():
    def fetch_user():
        return "real"

    def fetch_users():
        raise AssertionError

    @node(rerun_on_resume=True)
    async def parent(ctx: Context):
        return [await ctx.run_node(fetch_user), await ctx.run_node(fetch_users)]

    assert Harness(parent, stand_ins={"fetch_users": "fake"}).play_sync().output == ["real", "fake"]
