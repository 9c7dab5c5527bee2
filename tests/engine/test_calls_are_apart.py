"""One call's context variables, key, exit and thread are not another's."""

import asyncio
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar

import pytest

from ratoon import Context, NodeFailed, RetryConfig, Runner, node
from ratoon.nodes import function_body
from ratoon.stores import sqlite

tenant = ContextVar("tenant", default="nobody")


def test_a_call_sees_its_callers_context_variables_and_changes_only_its_own(chain):
    async def enter():
        before = tenant.get()
        tenant.set("south")
        return before

    @node(rerun_on_resume=True)
    async def outer(ctx: Context):
        before = tenant.get()
        tenant.set("north")
        return before, await ctx.run_node(enter), tenant.get()

    assert chain(enter, outer).run().output == ("nobody", "north", "north")


def test_a_handler_has_a_key_of_its_own(chain):
    def refund(ctx: Context, error):
        return error.message, ctx.idempotency_key

    @node(on_error=refund)
    def charge(ctx: Context):
        raise ValueError(ctx.idempotency_key)

    assert len(set(chain(charge).run().output)) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_is_the_nodes_failure(chain, is_async):
    async def script():
        sys.exit(0)

    with pytest.raises(NodeFailed, match="SystemExit"):
        chain(script if is_async else node(lambda: sys.exit(0), name="script")).run()


@pytest.mark.parametrize("way", ["gather", "wait_for", "task group", "nested", "when cancelled"])
@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_an_exit_in_a_nodes_task_is_the_nodes_failure(way, loop):
    async def leave():
        await asyncio.sleep(0)
        sys.exit(3)

    async def leave_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            sys.exit(3)

    async def start_another():
        await asyncio.create_task(leave())

    async def script():
        if way == "task group":
            async with asyncio.TaskGroup() as group:
                group.create_task(leave())
        elif way == "when cancelled":
            task = asyncio.create_task(leave_when_cancelled())
            await asyncio.sleep(0)
            task.cancel()
            await task
        elif way == "wait_for":
            await asyncio.wait_for(leave(), 60)
        else:
            await asyncio.gather(start_another() if way == "nested" else leave())

    with pytest.raises(NodeFailed) as failure:
        pytest.importorskip(loop).run(Runner(script, store="memory").run())
    assert "SystemExit" in failure.value.traceback


def test_the_loops_own_task_factory_makes_a_nodes_tasks_and_stays():
    made = []

    def factory(loop, work, **options):
        made.append(task := asyncio.Task(work, loop=loop, **options))
        return task

    async def script():
        await (task := asyncio.create_task(asyncio.sleep(0)))
        return task in made

    async def host():
        (loop := asyncio.get_running_loop()).set_task_factory(factory)
        return (await Runner(script, store="memory").run()).output, loop.get_task_factory()

    assert asyncio.run(host()) == (True, factory)


def test_waiting_for_a_thread_does_not_count_towards_a_timeout(chain, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(function_body, "_pool", lambda: pool)
        fetch = node(lambda node_input: time.sleep(0.08), name="fetch", timeout=1.2, parallel_worker=True)
        assert chain(fetch).run(list(range(20))).status == "completed"


def test_a_retry_waits_for_the_thread_that_timed_out(chain):
    log = []

    @node(timeout=1, retry_config=RetryConfig(initial_delay=0))
    def upload(ctx: Context):
        log.append("begin")
        time.sleep(1.5 if ctx.attempt_count == 1 else 0)
        log.append("end")

    assert (chain(upload).run().status, log) == ("completed", ["begin", "end", "begin", "end"])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("disk_is_slow", [False, True])
def test_a_call_is_on_record_before_it_has_its_key(tmp_path, monkeypatch, is_async, disk_is_slow):
    monkeypatch.setattr(sqlite, "_SLOW", 0.0 if disk_is_slow else 60.0)

    def charge(ctx: Context, node_input):
        assert ctx.idempotency_key
        with closing(sqlite3.connect(tmp_path / "s.db")) as db:
            return any(node_input in line for line in db.iterdump())

    async def charge_async(ctx: Context, node_input):
        return charge(ctx, "".join(f"{byte:02X}" for byte in node_input.encode()))

    @node(rerun_on_resume=True)
    async def checkout(ctx: Context):
        child = charge_async if is_async else lambda ctx, node_input: charge(ctx, node_input.encode().hex().upper())
        return [await ctx.run_node(child, order) for order in ("order-one", "order-two")]

    assert Runner(checkout, store=tmp_path / "s.db").run_sync().output == [True, True]
