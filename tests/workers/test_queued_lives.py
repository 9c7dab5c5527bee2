"""The thread of a queued call lives and dies with its caller, and its timeout counts the wait for a worker."""

import asyncio
import os

import pytest
from postgres import sql
from procrastinate.schema import SchemaManager
from working import until, working

from ratoon import Agent, Budget, Event, JoinNode, NodeTimeoutError, RetryConfig, Runner, Threads, Workflow, node
from ratoon.stores.database import named_statements
from ratoon.testing import ScriptedModel


@pytest.fixture
def queue():
    """Workers find queued nodes in the whole process, so each test has a queue of its own."""
    return os.urandom(4).hex()


def calling(inner, queue):
    """A workflow whose queued call makes another."""

    @node(queue=queue, rerun_on_resume=True)
    async def outer(ctx):
        return await ctx.run_node(inner)

    return Workflow("w", [("START", outer)])


async def statuses(runner):
    return [thread.status for thread in await runner.threads()][::-1]


async def become(runner, *wanted):
    async def have():
        return await statuses(runner) == [*wanted]

    await until(have)


def test_deleting_a_caller_stops_and_deletes_its_calls_at_any_depth(postgres_url, queue):
    async def main():
        begun, stopped = asyncio.Event(), asyncio.Event()

        @node(queue=queue)
        async def scan():
            begun.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        workflow = calling(scan, queue)
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(thread_id="t")
            await begun.wait()
            await become(runner, "paused", "paused", "running")
            await runner.delete("t")
            assert stopped.is_set()

    asyncio.run(main())
    assert [sql(postgres_url, f"SELECT FROM ratoon.{table}") for table in ("threads", "ledger", "mail")] == [[]] * 3


def test_calls_are_pruned_with_their_caller_and_not_before(postgres_url, queue):
    paid = []

    @node(queue=queue)
    def pay():
        paid.append(1)

    @node(queue=queue, rerun_on_resume=True)
    async def order(ctx):
        await ctx.run_node(pay)
        raise ValueError("broken")

    async def main():
        workflow = Workflow("w", [("START", order)])
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.wait(await runner.submit(thread_id="t"))
            assert await runner.prune(0) == await runner.prune(0, workflow=f"pay@{queue}") == 0
            await runner.resubmit("t")
            await runner.wait("t")
            await runner.cancel("t")
            assert await statuses(runner) == ["cancelled", "failed", "completed"]
            assert (await runner.prune(0, workflow="w"), await runner.threads()) == (3, [])

    asyncio.run(main())
    assert paid == [1]


def test_the_calls_that_format_1_stored_go_with_their_callers(postgres, queue):
    @node(queue=queue)
    def scan():
        pass

    async def run(url):
        workflow = calling(scan, queue)
        async with working(workflow, url, "default", queue), Runner(workflow, store=url) as runner:
            for thread_id in ("gone", "deleted", "kept"):
                await runner.wait(await runner.submit(thread_id=thread_id))

    async def tidy(url):
        async with Threads(url) as threads:
            await threads.delete("deleted")
            return len(await threads.threads()), await threads.prune(0, workflow=f"outer@{queue}")

    new, old = (postgres.url(postgres.new_database()) for _ in range(2))
    asyncio.run(run(new))
    sql(old, f"CREATE SCHEMA ratoon; SET search_path = ratoon; {named_statements('postgres.sql')['1']}")
    sql(old, f"SET search_path = ratoon; {SchemaManager.get_schema()}")
    sql(old, "CREATE TABLE ratoon.format AS SELECT 1 AS version")
    columns = "id, name, workflow, created_at, updated_at, status, turn, questions, tokens, seen, posted, epoch"
    for table, names, which in (("threads", columns, "name <> 'gone'"), ("ledger", "id, records", "true")):
        for row in sql(new, f"SELECT {names} FROM ratoon.{table} WHERE {which}"):
            places = ", ".join(["%s"] * len(row))
            sql(old, f"INSERT INTO ratoon.{table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({places})", *row)
    assert asyncio.run(tidy(old)) == (5, 2)


def test_a_call_that_timed_out_in_its_queue_runs_only_if_its_caller_is_resumed(postgres_url, queue):
    ran = []

    @node(queue=queue, timeout=4)
    def scan():
        ran.append(1)

    async def main():
        workflow = Workflow("w", [("START", scan)])
        async with working(workflow, postgres_url), Runner(workflow, store=postgres_url) as runner:
            failed = await runner.wait(await runner.submit(thread_id="t"))
            assert "w@1/scan@1 did not finish within its timeout" in failed.error and f"scan@{queue}" in failed.error
            async with working(workflow, postgres_url, queue):
                await asyncio.sleep(0.7)
                assert (ran, await statuses(runner)) == ([], ["failed", "failed"])
                await runner.resubmit("t")
                assert ((await runner.wait("t")).status, ran) == ("completed", [1])

    asyncio.run(main())


def test_a_worker_that_comes_too_late_runs_nothing_even_if_nobody_runs_the_caller(postgres_url, queue):
    ran = []

    @node(queue=queue, timeout=4)
    def scan():
        ran.append(1)

    async def main():
        async with Runner(workflow := Workflow("w", [("START", scan)]), store=postgres_url) as runner:
            async with working(workflow, postgres_url):
                await runner.submit()
                await become(runner, "paused", "running")
            assert (await runner.threads())[0].waits_for == f"a worker that has 'scan@{queue}'."
            await asyncio.sleep(4)
            async with working(workflow, postgres_url, queue):
                await become(runner, "paused", "failed")

    asyncio.run(main())
    assert ran == []


