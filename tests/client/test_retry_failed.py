"""A failure that a parent made up for runs again only on request."""

import asyncio

import pytest

from ratoon import NodeFailed, Runner, UsageError, node
from ratoon.testing import Harness


def booking(log):
    def reserve():
        log.append("reserve")

    def release():
        log.append("release")

    def charge():
        if "release" not in log:
            raise ConnectionError
        log.append("charge")

    @node(rerun_on_resume=True)
    async def book(ctx):
        await ctx.run_node(reserve)
        try:
            await ctx.run_node(charge)
        except NodeFailed:
            await ctx.run_node(release)
            raise

    return book


async def streamed(runner):
    return [event async for event in runner.stream_resume("t", retry="failed")][-1].data


async def resubmitted(runner):
    await runner.resubmit("t", retry="failed")
    return await runner.resume("t")


WAYS = {
    "resume_sync": lambda runner: runner.resume_sync("t", retry="failed"),
    "stream_resume": lambda runner: asyncio.run(streamed(runner)),
    "resubmit": lambda runner: asyncio.run(resubmitted(runner)),
    "play_on": lambda runner: asyncio.run(runner.play_on("t", retry="failed")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_caught_failure_runs_again_only_with_retry_failed(way):
    runner = Harness(booking(log := []))
    with pytest.raises(NodeFailed):
        runner.run_sync(thread_id="t")
    with pytest.raises(NodeFailed, match='retry="failed"'):
        runner.resume_sync("t")
    assert log == ["reserve", "release"]
    assert (WAYS[way](runner).status, log) == ("completed", ["reserve", "release", "charge"])


@pytest.mark.parametrize("method", ["resume", "resubmit"])
def test_retry_takes_no_other_value(method):
    with pytest.raises(UsageError, match="retry is 'failed' or None, not True"):
        asyncio.run(getattr(Runner(booking([]), store="memory"), method)("t", retry=True))