def test_a_call_that_gets_no_worker_is_retried_and_then_recovers(postgres_url, queue):
    def fallback(ctx):
        return "later"

    @node(queue=queue, timeout=0.4, retry_config=RetryConfig(max_attempts=2, initial_delay=0.01), on_error=fallback)
    def scan():
        pass

    async def main():
        workflow = Workflow("w", [("START", scan)])
        async with working(workflow, postgres_url), Runner(workflow, store=postgres_url) as runner:
            result = await runner.wait(await runner.submit(thread_id="t"))
            return result.output, [
                each.data["error_type"] async for each in runner.events("t") if each.kind == "failed"
            ]

    assert asyncio.run(main()) == ("later", [NodeTimeoutError.__name__] * 2)


def test_the_time_that_a_person_takes_does_not_count(postgres_url, queue):
    @node(queue=queue, timeout=4, rerun_on_resume=True)
    async def approve(ctx):
        return await ctx.ask("OK?")

    async def main():
        workflow = Workflow("w", [("START", approve)])
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(thread_id="t")
            (call,) = await until(lambda: runner.threads(asking=True))
            await asyncio.sleep(5)
            await Threads(runner.store).answer(call.thread_id, {(await runner.questions(call.thread_id))[0].id: 7})
            return (await runner.wait("t")).output

    assert asyncio.run(main()) == 7


def test_a_call_has_only_what_the_queue_left_of_its_timeout(postgres_url, queue):
    @node(queue=queue, timeout=5)
    async def scan():
        await asyncio.sleep(4.5)

    async def main():
        workflow = Workflow("w", [("START", scan)])
        async with working(workflow, postgres_url), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(thread_id="t")
            await become(runner, "paused", "running")
            await asyncio.sleep(0.6)
            async with working(workflow, postgres_url, queue):
                return (await runner.wait("t")).error

    assert "timeout of 5 seconds" in asyncio.run(main())


def test_what_a_queued_call_read_makes_a_later_write_of_its_branch_an_update(postgres_url, queue):
    def look(ctx):
        return ctx.state["balance"]

    def spend(ctx, node_input):
        ctx.state["balance"] = node_input - 10

    async def main():
        join = JoinNode("join")
        edges = [("START", node(look, name=f"look_{x}", queue=queue), node(spend, name=x), join) for x in "ab"]
        workflow = Workflow("w", edges)
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(state={"balance": 100}, thread_id="t")
            await become(runner, "failed", "completed", "completed")
            assert "an update would be lost" in (await runner.get("t")).error

    asyncio.run(main())


def test_prune_drops_the_queued_calls_of_the_rounds_that_it_drops(postgres_url, queue):
    @node(queue=queue)
    async def scan():
        return "clean"

    @node(rerun_on_resume=True)
    async def review(ctx):
        await ctx.ask("Again?")

    async def main():
        workflow = Workflow("w", [("START", scan, review, scan)])
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(thread_id="t")
            for _ in range(9):
                (question,) = await until(lambda: runner.questions("t"))
                await runner.answer("t", {question.id: True})
            await until(lambda: runner.questions("t"))
            await become(runner, "paused", *["completed"] * 10)
            gone = await until(lambda: runner.prune(0))
            calls = [call for call in (await runner.history("t")).children if "scan" in call.path]
            assert len(await runner.threads()) - 1 == len(calls) == 10 - gone
            (question,) = await runner.questions("t")
            await runner.answer("t", {question.id: True})
            await become(runner, "paused", *["completed"] * (11 - gone))

    asyncio.run(main())


def test_a_queued_call_is_sent_a_large_input_that_its_caller_has_not_read(postgres_url, queue):
    data = os.urandom(10**5)

    @node(queue=queue)
    async def scan():
        return "clean"

    async def main():
        workflow = Workflow("w", [("START", scan)])
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            assert (await runner.wait(await runner.submit(data))).output == "clean"
            assert [(await runner.history(each.thread_id)).input for each in await runner.threads()] == [data] * 2

    asyncio.run(main())


def test_a_queued_agents_cost_reaches_its_caller_and_its_budget_counts_the_callers(postgres_url, queue):
    model = ScriptedModel(["One", "Two"], model_name="gpt-4o")
    flow = Workflow("w", [("START", Agent("far", "Count.", model=model, queue=queue))])

    async def main():
        worker = working(flow, postgres_url, "default", queue, budget=Budget(requests=1))
        async with Runner(flow, store=postgres_url) as runner, worker:
            return [await runner.wait(await runner.submit("Go", thread_id="t")) for _ in range(2)]

    first, second = asyncio.run(main())
    assert first.usage.cost == first.usage.by_model["gpt-4o"].cost > 0
    assert "Budget(requests=1)" in second.error


@pytest.mark.parametrize("message", ["Where?", "Where? " * 5000], ids=["short", "long"])
def test_the_value_upstream_reaches_an_agent_in_a_queued_subgraph(postgres_url, queue, message):
    def router():
        return Event(route="help")

    inner = Workflow("inner", [("START", Agent("desk", "Help.", model=(model := ScriptedModel(["Soon."]))))])
    workflow = Workflow("w", [("START", router, {"help": node(inner, queue=queue)})])

    async def main():
        async with working(workflow, postgres_url, "default", queue), Runner(workflow, store=postgres_url) as runner:
            await runner.submit(message, thread_id="t")
            assert (await runner.wait("t")).output == "Soon."

    asyncio.run(main())
    assert model.requests[0].prompt == message
